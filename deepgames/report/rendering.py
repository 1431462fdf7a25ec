"""A page as one HTML file, which may run only its own scripts and can fetch nothing."""

import base64
import dataclasses
import hashlib
import itertools
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np

from deepgames.lab.store.folder import printable, write_whole
from deepgames.report.content import Report
from deepgames.report.packing import pack_units

STYLES = ("uplot/uPlot.min.css", "page.css")
SCRIPTS = (
    "uplot/uPlot.iife.min.js",
    *(f"{name}.js" for name in ("text", "unpack", "axes", "chart", "model", "map", "list", "unit")),
    "explorer.js",
    "main.js",
)


def _asset(name: str) -> str:
    return resources.files("deepgames.report").joinpath("web", name).read_text("utf-8")


def _allowed(texts: list[str]) -> str:
    digests = (hashlib.sha256(text.encode()).digest() for text in texts)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


def _blocks(text: str) -> list[tuple[bool, str]]:
    """Runs of lines, and whether each is indented. Those may be tables, lined up by spaces."""
    runs = itertools.groupby(text.split("\n"), lambda line: line.startswith("  "))
    return [(is_indented, "\n".join(lines)) for is_indented, lines in runs]


def _as_json(value: object) -> object:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, np.ndarray):
        short = (v if v.is_integer() else float(f"{v:.6g}") for v in value.tolist())
        return [None if np.isnan(v) else v for v in short]
    return _shown(value)


def write_page(page: Report, path: Path) -> Path:
    styles = [_asset(name) for name in STYLES]
    scripts = [_asset(name) for name in SCRIPTS]
    policy = (
        f"default-src 'none'; script-src {_allowed(scripts)}; style-src {_allowed(styles)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    data = {
        "charts": [list(map(dataclasses.asdict, section.charts)) for section in page.sections],
        "units": page.units and pack_units(page.units),
    }
    templates = jinja2.Environment(autoescape=True, finalize=_shown, trim_blocks=True)
    templates.filters["blocks"] = _blocks
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    html = templates.from_string(_asset("page.html")).render(
        page=page,
        data=_as_json(data),
        policy=policy,
        styles=styles,
        scripts=scripts,
        licence=_asset("uplot/LICENSE"),
    )
    write_whole(path, html)
    return path
