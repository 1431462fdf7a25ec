"""From a config's choice of player to an optax transformation."""

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.plugins import GIVEN
from deepgames.lab.config.schema import PlayerChoice
from deepgames.players import combinators
from deepgames.reading.reading import Found
from deepgames.units.fitness import require_fit
from deepgames.units.layout import Layout
from deepgames.units.player import Player, Rule, describe_early, require_transformation
from deepgames.units.population import per_unit
from deepgames.units.scopes import whole
from deepgames.units.sets import ActionSet, same_set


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
    choice: PlayerChoice,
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


def player_label(choice: PlayerChoice) -> str:
    """Sleeping Adam is not Adam, so results say which one ran."""
    if choice.whole:
        return f"plain {choice.name}"
    if choice.name == f"{GIVEN}.player":
        return "the player given"
    return f"sleeping {choice.name}" if choice.name.startswith("optax.") else choice.name
