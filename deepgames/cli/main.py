"""The `deepgames` command. Exit status: 0 done, 2 bad input, 1 anything else."""

import os
import sys
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, NoReturn

import pandas as pd
import typer

from deepgames import lab
from deepgames.cli import display
from deepgames.cli.failures import plain_errors
from deepgames.cli.startup import join_hosts, use_compilation_cache
from deepgames.lab.config.catalogue import BUILT_INS, Catalogue
from deepgames.lab.config.loading import parse_overrides, presets
from deepgames.lab.data.load import READERS
from deepgames.lab.predicting import write_predictions
from deepgames.lab.race.tables import race_tables
from deepgames.lab.store.results import Criterion
from deepgames.lab.train.placement import is_writer

ConfigName = Annotated[str, typer.Argument(help="A YAML file, or a preset's name.")]
Folder = Annotated[Path, typer.Argument(help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Dotted overrides, as KEY=VALUE.")]
Out = Annotated[Path | None, typer.Option(help="A new folder. By default, one under runs/.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", help="A Python file whose functions configs name as stem.function."),
]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Go on though a plugin has changed since the run.")
]
WhichCheckpoint = Annotated[
    str, typer.Option(help="Whose weights to use: last, best, or a kept checkpoint's round.")
]


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _exit_interrupted(folder: Path) -> NoReturn:
    if is_writer():
        display.say(f"Interrupted. To carry on: deepgames resume {folder}", problem=True)
    raise typer.Exit(1)


def _show_report(*folders: Path, out: Path | None = None, figures: bool = True) -> None:
    from deepgames.report import write_report  # most commands have no use for it

    display.say(f"The report is {write_report(*folders, out=out, figures=figures)}")


def _conclude_race(results: pd.DataFrame) -> None:
    about, folder = results.attrs, Path(results.attrs["folder"])
    if about["status"] == "interrupted":
        _exit_interrupted(folder)
    if is_writer():
        for table in race_tables(results).values():
            display.show_table(table)
        notes = [f"Note: {text}" for text in about["cautions"]]
        for lines in filter(None, [[about["method"]], about["findings"], notes]):
            display.say("\n".join(lines) + "\n")
        display.say(f"Results are in {folder}")
        _show_report(folder)
    judged_by = Criterion.of(dict(results.iloc[0])).column
    raise typer.Exit(0 if results[judged_by].notna().any() else 1)


def _conclude(result: lab.Run | pd.DataFrame) -> None:
    if isinstance(result, pd.DataFrame) and "status" in result.attrs:
        _conclude_race(result)
    if isinstance(result, lab.Run):
        folder, statuses = result.folder, {result.summary["status"]}
    else:
        folder, statuses = Path(result.attrs["folder"]), set(result["status"])
    if "interrupted" in statuses:
        _exit_interrupted(folder)
    if is_writer():
        if isinstance(result, lab.Run):
            display.show_run(result)
        else:
            display.show_sweep(result)
        _show_report(folder)
    raise typer.Exit(0 if "finished" in statuses else 1)


@app.callback()
def main(
    distributed: Annotated[bool, typer.Option(help="Join a cluster that JAX can detect.")] = False,
    coordinator: Annotated[str | None, typer.Option(help="HOST:PORT of the first host.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="The number of hosts.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="This host's number.")] = None,
) -> None:
    """Train a neural network as a game between its units, and measure that game."""
    use_compilation_cache()
    if distributed or (coordinator, processes, process_id) != (None, None, None):
        try:
            join_hosts(distributed, coordinator, processes, process_id)
        except ValueError as error:
            raise typer.BadParameter(
                f"{error} Give --coordinator, --processes and --process-id."
            ) from None


@app.command()
def run(
    config: ConfigName, overrides: Overrides = None, out: Out = None, plugins: Plugins = None
) -> None:
    """Train one network as a game, and write a run folder."""
    with plain_errors():
        changes = parse_overrides(overrides or [])
        with display.progress_bar() as advance:
            result = lab.run(config, changes, out=out, plugins=plugins or [], on_progress=advance)
        _conclude(result)


@app.command()
def sweep(
    config: ConfigName,
    grid: Annotated[list[str] | None, typer.Argument(help="KEY=A,B,C, or KEY=A for all.")] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds for each setting.")] = 1,
    out: Out = None,
    plugins: Plugins = None,
) -> None:
    """Train every combination of some keys' values, over seeds."""
    with plain_errors():
        lists = parse_overrides(grid or [], grid=True)
        fixed = {key: lists.pop(key)[0] for key in list(lists) if len(lists[key]) == 1}
        with display.progress_bar() as advance:
            results = lab.sweep(
                config,
                lists,
                seeds=seeds,
                overrides=fixed,
                out=out,
                plugins=plugins or [],
                on_progress=advance,
            )
        _conclude(results)


@app.command()
def race(
    config: ConfigName,
    overrides: Overrides = None,
    against: Annotated[
        str | None, typer.Option(help="Rivals, as NAME,NAME: adamw, muon or any other player.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Trials a player. By default, 12.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Fresh seeds. By default, 5.")] = None,
    over: Annotated[
        list[str] | None, typer.Option(help="Repeat the race for each value, as KEY=A,B,C.")
    ] = None,
    out: Out = None,
    plugins: Plugins = None,
) -> None:
    """Tune the config's player and its rivals equally, and compare them on fresh seeds."""
    with plain_errors():
        changes = parse_overrides(overrides or [])
        with display.progress_bar() as advance:
            results = lab.race(
                config,
                against,
                trials=trials,
                over=parse_overrides(over or [], grid=True),
                seeds=seeds,
                overrides=changes,
                out=out,
                plugins=plugins or [],
                on_progress=advance,
            )
        _conclude(results)


@app.command()
def resume(
    folder: Folder,
    overrides: Overrides = None,
    plugins: Plugins = None,
    accept: AcceptChanges = False,
) -> None:
    """Carry on an interrupted run, sweep or race, or extend a finished one."""
    with plain_errors():
        changes = parse_overrides(overrides or [])
        with display.progress_bar() as advance:
            result = lab.resume(
                folder, changes, plugins=plugins or [], accept_changes=accept, on_progress=advance
            )
        _conclude(result)


@app.command()
def certify(
    folder: Folder,
    overrides: Overrides = None,
    plugins: Plugins = None,
    accept: AcceptChanges = False,
) -> None:
    """Measure how far a run is from equilibrium. Write certificate.json, and renew the report."""
    with plain_errors():
        changes = parse_overrides(overrides or [])
        with display.spinner("certifying"):
            certificate = lab.certify(folder, changes, plugins=plugins or [], accept_changes=accept)
        display.say("\n\n".join(certificate["sentences"]))
        display.say(f"\nEvery unit's figures are in {folder / 'certificate.json'}")
        _show_report(folder, figures=False)


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(help="Run, sweep or race folders.")],
    out: Out = None,
) -> None:
    """Write the report of a run, a sweep or a race, or compare several runs and sweeps."""
    with plain_errors():
        _show_report(*folders, out=out)


