"""Units' figures keep the digits that the page shows, and fit in its budget."""

import numpy as np
import pytest

from deepgames.lab.store.history import KeptWeights, Snapshot
from deepgames.report import packing
from deepgames.report.content import Report
from deepgames.report.rendering import write_page
from deepgames.report.run import FROM_UNITS_CSV
from deepgames.report.units import OVER_TIME, Units
from tests.report import pages


@pytest.mark.parametrize(("bits", "error"), [(packing.FINE, 1e-5), (packing.COARSE, 4e-3)])
def test_floats_keep_their_digits_and_what_is_not_finite_is_unknown(bits, error):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5, 40)) * 10 ** rng.uniform(-30, 30, (5, 40))
    values[2, :4] = 0, np.nan, np.inf, -np.inf
    expected = np.where(np.isfinite(values), values, np.nan)
    np.testing.assert_allclose(pages.unpacked(packing.pack(values, bits)), expected, rtol=error)


def test_counts_are_exact():
    counts = np.array([[0, 2**24 + 1], [2**31 - 1, 5]])
    assert pages.unpacked(packing.pack(counts, None)).tolist() == counts.tolist()


@pytest.mark.slow
def test_100_000_units_of_noise_with_every_figure_fit_in_10_mb(tmp_path):
    rng, layers = np.random.default_rng(0), {f"layer{at}": 10_000 for at in range(10)}

    def snapshot(at, keys):
        figures = {key: rng.lognormal(0, 2, 100_000).astype(np.float32) for key in keys}
        return Snapshot(at, layers, figures | {"waking_rounds": rng.integers(at, size=100_000)})

    history = [snapshot(1000 * at, OVER_TIME) for at in range(1, 50)]
    now = snapshot(49_000, [*FROM_UNITS_CSV, "gap_lower", "gap_upper"])
    kept = {n: KeptWeights(np.arange(500), rng.normal(size=(500, 100)), True) for n in layers}
    page = Report("big", "", [], units=Units(now, history, "now", weights=kept))
    path = write_page(page, tmp_path / "big.html")
    shown = pages.Page(path).data["units"]["history"]
    assert path.stat().st_size < 10e6
    assert (shown["at"][0], shown["at"][-1], shown["of"], shown["digits"]) == (1000, 49_000, 49, 2)
