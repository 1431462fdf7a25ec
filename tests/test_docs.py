"""The examples of the README and of docs/ run, in order, with one namespace a page."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from typer.testing import CliRunner

from deepgames.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|yaml))[ \t]*\n")


def run_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        command = line.removeprefix("$ ")
        if command.startswith("deepgames "):
            words = shlex.split(command, comments=True)[1:]
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, f"{command}\n{result.output}"


def run_page(page, monkeypatch):
    """Returns the page's namespace. A block that opens with `# NAME.py` or `.yaml` is saved."""
    text, module = page.read_text("utf-8"), types.ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look it up
    monkeypatch.syspath_prepend(Path.cwd())
    for match in BLOCK.finditer(text):
        language, block = match.groups()
        if language in ("python", "yaml") and (named := FILE_NAME.match(block)):
            Path(named[1]).write_text(block, "utf-8")
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, match.start(2))
            exec(compile(lines_above + block, str(page), "exec"), vars(module))
        elif language == "console":
            run_commands(block)
    return vars(module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert page.read_text("utf-8").count("```") % 2 == 0, "a block is never closed"
    run_page(page, monkeypatch)


def test_blocks_share_a_namespace_and_failing_commands_are_caught(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = tmp_path / "page.md"
    page.write_text(
        "```python\n# mine.py\na = 1\n```\n```sh\ndeepgames nonsense\n```\n"
        "```python\nb = a + 1\n```\n```console\n$ deepgames list --plugin mine.py\nPresets\n```\n"
    )
    assert run_page(page, monkeypatch)["b"] == 2
    page.write_text("```console\n$ deepgames nonsense\n```\n")
    with pytest.raises(AssertionError, match="deepgames nonsense"):
        run_page(page, monkeypatch)
