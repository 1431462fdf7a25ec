"""How a command fails: with one plain message, unless the fault is ours."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator

import typer

from deepgames import lab
from deepgames.cli import display
from deepgames.lab.config.bad_input import message_of, users_line

# How XLA, and Python's threads, say that they got no memory.
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|bad_alloc|can't start new thread")


def _quieten_checkpoints() -> None:
    """When a write fails, each of orbax's threads would print it. We report it once."""

    def unless_late_write(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(event)

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = unless_late_write


def _explained(error: BaseException) -> tuple[str, int] | None:
    """One plain message and the exit status, for any error whose cause lies outside deepgames."""
    message = message_of(error)
    # This comes first, since the key or file that was in hand when memory ran out gets the blame.
    is_memory = isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
    if is_memory or _OUT_OF_MEMORY.search(message):
        advice = "Narrow the model, lower train.batch_size or raise train.accumulate."
        return f"out of memory. {advice} Any checkpoint that was written is kept.", 1
    if isinstance(error, lab.BadInput):
        return message, 2
    if isinstance(error, KeyboardInterrupt):
        return "interrupted.", 1
    if line := users_line(error):
        return f"{line}{message}", 2
    return (message, 1) if isinstance(error, OSError) else None


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    _quieten_checkpoints()
    try:
        yield
    except typer.Exit:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if (found := _explained(error)) is None:
            raise  # a fault of ours, whose traceback is worth reporting
        display.say(f"Error: {found[0]}", problem=True)
        raise typer.Exit(found[1]) from None
