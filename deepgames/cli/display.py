"""What the commands print. Users' text stays text: markup is off, and controls are escaped."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from deepgames.lab.runs import Run
from deepgames.lab.store import formatting
from deepgames.lab.store.folder import printable
from deepgames.lab.store.formatting import counted, number, percent
from deepgames.lab.store.results import summarise
from deepgames.lab.train.loop import OnProgress


def say(text: str, *, problem: bool = False) -> None:
    console = Console(stderr=problem, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(printable(text))


def show_table(content: formatting.Table) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(content.headers):
        side: Literal["left", "right"] = "left" if index < content.text_columns else "right"
        table.add_column(printable(header).replace(" ", "\n"), justify=side, overflow="fold")
    for row in content.rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200  # never fold into a file
    console.print(table)
    console.line()


@contextlib.contextmanager
def progress_bar() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("preparing", total=None)
        yield lambda done, total, loss: bar.update(
            task,
            completed=done,
            total=total,
            description="playing" if pd.isna(loss) else f"online loss {loss:.4f}",
        )


def spinner(text: str) -> contextlib.AbstractContextManager[object]:
    return Console(stderr=True).status(text)


def show_sweep(results: pd.DataFrame) -> None:
    show_table(formatting.sweep_table(settings := summarise(results)))
    verdict = formatting.sweep_verdict(settings)
    say(f"Means over the seeds that finished, with 95% intervals. {verdict}".strip())
    say(f"Player: {'; '.join(results['player'].astype(str).unique())}.")
    say(f"Results are in {results.attrs['folder']}")


def _show_layers(run: Run) -> None:
    # Most commands have no use for the report's code.
    from deepgames.report.reading import read_run
    from deepgames.report.run import final_standings
    from deepgames.report.units import layer_table

    if (standings := final_standings(record := read_run(run.folder))) is None:
        return
    show_table(layer_table(standings, for_terminal=True, is_sampled=bool(record.sample)))
    say(
        "Regret: the loss that a unit could have avoided with its best fixed weights,\n"
        "for each round in which it was awake, going by the gradients that it was given."
    )
    if run.summary["dead_units"] == 0:
        say("No unit is dead.")


def _show_scores(summary: dict[str, Any]) -> None:
    titles = {
        "": "",
        "average_": "average play: ",
        "best_": f"at its best, in round {summary.get('best_round')}: ",
    }
    for (prefix, title), split in itertools.product(titles.items(), ("validation", "test")):
        key = prefix + split
        loss = summary.get(f"{key}_loss")
        figures = [] if loss is None else [f"loss {number(loss)}"]
        if (error := summary.get(f"{key}_error")) is not None:
            figures.append(f"error {percent(error, 2)}")
        for metric in summary.get("metrics", ()):
            if summary.get(f"{key}_{metric}") is not None:
                figures.append(f"{metric} {number(summary[f'{key}_{metric}'])}")
        if figures:
            say(f"{(title + split).capitalize()} {', '.join(figures)}.")


def show_run(run: Run) -> None:
    summary = run.summary
    for note in summary["data_notes"]:
        say(note)
    _show_layers(run)
    online = "" if (loss := summary["online_loss"]) is None else f" Online loss {number(loss)}."
    say(
        f"Player: {summary['player']}. {counted(summary['rounds'], 'round')} in "
        f"{summary['train_seconds']:.1f} s, plus {summary['compile_seconds']:.1f} s compiling."
        f"{online}"
    )
    if summary.get("stopped_because"):
        say(f"It stopped early. {summary['stopped_because']}")
    _show_scores(summary)
    for warning in summary["warnings"]:
        say(f"Warning: {warning}")
    if summary["status"] == "diverged":
        say(
            f"The run diverged in round {summary['diverged_at_round']}: its loss or weights "
            f"stopped being finite. The state before that round is kept. Try a smaller step.",
            problem=True,
        )
    say(f"Results are in {run.folder}")
