"""A network as a game: one pure step, composed of optax transformations."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.windows import bind_for_a_scan
from deepgames.game.accumulation import each_part, observe_in_parts, require_a_mean
from deepgames.game.batches import (
    Penalties,
    SownLosses,
    carried_collections,
    one_loss_an_example,
    real_mean,
    sown_loss,
    weights_by_collection,
    with_penalties,
    without_padding,
)
from deepgames.game.monitoring import choices, teach_monitors
from deepgames.game.rules import (
    Turns,
    assignment_of,
    check_early,
    counted,
    first_state,
    links_of,
    move_at_once,
    move_in_turn,
    sets_of,
)
from deepgames.game.state import GameState, Observation, round_keys
from deepgames.network.layer import (
    Moves,
    Pass,
    Script,
    script_of,
)
from deepgames.network.models import BareLoss, as_model
from deepgames.reading.dividing import divide
from deepgames.reading.observing import observe
from deepgames.reading.reading import Found, require_scalar
from deepgames.reading.trace import Trace
from deepgames.units.assignment import Players, signals_of
from deepgames.units.checks import require_count
from deepgames.units.layout import Overrides, Roles, Roster, path_names, roster
from deepgames.units.ledger import own_balls
from deepgames.units.referee import Sets
from deepgames.units.sets import ActionSet
from deepgames.units.stand_ins import evaluation_weights
from deepgames.units.trees import Batch, Error, Inputs, Outputs, Params, Variables

if TYPE_CHECKING:
    from deepgames.game.teams import Teams

Losses = Callable[[Params, PyTree, Array], Mapping[str, Array | tuple[Array, Array]]]


def _check_pretrained(given: Params, fresh: Params) -> None:
    have, want = (
        {"/".join(path_names(path)): jnp.shape(v) for path, v in jax.tree.leaves_with_path(tree)}
        for tree in (given, fresh)
    )
    for name in [*want, *have]:
        if have.get(name) != want.get(name):
            raise ValueError(
                f"params does not fit the model: {name!r} is {have.get(name, 'missing')} there "
                f"and {want.get(name, 'missing')} in the model. Pass the tree under 'params'."
            )


class Game:
    """Any model, unmodified, trained by its units, each of which plays only while it is awake.

    Units and sleepers are read from the model's forward pass, as `read` finds them in a loss.

    Args:
        model: a Linen, NNX or Equinox module. An Equinox module is called on one example at a time.
        error: takes outputs and targets, and gives one loss for each example. It should be convex
            in the outputs.
        player: an optax transformation on one unit's vector, `per_layer(rule)` or `whole(rule)`;
            a mapping from layers' names to those; or a function that takes the reading, with its
            `roster`, and gives either.
        within: an action set, or a mapping from layers' names to sets. It defaults to each
            player's own.
        layout: overrides how weights divide into units, as for `roster`.
        roles: overrides layers' roles, as for `read`.
        penalty: a convex function of one unit's vector, or a mapping from layers' names to those.
            It is added to that unit's loss in its waking rounds.
        sown_losses: the collections into which the model sows losses, as a name, a list, or a
            mapping from names to weights. Each value there is one number, or one for each example.
            They are added to every player's loss, and wake any unit that they depend on.
        in_turn: whether layers move one after another, each seeing the moves before its own.
        accumulate: the number of parts in which a round's batch is observed, to save memory. Part
            i has examples i, i + n and so on, and a random key of its own. A unit is awake if it
            woke in any part. Batch statistics and monitors learn from one part after another.
            It must divide the batch, unless that is smaller, and then each example is a part.
        track: links that keep more sums beside the ledger, such as `track_linear_regret()`.
        train_kwargs: keywords for the model in `step`.
        eval_kwargs: keywords for the model in `apply`.

    In every mapping by layer, a kind such as "embedding" or "normalisation" stands for the layers
    of that kind, and "*" for the rest. A set for all layers leaves normalisations alone.

    >>> import deepgames as dg, flax.linen as nn
    >>> game = Game(nn.Dense(1), dg.errors.squared, dg.players.ogd(0.1))
    >>> x, y = jnp.array([[1.0], [2.0]]), jnp.array([3.0, 5.0])
    >>> state = game.init(jax.random.key(0), x)
    >>> state, metrics = jax.lax.scan(lambda s, _: game.step(s, (x, y)), state, length=500)
    >>> game.apply(state, x).round(2).tolist()
    [[3.0], [5.0]]
    """

    def __init__(
        self,
        model: Any,
        error: Error,
        player: Players | Callable[[Found], Players],
        within: Sets = None,
        *,
        layout: Overrides | None = None,
        roles: Roles | None = None,
        penalty: Penalties = None,
        sown_losses: SownLosses | None = None,
        in_turn: bool = False,
        accumulate: int = 1,
        track: Sequence[optax.GradientTransformation] = (),
        train_kwargs: Mapping[str, Any] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_early(player, within, in_turn)
        require_count("accumulate", accumulate)
        self.model, self.error, self.player, self.within = model, error, player, within
        self.layout, self.penalty, self.in_turn = layout, penalty, in_turn
        self.sown_losses = None if sown_losses is None else weights_by_collection(sown_losses)
        self.train_kwargs, self.eval_kwargs = dict(train_kwargs or {}), dict(eval_kwargs or {})
        self.track, self.accumulate, self.roles = tuple(track), accumulate, roles
        self.adapter = as_model(model, self.train_kwargs, eval_kwargs, list(self.sown_losses or ()))

    @classmethod
    def from_loss(
        cls,
        loss: Callable[[Params, PyTree, Array], Array | tuple[Array, Array]],
        player: Players | Callable[[Found], Players],
        within: Sets = None,
        **options: Any,
    ) -> "Game":
        """A game on any loss. Its `init` needs `params`, and its batches may be any pytree.

        It cannot tell outputs from error, so it has every unit's regret in the losses <g, w>, but
        no `apply` and no `hindsight_regret`.

        Args:
            loss: takes the weights, a batch and a random key, and gives a scalar. Or it gives a
                pair: a mean, and the count of the tokens or examples that it is the mean of.
            player: as for `Game`.
            within: as for `Game`.
            **options: `Game`'s `layout`, `roles`, `penalty`, `in_turn`, `track` and `accumulate`.
                With the last, each array is cut along its first axis, and parts weigh as much as
                their counts. A loss with no count must be a plain mean over examples.

        >>> game = Game.from_loss(lambda w, x, key: jnp.sum((x @ w - 1) ** 2), optax.sgd(0.5))
        >>> x = jnp.ones((1, 1))
        >>> state = game.init(jax.random.key(0), x, params=jnp.zeros((1, 2)))
        >>> game.step(state, x)[0].params.tolist()
        [[1.0, 1.0]]
        """
        return cls(BareLoss(loss), lambda value, _: value, player, within, **options)

    @staticmethod
    def from_losses(
        losses: Losses,
        player: Any,
        within: Sets = None,
        in_turn: bool | Sequence[str] = False,
        *,
        steps: Mapping[str, int] | None = None,
        average: bool | Callable[[Params], PyTree] = False,
        **options: Any,
    ) -> "Teams":
        """A game between teams, each of which has its own weights and its own loss.

        A unit's gradient, sleep and regret come from its team's loss. `init` needs `params`, as
        {team: any pytree}, and a layer's name begins with its team's. `step` gives "loss" by team,
        as each team met it in its first step of the round.

        Args:
            losses: takes all the weights, a batch and a random key, and gives {team: loss}. Each
                is as for `from_loss`. Teams that take equally many steps are given the same keys.
            player: as for `Game`, or a mapping by team or layer. Each team plays its own copy, so
                a `whole` player, or one that is a function of the reading, sees one team.
            within: as for `Game`, or a mapping by team or layer.
            in_turn: whether teams move one after another, each seeing the moves before its own.
                With True they go in the order of their names. A list of names gives another order.
            steps: {team: its steps in a round}, which is 1 by default. They share the round's
                batch, and each has a new key and counts as a round in that team's regret.
            average: True to keep the mean of the weights over all rounds; or a function of the
                weights, such as their policy, to keep its mean. `game.average(state)` gives it.
            **options: `layout`, `roles`, `penalty`, `track` and `accumulate`, as for `from_loss`.
                Their mappings may name teams too.

        >>> def losses(w, batch, key):
        ...     return {"a": w["a"] * w["b"], "b": -w["a"] * w["b"]}
        >>> game = Game.from_losses(losses, optax.sgd(0.5), in_turn=True)
        >>> state = game.init(jax.random.key(0), None, params={"a": 1.0, "b": 1.0})
        >>> jax.tree.map(float, game.step(state, None)[0].params)
        {'a': 0.5, 'b': 1.25}
        """
        from deepgames.game.teams import Teams  # which is made of games like this one

        return Teams(losses, player, within, in_turn, steps, average, **options)

    def roster(self, state: GameState) -> Roster:
        """The layers and units that were read from the model when `state`'s game began."""
        return roster(state.params, layout=state)

    def action_sets(self, state: GameState) -> dict[str, ActionSet | None]:
        """The set in which each layer of `state` plays, or None if it has none."""
        balls = own_balls(state)
        return {
            n: balls.get(n) if given is None else given for n, given in sets_of(self, state).items()
        }

    def sides(self, state: GameState) -> list[tuple["Game", GameState]]:
        """Each team's own game and state, against the others as they are. One loss makes one."""
        return [(self, state)]

    def init(
        self,
        key: Array,
        x: Inputs,
        params: Params | None = None,
        *,
        collections: Variables | None = None,
    ) -> GameState:
        """The state before the first round, with each unit's weights brought inside its set.

        Args:
            key: a random key, for the first weights and for all that is drawn in later rounds.
            x: a batch of inputs, from which the model takes its shapes; for `from_loss`, a batch.
            params: pretrained weights, to use in place of fresh ones.
            collections: pretrained values of the model's other collections.
        """
        model_key, game_key = jax.random.split(key)
        fresh, variables = self.adapter.start(model_key, x)
        if fresh is None and params is None:
            raise ValueError("A loss has no weights of its own. Call init(key, batch, params=...).")
        if fresh is not None and params is not None:
            _check_pretrained(params, fresh)
        params = fresh if params is None else params
        carried = carried_collections(variables, self.sown_losses) | dict(collections or {})
        mappings = [
            rule for rule in (self.player, self.within, self.penalty) if isinstance(rule, Mapping)
        ]
        trace = _trace(self, params, carried, x, game_key, None, None)
        named = {name for rule in mappings for name in rule}
        division = divide(trace, params, self.layout, named, self.roles)
        if guessed := [f"{path}, as {why}" for path, why in division.unread if "inside" in why]:
            warnings.warn(
                f"Some weights could not be read, so they are divided into units by their names, "
                f"and their awake shares are unknown: {'; '.join(guessed[:3])}.",
                stacklevel=2,
            )
        return first_state(self, params, carried, game_key, division)

    def apply(self, state: GameState, x: Inputs) -> Outputs:
        """The network's outputs for the inputs `x`, in evaluation mode, at `state`.

        A schedule-free optimiser's units are at the weights that optax says to evaluate.
        """
        params = evaluation_weights(state, state.params, state)
        return self.adapter.evaluate(params, state.collections, x)

    def step(
        self, state: GameState, batch: Batch, mask: Array | None = None
    ) -> tuple[GameState, dict[str, PyTree[Array]]]:
        """Play one round: `observe`, and then `move`.

        Args:
            state: the game before the round.
            batch: a pair of inputs and targets.
            mask: a flag for each example. False marks padding, which counts for nothing.

        Returns:
            The next state, and metrics from before the move. "loss" is the mean error, with no
            penalty; "sown_loss" is there if the game adds any. "awake" is each layer's share of
            components awake, or NaN if that is unknown. "choices" has, for each layer, a list of
            its monitored gates' `Choice`s, whose axes are examples and monitors.
        """
        observed = self.observe(state, batch, mask)
        return self.move(state, observed), observed.metrics

    def play(self, state: GameState, batches: Batch) -> tuple[GameState, dict[str, PyTree[Array]]]:
        """Play from `state` a round for each entry on the first axis of `batches`, in a scan."""
        return jax.lax.scan(self.step, state, batches)

    def observe(
        self,
        state: GameState,
        batch: Batch,
        mask: Array | None = None,
        *,
        moves: dict[str, tuple[Moves, ...]] | None = None,
    ) -> Observation:
        """The first half of a round: find the loss, the gradients, and who is awake.

        Args:
            state: the game before the round.
            batch: a pair of inputs and targets.
            mask: a flag for each example. False marks padding, which counts for nothing.
            moves: what the gates play in place of their tangents, as `freeze` records it.

        Returns:
            An `Observation`, for `move`.

        >>> import deepgames as dg, flax.linen as nn
        >>> game = Game(nn.Dense(1, use_bias=False), dg.errors.squared, optax.sgd(0.25))
        >>> x, y = jnp.ones((1, 1)), jnp.array([3.0])
        >>> state = game.init(jax.random.key(0), x, {"kernel": jnp.ones((1, 1))})
        >>> observed = game.observe(state, (x, y))
        >>> observed.loss.item(), observed.grads["kernel"].item()
        (4.0, -4.0)
        >>> game.move(state, observed).params["kernel"].item()
        2.0
        """
        mask = None if mask is None else jnp.asarray(mask, bool)
        is_bare = isinstance(self.adapter, BareLoss)
        if is_bare and mask is not None:
            raise ValueError(f"Put the mask in the batch, for the loss to apply: {BareLoss.WHY}.")
        if self.accumulate == 1:
            found = _observe_at_once(self, state, batch, mask, moves)
        elif moves is not None:
            raise ValueError("Gates' moves are for a whole batch, so they need accumulate=1.")
        else:
            if isinstance(self.adapter, BareLoss):
                loss, key = self.adapter.loss, state.key
                require_a_mean(lambda w, b: loss(w, b, key), state.params, batch, self.accumulate)
            clean = batch if is_bare else without_padding(batch, mask)[:2]
            at_once = functools.partial(_observe_at_once, self)
            found = observe_in_parts(at_once, state, clean, mask, self.accumulate, is_bare)
        layers = self.roster(state)
        return found.replace(
            grads=with_penalties(self.penalty, layers, found.grads, state.params, found.awake)
        )

    def move(self, state: GameState, observed: Observation) -> GameState:
        """The second half of a round: the ledger takes note, and the awake units move.

        Args:
            state: the game before the round.
            observed: what `observe` gave for that state, perhaps with other `grads` or `awake`.

        Returns:
            The state after the round.
        """
        if self.in_turn:
            moved, _ = _layers_in_turn(self, state, observed)
        else:
            moved = move_at_once(links_of(self, state), state, observed)
        is_real, moved = observed.examples > 0, moved.replace(collections=observed.collections)
        after = counted(moved, observed.examples, observed.seen.shares)
        scopes = {about.scope for about in assignment_of(self, state).descriptions.values()}
        if observed.mask is None or (not state.collections and scopes == {"unit"}):
            return after
        # These would change even in a round of nothing but padding.
        return jax.tree.map(lambda new, old: jnp.where(is_real, new, old), after, state)


