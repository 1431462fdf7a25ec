"""The generator of the API reference."""

import importlib
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


def tool(name, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    monkeypatch.setattr(sys, "argv", [name])
    return importlib.import_module(name)


@pytest.fixture
def api_reference(monkeypatch):
    return tool("api_reference", monkeypatch)


def test_a_docstring_must_name_its_arguments_and_have_an_example(api_reference):
    def scale(x, factor, offset):
        """Multiply `x` by a factor, and add an offset.

        Args:
            factor: A number.
        """

    assert api_reference.omissions(scale) == ["does not name offset", "has no example"]
    scale.__doc__ += "    offset: Another.\n\n        >>> scale(1, 2, 3)\n"
    assert api_reference.omissions(scale) == []


def test_a_stale_page_is_reported_until_it_is_written(api_reference, monkeypatch, tmp_path):
    page, stale = tmp_path / "api.md", "docs/api.md is out of date. Run `make docs`."
    monkeypatch.setattr(api_reference, "PAGE", page)
    page.write_text("# API reference\n")
    assert stale in api_reference.problems()
    api_reference.main()
    assert stale not in api_reference.problems()
    text = page.read_text("utf-8")
    assert "### `deepgames.players.nprop`\n\n```text\nnprop(" in text
    assert "#### `Game.step`" in text and "```pycon" in text
    assert "```python" not in text and " at 0x" not in text and str(TOOLS.parent) not in text
