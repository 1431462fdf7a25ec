"""A page as one HTML file, which may run only its own scripts and can fetch nothing."""

import base64
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from deepgames.lab.store.folder import printable, write_whole
from deepgames.report import vega
from deepgames.report.charts import chart_spec
from deepgames.report.content import Report
from deepgames.report.curves import unit_charts
from deepgames.report.packing import pack_units
from deepgames.report.units import layer_label

SCRIPTS = ("text", "unpack", "chart", "model", "map", "list", "unit", "explorer")
_BEFORE_A_LAYER = re.compile(r"([Ll]ayers?|units of|gain is|finite in) (\S+, )*$")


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


def _linker(layers: Iterable[str]) -> Callable[[str], Markup]:
    """It escapes a text, and makes each layer or unit that it names a link to a search for that."""
    names = sorted((printable(layer_label(name)) for name in layers), key=len, reverse=True)
    any_name = "|".join(map(re.escape, names)) or "(?!)"
    mention = re.compile(rf"(?<![\w/.])({any_name})(,? unit \d+)?(?![\w/]|\.\w)")

    def linked(text: str) -> Markup:
        text, parts, done = printable(text), list[str](), 0
        for found in mention.finditer(text):
            # A name such as "out" or "2" is more often a word or a figure of the sentence.
            is_meant = (
                found[2]
                or not (found[1].isalpha() or found[1].isdecimal())
                or found[0] == text
                or _BEFORE_A_LAYER.search(text, 0, found.start())
                or text.startswith(("  ", " as one player"), found.end())
            )
            if is_meant:
                link = Markup('<a href="#{}">{}</a>')
                query = urlencode({"search": found[0]})
                parts += [text[done : found.start()], link.format(query, found[0])]
                done = found.end()
        return Markup().join([*parts, text[done:]])

    return linked


def write_page(page: Report, path: Path) -> Path:
    style, scripts = (
        _asset("page.css"),
        [vega.script(), *(_asset(f"{name}.js") for name in SCRIPTS)],
    )
    policy = (
        f"default-src 'none'; script-src {_allowed(scripts)}; style-src {_allowed([style])}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    data: dict[str, object] = {
        "charts": [list(map(chart_spec, section.charts)) for section in page.sections]
    }
    if page.units:
        blank = unit_charts(page.units.has_rounds)
        data["units"] = pack_units(page.units)
        data["unitCharts"] = {name: chart_spec(chart) for name, chart in blank.items()}
    warnings = page.warnings if scripts[0] else [vega.NO_ENGINE, *page.warnings]
    templates = jinja2.Environment(autoescape=True, finalize=_shown, trim_blocks=True)
    templates.filters["blocks"] = _blocks
    templates.filters["linked"] = _linker(page.units.now.layers if page.units else ())
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    html = templates.from_string(_asset("page.html")).render(
        page=page, data=data, policy=policy, style=style, scripts=scripts, warnings=warnings
    )
    write_whole(path, html)
    return path
