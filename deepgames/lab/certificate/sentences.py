"""A certificate in plain sentences."""

from typing import Any

import numpy as np

SHOWN = 3
MOSTLY_DEAD = 0.5


def _figure(value: Any) -> str:
    return "unknown" if value is None else f"{value:.3g}"


def _furthest(measure: dict[str, Any], key: str) -> list[tuple[str, int, dict[str, Any]]]:
    units = [
        (value, name, unit)
        for name, layer in measure["layers"].items()
        for unit, value in enumerate(layer[key])
        if value is not None and ("solved" not in layer or layer["solved"][unit])
    ]
    return [(name, unit, measure["layers"][name]) for _, name, unit in sorted(units)[::-1][:SHOWN]]


def _bracket_lines(title: str, measure: dict[str, Any]) -> str:
    def line(who: str, row: dict[str, Any]) -> str:
        text = f"  {who}: from {_figure(row['lower'])} to {_figure(row['upper'])}"
        text += "" if row["closed"] else " (not converged)"
        if (gain := row.get("true_gain")) is not None:
            text += (
                f"; played, the true loss {'falls' if gain >= 0 else 'rises'} by {abs(gain):.3g}"
            )
        return text

    layers = measure["layers"]
    solved = [flag for layer in layers.values() for flag in layer["solved"]]
    lines = [f"{title} Solved for {sum(solved)} of {len(solved)} units."]
    for name, unit, layer in _furthest(measure, "lower"):
        row = {key: values[unit] for key, values in layer.items() if isinstance(values, list)}
        lines.append(line(f"{name} unit {unit}", row))
    together = {
        n: layer["as_one_player"] for n, layer in layers.items() if "as_one_player" in layer
    }
    return "\n".join(lines + [line(f"{name} as one player", row) for name, row in together.items()])


def health_warnings(gates: dict[str, Any], error: float | None, trivial_error: float) -> list[str]:
    """Low regret is not low loss, so these come before any figure."""
    warnings = [
        f"Warning: {len(layer['dead_units'])} of the {len(layer['values'])} units of {name} are "
        f"dead. A dead unit has no regret and no gap, so small figures here are no success."
        for name, layer in gates.items()
        if len(layer["dead_units"]) > MOSTLY_DEAD * len(layer["values"])
    ]
    if error is None or not np.isfinite(error) or error >= 0.95 * trivial_error:
        warnings.append(
            "Warning: the network has collapsed or not learned: on its training data it does "
            "about as well as a constant prediction, or worse. Equilibrium is then no success."
        )
    return warnings


def sentences(certificate: dict[str, Any]) -> list[str]:
    found, gates = certificate["measures"], certificate["measures"]["gates"]
    dead = sum(len(layer["dead_units"]) for layer in gates.values())
    shares = np.concatenate([layer["values"] for layer in gates.values()])
    error = certificate["train_error"]
    said = [
        *certificate["warnings"],
        f"After {certificate['at_round']:,} rounds the training loss is "
        f"{_figure(certificate['train_loss'])}{'' if error is None else f' (error {error:.2%})'}. "
        f"{shares.mean():.0%} of components are awake, and {dead} of {len(shares)} units are dead.",
    ]
    epsilon = found["equilibrium"]
    for name, unit, _ in _furthest(found["external_regret"], "values")[:1]:
        said.append(
            f"The play is a coarse correlated equilibrium to within "
            f"ε = {_figure(epsilon['coarse'])}, the exact PS-Grad regret per waking round of "
            f"{name} unit {unit} against fixed weights."
        )
    if epsilon["linear"] is not None:
        said[-1] += f" Against linear maps too, ε = {_figure(epsilon['linear'])}."
    said.append(
        _bracket_lines(
            "PS-Pred regret per waking round, against the best fixed weights in hindsight.",
            found["hindsight_regret"],
        )
    )
    for name, unit, layer in _furthest(found["kkt_gap"], "values")[:1]:
        said.append(
            f"With the zannis frozen, no unit alone can lower the training loss by more than "
            f"{_figure(layer['values'][unit])}, the exact KKT gap of {name} unit {unit}."
        )
    for name, monitored in found.get("monitor_regret", {}).get("layers", {}).items():
        regrets = [regret for gate in monitored for regret in gate["regret"]]
        largest = _figure(None if None in regrets else max(regrets))
        said.append(
            f"Against the hard-wired rule, constant arms and any policies given, the largest "
            f"regret among {len(regrets)} of the monitors of {name} is {largest} an example."
        )
    title = "Furthest from equilibrium, by what a best response gains in PS-Pred loss (Nash gap)."
    return [*said, _bracket_lines(title, found["nash_gap"])]
