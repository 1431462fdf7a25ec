"""Sums over each unit's waking rounds that the ledger does not keep, and a replay does."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.game.added_losses import Penalties
from deepgames.units.layout import Roster, by_layer
from deepgames.units.sums import Sum
from deepgames.units.trees import Params


class Tally(NamedTuple):
    online: Sum  # of every example's loss
    losses: dict[str, Sum]  # of the round's loss
    penalties: dict[str, tuple[Sum, Sum, Sum]]  # of the penalty p, of ∇p, and of <∇p, w>

    @staticmethod
    def empty(layers: Roster, penalty: Penalties) -> "Tally":
        def zeros(*shape: int) -> Sum:
            return Sum.zeros(shape, jnp.result_type(float))

        charged = [
            layers[n] for n, charge in by_layer(penalty, layers, "penalty").items() if charge
        ]
        return Tally(
            zeros(),
            {name: zeros(layer.units) for name, layer in layers.items()},
            {
                la.name: (zeros(la.units), zeros(la.size, la.units), zeros(la.units))
                for la in charged
            },
        )

    def after(
        self,
        layers: Roster,
        penalty: Penalties,
        params: Params,
        awake: Mapping[str, Array],
        losses: Mapping[str, Array],
        total: Array,
    ) -> "Tally":
        """`losses` are the round's as each layer saw it. `total` is the sum over its examples."""

        def add(name: str, sums: Sum, term: Array) -> Sum:
            return sums.add(jnp.where(awake[name], term, 0))

        penalties, charges = {}, by_layer(penalty, layers, "penalty")
        for name, sums in self.penalties.items():
            w = layers.split(params)[name]
            paid, pull = jax.vmap(jax.value_and_grad(charges[name]), 1, (0, 1))(w)
            terms = zip(sums, (paid, pull, jnp.sum(pull * w, axis=0)), strict=True)
            paid, pulls, pulled = (add(name, *pair) for pair in terms)
            penalties[name] = paid, pulls, pulled
        waking = {name: add(name, sums, losses[name]) for name, sums in self.losses.items()}
        return Tally(self.online.add(total), waking, penalties)
