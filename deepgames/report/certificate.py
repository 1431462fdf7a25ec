"""What the page takes from a run's certificate."""

from typing import Any

import numpy as np

from deepgames.lab.certificate.headline import qualifiers
from deepgames.lab.store.formatting import bracket, number
from deepgames.report.content import Headline

Certificate = dict[str, Any]
SAVINGS = {
    "could_have_saved": ("The best single unit could have saved, a round", "online_loss", "online"),
    "could_save_now": ("The best single unit could save now", "train_loss", "training"),
}


def savings(certificate: Certificate) -> list[Headline]:
    found, figures = [], certificate.get("headline") or {}
    for key, (label, loss, kind) in SAVINGS.items():
        if key in figures:
            value = bracket(figures.get(f"{key}_at_least"), figures[key])
            terms = qualifiers(figures, key)
            terms += ["with gates held fixed", f"{kind} loss is {number(figures.get(loss))}"]
            found.append(Headline(label, value, "; ".join(terms)))
    return found


def gaps(certificate: Certificate, layers: dict[str, int]) -> dict[str, np.ndarray]:
    """Each unit's Nash gap. One that was not solved has no lower end."""
    measured = (certificate.get("measures", {}).get("nash_gap") or {}).get("layers", {})

    def by_unit(key: str) -> np.ndarray:
        parts = []
        for name, count in layers.items():
            values = np.array((measured.get(name) or {}).get(key), float)  # null becomes NaN
            parts.append(values if values.shape == (count,) else np.full(count, np.nan))
        return np.concatenate(parts)

    lower = np.where(by_unit("solved") == 1, by_unit("lower"), np.nan)
    return {"gap_lower": lower, "gap_upper": by_unit("upper")}
