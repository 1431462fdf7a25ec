"""Vega itself, from the package vl-convert: its script for the page, and SVG for the figures.

Both come from a JavaScript engine, which reserves some 64 GB of addresses, and aborts its process
if `ulimit -v` forbids that. So it runs in a process of its own.
"""

import contextlib
import functools
import importlib.metadata
import json
import subprocess
import sys
import warnings

from platformdirs import user_cache_path

from deepgames.lab.store.folder import write_whole

NO_ENGINE = (
    "Charts are left out, as the engine that draws them could not start. It cannot under a limit "
    "on addresses (ulimit -v). Run deepgames report on this folder where there is none."
)
_PROGRAM = """
import json, sys, vl_convert
specs = json.load(sys.stdin)
json.dump(
    [vl_convert.javascript_bundle()] if specs is None
    else [vl_convert.vega_to_svg(spec, allowed_base_urls=[]) for spec in specs],
    sys.stdout,
)
"""


def _from_engine(specs: object) -> list[str]:
    ended = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM],
        input=json.dumps(specs).encode(),
        capture_output=True,
    )
    if not ended.returncode:
        return json.loads(ended.stdout)
    if b"out of memory" not in ended.stderr:
        raise RuntimeError(f"Vega failed: {ended.stderr.decode(errors='replace')}")
    warnings.warn(NO_ENGINE, stacklevel=2)
    return []


def as_svg(specs: list[dict[str, object]]) -> list[str]:
    """One for each specification, or none if the engine cannot start."""
    return _from_engine(specs) if specs else []


@functools.cache
def script() -> str:
    """Empty if the engine cannot start. It takes seconds to put together, so it is kept."""
    version = importlib.metadata.version("vl-convert-python")
    path = user_cache_path("deepgames") / f"vega-{version}.js"
    with contextlib.suppress(OSError):
        return path.read_text("utf-8")
    if text := "".join(_from_engine(None)):
        with contextlib.suppress(OSError):  # the cache may be read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text)
    return text
