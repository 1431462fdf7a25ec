"""Each player of a race as a config, with its schedule and the numbers that are to be tuned."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from deepgames import players
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import ALL_ROUNDS, Catalogue, values_taken
from deepgames.lab.config.flat_keys import flatten
from deepgames.lab.config.loading import load_config, validated
from deepgames.lab.config.schema import Config, RaceConfig, Range, Rival
from deepgames.lab.race.search import Setting, rounded, scaled, unscaled

RATE = "player.learning_rate"
CLIP = "player.clip"
RATE_NAMES = ("learning_rate", "first_step")  # the second is regret matching's
USUAL_RATE = 0.01  # for a player that has no default
REACH = 4.0  # a rate's range, unless one is given, runs this factor each way
# These say what the players are compared on, so they must be the same for all.
_NOT_TUNED = ("seed", "data", "teams", "error", "race", "certify", "train.rounds", "train.epochs")


@dataclasses.dataclass(frozen=True)
class Entrant:
    label: str
    config: dict[str, Any]
    ranges: dict[str, Range]  # by dotted key, with the rate first
    start: Setting
    is_scheduled: bool
    notes: list[str]
    key: str  # where the user can change it

    @property
    def length_keys(self) -> list[str]:
        """The player's keys that stand for the length of the run."""
        if self.config["train"].get("steps"):  # then its length differs from team to team
            return []
        values = flatten(self.config["player"], ("player",))
        return [".".join(key) for key, value in values.items() if value == ALL_ROUNDS]

    @property
    def identity(self) -> str:
        """The same in races that differ only in their length."""
        train = self.config["train"] | {"rounds": None, "epochs": None}
        return repr((self.label, self.ranges, self.config | {"train": train}))

    def overrides(self, setting: Setting, rounds: int) -> dict[str, Any]:
        """Lengths are written as numbers, so that one compilation can serve them all."""
        changes = dict.fromkeys(["train.rounds", *self.length_keys], rounds) | setting
        if self.is_scheduled and RATE in changes:
            changes[f"{RATE}.peak_value"] = changes.pop(RATE)
        return changes


def _rate_in(config: Config, name: str, catalogue: Catalogue, rounds: int) -> float:
    """The rate that a player is given, or the peak of its schedule."""
    given = catalogue.defaults("player", config.player.name) | config.player.arguments
    rate, key = given.get(name), f"player.{name}"
    if isinstance(rate, dict):
        arguments = {k: v for k, v in rate.items() if k != "name"}
        rate = catalogue.call("schedule", rate.get("name"), arguments, key, rounds=rounds)
    elif isinstance(rate, str):
        rate = catalogue.user_functions.get(rate, rate)
    if rate is None:
        return USUAL_RATE
    with blame(key, Exception):
        peak = values_taken(rate, rounds).max(initial=0)
    if not 0 < peak < math.inf:
        raise BadInput(
            f"{key}: it must be a number above 0, or a schedule, but got {given[name]!r}."
        )
    return float(f"{peak:.6g}")


def _takes_only_a_number(name: str, catalogue: Catalogue) -> bool:
    """Some of our rules, such as AdaGrad, are defined with a fixed rate, and say so by its type."""
    rate = catalogue.parameters("player", name)["learning_rate"]
    return name in players.__all__ and rate.annotation in (float, float | None)


def _first_value(interval: Range, configured: Any) -> float:
    if type(configured) in (int, float):
        inside = min(max(configured, interval.low), interval.high)
        return rounded(interval, inside) if interval.integers else float(inside)
    return unscaled(
        interval, (scaled(interval, interval.low) + scaled(interval, interval.high)) / 2
    )


def _declared(name: str, catalogue: Catalogue, values: Mapping[str, Any]) -> dict[str, Range]:
    """A player's `search_space`, widened to hold the values that it is given."""
    ranges = {}
    for argument, ends in getattr(catalogue.find("player", name), "search_space", {}).items():
        with blame(f"player.name: the search_space of {name} for {argument}"):
            interval, given = validated(Range, ends), values.get(key := f"player.{argument}")
        if isinstance(given, dict):  # a schedule has no one value to tune
            continue
        if isinstance(given, int | float):
            wider = {"low": min(interval.low, given), "high": max(interval.high, given)}
            interval = interval.model_copy(update=wider)
        ranges[key] = interval
    return ranges


