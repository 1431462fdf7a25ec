"""The one error that means "the input was bad", as opposed to "the program failed"."""

import contextlib
import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path


class BadInput(ValueError):
    """Its message names the key or file, and the fix."""


_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[2]}{os.sep}",
)


def users_line(error: BaseException) -> str:
    """The last line of the user's own code that the error came through, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    users = [frame for frame in users if Path(frame.filename).is_absolute()]  # Cython's are not
    return (
        f"{users[-1].filename}, line {users[-1].lineno}: {type(error).__name__}: " if users else ""
    )


def place_of(function: Callable[..., object]) -> str:
    """The file and line of a user's function, to go before a message; or nothing."""
    with contextlib.suppress(OSError, TypeError):
        if not (file := inspect.getfile(function)).startswith(_NOT_THE_USERS):
            return f"{file}, line {inspect.getsourcelines(function)[1]}: "
    return ""


def message_of(error: BaseException) -> str:
    return str(error).partition("\n--------------------\nFor simplicity, JAX")[0]


@contextlib.contextmanager
def blame(where: object, *kinds: type[BaseException]) -> Iterator[None]:
    """Turn errors of `kinds` (by default ValueError) into bad input at the key or file `where`."""
    caught = kinds or (ValueError,)
    try:
        yield
    except BadInput:
        raise
    except caught as error:
        raise BadInput(f"{where}: {users_line(error)}{message_of(error)}") from error