def _layers_in_turn(game: Game, state: GameState, observed: Observation) -> tuple[GameState, Turns]:
    def look(now: GameState, _: str) -> Observation:
        return game.observe(now, observed.batch, observed.mask, moves=observed.moves)

    return move_in_turn(links_of(game, state), look, state, observed)


def as_each_layer_saw_it(game: Game, state: GameState, batch: Batch, mask: Array | None) -> Turns:
    """The state and the observation on which each layer moves. They differ if layers take turns."""
    observed = game.observe(state, batch, mask)
    if game.in_turn:
        return _layers_in_turn(game, state, observed)[1]
    return dict.fromkeys(observed.awake, (state, observed))


def parts_of_round(
    game: Game, state: GameState, batch: Batch, mask: Array | None
) -> list[tuple[GameState, Batch, Array | None]]:
    """The passes that make up a round, each as `training_pass` would repeat it."""
    if game.accumulate == 1:
        return [(state, batch, mask)]
    at_once, clean = functools.partial(_observe_at_once, game), without_padding(batch, mask)[:2]
    return each_part(at_once, state, clean, mask, game.accumulate)


def require_game(game: object, function: str) -> None:
    if not isinstance(game, Game):
        advice = " Pass its `game` attribute, and that game's states."
        inside = advice if hasattr(game, "game") else ""
        raise ValueError(f"{function} cannot measure a {type(game).__name__}.{inside}")


