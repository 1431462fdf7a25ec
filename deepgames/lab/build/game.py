"""From a config to its players, and to a game."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from deepgames.game.game import Game
from deepgames.game.state import GameState
from deepgames.game.teams import for_team
from deepgames.lab.build.setup import Setup
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.plugins import GIVEN
from deepgames.lab.config.schema import (
    Call,
    Config,
    LayerConfig,
    LayerRules,
    PenaltyConfig,
    PlayerCall,
)
from deepgames.players import combinators
from deepgames.reading.reading import Found
from deepgames.units.assignment import Players
from deepgames.units.checks import known_convex, unknown
from deepgames.units.fitness import require_fit
from deepgames.units.layout import EVERY_OTHER_LAYER, NORMALISATION, Layout, by_layer, leaf_paths
from deepgames.units.player import Player, Rule, describe_early, require_transformation
from deepgames.units.population import per_unit
from deepgames.units.scopes import whole
from deepgames.units.sets import ActionSet, require_set, same_set
from deepgames.units.trees import Params, Penalty


def _require_as_format_1_played_it(
    tx: Rule, is_whole: bool, within: ActionSet | None, layout: Layout, key: str
) -> None:
    """Release 0.1 played some players as other rules than they are, and today's would differ."""
    about, fault = describe_early(tx), None
    is_chain = not is_whole and not isinstance(tx, Player)
    if isinstance(tx, Player) and about.scope == "layer" and layout:
        fault = "it ignored `protagonist: layer`."
    elif is_chain and about.scope in ("layer", "whole"):
        fault = "optax.chain hid its scope, so each unit played it alone."
    elif is_chain and about.within is not None and not (within and same_set(about.within, within)):
        fault = "optax.chain hid its action set."
    elif not is_whole:
        try:
            require_fit(tx)
        except ValueError as refusal:
            fault = f"it was given to each unit. {refusal}"
    if fault:
        raise BadInput(
            f"{key}: release 0.1 played this run's player wrongly: {fault} So the run cannot be "
            f"resumed or certified. It still opens to report, predict, export and start from."
        )


def build_player(
    choice: PlayerCall,
    key: str,
    within: ActionSet | None,
    layout: Layout,
    catalogue: Catalogue,
    rounds: int,
    average: bool,
    reading: Found | None,
) -> Rule:
    """`layout` is that of the weights which the player will be given."""
    offers = {"reading": reading}
    tx = catalogue.call(
        "player", choice.name, choice.arguments, key, rounds=rounds, within=within, offers=offers
    )
    with blame(key):
        require_transformation(tx)
        if catalogue.first_format == 1:
            _require_as_format_1_played_it(tx, choice.whole, within, layout, key)
        scope = describe_early(tx).scope
        if choice.whole and choice.name.isidentifier() and scope in (None, "unit"):
            raise BadInput(f"{key}.whole: {choice.name} is a rule for one unit. Set it to false.")
        require_fit(tx, "whole" if choice.whole else scope)
        before = [] if choice.clip is None else [combinators.clip(choice.clip)]
        after = [combinators.average()] if average else []
        if scope == "layer" and (choice.whole or before or after):
            # Clipping and averaging are then over all the layers, as they are for a whole player.
            tx = per_unit(tx, layout=layout)
        tx = combinators.chain(*before, tx, *after)
        return whole(tx) if choice.whole else tx


def player_label(choice: PlayerCall) -> str:
    """Sleeping Adam is not Adam, so results say which one ran."""
    if choice.whole:
        return f"plain {choice.name}"
    if choice.name == f"{GIVEN}.player":
        return "the player given"
    return f"sleeping {choice.name}" if choice.name.startswith("optax.") else choice.name


def _set(choice: Call | None, key: str, catalogue: Catalogue, rounds: int) -> ActionSet | None:
    if choice is None:
        return None
    within = catalogue.call("set", choice.name, choice.arguments, key, rounds=rounds)
    with blame(key):
        require_set(within)
    return within


def _penalty(penalty: PenaltyConfig | None) -> Penalty | None:
    if penalty is None:
        return None
    # sign(w) w is |w| with the subgradient 0 at 0, where jnp.abs has 1.
    return known_convex(lambda w: jnp.sum(penalty.l1 * jnp.sign(w) * w + penalty.l2 * w * w))


def rules_by_layer(config: Config) -> dict[str, tuple[str, LayerConfig | LayerRules]]:
    """What the config says of each layer, or of each kind and of the rest, and under which key."""
    if config.network:
        numbered = enumerate(config.network)
        return {str(la.name): (f"network.{i}", la) for i, la in numbered if la.has_units}
    rules = {EVERY_OTHER_LAYER: LayerRules()} | (config.layers or {})
    return {name: (f"layers.{name}", layer) for name, layer in rules.items()}


def _partitioned(reading: Found, parts: Mapping[str, str], rules: Mapping[str, Rule]) -> Rule:
    """One player for the whole model, which gives each layer to the rule of its part."""
    owners = by_layer(parts, reading.roster, "layers")
    labels = {leaf.path: owners[n] for n, layer in reading.roster.items() for leaf in layer.leaves}

    def labelled(tree: Params) -> PyTree[str]:
        return jax.tree.unflatten(jax.tree.structure(tree), map(labels.get, leaf_paths(tree)))

    on_trees = {part: per_unit(rules[part], layout=reading) for part in set(labels.values())}
    return whole(optax.partition(on_trees, labelled))


