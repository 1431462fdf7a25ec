"""The report of a user's own training loop, from the states that it saved."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from deepgames.game.circadian import CircadianGame
from deepgames.game.game import Game
from deepgames.game.standings import guarantees, regret_figures, standings
from deepgames.game.state import GameState
from deepgames.lab.store.formatting import counted, skipping_warnings
from deepgames.lab.store.history import KeptWeights, Snapshot, choose_weights
from deepgames.lab.train.summaries import layer_figures
from deepgames.report.content import Chart, Report, Section, Series
from deepgames.report.curves import layer_sections, thinned
from deepgames.report.rendering import write_page
from deepgames.report.units import Units, layer_table
from deepgames.units.layout import Layout, layout_of, roster
from deepgames.units.ledger import Account, LedgerState, accounts
from deepgames.units.stacks import unpacked
from deepgames.units.trees import Params, Tracked, find_states


def _with_rounds(states: Any) -> Iterator[tuple[int | None, Tracked]]:
    """An optax state may itself be a tuple or a mapping, and then stands alone."""
    pairs: Iterable[tuple[Any, Tracked]]
    if isinstance(states, Mapping) and not any(isinstance(key, str) for key in states):
        pairs = ((int(key), states[key]) for key in sorted(states))
    elif (isinstance(states, Iterable) and not isinstance(states, Mapping | tuple)) or (
        type(states) is tuple and all(find_states(one, LedgerState) for one in states)
    ):
        pairs = ((None, state) for state in states)
    else:
        pairs = [(None, states)]
    for rounds, state in pairs:
        if any(account.rounds.ndim > 1 for account in accounts(state).values()):
            raise ValueError(
                "This state is a stack of several, as vmap or scan makes. Give each on its own, "
                "as jax.tree.map(lambda leaf: leaf[i], stack)."
            )
        yield int(state.rounds) if isinstance(state, GameState) else rounds, state


@jax.jit
def _regrets(found: dict[str, Account]) -> dict[str, dict[str, jax.Array]]:
    return {name: regret_figures(account) for name, account in found.items()}


def _bare_standings(state: Tracked, rounds: int | None) -> dict[str, dict[str, Any]]:
    """Those of `standings` that need no game, with NaN for what the state does not hold."""
    table = jax.device_get(_regrets(accounts(state)))
    for figures in table.values():
        unknown = np.full(len(figures["regret"]), np.nan)
        figures |= dict.fromkeys(
            ["awake_share", "bound", "bounded_regret", "zero_weights"], unknown
        )
        figures["wake_rate"] = figures["waking_rounds"] / rounds if rounds else unknown
    if isinstance(state, GameState) and rounds:
        for side in find_states(state.links, GameState) or [state]:  # each team keeps its own count
            shares = side.awake_examples.value / side.examples.value
            sizes = {layer.name: layer.units for layer in side.division.layers}
            for name, share in unpacked(shares, sizes).items():
                table[name]["awake_share"] = np.asarray(share)
                table[name]["wake_rate"] = table[name]["waking_rounds"] / int(side.rounds)
    return table


def _require_order(history: Sequence[Snapshot], has_rounds: bool) -> None:
    at, woke = 0, np.zeros(())
    for one in history:
        if one.layers != history[0].layers:
            raise ValueError("These states are not of one model: their layers differ.")
        since = one.figures["waking_rounds"] - woke
        if since.min() < 0:
            raise ValueError("These states are not of one run, in order: waking rounds fall.")
        if has_rounds and since.max() > one.at - at:
            raise ValueError(
                f"A unit woke {since.max():.0f} time(s) between rounds {at} and {one.at}. The key "
                f"of each state must be the number of rounds that it has played."
            )
        at, woke = one.at, one.figures["waking_rounds"]


def _weights(
    params: Params, layout: Layout | None, state: Tracked, now: Snapshot
) -> dict[str, KeptWeights]:
    layers = roster(params, layout=layout)
    for name, account in accounts(state).items():
        size, count = account.gradients.total.shape
        if name not in layers or (layers[name].size, layers[name].units) != (size, count):
            raise ValueError(
                f"The ledger has a layer {name!r} of {count} unit(s) with {size} weights each, and "
                f"params has none such. Give the layout that track_regret was given."
            )
    return choose_weights(layers, params, now.by_layer())


def _loss_section(losses: ArrayLike | Mapping[int, float]) -> Section:
    is_keyed = isinstance(losses, Mapping)
    values = np.asarray(list(losses.values()) if isinstance(losses, Mapping) else losses, float)
    if values.ndim != 1:
        raise ValueError(f"losses must be one number a round, but has the shape {values.shape}.")
    rounds = list(losses) if is_keyed else np.arange(1, len(values) + 1)  # type: ignore[arg-type]
    rows, left_out = thinned(pd.DataFrame({"round": rounds, "loss": values}).sort_values("round"))
    chart = Chart("Loss", "round", [Series("loss", rows["round"], rows["loss"])])
    return Section("Loss", left_out.strip(), charts=[chart])


def write_ledger_report(
    states: Iterable[Tracked] | Mapping[int, Tracked],
    path: str | Path,
    *,
    params: Params | None = None,
    layout: Layout | None = None,
    losses: ArrayLike | Mapping[int, float] | None = None,
    game: Game | CircadianGame | None = None,
) -> Path:
    """Write the HTML report on the units of your own training loop, from states that it saved.

    The page leaves out what the states do not hold, and says so.

    Args:
        states: Optax states that hold `track_regret`, or a game's states, as {rounds played:
            state}. A list or a generator, in order, does as well for a game's. For optax states it
            leaves the rounds unknown, and with them the wake rates.
        path: The file to write. It is replaced if it exists.
        params: The last weights, to show each unit's. A game's state has its own.
        layout: The one that `track_regret` was given. It divides `params` into units, and a
            reading also puts the layers in order from input to output.
        losses: The loss in each round, or {round: loss}, to draw as a curve.
        game: The game whose states these are, to show its players' bounds.

    Returns:
        The path of the page.

    >>> import deepgames as dg, jax.numpy as jnp, tempfile
    >>> tx, params = dg.track_regret(), {"w": jnp.ones(2)}
    >>> states = {1: tx.update(params, tx.init(params), params)[1]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_ledger_report(states, f"{folder}/report.html", params=params).name
    'report.html'
    """
    history, state, rounds = list[Snapshot](), None, None
    of_game = None if game is None else jax.jit(functools.partial(standings, game))
    for count, (rounds, state) in enumerate(_with_rounds(states), 1):
        if of_game and not isinstance(state, GameState):
            raise ValueError("With game=, the states must be that game's, and not optax states.")
        table = jax.device_get(of_game(state)) if of_game else _bare_standings(state, rounds)
        layout = layout_of(state, layout)
        division = getattr(layout, "division", None)
        order = division.order if division else ()
        ordered = {name: table[name] for name in (*order, *table) if name in table}
        history.append(Snapshot.of(count if rounds is None else rounds, ordered))
    if state is None:
        raise ValueError("Give at least one state.")
    has_rounds, now = rounds is not None, history[-1]
    _require_order(history, has_rounds and not isinstance(state, GameState))
    units = Units(
        now,
        history,
        f"after round {now.at:,}" if has_rounds else "in the last state",
        has_rounds,
        without_weights="To see its weights, pass params= to write_ledger_report.",
    )
    if division is not None:
        depths = {name: np.full(count, np.nan) for name, count in now.layers.items()}
        depths |= {layer.name: layer.depths for layer in division.layers if layer.name in depths}
        now.figures["depth"] = np.concatenate(list(depths.values()))
    if game is None:
        units.without_bound = "A ledger does not hold its player's bound, if there is one."
    else:
        units.bounds_on = {
            n: guarantee.kind for n, guarantee in guarantees(game, state).items() if guarantee
        }
    if params is not None or isinstance(state, GameState):
        units.weights = _weights(state.params if params is None else params, layout, state, now)
    if not has_rounds:
        units.notes.append(
            "A ledger does not count rounds, so wake rates are unknown and curves go by saved "
            "state. To add them, give the states as {rounds played: state}."
        )
    if not isinstance(state, GameState):
        units.notes.append("A ledger holds no awake shares, bounds or gaps.")
    if not order:
        units.notes.append("Layers are in the order of their names.")
    rows = [
        {"round": one.at, "layer": name} | layer_figures(figures)
        for one in history
        for name, figures in one.by_layer().items()
    ]
    sections = [
        *([] if losses is None else [_loss_section(losses)]),
        *layer_sections(
            pd.DataFrame(rows), units.bounds_on, "round" if has_rounds else "saved state"
        ),
        Section("Layers", table=layer_table(now)),
    ]
    subtitle = f"From {counted(len(history), 'saved state')} of a training loop"
    warnings = skipping_warnings(now.figures["skipped_rounds"].max())
    page = Report(Path(path).stem, subtitle, sections, warnings, units=units)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_page(page, Path(path))
