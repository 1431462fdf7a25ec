"""What a race's table shows, and what it does not, in words."""

from collections.abc import Sequence

import pandas as pd

from deepgames.lab.config.schema import RaceConfig
from deepgames.lab.race.scoring import edges
from deepgames.lab.race.stages import Outcome
from deepgames.lab.store.formatting import Row, counted, with_interval


def method(rules: RaceConfig, rounds: int) -> str:
    schedule = "Rates were constant."
    if rules.schedule is not None:
        schedule = (
            f"Rates rose over the first {rules.schedule.warmup:.0%} of the rounds, and fell over "
            f"the last {rules.schedule.decay:.0%}, in place of any schedule in the config."
        )
    return (
        f"Each player had {counted(rules.trials, 'trial')} of {counted(rounds, 'round')}. The one "
        f"with the lowest validation loss was run again on {counted(rules.seeds, 'fresh seed')}. "
        f"{schedule} Figures are means over those seeds, with 95% intervals. A difference is from "
        f"the first row, seed by seed. Seconds are of training alone, with regret tracked."
    )


def _comparison(home: Row, rival: Row) -> str:
    names = f"{home['player']} and {rival['player']}"
    mean, spread = rival["validation_loss_difference"], rival["validation_loss_difference_ci"]
    if pd.isna(mean):
        return f"{names} cannot be compared, as there is no result for every seed."
    if pd.isna(spread):
        return f"One seed cannot show whether {names} differ. Use --seeds 3 or more."
    if abs(mean) <= spread:
        return (
            f"No difference can be seen between {names}: their validation losses differ by "
            f"{with_interval(abs(mean), spread)}."
        )
    lower, higher = (home, rival) if mean > 0 else (rival, home)
    on_test, doubt = rival["test_loss_difference"], rival["test_loss_difference_ci"]
    is_unconfirmed = not pd.isna(doubt) and not (abs(on_test) > doubt and on_test * mean > 0)
    caveat = " The test loss does not confirm that." if is_unconfirmed else ""
    return (
        f"{lower['player']} beats {higher['player']}: its validation loss is lower by "
        f"{with_interval(abs(mean), spread)}.{caveat}"
    )


def _pace(row: Row, first: Row) -> str:
    name, rounds = row["player"], row["rounds_to_target"]
    if pd.isna(rounds):
        return f"{name} does not reach it."
    text = f"{name} reaches it in {rounds:,.0f} rounds"
    if row["may_need_fewer"]:
        text += " or fewer"
    by_rounds, by_seconds = (first[k] / row[k] for k in ("rounds_to_target", "seconds_to_target"))
    return (
        f"{text}, which is {by_rounds:.2f} times {first['player']}'s speed by rounds, and "
        f"{by_seconds:.2f} times by seconds."
    )


def _speed_up(home: Row, rival: Row) -> str:
    goal = f"the validation loss at which {rival['player']} ends"
    if pd.isna(rival["speed_up_by_rounds"]):
        return f"{home['player']} does not reach {goal}."
    return (
        f"To {goal}, {home['player']} is {'at least ' if rival['speed_up_may_be_more'] else ''}"
        f"{rival['speed_up_by_rounds']:.2f} times as fast by rounds, and "
        f"{rival['speed_up_by_seconds']:.2f} times by seconds."
    )


def findings(results: pd.DataFrame) -> list[str]:
    home, first, *others = results.to_dict("records")
    said = [_comparison(home, rival) for rival in (first, *others)]
    if pd.isna(first["target"]):
        said.append(f"There is no target, as {first['player']} has no result for every seed.")
    else:
        target = f"The target is the validation loss at which {first['player']} ends, "
        paces = [_pace(row, first) for row in (home, *others)]
        said.append(" ".join([f"{target}{first['target']:.4g}.", *paces]))
    said += [_speed_up(home, rival) for rival in others if not pd.isna(rival["validation_loss"])]
    if any("by rounds" in text for text in said):
        said.append("Speeds are estimates, with no interval.")
    return said


def cautions(outcomes: Sequence[Outcome], results: pd.DataFrame) -> list[str]:
    said = []
    for outcome, row in zip(outcomes, results.to_dict("records"), strict=True):
        name, best = row["player"], outcome.settings[outcome.best or 0]
        for key, sides in edges(outcome).items():
            untried = " or ".join({1: "higher", -1: "lower"}[side] for side in sides)
            said.append(
                f"{name}'s best {key}, {best[key]:.3g}, is at the edge: no {untried} value was "
                f"tried. If one is possible, raise --trials, or set {outcome.entrant.key}.ranges."
            )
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
    return list(dict.fromkeys(said))
