"""A page's charts as PDF and PNG figures, for papers. None needs pyplot or a display."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator, PercentFormatter

from deepgames.lab.store.folder import printable, writing
from deepgames.report.content import Chart, Report, Series

WIDTH = 10  # inches
LARGEST = 1e30  # matplotlib overflows on the losses of a run that diverged
STEPS = [1, 2, 5, 10]
SHAPES: dict[str, dict[str, Any]] = {
    "line": {},
    "dotted line": {"marker": "o", "ms": 4},
    "steps": {"marker": "o", "ms": 4, "drawstyle": "steps-post"},
    "stars": {"marker": "*", "ms": 12, "ls": "none"},
    "crosses": {"marker": "x", "ls": "none"},
}


def _text(text: str, width: int) -> str:
    """Wrapped, and never read as mathematics."""
    return textwrap.fill(printable(text), width).replace("$", r"\$")


def _tick(value: float, _: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M" if abs(value) >= 1e6 else f"{value / 1e3:g}k"
    return f"{value:g}"


def _log_ticks(axis: Axis, low: float, high: float) -> None:
    """At most six: at 1, 2 and 5 times the powers of ten, or else at some of those powers."""
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
    for multiples in ([1, 2, 5], [1, 3], [1]):
        ticks = np.outer(powers, multiples).ravel()
        ticks = ticks[(ticks >= low) & (ticks <= high)]
        if len(ticks) <= 6:
            break
    axis.set_major_locator(FixedLocator(ticks[:: -(-len(ticks) // 6)].tolist()))
    axis.set_minor_locator(NullLocator())


def _plot(axes: Axes, series: Series) -> None:
    x, y = np.asarray(series.x), np.clip(series.y, -LARGEST, LARGEST)
    style: dict[str, Any] = {"color": series.colour, "ls": (0, series.dash) if series.dash else "-"}
    style |= {"marker": "o", "ms": 4} if np.isfinite(y).sum() == 1 else {}
    axes.plot(x, y, label=_text(series.label, 130), **style | SHAPES[series.shape])
    if series.band is not None:
        low, high = (np.clip(edge, -LARGEST, LARGEST) for edge in series.band)
        axes.fill_between(x, low, high, color=series.colour, alpha=0.16, lw=0)


def _scale_across(axes: Axes, chart: Chart) -> None:
    x = np.concatenate([np.asarray(series.x) for series in chart.series])
    low, high = np.nanmin(x), np.nanmax(x)
    if chart.log_x and high > 5 * low:
        axes.set_xscale("log")
        _log_ticks(axes.xaxis, low / 1.2, high * 1.2)
    else:
        axes.xaxis.set_major_locator(
            MaxNLocator(5, steps=STEPS, integer=bool(np.all(x == x.round())))
        )
    axes.xaxis.set_major_formatter(_tick)


def _scale_up(axes: Axes, chart: Chart) -> None:
    values = np.concatenate([np.asarray(series.y) for series in chart.series])
    values = np.clip(values[np.isfinite(values)], -LARGEST, chart.top or LARGEST)
    is_positive = values.min() > 0
    if chart.fits_bands:
        edges = np.concatenate([[], *(edge for s in chart.series for edge in s.band or ())])
        values = np.append(
            values, edges[edges > (0 if is_positive else -LARGEST)].clip(max=LARGEST)
        )
    low, high = values.min(), values.max()
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=STEPS))
    if chart.is_share:
        axes.set_ylim(-0.02 * max(high, 0.01), 1.05 * max(high, 0.01))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    if is_positive and high > 5 * low:
        axes.set_yscale("log")
        axes.set_ylim(low / 1.3, high * 1.3)
        _log_ticks(axes.yaxis, low / 1.3, high * 1.3)
    else:
        margin = 0.08 * (high - low or abs(high) or 1)
        axes.set_ylim(low - margin, high + margin)
    axes.yaxis.set_major_formatter(_tick)


def draw(charts: Sequence[Chart]) -> Figure:
    """A panel for each chart, over one legend."""
    columns = min(len(charts), 2 if len(charts) in (4, 6) else 3 if len(charts) < 13 else 4)
    rows, figure = -(-len(charts) // columns), Figure(layout="constrained")
    keys: dict[str, Any] = {}
    for place, chart in enumerate(charts):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.tick_params(labelsize=9)
        axes.set_title(_text(chart.title, 120 // columns), fontsize=9)
        axes.set_xlabel(chart.across, fontsize=9)
        for series in chart.series:
            _plot(axes, series)
        _scale_across(axes, chart)
        _scale_up(axes, chart)
        for line in axes.lines:
            keys.setdefault(str(line.get_label()), line)
    across = int(np.clip(140 // (max(map(len, keys)) + 10), 1, 5))
    figure.legend(
        keys.values(), keys, loc="outside lower center", ncols=across, frameon=False, fontsize=8
    )
    height = rows * (3.0 if columns < 4 else 2.0) + 0.18 * -(-len(keys) // across)
    figure.set_size_inches(WIDTH, min(height, 400))
    return figure


def weights(images: np.ndarray) -> Figure:
    """A sheet with an image of each unit's weights, scaled by that unit's largest weight."""
    count, height, width, channels = images.shape
    largest = np.abs(images).max(axis=(1, 2, 3), keepdims=True)
    scaled, columns = images / np.where(largest > 0, largest, 1), min(count, 16)
    rows = -(-count // columns)
    tiles = np.pad(
        scaled, [(0, rows * columns - count), (0, 1), (0, 1), (0, 0)], constant_values=np.nan
    )
    sheet = np.block(
        [[tiles[r * columns + c].transpose(2, 0, 1) for c in range(columns)] for r in range(rows)]
    )
    size = WIDTH, WIDTH * rows * (height + 1) / (max(columns, 8) * (width + 1)) + 0.2
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot()
    if channels == 3:
        axes.imshow(
            np.nan_to_num((sheet.transpose(1, 2, 0) + 1) / 2, nan=1), interpolation="nearest"
        )
    else:
        axes.imshow(sheet[0], cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    axes.set_axis_off()
    return figure


def _save(figure: Figure, folder: Path, title: str) -> None:
    folder.mkdir(exist_ok=True)
    name = title.lower().replace(" ", "-")
    with writing(folder / f"{name}.png") as file:
        figure.savefig(file, format="png", dpi=130)
    figure.set_layout_engine("none")  # the PDF reuses the PNG's layout, which saves time
    with writing(folder / f"{name}.pdf") as file:
        figure.savefig(file, format="pdf")


def save_figures(page: Report, folder: Path) -> None:
    for section in page.sections:
        if section.charts:
            _save(draw(section.charts), folder, section.title)
    if page.units and page.units.images is not None:
        _save(weights(page.units.images), folder, "First-layer weights")