def training_pass(
    game: Game, state: GameState, x: Inputs, mask: Array | None, script: Script | None = None
) -> Pass:
    """The forward pass of the round that `state` is about to play, with its random draws."""
    key = round_keys(state)[0]
    return game.adapter.train(state.params, state.collections, x, key, mask, script)


def _observe_at_once(
    game: Game,
    state: GameState,
    batch: Batch,
    mask: Array | None,
    moves: dict[str, tuple[Moves, ...]] | None = None,
) -> Observation:
    """One pass, forward and back, over a batch or a part of one. It leaves out the penalties."""
    is_bare = isinstance(game.adapter, BareLoss)
    x, y, real = (batch, None, jnp.ones(1, bool)) if is_bare else without_padding(batch, mask)
    key, script = round_keys(state)[0], script_of(moves)
    trace = _trace(game, state.params, state.collections, x, key, mask, script)

    def objective(results: PyTree, forward: Pass) -> tuple[Array, PyTree]:
        outputs, sown = results
        losses = (
            outputs[None] if is_bare else one_loss_an_example(game.error, outputs, y, len(real))
        )
        figures = {"loss": real_mean(losses, real)}
        if game.sown_losses:
            figures["sown_loss"] = sown_loss(sown, game.sown_losses, real)
        terms = list(figures.values())
        if forward.outputs is not None:  # a bare loss's count
            figures["count"] = forward.outputs
        return sum(terms[1:], terms[0]), (figures, jnp.where(real, losses, 0), forward)

    def total_error(nudges: Script) -> Array:
        return jnp.sum(game.error(training_pass(game, state, x, mask, nudges).outputs, y))

    needs = signals_of(assignment_of(game, state).descriptions.values())
    _, (figures, losses, forward), grads, seen = observe(
        trace, state.division, objective, state.params, x, needs, mask, bind_for_a_scan
    )
    taught, examples = teach_monitors(forward, losses, mask, total_error), real.sum(dtype="f")
    # Layers that are always open share their arrays, and so can share their means.
    distinct, has_examples = {id(share): share for share in seen.shares.values()}, examples > 0
    means = {at: jnp.where(has_examples, jnp.mean(share), 0) for at, share in distinct.items()}
    shares = {name: means[id(share)] for name, share in seen.shares.items()}
    return Observation(
        loss=figures["loss"],
        grads=grads,
        awake=seen.awake,
        seen=seen,
        metrics=figures | {"awake": shares, "choices": choices(forward.calls)},
        examples=examples,
        collections={name: taught[name] for name in state.collections},
        batch=batch,
        mask=mask,
        moves=moves,
    )


