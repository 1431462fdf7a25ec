"""From a config to a game."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from deepgames.game.game import Game
from deepgames.lab.build.players import build_player
from deepgames.lab.build.setup import Setup
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import (
    Choice,
    Config,
    LayerConfig,
    LayerRules,
    PenaltyConfig,
    PlayerChoice,
)
from deepgames.reading.reading import Found
from deepgames.units.convex import known_convex
from deepgames.units.layout import EVERY_OTHER_LAYER, NORMALISATION, Layout, by_layer, leaf_paths
from deepgames.units.player import Rule
from deepgames.units.population import per_unit
from deepgames.units.scopes import whole
from deepgames.units.seating import Players
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.trees import Params, Penalty


def _set(choice: Choice | None, key: str, catalogue: Catalogue, rounds: int) -> ActionSet | None:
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


def build_game(config: Config, setup: Setup, catalogue: Catalogue, rounds: int) -> Game:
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
        name: (la.player, f"{key}.player") if la.player else (config.player, "player")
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
        def player(
            choice: PlayerChoice, key: str, within: ActionSet | None, layout: Layout
        ) -> Rule:
            average = config.train.average
            return build_player(choice, key, within, layout, catalogue, rounds, average, reading)

        if not is_by_layer:
            all_layers = reading if reading and config.model else layout
            return player(config.player, "player", shared_set, all_layers)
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
    first = None if config.model or readers else players(None)
    with blame("player"):
        return Game(
            setup.adapter,
            setup.error,
            players if first is None else first,
            sets,
            layout=layout,
            roles={name: layer.role for name, layer in (config.layers or {}).items() if layer.role},
            penalty=penalties if any(penalties.values()) else None,
            sown_losses=config.sown_losses,
            in_turn=config.train.in_turn,
            accumulate=config.train.accumulate,
        )
