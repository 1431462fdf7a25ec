"""Each study runs by the command that its write-up gives, at a tiny size on made-up data."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

from tests import commands

NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")
NOT_STUDIES = {
    "benchmark",
    "common",
    "contestants",
    "duels",
    "gpt2",
    "kfac",
    "report_size",
    "taylor_sums",
    "tricks",
}


def documented_command(script):
    pattern = re.compile(rf"python experiments/{script}\.py[^`\n]*")
    found = [one for page in commands.PAGES for one in pattern.findall(page.read_text("utf-8"))]
    assert found, f"No page gives the command for {script}.py."
    return found[0]


def tables_in(printed):
    """Each Markdown table, as a list of rows, and each row as {header: cell}."""
    tables = []
    for text in printed.strip().split("\n\n"):
        headers, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines())
        tables.append([dict(zip(headers, row, strict=True)) for row in rows])
    return tables


def column(table, header):
    """The first number in each cell, which is the mean where the cell is an interval."""
    return np.array([float(NUMBER.search(row[header])[0]) for row in table])


def check_conjecture(table):
    assert len(table) == 5
    assert (column(table, "validation loss") < 0.9).all()  # the best constant scores 1
    assert (column(table, "KKT gap, median") <= column(table, "worst")).all()
    for row in table:
        lower, upper = map(float, row["Nash gap, worst"].split(" to "))
        assert 0 <= lower <= upper


def check_monitors(gates, maxouts):
    assert len(gates) == 3
    assert (column(gates, "Test error, %") < 60).all()  # guessing scores 90
    assert (column(gates, "Awake at evaluation") > 0).all()
    assert [row["Gate"] for row in maxouts] == ["maxout", "adaptive maxout"]
    assert (column(maxouts, "Test loss") <= column(maxouts, "Worst seed")).all()


def check_nprop(table):
    assert len(table) == 5
    assert (column(table, "online loss") < np.log(10)).all()
    assert (column(table, "test error") < 60).all()


def check_nprop_at_scale(table):
    assert {"shared NProp, rank 16", "Adam", "Muon", "K-FAC"} <= {row["optimiser"] for row in table}
    assert (column(table, "test error") < 60).all()
    assert (column(table, "Fashion-MNIST") < 60).all()


def check_regret_growth(table, levels):
    assert [row["optimiser"] for row in table] == ["plain adam", "plain rmsprop", "plain sgd"]
    assert (column(table, "validation loss") > 0).all()
    assert (column(table, "dead units") < 100).all()
    assert len(levels) == 12
    for when in ("halfway", "end"):
        assert (column(levels, f"PS-Pred, {when}") <= column(levels, f"PS-Grad, {when}")).all()


def check_regret_matching(mnist, parity):
    assert [row["MNIST"] for row in mnist] == ["RM", "plain Adam"]
    assert (column(mnist, "test error") < 60).all()
    matching, adam = column(mnist, "zero weights")
    assert matching > adam == 0
    assert [row["parity"] for row in parity] == ["RM+", "plain SGD"]


def check_kuhn_poker(table):
    assert [row["sine"] for row in table] == ["NProp", "plain Adam"]
    for policy in ("average", "last"):
        assert (column(table, f"{policy}: median") <= column(table, f"{policy}: worst")).all()
        assert (column(table, f"{policy}: median") > 0).all()


def check_ring_gan(table):
    assert [row["player"] for row in table] == ["optimistic Adam", "plain Adam"]
    assert (column(table, "coverage") <= column(table, "good samples")).all()


# For each script, the check of its tables and the figures that it draws.
STUDIES = {
    "conjecture": (check_conjecture, ["conjecture.png"]),
    "kuhn_poker": (check_kuhn_poker, []),
    "ring_gan": (check_ring_gan, []),
    "monitors": (check_monitors, ["monitors.png"]),
    "nprop": (check_nprop, ["nprop.png"]),
    "nprop_at_scale": (check_nprop_at_scale, []),
    "regret_growth": (check_regret_growth, ["regret-growth.png"]),
    "regret_matching": (check_regret_matching, ["regret-matching.png"]),
}


def check_sleeping_rows(printed):
    grid, test = tables_in(printed)
    assert [row["Adam"] for row in grid] == ["plain", "plain", "sleeping", "sleeping"]
    assert printed.count("**") == 4  # each marks its best setting
    assert (column(test, "words") > 0).all()
    for adam in ("plain", "sleeping"):
        every, _, of_rare, _ = column(test, adam)
        assert 0 < every < of_rare
    assert column(test, "at plain's rates").any()


def check_pretrained(printed):
    roster, tables = printed.split("\n\n", 1)
    summary, regrets = tables_in(tables)
    assert "tied" in roster
    assert column(summary, "leaves not read") == 0
    assert column(summary, "after") < column(summary, "held-out loss before")
    assert column(regrets, "units").sum() == column(summary, "units")
    assert {row["kind"] for row in regrets} == {"dense", "embedding", "normalisation"}
    assert (column(regrets, "median regret") <= column(regrets, "largest")).all()


def check_planted_faults(printed):
    harm, naming, alarms, rules = tables_in(printed)
    assert len({row["setting"] for row in harm}) == 3 and len(harm) == len(naming) == 18
    for family in ("regret", "gradient norm", "update to weight"):
        assert (column(naming, family) <= column(naming, "runs")).all()
        assert family in alarms[0] and sum(row["family"] == family for row in rules) == 2
    assert column(naming, "update to weight").sum() > column(naming, "by chance").sum()


def check_nprop_ingredients(printed):
    (whole, *gaps), further = tables_in(printed)
    # Each must change the run. Over so few rounds, that may show only in the spread over seeds.
    assert len(gaps) == 4 and all(re.search("[1-9]", gap["25 rounds"]) for gap in gaps)
    assert column([whole], "25 rounds") == column(further[:1], "Before") < np.log(256)
    assert (column(further, "NProp") < column(further, "Before")).all()


# These take a text in place of MNIST, and draw nothing.
TEXT_STUDIES = {
    "nprop_ingredients": check_nprop_ingredients,
    "planted_faults": check_planted_faults,
    "pretrained": check_pretrained,
    "sleeping_rows": check_sleeping_rows,
}


def test_every_script_is_a_study_or_is_listed():
    scripts = {path.stem for path in (commands.ROOT / "experiments").glob("*.py")}
    assert scripts - NOT_STUDIES == {*STUDIES, *TEXT_STUDIES, "streaming"}


@pytest.mark.slow
@pytest.mark.commands
def test_the_streaming_study_times_both_ways(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (speed,) = tables_in(commands.run(f"{documented_command('streaming')} --only speed"))
    assert list(speed[0]) == ["Model", "On the device, ms", "Streamed, ms", "Ratio"]


@pytest.mark.slow
@pytest.mark.commands
@pytest.mark.parametrize("script", STUDIES)
def test_a_study_prints_its_tables_and_draws_its_figure(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands.write_inputs()
    check, figures = STUDIES[script]
    published = commands.ROOT / "experiments" / "figures"
    before = {name: (published / name).read_bytes() for name in figures}

    printed = commands.run(documented_command(script))

    print(printed)  # pytest shows it if a check fails
    assert not re.search(r"\b(nan|inf)\b", printed)
    check(*tables_in(printed))
    assert [path.name for path in Path("figures").glob("*")] == figures
    for name in figures:
        assert matplotlib.image.imread(Path("figures") / name).std() > 0
        assert (published / name).read_bytes() == before[name]


@pytest.mark.slow
@pytest.mark.commands
@pytest.mark.parametrize("script", TEXT_STUDIES)
def test_a_study_of_text_prints_its_tables(script, tmp_path):
    words = (
        np.random.default_rng(0).zipf(1.5, 15_000 + 5_000 * (script == "nprop_ingredients")) % 300
    )
    (tmp_path / "shakespeare.txt").write_text(" ".join(f"w{word}" for word in words))
    (tmp_path / "other.txt").write_text(" ".join(f"{word}w" for word in words))
    _, path, *arguments = documented_command(script).split()

    command = [sys.executable, commands.ROOT / path, *arguments, "--quick"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert not re.search(r"\b(nan|inf)\b", done.stdout)
    TEXT_STUDIES[script](done.stdout)