def _mean_and_count(result: PyTree) -> tuple[Array, Array | None]:
    """What a bare loss returned: a scalar, or a pair of one and what it is the mean of."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    mean, count = jax.tree.map(jnp.asarray, result if is_pair else (result, None))
    require_scalar(mean, has_aux=True)
    if is_pair and getattr(count, "shape", None) != ():
        raise ValueError(
            "A loss that returns a pair must give its mean, and one number: its count."
        )
    return mean, count.astype(jnp.float32) if is_pair else None


def _trace(
    game: Game,
    params: Params,
    collections: Variables,
    x: Inputs,
    key: Array,
    mask: Array | None,
    script: Script | None,
) -> Trace:
    """The forward pass. Gradients flow from its outputs and its sown losses."""
    is_bare = isinstance(game.adapter, BareLoss)

    def forward(params: Params, x: Inputs) -> tuple[PyTree, Pass]:
        outputs, calls, after = game.adapter.train(params, collections, x, key, mask, script)
        count = None
        if is_bare:
            outputs, count = _mean_and_count(outputs)
        sown = {name: after.get(name, {}) for name in game.sown_losses or ()}
        monitored = {name: made for name, made in calls.items() if made[0].decisions}
        return (outputs, sown), Pass(count, monitored, after)

    return Trace(forward, params, x, is_batch=not is_bare)
