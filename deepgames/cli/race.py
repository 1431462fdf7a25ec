"""The `deepgames race` command, and what it prints."""

from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from deepgames import lab
from deepgames.cli import display
from deepgames.cli.common import (
    ConfigName,
    Out,
    Overrides,
    Plugins,
    exit_interrupted,
    plain_errors,
    show_report,
)
from deepgames.lab.config.loading import parse_overrides
from deepgames.lab.store.formatting import race_tables
from deepgames.lab.train.placement import is_writer


def conclude_race(results: pd.DataFrame) -> None:
    about, folder = results.attrs, Path(results.attrs["folder"])
    if about["status"] == "interrupted":
        exit_interrupted(folder)
    if is_writer():
        for table in race_tables(results):
            display.show_table(table)
        notes = [f"Note: {text}" for text in about["cautions"]]
        for lines in filter(None, [[about["method"]], about["findings"], notes]):
            display.say("\n".join(lines) + "\n")
        display.say(f"Results are in {folder}")
        show_report(folder)
    raise typer.Exit(0 if results["validation_loss"].notna().any() else 1)


def race(
    config: ConfigName,
    overrides: Overrides = None,
    against: Annotated[
        str | None, typer.Option(help="Rivals, as NAME,NAME: adamw, sgd, muon, soap or any player.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Trials a player. By default, 10.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Fresh seeds. By default, 5.")] = None,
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
                seeds=seeds,
                overrides=changes,
                out=out,
                plugins=plugins or [],
                on_progress=advance,
            )
        conclude_race(results)
