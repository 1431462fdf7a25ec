"""What counts as public, for the API reference.

Names are looked up in the imported modules, so the file that defines one does not matter.
"""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

MODULES = (
    "deepgames",
    "deepgames.players",
    "deepgames.gates",
    "deepgames.errors",
    "deepgames.paths",
    "deepgames.zannis",
    "deepgames.monitors",
    "deepgames.lab",
    "deepgames.report",
)


def exports(module_name: str) -> dict[str, Any]:
    """What a module's `__all__` lists, other than modules."""
    module = pkgutil.resolve_name(module_name)
    listed = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in listed.items() if not inspect.ismodule(value)}


def _package(value: object) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def own_bases(cls: type) -> list[type]:
    """The class and its bases, farthest first, without those of other libraries."""
    return [base for base in reversed(cls.__mro__) if _package(base) == _package(cls)]


def members(cls: type) -> dict[str, Callable[..., Any] | property]:
    """A class's public methods and properties, without those that another library adds."""
    found: dict[str, Callable[..., Any] | property] = {}
    for base in own_bases(cls):
        for name, member in vars(base).items():
            if name.startswith("_") and name != "__call__":
                continue
            value = getattr(cls, name)
            if isinstance(member, property):
                found[name] = member
            elif callable(value) and _package(value) == _package(cls):
                found[name] = value
    return found


class _Source(str):
    """Text that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _default(value: object) -> object:
    """A default value that prints the same in every process."""
    if inspect.isroutine(value) or (
        inspect.isclass(value) and value is not inspect.Parameter.empty
    ):
        return _Source(value.__name__.strip("<>").replace("lambda", "..."))
    return _Source("...") if " at 0x" in repr(value) else value


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """The arguments of a function, method or constructor, without `self` or annotations."""
    if getattr(function, "_is_protocol", False):
        return inspect.Signature()
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class with a built-in constructor has no signature
        return inspect.Signature([inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)])
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
            for parameter in parameters
            if parameter.name != "self"
        ]
    )
