"""Reading a page with no browser, and making up what goes into one."""

import base64
import html.parser
import json
import struct
import zlib

import numpy as np
from typer.testing import CliRunner

from deepgames.cli.main import app

MARKUP = '</script><script src="x.js"><!--$\\bad{$<img src=x onerror=alert(1)>'


class Page(html.parser.HTMLParser):
    """`text` is what a reader sees before any script runs, and `data` is what scripts are given."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.headings, self.text, self.open = [], [], [], "", None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.open = "data" if ("id", "data") in attributes else tag
        self.links += [value for key, value in attributes if key in ("src", "href")]
        self.links = [link for link in self.links if not link.startswith("#")]

    def handle_endtag(self, tag):
        self.open = None

    def handle_data(self, data):
        if self.open == "data":
            self.data = json.loads(data)
        elif self.open not in ("script", "style"):
            self.text += data
            self.headings += [data] * (self.open == "h2")

    def series(self, title):
        """Those of the first chart with that title, by label."""
        charts = (chart for section in self.data["charts"] for chart in section)
        chart = next(chart for chart in charts if chart["usermeta"]["title"] == title)
        return {series["label"]: series for series in chart["data"][0]["values"]}

    def figure(self, key):
        return unpacked(self.data["units"]["figures"][key])[0]

    def over_time(self, key):
        return unpacked(self.data["units"]["history"]["figures"][key])


def unpacked(matrix):
    """Entry by entry, in plain Python."""
    raw, words = zlib.decompress(base64.b64decode(matrix["packed"])), []
    count, width, bits = len(raw) // 4, matrix["width"], matrix["bits"]
    for at in range(count):
        code = int.from_bytes(raw[at::count], "little")
        step = -(code + 1) // 2 if code % 2 else code // 2
        words.append(step + (words[at - width] if at >= width else 0))
    if bits is not None:
        words = [struct.unpack("f", struct.pack("i", w * 2 ** (23 - bits)))[0] for w in words]
    return np.reshape(words, (-1, width))


def deepgames(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def certify(folder, **changes):
    """Gives the sweep's first member a certificate: one unit solved, one not, and one unknown."""
    hidden = {
        "lower": [0.12349, 0, None],
        "upper": [0.12401, 0.5, None],
        "solved": [True, False, False],
    }
    certificate = {"format": 2, "at_round": 12, "sentences": ["Settled.\n  Mostly.", "The rest."]}
    certificate["measures"] = {"nash_gap": {"layers": {"hidden": hidden}}}
    (folder / "certificate.json").write_text(json.dumps(certificate | changes))
