"""What the commands print. Markup is off, so that users' text stays text."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from deepgames.lab.runs import Run
from deepgames.lab.training import OnProgress


def say(text: str, *, problem: bool = False) -> None:
    Console(stderr=problem, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


def show_table(headers: Iterable[str], rows: Iterable[Iterable[str]], text_columns: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(
            header, justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)


def number(value: float | None) -> str:
    return "-" if value is None or value != value else f"{value:.3g}"


def percent(value: float | None, digits: int = 1) -> str:
    return "-" if value is None or value != value else f"{value:.{digits}%}"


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
            task, completed=done, total=total, description=f"online loss {loss:.4f}"
        )


def spinner(text: str) -> contextlib.AbstractContextManager[Any]:
    return Console(stderr=True).status(text)


def _layer_row(name: str, layer: dict[str, Any]) -> list[str]:
    return [
        name,
        str(layer["units"]),
        number(layer["regret_median"]),
        number(layer["regret_max"]),
        percent(layer["wake_rate"]),
        percent(layer["awake_share"]),
        str(round(layer["dead_units"] * layer["units"])),
        percent(layer["zero_weights"]),
    ]


def show_run(run: Run) -> None:
    summary = run.summary
    headers = "layer,units,median regret,max regret,wake rate,awake share,dead units,zero weights"
    rows = [_layer_row(name, layer) for name, layer in summary["layers"].items()]
    if rows:
        show_table([header.replace(" ", "\n") for header in headers.split(",")], rows, 1)
        say("Regret is external PS-Grad regret, per waking round.")
    say(
        f"Player: {summary['player']}. {summary['rounds']:,} rounds in "
        f"{summary['train_seconds']:.1f} s, plus {summary['compile_seconds']:.1f} s compiling. "
        f"Online loss {number(summary['online_loss'])}."
    )
    for split in ("validation", "test", "average_validation", "average_test"):
        loss, error = summary.get(f"{split}_loss"), summary.get(f"{split}_error")
        if loss is not None:
            mistakes = "" if error is None else f", error {percent(error, 2)}"
            title = split.replace("average_", "average play: ").capitalize()
            say(f"{title} loss {number(loss)}{mistakes}.")
    for warning in summary["warnings"]:
        say(f"Warning: {warning}")
    if summary["status"] == "diverged":
        say(
            f"The run diverged in round {summary['diverged_at_round']}: its loss or weights "
            f"stopped being finite. The state before that round is kept. Try a smaller step.",
            problem=True,
        )
    say(f"Results are in {run.folder}")
