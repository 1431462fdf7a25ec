"""Each chart as a Vega specification, from which both the page and the figures are drawn.

A specification holds its series as plain data, and Vega works out the scales from those. So the
page can hide a series, or put in another unit's, with no second description of the chart.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deepgames.lab.store.folder import printable
from deepgames.report.content import Chart, Series

Spec = dict[str, Any]
LOG_SPAN = 5  # positive values that span more than this factor go on a logarithmic scale
LARGEST = 1e100  # a scale overflows on the losses of a run that diverged in float64
STAR = "M0-1L.24-.32L.95-.31L.38.12L.59.81L0 .4L-.59.81L-.38.12L-.95-.31L-.24-.32Z"
SHAPES: dict[str, Spec] = {
    "line": {"curve": "linear"},
    "dotted line": {"curve": "linear", "symbol": "circle"},
    "steps": {"curve": "step-after", "symbol": "circle"},
    "bars": {"curve": "step", "isFilled": True},
    "stretches": {"curve": "step-before", "isFilled": True},
    "points": {"symbol": "circle", "size": 14, "opacity": 0.6},
    "stars": {"symbol": STAR, "size": 260},
    "crosses": {"symbol": "cross", "size": 90, "angle": 45},
}
SOFT = "#566170"
CONFIG = {
    "axis": {"domain": False, "ticks": False, "grid": True, "gridColor": "#e9edf1"}
    | {"labelColor": SOFT, "labelFontSize": 11, "labelPadding": 5, "labelOverlap": "greedy"}
    | {"labelSeparation": 4, "titleColor": SOFT, "titleFontSize": 11, "titleFontWeight": "normal"},
}
TICK = """format(datum.value, inrange(abs(datum.value), [1e4, 1e9]) ? '~s'
    : inrange(abs(datum.value), [1e-99, 9e-5]) ? '~e' : '~g')"""


def _numbers(values: ArrayLike) -> list[float | None]:
    """Short, and with null for what is unknown."""
    floats = np.clip(values, -LARGEST, LARGEST).tolist()
    return [None if np.isnan(v) else v if v.is_integer() else float(f"{v:.6g}") for v in floats]


def _series(index: int, series: Series) -> Spec:
    low, high = series.band or ([], [])
    arrays: dict[str, ArrayLike] = {"x": series.x, "y": series.y, "low": low, "high": high}
    return {
        "index": index,
        "label": printable(series.label),
        "colour": series.colour,
        "dash": list(series.dash),
        "shape": series.shape,
        **SHAPES[series.shape],
        **{key: _numbers(values) for key, values in arrays.items()},
    }


def _spans_widely(values: np.ndarray) -> bool:
    known = values[np.isfinite(values)]
    return bool(len(known) and known.min() > 0 and known.max() / LOG_SPAN > known.min())


def _axis(scale: str, title: str, is_log: bool, pixels: int) -> Spec:
    side, length = ("bottom", "width") if scale == "x" else ("left", "height")
    label = TICK
    if is_log:  # the wider the span, the fewer leading digits get a label
        title = f"{title} (log scale)" if title else "log scale"
        span = f"domain('{scale}')[1] / domain('{scale}')[0]"
        digits = f"{span} < 6 ? '123456789' : {span} < 300 ? '125' : '1'"
        label = f"indexof({digits}, format(datum.value, '.0e')[0]) < 0 ? '' : {TICK}"
    return {
        "scale": scale,
        "orient": side,
        "title": printable(title),
        "tickCount": {"signal": f"max(round({length} / {pixels}), 4)"},
        "encode": {"labels": {"update": {"text": {"signal": label}}}},
    }


def _mark(kind: str, source: str, **channels: object) -> Spec:
    """Each channel is an expression of a `datum`, which is one point with its series' style."""
    channels = {"x": "scale('x', datum.x)", "y": "scale('y', datum.y)"} | channels
    channels["opacity"] = "(datum.opacity || 1) * (datum.isDim ? 0.12 : 1)"
    update = {name: {"signal": str(expression)} for name, expression in channels.items()}
    mark = {"type": kind, "from": {"data": source}, "encode": {"update": update}}
    if kind == "symbol":
        return mark
    facet = {"name": "one", "data": source, "groupby": "index"}
    return {"type": "group", "from": {"facet": facet}, "marks": [mark | {"from": {"data": "one"}}]}


def _marks() -> list[Spec]:
    def edge(value: str) -> str:
        return f"scale('y', clamp({value}, domain('y')[0], domain('y')[1]))"

    curve = {"interpolate": "datum.curve", "defined": "isValid(datum.y)"}
    fill = {"fill": "datum.colour"}
    band = {"y": edge("datum.low"), "y2": edge("datum.high"), "fillOpacity": 0.16}
    line = {"stroke": "datum.colour", "strokeDash": "datum.dash"}
    symbol = {"shape": "datum.symbol || 'circle'", "size": "datum.size || 36"}
    return [
        _mark("area", "bands", **band, **fill),
        _mark("area", "filled", y2=edge("0"), fillOpacity=0.45, **curve, **fill),
        _mark("line", "lines", strokeWidth="datum.isFilled ? 0.5 : 1.7", **line, **curve),
        _mark("symbol", "symbols", angle="datum.angle || 0", **symbol, **fill),
    ]


