"""The manual's links lead somewhere, and its examples run, with one folder and namespace a page."""

import re
import shlex
import sys
import types
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests import commands
from tests.commands import PAGES, ROOT

BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|yaml))[ \t]*\n")
# The API reference's `pycon` blocks are copies of doctests, which run from the source.
LANGUAGES = ("python", "sh", "yaml", "json", "text", "pycon")
NOT_RUN = {
    "pip install .": "It needs the network. .ci/check-install tries a plain install.",
    "make test": "It would run these tests again.",
    "deepgames run gpt2 data.path=TOKENS": (
        "A round is half a million tokens through GPT-2-small, which needs an accelerator. "
        "tests/lab/test_accelerators.py lowers the presets for one."
    ),
    "deepgames race text-nprop data.path=book.txt": (
        "It compiles four transformers. tests/lab/test_race.py checks that preset's rivals."
    ),
    "deepgames --coordinator host0:9000 --processes 2 --process-id 0 "
    "run digits train.shard=units --out runs/big": (
        "It waits for a second host. tests/lab/test_devices.py starts two local ones."
    ),
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_in(block):
    """Each command on one line, without its comment."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [shlex.join(words) for words in lines if words]


def commands_of(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [one for language, block in blocks if language == "sh" for one in commands_in(block)]


def run_page(page, monkeypatch, *, with_commands):
    """Returns the page's namespace, and the commands that ran with what each printed.

    A block that opens with `# NAME.py` or `# NAME.yaml` is saved under that name.
    """
    text, module, ran = page.read_text("utf-8"), types.ModuleType("docs_page"), []
    assert text.count("```") % 2 == 0, "a block is never closed"
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look it up
    monkeypatch.syspath_prepend(Path.cwd())
    for match in BLOCK.finditer(text):
        language, block = match.groups()
        assert language in LANGUAGES, f"A {language!r} block would not run. Use one of {LANGUAGES}."
        if language in ("python", "yaml") and (named := FILE_NAME.match(block)):
            Path(named[1]).write_text(block, "utf-8")
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, match.start(2))
            exec(compile(lines_above + block, str(page), "exec"), vars(module))
        elif language == "sh" and with_commands:
            ran += [(one, commands.run(one)) for one in commands_in(block) if one not in NOT_RUN]
    return vars(module), ran


@pytest.fixture(autouse=True)
def _own_folder_and_shared_cache(tmp_path, monkeypatch):
    def apply(settings):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    shared = commands.cache_settings()
    before = {name: getattr(jax.config, name) for name in shared}
    monkeypatch.chdir(tmp_path)
    # Without this variable, the command line would choose a folder of its own.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", shared["jax_compilation_cache_dir"])
    apply(shared)
    yield
    apply(before)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in LINK.findall(prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if not commands_of(page)], ids=name_of)
def test_python_examples_run(page, monkeypatch):
    run_page(page, monkeypatch, with_commands=False)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=name_of)
def test_commands_run(page, monkeypatch):
    """The Python blocks run too, since a reader may find that they clash with the commands."""
    commands.write_inputs()
    _, ran = run_page(page, monkeypatch, with_commands=True)
    assert [one for one, _ in ran] == [one for one in commands_of(page) if one not in NOT_RUN]


def test_every_command_can_run_or_is_listed_and_the_list_is_current():
    written = {command for page in PAGES for command in commands_of(page)}
    assert {command for command in written if not commands.can_run(command)} <= set(NOT_RUN)
    assert set(NOT_RUN) <= written


def test_blocks_share_a_namespace_and_files(tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(
        "```python\n# mine.py\na = 1\ndef my_rule(): ...\n```\n```python\nb = a + 1\n```\n"
        "```sh\nmake test\ndeepgames list \\\n  --plugin mine.py  # a comment\n```\n"
    )
    namespace, [(command, printed)] = run_page(page, monkeypatch, with_commands=True)
    assert namespace["b"] == 2
    assert command == "deepgames list --plugin mine.py"
    assert "mine.my_rule" in printed


@pytest.mark.parametrize(
    ("language", "command", "complaint"),
    [
        ("sh", "deepgames nonsense", "deepgames nonsense"),
        ("sh", "deepgames run digits train.epoch=2", "epoch"),
        ("sh", "make nonsense", "Add it to NOT_RUN"),
        ("bash", "deepgames list", "would not run"),
    ],
)
def test_a_command_that_fails_or_would_be_skipped_is_caught(
    language, command, complaint, tmp_path, monkeypatch
):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{command}\n```\n")
    with pytest.raises(AssertionError, match=complaint):
        run_page(page, monkeypatch, with_commands=True)
