"""Reading a loss as a game: its units, its sleepers, and what each unit is shown."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames.reading.dividing import divide
from deepgames.reading.observing import Findings, observe
from deepgames.reading.trace import Trace, arrays_in, is_array
from deepgames.units.alarm import SIGNALS, Seen
from deepgames.units.assignment import signals_asked_for
from deepgames.units.checks import unknown
from deepgames.units.layout import Overrides, Roles, UnitLayout, roster
from deepgames.units.player import Rule
from deepgames.units.trees import Params, Updates

_ALWAYS = ("input_moments", "input_sample")


def require_scalar(value: PyTree, has_aux: bool = False) -> None:
    if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
        advice = (
            "Pass has_aux=True." if isinstance(value, tuple) and not has_aux else "Take its mean."
        )
        shown = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", value)
        raise ValueError(f"The loss must be a scalar, one real number, but is {shown}. {advice}")


class Found:
    """The layers that were read, as a player that is a function of the reading is given them."""

    def __init__(self, division: UnitLayout, params: Params) -> None:
        self.division, self.unread = division, dict(division.unread)
        self.roster = roster(params, layout=division)

    def __repr__(self) -> str:
        unread = [f"Not read: {path}, as {why}." for path, why in self.unread.items()]
        return "\n".join([repr(self.roster), *unread])


class Reading(Found):
    """What `read` found in a loss. Give it as `layout` to `track_regret`, `per_unit` and the rest.

    Attributes:
        roster: each layer by name, with its number of `units` and their `size`, its `kind`, its
            `role`, and in `why_awake` the reason if its units can never sleep. It prints as a
            table.
        unread: the reason for each leaf, by its path, that could not be read. Those are divided by
            their names, as `roster` does. A unit there is awake when its gradient is not all zero,
            and its share is NaN.
        division: the roster as a value that can be hashed, which is what `layout` uses.

    Its `loss`, `params`, `args`, `has_aux`, `layout` and `roles` are those of `read`.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Params,
        args: tuple[Any, ...],
        has_aux: bool,
        layout: Overrides | None,
        roles: Roles | None = None,
    ) -> None:
        self._loss, self._has_aux = loss, has_aux
        self._traces: list[tuple[Any, Trace, dict[frozenset[str], Any]]] = []
        super().__init__(divide(self._traced(params, args)[0], params, layout, roles=roles), params)

    def _forward(self, params: Params, args: tuple[Any, ...]) -> tuple[Array, PyTree]:
        result = self._loss(params, *args)
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError("With has_aux=True, the loss must return a pair: a scalar, and more.")
        value, aux = result if self._has_aux else (result, None)
        value = jax.tree.map(jnp.asarray, value)
        require_scalar(value, self._has_aux)
        return value, aux

    def _traced(self, params: Params, args: tuple[Any, ...]) -> tuple[Trace, dict[Any, Any]]:
        """The trace for arguments of these shapes, and its compiled forms."""

        def shape(leaf: Any) -> Any:
            return (leaf.shape, jax.typeof(leaf).dtype) if is_array(leaf) else (type(leaf), leaf)

        weights = [
            jnp.shape(leaf) if isinstance(leaf, float) else shape(leaf)
            for leaf in jax.tree.leaves(params)
        ]
        key = jax.tree.structure((params, args)), weights, list(map(shape, jax.tree.leaves(args)))
        for known, trace, compiled in self._traces:
            if known == key:
                return trace, compiled
        self._traces.append((key, Trace(self._forward, params, args, is_batch=False), {}))
        del self._traces[:-16]  # an argument that is a changing Python number would fill it
        return self._traces[-1][1:]

    def observe(
        self, params: Params, *args: Any, needs: Rule | Collection[str] = ()
    ) -> tuple[Any, Updates, Seen]:
        """The loss and its gradient, as `jax.value_and_grad` gives them, and what was seen.

        It is pure, so it works under `jit`, `vmap` and `lax.scan`. Arguments of a new shape are
        traced anew, as is any new value of an argument that is not an array.

        Args:
            params: the weights.
            *args: the loss's other arguments.
            needs: the optax transformation that will be given what was seen, so that it gets what
                it asks for; or some of the names "inputs", "deltas" and "delta_moments".

        Returns:
            The loss, or with `has_aux` the pair that it returns; the gradients, which are zero for
            a leaf of integers; and a `Seen`.
        """
        layers = roster(params, layout=self)
        if hasattr(needs, "update") and hasattr(needs, "init"):
            needs = signals_asked_for(needs, layers, params)
        wanted = frozenset([*_ALWAYS, *([needs] if isinstance(needs, str) else needs)])
        if strange := sorted(wanted - set(SIGNALS)):
            raise ValueError(f"needs: {unknown('need', strange[0], SIGNALS)}")
        trace, compiled = self._traced(params, args)
        if wanted not in compiled:

            def run(params: Params, arrays: list[Array]) -> Findings:
                return observe(trace, self.division, lambda *both: both, params, arrays, wanted)

            compiled[wanted] = jax.jit(run)
        value, aux, grads, seen = compiled[wanted](params, arrays_in(args))
        return (value, aux) if self._has_aux else value, grads, seen


def read(
    loss: Callable[..., Any],
    params: Params,
    *args: Any,
    has_aux: bool = False,
    layout: Overrides | None = None,
    roles: Roles | None = None,
) -> Reading:
    """Trace a loss once, and find its units and the gates that put them to sleep.

    Each leaf of the weights is followed to the product, convolution or lookup that uses it, and is
    joined with the bias that is added to the result. The model needs no change, and may be from any
    library. Nothing is computed, so `params` and `args` may be shapes alone.

    Args:
        loss: takes the weights and then `args`, and gives a scalar.
        params: the weights: any pytree of arrays.
        *args: the loss's other arguments, such as a batch and a random key.
        has_aux: whether the loss gives a pair, of the scalar and anything else.
        layout: overrides what is found, as it does for `roster`.
        roles: {a layer's name or kind: "hidden", "output", "embedding" or "other"}, to override
            the roles that are found. NProp, Muon and SOAP give their rule to hidden layers only.

    Returns:
        A `Reading`.

    >>> def loss(params, x):
    ...     return jnp.sum(jax.nn.relu(params["w"] @ x + params["b"]))
    >>> params = {"w": jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), "b": jnp.zeros(3)}
    >>> reading = read(loss, params, jnp.ones(2))
    >>> reading.roster["w"].units, reading.roster["w"].size
    (3, 3)
    >>> value, grads, seen = reading.observe(params, jnp.array([2.0, -1.0]))
    >>> seen.awake["w"].tolist()
    [True, False, True]
    """
    return Reading(loss, params, args, has_aux, layout, roles)