def _data(chart: Chart, is_log: bool) -> list[Spec]:
    def only(expression: str) -> Spec:
        return {"type": "filter", "expr": expression}

    is_dim = "length(focus) && indexof(focus, datum.label) < 0"
    fits = "isValid(datum.value)" + (" && datum.value > 0" if is_log else "")
    if chart.top is not None:
        fits += f" && datum.value <= {float(f'{chart.top:.6g}')}"
    points = [
        only("indexof(hidden, datum.label) < 0"),
        {"type": "flatten", "fields": ["x", "y", "low", "high"]},
        {"type": "formula", "as": "isDim", "expr": is_dim},
        {"type": "joinaggregate", "groupby": ["index"], "fields": ["y"], "ops": ["valid"]},
    ]
    fitted = ["y", "low", "high"] if chart.fits_bands else ["y"]
    parts = {
        "fitted": [{"type": "fold", "fields": fitted}, only(fits)],
        "bands": [only("isValid(datum.low) && isValid(datum.high)")],
        "filled": [only("datum.isFilled")],
        "lines": [only("datum.curve")],
        "symbols": [only("isValid(datum.y) && (datum.symbol || datum.valid_y == 1)")],
    }
    return [
        {"name": "series", "values": [_series(*pair) for pair in enumerate(chart.series)]},
        {"name": "points", "source": "series", "transform": points},
        *({"name": name, "source": "points", "transform": steps} for name, steps in parts.items()),
    ]


def chart_spec(chart: Chart) -> Spec:
    """The signals `hidden` and `focus` list the labels of series to leave out and to bring out."""
    x, y = (np.concatenate([getattr(one, axis) for one in chart.series]) for axis in "xy")
    shapes = {series.shape for series in chart.series}
    log_x, log_y = chart.log_x and _spans_widely(x), chart.log_y
    if log_y is None:
        on_scale = y if chart.top is None else y.clip(max=chart.top)
        log_y = not chart.is_share and "points" not in shapes and _spans_widely(on_scale)
    across, up = _axis("x", chart.across, log_x, 80), _axis("y", chart.up, log_y, 40)
    if not log_x and np.array_equal(x, x.round(), equal_nan=True):
        across["encode"]["labels"]["update"]["text"]["signal"] = f"datum.value % 1 ? '' : {TICK}"
    if chart.is_share:
        up |= {"format": "~%", "encode": {}}
    scales: list[Spec] = [
        {"name": "x", "range": "width", "domain": {"data": "points", "field": "x"}, "zero": False},
        {"name": "y", "range": "height", "domain": {"data": "fitted", "field": "value"}},
    ]
    scales[1]["zero"] = chart.is_share or bool(shapes & {"bars", "stretches"})
    for scale, is_log in zip(scales, (log_x, log_y), strict=True):
        scale |= {"type": "log" if is_log else "linear", "padding": 8}
    size = {"width": {"signal": "width"}, "height": {"signal": "height"}}
    title = printable(chart.title)
    name = f"{title}: a chart against {across['title']}" + (", on a log scale" if log_y else "")
    return {
        "description": name,
        "usermeta": {
            "title": title,
            "across": chart.across,
            "isShare": chart.is_share,
            "isSquare": chart.is_square,
        },
        "config": CONFIG,
        "signals": [{"name": "hidden", "value": []}, {"name": "focus", "value": []}],
        "data": _data(chart, log_y),
        "scales": scales,
        "axes": [across, up],
        "marks": [{"type": "group", "clip": True, "encode": {"update": size}, "marks": _marks()}],
    }


def sheet_spec(charts: Sequence[Chart], width: int = 900) -> Spec:
    """A panel for each chart, over one legend."""
    columns = min(len(charts), 2 if len(charts) in (4, 6) else 3 if len(charts) < 13 else 4)
    size = {"width": width // columns - 70, "height": 220 if columns < 4 else 130}
    if all(chart.is_square for chart in charts):
        size = dict.fromkeys(size, min(size["width"], 400))
    panels, keys = [], dict[str, Spec]()
    for chart in charts:
        spec = chart_spec(chart)
        panel = {key: spec[key] for key in ("data", "scales", "axes", "marks")}
        panel["signals"] = spec["signals"] + [{"name": k, "value": v} for k, v in size.items()]
        panel["encode"] = {"update": {key: {"value": value} for key, value in size.items()}}
        panel["title"] = {"text": spec["usermeta"]["title"], "limit": size["width"] + 60}
        panels.append(panel | {"type": "group"})
        for series in spec["data"][0]["values"]:
            keys.setdefault(series["label"], series)
    ranges = {
        "stroke": [series["colour"] for series in keys.values()],
        "strokeDash": [series["dash"] for series in keys.values()],
        "shape": ["stroke" if "curve" in series else "circle" for series in keys.values()],
    }
    legend = {"orient": "bottom", "direction": "horizontal", "symbolSize": 300, "labelLimit": 800}
    legend |= {"columns": int(np.clip(140 // (max(map(len, keys)) + 10), 1, 5))}
    return {
        "config": CONFIG | {"title": {"fontSize": 12}},
        "background": "white",
        "padding": 10,
        "layout": {"columns": columns, "padding": 16, "align": "all"},
        "marks": panels,
        "scales": [
            {"name": name, "type": "ordinal", "domain": list(keys), "range": values}
            for name, values in ranges.items()
        ],
        "legends": [legend | {name: name for name in ranges}],
    }
