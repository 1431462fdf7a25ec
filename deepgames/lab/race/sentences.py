"""What a race's table shows, and what it does not, in words."""

from collections.abc import Mapping, Sequence

import pandas as pd

from deepgames.lab.config.schema import RaceConfig
from deepgames.lab.race.scoring import edges
from deepgames.lab.race.stages import Outcome
from deepgames.lab.race.tables import differs, speed_up
from deepgames.lab.store.formatting import Row, counted, with_interval
from deepgames.lab.store.results import Criterion


def method(rules: RaceConfig, rounds: int | None, by: Criterion) -> str:
    """The races of a series need not have the same `rounds`."""
    length = "" if rounds is None else f" of {counted(rounds, 'round')}"
    schedule = "rates were constant."
    if rules.schedule is not None:
        schedule = (
            f"rates rose over the first {rules.schedule.warmup:.0%} of the rounds, and fell over "
            f"the last {rules.schedule.decay:.0%}, in place of any schedule in the config."
        )
    return (
        f"Each player had {counted(rules.trials, 'trial')}{length}, or one if it had nothing to "
        f"tune. Unless a rule sets its own steps, {schedule} The trial with the {by.best} "
        f"validation {by.name} was run again on {counted(rules.seeds, 'fresh seed')}. "
        f"Figures are means over those seeds, "
        f"with 95% intervals. A difference is from the first player, seed by seed. The target is "
        f"the first rival's final validation {by.name}. A speed-up is a rival's rounds or seconds "
        f"over the first player's, to the {by.name} at which that rival ends. Seconds are of "
        f"training alone, with regret tracked, in runs that took turns."
    )


def _comparison(home: Row, rival: Row) -> str:
    names = f"{home['player']} and {rival['player']}"
    by = Criterion.of(rival)
    mean, spread = rival[f"{by.column}_difference"], rival[f"{by.column}_difference_ci"]
    if pd.isna(mean):
        return f"{names} cannot be compared, as there is no result for every seed."
    if pd.isna(spread):
        return f"One seed cannot show whether {names} differ. Use --seeds 3 or more."
    if not differs(rival):
        return (
            f"No difference can be seen between {names}: their validation {by.name} differs by "
            f"{with_interval(abs(mean), spread)}."
        )
    winner, loser = (home, rival) if by.sign * mean > 0 else (rival, home)
    on_test, doubt = (rival[f"test_{by.name}_difference{end}"] for end in ("", "_ci"))
    is_unconfirmed = not pd.isna(doubt) and not (abs(on_test) > doubt and on_test * mean > 0)
    caveat = f" The test {by.name} does not confirm that." if is_unconfirmed else ""
    return (
        f"{winner['player']} beats {loser['player']}: its validation {by.name} is {by.better} by "
        f"{with_interval(abs(mean), spread)}.{caveat}"
    )


def _speed_up(home: Row, rival: Row) -> str:
    """Nothing is said of speed unless the losses differ."""
    by_rounds, by_seconds = (speed_up(rival, clock) for clock in ("rounds", "seconds"))
    if not differs(rival) or by_rounds is None:
        return ""
    timed = f", and by seconds {by_seconds}" if by_seconds else ""
    goal = f"{rival['player']}'s final {Criterion.of(rival).name}"
    return f" To {goal}, {home['player']}'s speed-up by rounds is {by_rounds}{timed}."


def findings(results: pd.DataFrame) -> list[str]:
    home, *rivals = results.to_dict("records")
    return [_comparison(home, rival) + _speed_up(home, rival) for rival in rivals]


def _edges(outcome: Outcome) -> list[str]:
    words = {(1,): "higher", (-1,): "lower", (1, -1): "other"}
    untried = ", ".join(
        f"no {words[tuple(sides)]} {key.removeprefix('player.')}"
        for key, sides in edges(outcome).items()
    )
    fault = f"{outcome.entrant.label}'s best setting is at the edge of those tried"
    return [f"{fault}, which had {untried}."] if untried else []


def cautions(outcomes: Sequence[Outcome], results: pd.DataFrame, trials: int) -> list[str]:
    said = []
    if any(outcome.finals and not outcome.timed for outcome in outcomes):
        said.append(
            "No seconds are given, as these winners never took turns in one sitting. To time "
            "them, resume the race with more race.seeds."
        )
    for outcome, row in zip(outcomes, results.to_dict("records"), strict=True):
        name = row["player"]
        said += _edges(outcome)
        if outcome.entrant.ranges and row["trials"] < trials:
            said.append(f"{name} had {counted(row['trials'], 'trial')}, as no other was allowed.")
        if row["diverged_trials"]:
            said.append(f"{row['diverged_trials']} of {name}'s {row['trials']} trials diverged.")
        if row["diverged_seeds"]:
            said.append(
                f"{name} diverged on {row['diverged_seeds']} of {row['seeds']} fresh seeds."
            )
        said += outcome.entrant.notes
        if (kind := outcome.trials[0]["player"]).startswith("sleeping "):
            said.append(f"{name} is {kind}: each unit has its own copy. `whole: true` is plain.")
        for run in outcome.finals.get(row["rounds"], {}).values():
            said += [f"{name}: {warning}" for warning in run["warnings"]]
    if results["at_edge"].any():
        said.append("A better setting may lie beyond an edge. To look, raise race.trials.")
    return list(dict.fromkeys(said))


def of_a_series(
    over: Sequence[Mapping[str, object]], each: Sequence[pd.DataFrame], rules: RaceConfig
) -> dict[str, str | list[str]]:
    """What the races of a series said, each under its setting. What all said stands once."""
    names = [", ".join(f"{key}={value}" for key, value in setting.items()) for setting in over]

    def gathered(kind: str) -> list[str]:
        lists = [results.attrs[kind] for results in each]
        common = [text for text in lists[0] if all(text in other for other in lists)]
        pairs = zip(names, lists, strict=True)
        return common + [
            f"With {n}: {text}" for n, said in pairs for text in said if text not in common
        ]

    by = Criterion.of(dict(each[0].iloc[0]))
    return {
        "method": f"The race was held for each {' and '.join(over[0])}. {method(rules, None, by)}",
        "findings": gathered("findings"),
        "cautions": gathered("cautions"),
    }