@app.command()
def predict(
    folder: Folder,
    file: Annotated[
        Path, typer.Argument(help="New rows, in a format that the run read; or a prompt.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="As in data.header=true; for a prompt, length, temperature, seed."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new CSV file. By default, stdout.")] = None,
    plugins: Plugins = None,
    accept: AcceptChanges = False,
    checkpoint: WhichCheckpoint = "last",
) -> None:
    """Apply a trained run, with its preprocessing, to new rows, or continue a prompt."""
    with plain_errors():
        reading = {k.removeprefix("data."): v for k, v in parse_overrides(overrides or []).items()}
        trained = lab.load(
            folder, plugins=plugins or [], accept_changes=accept, checkpoint=checkpoint
        )
        predictions = trained.predict(file, **reading)
        for note in predictions.attrs["notes"]:
            display.say(note, problem=True)
        try:
            write_predictions(predictions, out)
        except BrokenPipeError:
            # A reader such as `head` has had enough. Python would fail again as it flushed at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="A new file, such as model.safetensors.")],
    checkpoint: WhichCheckpoint = "last",
) -> None:
    """Write a run's weights and batch statistics as safetensors, which plain Flax can load."""
    with plain_errors():
        display.say(f"The weights are in {lab.export(folder, out, checkpoint=checkpoint)}")


@app.command("list")
def list_names(plugins: Plugins = None) -> None:
    """Show the presets, and the names that a config can use."""
    with plain_errors():
        user_functions = Catalogue(plugins or []).user_functions
    display.say("Presets")
    for name, path in presets().items():
        display.say(f"  {name:<18}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")
    groups: dict[str, Collection[str]] = {"data set": READERS, **BUILT_INS}
    groups |= {"error": [*BUILT_INS["error"], "mistake"], "plugin function": user_functions}
    for kind, names in groups.items():
        if names:
            lines = textwrap.wrap(", ".join(names), 78, break_on_hyphens=False)
            display.say("\n  ".join(["\n" + kind.capitalize().removesuffix("s") + "s", *lines]))
