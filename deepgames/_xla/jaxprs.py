"""The one walk over a jaxpr, JAX's traced form of a function, for all that reads one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax.extend import core

Equation: TypeAlias = core.JaxprEqn
Program: TypeAlias = core.ClosedJaxpr | core.Jaxpr
Rule: TypeAlias = Callable[[Equation, list[Any]], Sequence[Any]]  # an equation's inputs to results

_CALLS = frozenset("jit closed_call custom_jvp_call custom_vjp_call checkpoint remat2".split())


def bind(eqn: Equation, inputs: Sequence[Any], **changed: Any) -> list[Any]:
    """Run one equation, with the `changed` parameters in place of its own."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(result) if eqn.primitive.multiple_results else [result]


def called(eqn: Equation) -> Program | None:
    """The program that an equation calls once on its own inputs, if that is all that it does."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def function_name(program: Program) -> str:
    return getattr(program, "jaxpr", program).debug_info.func_name


def evaluate(program: Program, arguments: Sequence[Any], rule: Rule = bind) -> list[Any]:
    """Run a program, with `rule` giving each equation's results. Values may be of any type."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    constants = getattr(program, "consts", [None] * len(jaxpr.constvars))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        results = rule(eqn, [read(var) for var in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def operations(program: Program) -> list[str]:
    """The name of every operation in a program, at any depth."""
    names = []
    for eqn in getattr(program, "jaxpr", program).eqns:
        names.append(eqn.primitive.name)
        for inner in core.jaxprs_in_params(eqn.params):
            names += operations(inner)
    return names
