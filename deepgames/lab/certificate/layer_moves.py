"""What a move saves in the real network, where gates open and shut; and a search for layers' moves.

One unit counts for little in a large model, so a whole layer may deviate too. Each is trained alone
for a few steps, and the most promising for longer. The moves are scored on training examples that
no search saw.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.products import example_losses
from deepgames.analysis.responses import Responses
from deepgames.game.batches import with_penalties
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.data.source import rows_at
from deepgames.lab.store.results import t_half_width
from deepgames.units.layout import matrix_of, with_units
from deepgames.units.referee import referee
from deepgames.units.trees import Batch, OptState, Params

FEWEST_SCORED = 4  # examples
BATCH = 128  # examples in a step, unless training takes more at once, or their outputs are many
FIRST_STEPS, MORE_STEPS, STEPS = 6, 24, 192  # for every layer, the contenders, and the finalists
CONTENDERS, FINALISTS = 6, 3
RATES = (0.1, 0.4)  # Adam's first step, as a share of the size of the layer's weights
ADAM = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)


class Move(NamedTuple):
    """A layer's move, or one unit's, and what it saves in the real network, with any penalty."""

    layer: str
    unit: int | None
    saving: float
    interval: tuple[float, float] | None  # None if it was measured on all the training data
    examples: int

    @property
    def at_least(self) -> float:
        return self.interval[0] if self.interval else self.saving

    @property
    def at_most(self) -> float:
        return self.interval[1] if self.interval else self.saving


class Trials:
    """It tries moves away from the weights of `responses`."""

    def __init__(self, experiment: Experiment, responses: Responses, played: int) -> None:
        self.experiment, self.responses, self.played = experiment, responses, played
        source = experiment.source
        train, measured = source.splits["train"], source.evaluated["train"]
        self.is_sample = len(measured) < len(train)
        part = source.batch_size // experiment.game.accumulate
        self.batch = min(max(part, BATCH), responses.chunk)
        wanted = 2 * len(measured) + (STEPS + 4) * self.batch
        rng = np.random.default_rng(0)
        rows = rows_at(train, rng.choice(len(train), min(wanted, len(train)), replace=False))
        # Units were solved on the measured examples, so the others are the first to be held out.
        rows = rows[np.argsort(np.isin(rows, measured), kind="stable")]
        scoring = min(max(len(measured), BATCH), len(rows) // 3)
        choosing = min(4 * self.batch, len(rows) // 6)
        self.scoring, self.choosing, self.searching = np.split(rows, [scoring, scoring + choosing])
        self._before: dict[bytes, tuple[Batch, np.ndarray]] = {}
        self._start, self._step = quick_jit(ADAM.init), quick_jit(self._step_of, brief=False)

    def savings(self, name: str, params: Params, rows: np.ndarray) -> np.ndarray:
        """On each of the examples `rows`, if the layer `name` moves to where `params` has it."""
        responses, penalty = self.responses, self.responses.penalties[name]
        if rows.tobytes() not in self._before:
            data = self.experiment.source.on_host(rows, self.played)
            self._before[rows.tobytes()] = data, responses.losses(responses.params, data)
        data, before = self._before[rows.tobytes()]
        saved = before - responses.losses(params, data)
        if self.experiment.setup.task.error_name == "mistake":  # which outputs above 1 take below 0
            saved = np.minimum(saved, np.maximum(before, 0))
        if penalty is not None:
            paid = jax.vmap(penalty, 1)(matrix_of(responses.layers[name], params))
            saved += np.sum(responses.positions[name].paid - np.asarray(paid), dtype=float)
        return saved

    def _scored(self, name: str, unit: int | None, params: Params, rows: np.ndarray) -> Move:
        """The intervals of all the moves that are scored hold together, with 95% confidence."""
        saved = self.savings(name, params, rows)
        reach = t_half_width(saved.var(ddof=1) / len(rows), len(rows) - 1, FINALISTS + 1)
        most = self.responses.most_to_save(name, self.responses.positions[name].paid.sum())
        low, mean, high = np.minimum(saved.mean() + reach * np.array([-1, 0, 1]), most).tolist()
        if not self.is_sample:  # `rows` may lack a rare example that the move harms greatly
            everyone = self.experiment.source.evaluated["train"]
            mean = float(np.minimum(mean, self.savings(name, params, everyone).mean()))
            if mean < low:
                return Move(name, unit, mean, None, len(everyone))
        return Move(name, unit, mean, (low, high), len(rows))

    def _best_part(self, name: str, params: Params, rows: np.ndarray) -> tuple[float, Params]:
        """A move may overshoot, so it is halved for as long as that saves more on `rows`."""
        layer, start = self.responses.layers[name], self.responses.positions[name].weights
        whole, best = matrix_of(layer, params) - start, (-np.inf, params)
        for share in 0.5 ** np.arange(5):
            moved = with_units(layer, params, np.arange(layer.units), start + share * whole)
            saving = float(self.savings(name, moved, rows).mean())
            if saving < best[0]:
                break
            best = (saving, moved) if np.isfinite(saving) else best
        return best

    def unit_move(self, name: str, unit: int, weights: np.ndarray) -> list[Move]:
        """Toward the `weights` that are the unit's best with the gates held fixed."""
        responses, measured = self.responses, self.experiment.source.evaluated["train"]
        moved = with_units(responses.layers[name], responses.params, [unit], weights)
        if not self.is_sample:
            saving = self._best_part(name, moved, measured)[0]
            return [Move(name, unit, saving, None, len(measured))]
        unseen = self.scoring[~np.isin(self.scoring, measured)]
        if len(unseen) < FEWEST_SCORED:
            return []
        return [self._scored(name, unit, self._best_part(name, moved, self.choosing)[1], unseen)]

    def _step_of(
        self, params: Params, moments: OptState, batch: Batch, rates: dict[str, Array]
    ) -> tuple[Params, OptState]:
        """One program serves every layer, since the others' rates are 0."""
        responses, layers = self.responses, self.responses.layers
        losses = functools.partial(example_losses, responses.apply, responses.error, batch=batch)
        grads = jax.grad(lambda params: jnp.mean(losses(params)))(params)
        everyone: Any = {name: np.ones(layer.units, bool) for name, layer in layers.items()}
        grads = with_penalties(self.experiment.game.penalty, layers, grads, params, everyone)
        directions, moments = ADAM.update(grads, moments)
        groups = layers.group(directions)
        steps = {n: [jnp.where(rates[n] > 0, -rates[n] * v, 0) for v in groups[n]] for n in groups}
        within = referee(responses.sets, layout=self.experiment.shapes)
        updates, _ = within.update(layers.ungroup(steps), optax.EmptyState(), params)
        return optax.apply_updates(params, updates), moments

    def _search(self, name: str, steps: int, rate: float) -> Params:
        """Adam on one layer, with a step that falls in a line to zero."""
        weights, params = self.responses.positions[name].weights, self.responses.params
        size = max(np.sqrt(np.mean(np.square(weights, dtype=float))), 0.5 / np.sqrt(len(weights)))
        moments = self._start(params)
        for step, rows in enumerate(np.resize(self.searching, (steps, self.batch))):
            rates = dict.fromkeys(self.responses.layers, np.float32(0))
            rates[name] = np.float32(rate * size * (1 - step / steps))
            batch = self.experiment.source.on_host(rows, self.played)
            params, moments = jax.block_until_ready(self._step(params, moments, batch, rates))
        return params

    def _by_turns(self, promise: dict[str, float]) -> list[str]:
        """The best table, output layer and other layer, then the second best of each, and so on.

        A few steps compare only like with like: a table starts slowly, and may then gain most.
        """
        taken, turns = collections.Counter[str | None](), {}
        for name in sorted(promise, key=promise.__getitem__, reverse=True):
            role = self.responses.layers[name].role
            group = role if role in ("embedding", "output") else None
            turns[name] = taken[group]
            taken[group] += 1
        return sorted(turns, key=turns.__getitem__)

    def layer_moves(self, names: Iterable[str]) -> list[Move]:
        """Those of the most promising layers."""
        if len(self.scoring) < FEWEST_SCORED:
            return []

        def tried(name: str, steps: int, rate: float) -> tuple[float, Params]:
            return self._best_part(name, self._search(name, steps, rate), self.choosing)

        first = {name: tried(name, FIRST_STEPS, RATES[0])[0] for name in names}
        second = {
            name: max((tried(name, MORE_STEPS, rate)[0], rate) for rate in RATES)
            for name in self._by_turns(first)[:CONTENDERS]
        }
        moves = []
        for name in self._by_turns({name: found[0] for name, found in second.items()})[:FINALISTS]:
            moved = tried(name, STEPS, second[name][1])[1]
            moves.append(self._scored(name, None, moved, self.scoring))
        return moves
