"""The `deepgames` command. Exit status: 0 done, 2 bad input, 1 anything else."""

import contextlib
import logging
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from deepgames import lab
from deepgames.cli import display
from deepgames.lab.catalogue import BUILT_INS, Catalogue
from deepgames.lab.config import parse_overrides, presets
from deepgames.lab.data.load import READERS

app = typer.Typer(
    help="Train a neural network as a game between its units, and measure that game.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigName = Annotated[str, typer.Argument(help="A YAML file, or a preset's name.")]
Folder = Annotated[Path, typer.Argument(help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Dotted overrides, as KEY=VALUE.")]
Out = Annotated[Path | None, typer.Option(help="A new folder. By default, one under runs/.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", help="A Python file whose functions configs name as stem.function."),
]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    logging.getLogger("absl").setLevel(logging.ERROR)  # orbax's chatter
    try:
        yield
    except (lab.BadInput, OSError) as error:
        display.say(f"Error: {error}", problem=True)
        raise typer.Exit(2 if isinstance(error, lab.BadInput) else 1) from None


def _conclude(result: lab.Run) -> None:
    display.show_run(result)
    raise typer.Exit(0 if result.summary["status"] == "finished" else 1)


@app.command()
def run(
    config: ConfigName, overrides: Overrides = None, out: Out = None, plugins: Plugins = None
) -> None:
    """Train one network as a game, and write a run folder."""
    with _plain_errors():
        changes = parse_overrides(overrides or [])
        with display.progress_bar() as advance:
            result = lab.run(config, changes, out=out, plugins=plugins or [], on_progress=advance)
        _conclude(result)


@app.command()
def certify(folder: Folder, overrides: Overrides = None, plugins: Plugins = None) -> None:
    """Measure how far a finished run is from equilibrium, and write certificate.json."""
    with _plain_errors():
        changes = parse_overrides(overrides or [])
        with display.spinner("certifying"):
            certificate = lab.certify(folder, changes, plugins=plugins or [])
        display.say("\n\n".join(certificate["sentences"]))
        display.say(f"\nEvery unit's figures are in {folder / 'certificate.json'}")


@app.command("list")
def list_names(plugins: Plugins = None) -> None:
    """Show the presets, and the names that a config can use."""
    with _plain_errors():
        own = Catalogue(plugins or []).own
    display.say("Presets")
    for name, path in presets().items():
        display.say(f"  {name:<18}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")
    groups = {"data set": READERS, **BUILT_INS, "plugin function": own}
    for kind, names in groups.items():
        if names:
            lines = textwrap.wrap(", ".join(names), 78, break_on_hyphens=False)
            display.say("\n  ".join([f"\n{kind.capitalize()}s", *lines]))