def _entrant(
    label: str,
    key: str,
    config: Config,
    given: Mapping[str, Range | None],
    rules: RaceConfig,
    catalogue: Catalogue,
    rounds: int,
) -> Entrant:
    tree, notes, player = config.as_dict(), [], config.player.name
    tree["player"] = arguments = catalogue.defaults("player", player) | tree["player"]
    takes = {*catalogue.parameters("player", player), *arguments}
    sets_its_steps = "rounds" in arguments and arguments.get("learning_rate") is None
    default: dict[str, Range | None] = {}
    for name in [name for name in RATE_NAMES if name in takes and not sets_its_steps][:1]:
        arguments[name] = rate = _rate_in(config, name, catalogue, rounds)
        default[f"player.{name}"] = Range(low=rate / REACH, high=rate * REACH)
    values = {".".join(path): value for path, value in flatten(tree).items()}
    values |= {f"player.{name}": value for name, value in arguments.items()}
    if not (sets_its_steps and player == "nprop_optimiser"):  # whose space goes with a rate
        default |= _declared(player, catalogue, values)
    is_scheduled = rules.schedule is not None and RATE in default
    is_scheduled = is_scheduled and not _takes_only_a_number(player, catalogue)
    if rules.schedule is not None and is_scheduled:
        shape = {"peak_value": values[RATE], "steps": ALL_ROUNDS, **dict(rules.schedule)}
        arguments["learning_rate"] = {"name": "warmup_decay", **shape}
        values |= {f"{RATE}.{name}": value for name, value in shape.items()}
    elif rules.schedule is not None and not sets_its_steps:
        notes.append(f"{label} cannot take a schedule, so it played without one.")
    for name in given:
        is_fixed = any(f"{name}.".startswith(f"{fixed}.") for fixed in _NOT_TUNED)
        if is_fixed or values.get(name) == ALL_ROUNDS:
            raise BadInput(f"{key}.ranges.{name}: it must be the same for all, so cannot be tuned.")
        if name == f"{RATE}.peak_value":
            raise BadInput(f"{key}.ranges.{name}: give the peak's range as that of {RATE}.")
    # The rate comes first, then what the user asked for, and then the rest of the search space.
    order = dict.fromkeys([*list(default)[:1], *given, *default])
    chosen = order | default | dict(given)
    ranges = {name: interval for name, interval in chosen.items() if interval is not None}
    if not ranges and not sets_its_steps:
        notes.append(f"{label} has no number to tune, so it had one trial. See {key}.ranges.")
    start = {name: _first_value(interval, values.get(name)) for name, interval in ranges.items()}
    return Entrant(label, tree, ranges, start, is_scheduled, notes, key)


def _is_about_the_player(key: str) -> bool:
    return key != CLIP and bool({"player", "within"} & set(key.split(".")))


def _without_own_rules(tree: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A config without what it says about how its own player moves, and the keys that said it.

    Frozen layers are part of the problem, so they stay frozen.
    """
    tree, dropped = copy.deepcopy(tree), []
    layers = {f"network.{at}.": layer for at, layer in enumerate(tree.get("network", ()))}
    layers |= {f"layers.{name}.": layer for name, layer in tree.get("layers", {}).items()}
    for prefix, layer in layers.items():
        is_frozen = layer.get("player", {}).get("name") == "still"
        for name in () if is_frozen else ("player", "within", "protagonist"):
            if layer.pop(name, None) not in (None, "unit"):
                dropped.append(prefix + name)
    if not tree.get("teams") and tree["train"].pop("in_turn"):  # teams' turns are part of the game
        dropped.append("train.in_turn")
    return tree, dropped


def _rivals_config(
    tree: dict[str, Any], label: str, rival: Rival, catalogue: Catalogue
) -> tuple[Config, list[str]]:
    """A rival has its own set, or the config's if it, or a player inside it, can take one.

    It keeps the config's clipping. Also gives the keys of the config that it ignores.
    """
    tree, dropped = _without_own_rules(tree)
    player = {"name": rival.player} if isinstance(rival.player, str) else rival.player or {}
    tree["player"] = {"name": label, "clip": tree["player"].get("clip")} | player
    with blame(f"race.rivals.{label}.player" if "name" in player else "--against"):
        takes = set(catalogue.parameters("player", tree["player"]["name"]))
    if rival.within is not None:
        tree["within"] = rival.within
    elif not takes & {"within", "player"} and tree.pop("within", None):
        dropped.append("within")
    return load_config(tree, {}, catalogue), dropped


def entrants_of(config: Config, catalogue: Catalogue, rounds: int) -> list[Entrant]:
    """The config's own player, and then its rivals."""
    rules, player = config.race or RaceConfig(), config.player.name
    if not rules.against:
        raise BadInput("--against: name one or more rivals, as in --against adamw,muon.")
    if len(set(rules.against)) < len(rules.against):
        raise BadInput("--against: a rival is named twice. Name each once.")
    timed = config.train.model_copy(update={"quick_compile": False})  # or seconds would mislead
    config = config.model_copy(update={"race": None, "train": timed})
    label = f"{player} (config)" if player in rules.against else player
    found = [_entrant(label, "race", config, rules.ranges, rules, catalogue, rounds)]
    shared = {key: value for key, value in rules.ranges.items() if not _is_about_the_player(key)}
    for label in rules.against:
        rival, key = rules.rivals.get(label, Rival()), f"race.rivals.{label}"
        try:
            theirs, dropped = _rivals_config(config.as_dict(), label, rival, catalogue)
            one = _entrant(label, key, theirs, shared | rival.ranges, rules, catalogue, rounds)
        except BadInput as fault:
            is_placed = str(fault).startswith(("--against", key))
            raise BadInput(str(fault) if is_placed else f"{key}.{fault}") from fault
        if dropped:
            one.notes.append(f"{label} ignores these keys of the config: {', '.join(dropped)}.")
        found.append(one)
    if any(name.endswith(".player") for name in _without_own_rules(config.as_dict())[1]):
        if player == "still":
            raise BadInput(
                "player: a rival takes the place of `still`, so it would train the frozen layers. "
                "Make the rule that trains the config's player, and freeze layers under their own "
                'keys, as in layers: {"*": {player: still}, "*lora*": {}}.'
            )
        found[0].notes.append(
            "Layers' own players keep their schedules, and have no default range."
        )
    for name in sorted(rules.rivals.keys() - set(rules.against)):
        found[0].notes.append(f"race.rivals.{name} was not used, as --against does not name it.")
    return found