def _rules(config: Config, player_key: str, catalogue: Catalogue, rounds: int) -> dict[str, Any]:
    """A game's arguments that go by layer. `player_key` is where `config.player` was written."""
    layers, shared_set = rules_by_layer(config), _set(config.within, "within", catalogue, rounds)
    sets = {
        name: _set(layer.within, f"{key}.within", catalogue, rounds) or shared_set
        for name, (key, layer) in layers.items()
    }
    if NORMALISATION in sets and not layers[NORMALISATION][1].within:
        sets[NORMALISATION] = None  # a set for all layers is not meant for them
    layout = {str(la.name): () for la in config.layers_in_yaml if la.protagonist == "layer"}
    is_by_layer = config.train.in_turn or any(la.player or la.within for _, la in layers.values())

    chosen = {
        name: (la.player, f"{key}.player") if la.player else (config.player, player_key)
        for name, (key, la) in layers.items()
    }
    readers = {
        key: choice.name
        for choice, key in chosen.values()
        if "reading" in catalogue.parameters("player", choice.name, key)
    }
    if readers and config.train.in_turn:
        raise BadInput(
            f"train.in_turn: {min(readers.values())} moves all its layers at once. Unset the key."
        )

    def players(reading: Found | None) -> Players:
        def player(choice: PlayerCall, key: str, within: ActionSet | None, layout: Layout) -> Rule:
            average = config.train.average
            return build_player(choice, key, within, layout, catalogue, rounds, average, reading)

        if not is_by_layer:
            all_layers = reading if reading and not config.network else layout
            return player(config.player, player_key, shared_set, all_layers)
        rules = {
            name: player(choice, key, sets[name], {"*": ()} if name in layout else {})
            for name, (choice, key) in chosen.items()
        }
        if not readers or reading is None:
            return rules
        # A player that reads the model is one for all the layers that it is given.
        parts = {name: key if key in readers else name for name, (_, key) in chosen.items()}
        return _partitioned(reading, parts, {parts[name]: rule for name, rule in rules.items()})

    penalties = {name: _penalty(la.penalty or config.penalty) for name, (_, la) in layers.items()}
    return {
        "player": players(None) if config.network and not readers else players,
        "within": sets,
        "layout": layout,
        "roles": {name: layer.role for name, layer in (config.layers or {}).items() if layer.role},
        "penalty": penalties if any(penalties.values()) else None,
    }


def _team_configs(config: Config, teams: Collection[str]) -> dict[str, tuple[Config, str]]:
    """For each team, the config as if it were the only model, and the key of its player."""
    found, layers = {}, config.layers or {}
    for team in teams:
        with blame("layers"):
            keys = for_team({key: key for key in layers}, team, teams, "a key")
        keys = keys if isinstance(keys, dict) else {EVERY_OTHER_LAYER: keys}
        for_all = layers.get(key := keys.pop(EVERY_OTHER_LAYER, None), LayerRules())
        update = {name: value for name, value in for_all if value and name != "role"} | {
            "layers": {name: layers[name] for name in keys}
            | {EVERY_OTHER_LAYER: LayerRules(role=for_all.role)},
            # The game of all the teams does these, and no one team's.
            "train": config.train.model_copy(update={"in_turn": False, "average": False}),
        }
        player_key = f"layers.{key}.player" if for_all.player else "player"
        found[team] = config.model_copy(update=update), player_key
    return found


def player_labels(config: Config, game: Game, state: GameState) -> dict[str, str]:
    """Each layer's player in words, from input to output."""
    configs = (
        [c for c, _ in _team_configs(config, state.params).values()] if config.teams else [config]
    )
    labels = dict[str, str]()
    for one, (_, side) in zip(configs, game.sides(state), strict=True):
        rules = {name: layer for name, (_, layer) in rules_by_layer(one).items()}
        rules = rules if one.network else by_layer(rules, game.roster(side), "layers")
        labels |= {name: player_label(layer.player or one.player) for name, layer in rules.items()}
    return labels if config.network else {name: labels[name] for name in state.division.order}


def build_game(config: Config, setup: Setup, catalogue: Catalogue, rounds: int) -> Game:
    train = config.train
    shared: dict[str, Any] = {"in_turn": train.in_turn, "accumulate": train.accumulate}
    if setup.teams is None:
        rules = _rules(config, "player", catalogue, rounds)
        with blame("player"):
            return Game(
                setup.adapter, setup.error, **rules, **shared, sown_losses=config.sown_losses
            )
    with blame("teams", Exception):
        teams, steps = (
            list(jax.eval_shape(setup.teams.start, jax.random.key(0))[0]),
            train.steps or {},
        )
    if strangers := [team for team in steps if team not in teams]:
        raise BadInput(f"train.steps: {unknown('team', strangers[0], teams)}")
    by_team = collections.defaultdict[str, Any](dict)
    for team, (its_config, key) in _team_configs(config, teams).items():
        for name, rule in _rules(its_config, key, catalogue, rounds * steps.get(team, 1)).items():
            by_team[name][team] = rule
    average = train.average and setup.teams.functions.policy
    return Game.from_losses(setup.teams.losses, **by_team, **shared, steps=steps, average=average)
