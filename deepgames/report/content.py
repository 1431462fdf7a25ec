"""What a report says and plots. The page and the PDF figures are both drawn from this."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deepgames.lab.store.formatting import Table
from deepgames.report.units import Units

BLUE, ORANGE, GREEN, RED, BLACK = "#1f6fb4", "#e07b12", "#2a9246", "#cf3434", "#222222"
COLOURS = (
    BLUE,
    ORANGE,
    GREEN,
    RED,
    "#8a5fc0",
    "#8c564b",
    "#d660b4",
    "#707070",
    "#a5a614",
    "#14a8b8",
)
DASHES = ((), (6, 3), (1.5, 2.5))  # lengths of line and gap
Shape = Literal["line", "dotted line", "steps", "bars", "stretches", "points", "stars", "crosses"]


def style_of(index: int) -> dict[str, Any]:
    """Colours in turn, and then again with dashes."""
    turn, colour = divmod(index, len(COLOURS))
    return {"colour": COLOURS[colour], "dash": DASHES[turn % len(DASHES)]}


@dataclasses.dataclass
class Series:
    """Series of one label share an entry in their section's legend."""

    label: str
    x: ArrayLike
    y: ArrayLike
    colour: str = BLUE
    dash: tuple[float, ...] = ()
    band: tuple[ArrayLike, ArrayLike] | None = None
    shape: Shape = "line"

    def __post_init__(self) -> None:
        self.x, self.y = _finite(self.x), _finite(self.y)
        if self.band is not None:
            self.band = _finite(self.band[0]), _finite(self.band[1])


def _finite(values: ArrayLike) -> np.ndarray:
    floats = np.asarray(values, float)
    return np.where(np.isfinite(floats), floats, np.nan)


@dataclasses.dataclass
class Chart:
    """A series with nothing to draw is dropped."""

    title: str
    across: str
    series: list[Series]
    is_share: bool = False
    log_x: bool = False
    fits_bands: bool = False  # otherwise the lines alone set the scale
    top: float | None = None  # values above this are off the scale
    up: str = ""  # the vertical axis's name, where the title does not give it
    log_y: bool | None = None  # by default, if the lines are positive and span widely
    is_square: bool = False  # for points in a plane, which a wide chart would stretch

    def __post_init__(self) -> None:
        self.series = [one for one in self.series if np.isfinite(one.y).any()]
        for one in self.series:
            if self.is_share and one.band is not None:  # no share lies outside, so none is lost
                one.band = np.clip(one.band[0], 0, 1), np.clip(one.band[1], 0, 1)


@dataclasses.dataclass
class Section:
    """A chart with nothing to draw is dropped."""

    title: str
    text: str = ""
    lines: Sequence[str] = ()
    table: Table | None = None
    charts: Sequence[Chart] = ()
    code: str = ""

    def __post_init__(self) -> None:
        self.charts = [chart for chart in self.charts if chart.series]

    @property
    def is_empty(self) -> bool:
        return not (self.lines or self.table or self.charts or self.code)


class Headline(NamedTuple):
    label: str
    value: str
    note: str = ""


@dataclasses.dataclass
class Report:
    """A section with nothing to show is dropped."""

    title: str
    subtitle: str
    sections: list[Section]
    warnings: Sequence[str] = ()
    verdict: str = ""
    savings: Sequence[Headline] = ()
    headline: Sequence[Headline] = ()
    units: Units | None = None
    data: str = ""  # the name of what was trained on

    def __post_init__(self) -> None:
        self.sections = [section for section in self.sections if not section.is_empty]
