"""Monitors' regret, by an evaluator that may see what every policy would have scored."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.recording import Round
from deepgames.game.batches import without_padding
from deepgames.game.game import Game, parts_of_round, require_game, training_pass
from deepgames.game.state import GameState
from deepgames.monitors.exp3_exp4 import Policy
from deepgames.monitors.interface import Context, require_arm
from deepgames.network.layer import Cue, Override, Pass, Script
from deepgames.units.checks import require_count
from deepgames.units.sums import Sum
from deepgames.units.trees import Batch, Inputs


class MonitorRegret(NamedTuple):
    """`advantages[m, p]`: how much less, per example, monitor m would have lost by policy p."""

    policies: tuple[str, ...]
    advantages: np.ndarray

    @property
    def regret(self) -> np.ndarray:
        return self.advantages.max(axis=-1)


def _checked(name: str, policy: Policy, arms: int) -> Policy:
    def checked(context: Context) -> ArrayLike:
        arm = policy(context)
        if shape := np.shape(arm):
            raise ValueError(f"The policy {name!r} must give one arm, but gave shape {shape}.")
        require_arm(f"The policy {name!r}", arm, arms)
        return arm

    return checked


class Evaluator:
    """Each gate's first `monitors` monitors, against the rule, arms and `policies`."""

    def __init__(
        self, game: Game, first: Round, policies: Mapping[str, Policy], monitors: int | None
    ) -> None:
        self.game = game
        calls = jax.eval_shape(
            lambda s, x: self._pass(s, x, None, None).calls, first.state, first.batch[0]
        )
        self.gates: dict[tuple[str, int], tuple[int, dict[str, Policy]]] = {}
        for name, made in calls.items():
            for place, decision in made[0].decisions.items():
                _, count, arms = decision.choice.probabilities.shape
                fixed: Any = {f"always {arm}": lambda _, arm=arm: arm for arm in range(arms)}
                rivals = {"hard-wired": lambda context: context.rule, **fixed}
                if taken := sorted(rivals.keys() & policies.keys()):
                    raise ValueError(f"The policy name {taken[0]!r} is taken. Choose another.")
                rivals |= {n: _checked(n, policy, arms) for n, policy in policies.items()}
                self.gates[name, place] = min(count, monitors or count), rivals

    def _pass(self, state: GameState, x: Inputs, mask: Array | None, script: Script | None) -> Pass:
        return training_pass(self.game, state, x, mask, script)

    def empty(self) -> tuple[Sum, list[Sum]]:
        sums = [Sum.zeros((count, len(rivals)), float) for count, rivals in self.gates.values()]
        return Sum.zeros((), float), sums

    def record(self, totals: tuple[Sum, list[Sum]], played: Round) -> tuple[Sum, list[Sum]]:
        for part in parts_of_round(self.game, *played) if self.gates else ():
            totals = self._record_part(totals, *part)
        return totals

    def _record_part(
        self, totals: tuple[Sum, list[Sum]], state: GameState, batch: Batch, mask: Array | None
    ) -> tuple[Sum, list[Sum]]:
        x, y, real = without_padding(batch, mask)
        actual, sums = self._pass(state, x, mask, None), []

        def cost(forward: Pass, name: str, place: int, monitor: Array) -> Array:
            prices = [call.decisions[place].price[:, monitor] for call in forward.calls[name]]
            paid = sum(each.reshape(len(real), -1).sum(axis=1) for each in prices)
            return self.game.error(forward.outputs, y) + paid

        for ((name, place), (count, rivals)), total in zip(
            self.gates.items(), totals[1], strict=True
        ):

            def advantage(
                pair: Array,
                name: str = name,
                place: int = place,
                rivals: dict[str, Policy] = rivals,
            ) -> Array:
                def policy(context: Context) -> Array:
                    arms = [jnp.asarray(each(context), jnp.int32) for each in rivals.values()]
                    return jnp.stack(arms)[pair[1]]

                cues = [Cue(override=Override(place, pair[0], policy))] * len(actual.calls[name])
                other = self._pass(state, x, mask, {name: cues})
                saved = cost(actual, name, place, pair[0]) - cost(other, name, place, pair[0])
                return jnp.sum(jnp.where(real, saved, 0))

            pairs = jnp.indices((count, len(rivals))).reshape(2, -1).T
            sums.append(total.add(jax.lax.map(advantage, pairs).reshape(count, -1)))
        return totals[0].add(jnp.sum(real)), sums

    def regrets(self, totals: tuple[Sum, list[Sum]]) -> dict[str, list[MonitorRegret]]:
        found: dict[str, list[MonitorRegret]] = {}
        for ((name, _), (_, rivals)), total in zip(self.gates.items(), totals[1], strict=True):
            advantages = np.asarray(total.value / totals[0].value)
            found.setdefault(name, []).append(MonitorRegret(tuple(rivals), advantages))
        return found


def monitor_regret(
    game: Game,
    rounds: Iterable[Sequence[PyTree]],
    *,
    policies: Mapping[str, Policy] | None = None,
    monitors: int | None = None,
) -> dict[str, list[MonitorRegret]]:
    """How much less each monitor would have lost by following a fixed policy, exactly.

    A monitor is a bandit that decides which units of a gate wake, and its loss is the error plus
    the price of those units. It is compared with the gate's hard-wired rule, each constant arm,
    and `policies`. One monitor deviates at a time, against the weights and random draws that each
    round had, and later gates respond. That costs a forward pass for each monitor and policy.

    Args:
        game: a game with at least one monitored gate.
        rounds: the rounds that were played, as `replay` yields them.
        policies: further policies by name, each a function from a `Context` to an arm.
        monitors: if given, only each gate's first so many monitors are measured.

    Returns:
        For each layer, a list with a result for each monitored gate. A result has the names of the
        `policies`, the `advantages` of each over each monitor, and each monitor's `regret`.

    >>> import deepgames as dg, flax.linen as nn
    >>> layer = dg.Layer(nn.Dense(1), [dg.gates.adaptive_relu(dg.monitors.exp3())])
    >>> game, x = dg.Game(layer, dg.errors.squared, dg.players.ogd(0.1)), jnp.ones((1, 1))
    >>> state = jax.jit(game.init)(jax.random.key(0), x)
    >>> monitor_regret(game, [(state, (x, x))])[""][0].policies
    ('hard-wired', 'always 0', 'always 1')
    """
    require_game(game, "monitor_regret")
    if monitors is not None:
        require_count("monitors", monitors)
    evaluator = None
    for arguments in rounds:
        if evaluator is None:
            evaluator = Evaluator(game, Round(*arguments), policies or {}, monitors)
            totals, record = evaluator.empty(), quick_jit(evaluator.record, brief=False)
        totals = record(totals, Round(*arguments))
    if evaluator is None or not evaluator.gates:
        raise ValueError("monitor_regret needs at least one round of a game with a monitored gate.")
    return evaluator.regrets(totals)
