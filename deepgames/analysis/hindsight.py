"""PS-Pred waking regret against the best fixed weights in hindsight. It needs the past rounds."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
from jaxtyping import PyTree

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.circadian_hindsight import circadian_regret
from deepgames.analysis.gaps import Units
from deepgames.analysis.recording import Recording, Round
from deepgames.analysis.search import Bracket, Goal, check_effort, warn_if_not_convex
from deepgames.game.circadian import CircadianGame
from deepgames.game.forecaster import SleepyForecaster
from deepgames.game.game import Game, require_game
from deepgames.game.state import GameState
from deepgames.units.checks import require_count
from deepgames.units.trees import Batch, batch_size


def replay(game: Game, state: GameState, batches: Iterable[Batch]) -> Iterator[Round]:
    """Play a game again, and yield each round before it is played, for measures that need the past.

    Args:
        game: the game.
        state: the state to start from.
        batches: pairs of inputs and targets, one for each round.

    Returns:
        An iterator over each round's state and batch, for `hindsight_regret` or `monitor_regret`.

    >>> import deepgames as dg, flax.linen as nn, jax.numpy as jnp
    >>> game, x = dg.Game(nn.Dense(1), dg.errors.squared, dg.players.ogd(0.1)), jnp.ones((1, 1))
    >>> rounds = replay(game, game.init(jax.random.key(0), x), [(x, x), (x, -x)])
    >>> [played.state.rounds.item() for played in rounds]
    [0, 1]
    """
    step = jax.jit(game.step)
    for batch in batches:
        yield Round(state, batch)
        state, _ = step(state, batch)


def hindsight_regret(
    game: Game | CircadianGame,
    rounds: Iterable[Sequence[PyTree]],
    *,
    examples: int,
    units: Units | Mapping[str, Units] = None,
    budget_mb: float = 1000,
    iterations: int = 1000,
    tolerance: float = 1e-3,
) -> dict[str, Bracket]:
    """How much lower the error would have been, had one unit played the best fixed weights.

    In each past round the gates and all other units stay as they were (the papers' PS-Pred game).
    The figure is averaged over the unit's waking rounds. It comes from a search, so it is given as
    a bracket: a lower and an upper end, between which it lies if the error is convex.
    A dense layer's slopes are kept for every example. For any other layer each round's weights are
    kept, and each step of the search is a pass over all the rounds.

    Args:
        game: the `Game` or `CircadianGame` that was played. In the latter, a round's context takes
            the place of its batch, and counts as one example.
        rounds: yields the state and the batch, and perhaps the mask, before each step, as `replay`
            does.
        examples: at least the number of examples in all the rounds together.
        units: which units to solve for, as for `nash_gap`.
        budget_mb: the most memory that the recording may take. One that would pass it is refused
            before a second round is asked for.
        iterations: the most steps of the search.
        tolerance: the relative width at which a bracket counts as closed.

    Returns:
        A mapping from each chosen layer's name to a `Bracket`, as for `nash_gap`.

    >>> import deepgames as dg, flax.linen as nn, jax.numpy as jnp, optax
    >>> game = dg.Game(nn.Dense(1, use_bias=False), dg.errors.squared, optax.sgd(0.0), dg.Box(1.0))
    >>> x = jnp.ones((1, 1))
    >>> state = game.init(jax.random.key(0), x, {"kernel": 0 * x})
    >>> found = hindsight_regret(game, [(state, (x, 2 * x))], examples=1)[""]
    >>> round(found.upper.item(), 2)  # it lost 4, and a weight of 1 would have lost 1
    3.0
    """
    if isinstance(game, SleepyForecaster):
        raise ValueError("For a forecaster, use dg.true_regret(forecaster, history, xs, ys).")
    require_count("examples", examples)
    check_effort(iterations, tolerance)
    upcoming = (Round(*arguments) for arguments in rounds)
    if (first := next(upcoming, None)) is None:
        raise ValueError("There are no rounds to measure.")
    if isinstance(game, CircadianGame):
        played_rounds = [(each.state, each.batch) for each in itertools.chain([first], upcoming)]
        found = circadian_regret(game, played_rounds, units, iterations, tolerance)
        warn_if_not_convex(found)
        return found
    require_game(game, "hindsight_regret")
    recording = Recording(game, first, examples)
    recording.choose(units)
    recording.require_budget(budget_mb)
    record = quick_jit(recording.record, brief=False, donate_argnums=0)
    tape, seen, cases = quick_jit(recording.empty)(), 0, []
    for played in itertools.chain([first], upcoming):
        if (seen := seen + batch_size(played.batch)) > examples:
            raise ValueError(f"The rounds have more than the {examples:,} examples announced.")
        tape = record(tape, played)
        if recording.by_products:
            cases.append(recording.cases(played))
    if seen < examples:
        tape = tape._replace(rows=jax.tree.map(lambda v: v[:seen], tape.rows))
    goal, last = Goal(iterations, tolerance), played.state.params
    found = {name: recording.solve(tape, cases, name, last, goal) for name in recording.chosen}
    warn_if_not_convex(found)
    return jax.device_put(found)
