"""The page as a reader uses it. Every test also fails on a console error or a request."""

import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from deepgames.lab.store.history import KeptWeights, Snapshot
from deepgames.report import packing, write_report
from deepgames.report.content import Chart, Report, Section, Series
from deepgames.report.rendering import write_page
from deepgames.report.units import Units, layer_table
from tests.report.pages import MARKUP, Page, certify, edit_json

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
LONG = "encoder/" + "a_very_long_name" * 6
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="There is no chromium on the PATH."),
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *OFFLINE])


@pytest.fixture
def visit(browser):
    tab, complaints, opened = browser.new_page(), [], set()
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error.stack))
    tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    tab.on(
        "request", lambda asked: asked.url.split("#")[0] in opened or complaints.append(asked.url)
    )

    def visit(path, width=1280):
        opened.add(path.as_uri())
        tab.set_viewport_size({"width": width, "height": 1000})
        tab.goto(path.as_uri())
        tab.wait_for_selector("body[data-ready]")
        return tab

    yield visit
    tab.close()
    assert not complaints


def made_up(path):
    """Five units. The fourth never woke, and the fifth's bound is on PS-Pred regret.

    The fifth is also of a team that takes two steps in a round.
    """
    layers, nan = {MARKUP: 4, LONG: 1}, np.nan

    def snapshot(at, woke, regret):
        figures = {"waking_rounds": woke, "regret": regret}
        figures["wake_rate"] = np.divide(woke, [at, at, at, at, 2 * at])
        figures |= {"bound": [9, 0.5, nan, 0, 7], "bounded_regret": [*regret[:2], nan, 0, 0.125]}
        figures |= {"awake_share": [1, 0.25, 0.5, 0, nan], "weights": [2] * 5}
        return Snapshot(at, layers, {key: np.array(v, float) for key, v in figures.items()})

    history = [
        snapshot(10, [10, 10, 0, 0, 20], [4, 3.21, 0, 0, 5]),
        snapshot(20, [20, 12, 1, 0, 40], [0.2, 0.9, -0.5, 0, 0.4]),
    ]
    units = Units(
        history[-1], history, "now", players={MARKUP: MARKUP}, bounds_on={LONG: "ps_pred"}
    )
    units.weights = {MARKUP: KeptWeights(np.array([0, 1]), np.array([[1, 2], [-0.75, 3]]), True)}
    series = [Series(MARKUP, [1, 2, 3], [1, 2, 3]), Series("other", [1, 2], [1e20, 1e30])]
    sections = [
        Section("Curves", charts=[Chart(MARKUP, "round", series)] * 7),
        Section("Layers", table=layer_table(units.now)),
    ]
    return write_page(Report(MARKUP, LONG, sections, units=units), path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return made_up(tmp_path_factory.mktemp("page") / "report.html")


def listed(tab):
    names = tab.locator("#list td:first-child").all_inner_texts()
    return [int(name.rpartition(" ")[2]) + 4 * name.startswith(LONG) for name in names]


def tooltip(tab, plot, across):
    """What a reader sees, on pointing so far across a chart."""
    expect(plot.locator("svg")).to_be_visible()
    plot.scroll_into_view_if_needed()
    tab.evaluate("new Promise(requestAnimationFrame)")  # scrolling hides a tooltip
    area = plot.locator(".role-frame > g > .background").first.bounding_box()
    tab.mouse.move(area["x"] + across * area["width"], area["y"] + 20)
    return tab.locator("#tooltip").inner_text()


def squares(tab):
    """The colours of the first layer's squares, which are 40 pixels apart."""
    url = tab.locator("#map canvas").first.evaluate("canvas => canvas.toDataURL()")
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return np.asarray(image)[9, 9:160:40].tolist()


def test_units_are_sorted_filtered_and_coloured(visit, small):
    tab = visit(small)
    assert listed(tab) == [1, 4, 0, 2, 3]
    yellow, _, violet, grey = squares(tab)
    assert (yellow, violet, grey) == ([253, 231, 37, 255], [68, 1, 84, 255], [213, 217, 222, 255])
    tab.get_by_role("button", name=re.compile("^Regret")).click()
    assert listed(tab) == [2, 0, 4, 1, 3] and squares(tab)[0] == violet
    tab.select_option("#measure", "awake_share")
    assert listed(tab) == [3, 1, 2, 0, 4] and "unknown" in tab.inner_text("#key")
    tab.select_option("#order", "place")
    assert listed(tab) == [0, 1, 2, 3, 4] and squares(tab)[::3] == [yellow, violet]
    for subset, units in {"slept": [1, 2], "never": [3], "bound": [1], "all": range(5)}.items():
        tab.select_option("#subset", subset)
        assert listed(tab) == list(units)
    tab.fill("#least", "13")
    assert listed(tab) == [0, 4]
    tab.fill("#search", "ENCODER")
    assert listed(tab) == [4] and tab.locator(".layer:visible").count() == 1
    tab.fill("#search", "no such layer")
    assert tab.inner_text("#count") == tab.inner_text("#unit") == "No unit matches."
    tab.get_by_role("button", name="Clear filters").click()
    assert listed(tab) == [0, 1, 2, 3, 4] and tab.is_disabled("#clear")


def test_the_panel_follows_the_list_and_back_restores_both(visit, small, sweep):
    tab = visit(small)
    tab.select_option("#order", "lowest")
    expect(tab.locator("#unit h3")).to_have_text(f"{MARKUP}, unit 2")
    tab.select_option("#measure", "awake_share")
    tab.select_option("#subset", "slept")
    expect(tab.locator("#unit h3")).to_have_text(f"{MARKUP}, unit 1")
    tab.locator("#list tbody tr").nth(1).click()
    visit(sweep / "report.html").go_back()
    expect(tab.locator("#unit h3")).to_have_text(f"{MARKUP}, unit 2")
    controls = [tab.input_value(f"#{name}") for name in ("measure", "order", "subset")]
    assert controls == ["awake_share", "lowest", "slept"] and listed(tab) == [1, 2]


def test_named_units_and_layers_are_links_and_can_be_searched_for(visit, tmp_path):
    layers = {"out": 3, "dense1": 12, "dense10": 2}
    figures = {"regret": np.arange(17.0), "waking_rounds": np.ones(17), "weights": np.ones(17)}
    curves = Chart("Steps", "round", [Series(name, [1, 2], [1, 2]) for name in layers])
    verdict = "Not settled: dense1 unit 11 stands out. So do layer out and dense10."
    units = Units(Snapshot(1, layers, figures), [], "now")
    page = Report("", "", [Section("Steps", charts=[curves])], verdict=verdict, units=units)
    tab = visit(write_page(page, tmp_path / "report.html"))
    links, top = tab.locator("#verdict a"), tab.locator("#unit h3")
    assert links.all_inner_texts() == ["dense1 unit 11", "out", "dense10"]
    links.nth(0).click()
    expect(top).to_have_text("dense1, unit 11")
    links.nth(1).click()
    expect(top).to_have_text("out, unit 2")
    expect(tab.locator('[data-charts] .mark-line path[opacity="0.12"]')).to_have_count(2)
    tab.go_back()
    expect(top).to_have_text("dense1, unit 11")
    searches = {"dense1": 12, "dense": 14, "DENSE1, unit 1": 1, "dense 1": 2, "unit 2": 2}
    for search, count in searches.items():
        tab.fill("#search", search)
        assert f"of {count} units" in tab.inner_text("#count")


def test_charts_have_names_mark_log_scales_and_snap_the_cursor_to_a_point(visit, small):
    tab = visit(small)
    plot = tab.get_by_role("img", name="a chart against round, on a log scale. It shows </").first
    expect(plot.get_by_text("log scale", exact=True)).to_be_visible()
    assert tab.get_by_role("img", name="The unit's weights").get_by_text("log scale").count() == 0
    assert tooltip(tab, plot, 0.8).startswith("round: 3")
    cursor, line = (
        plot.locator(part).first.evaluate("part => part.getBoundingClientRect().toJSON()")
        for part in (".cursor", ".mark-line path")
    )
    assert cursor["x"] + 5 == pytest.approx(line["x"] + line["width"], abs=1)
    assert cursor["y"] + 5 == pytest.approx(line["y"], abs=1)


def test_a_phone_shows_the_sorted_column_and_says_how_many_layers_there_are(visit, tmp_path):
    keys = "regret", "relative_regret", "wake_rate", "waking_rounds", "awake_share", "gap_upper"
    now = Snapshot(1, {f"layer{at}": 1 for at in range(40)}, dict.fromkeys(keys, np.ones(40)))
    page = Report("", "", [], units=Units(now, [], "now"))
    tab = visit(write_page(page, tmp_path / "report.html"), width=360)
    tab.select_option("#measure", "gap_upper")
    column = tab.locator("th[aria-sort]").bounding_box()
    assert column["x"] + column["width"] <= 360
    tab.get_by_role("button", name="Show all 40 layers").click()
    assert tab.locator(".layer:visible").count() == 40
    assert tab.locator("#map").evaluate("map => map.scrollHeight <= map.clientHeight")


def test_a_picked_unit_shows_its_regret_bound_sleep_and_weights(visit, small):
    tab = visit(small)
    unit, first_layer = tab.locator("#unit"), tab.locator("#map canvas").first
    regret, sleep, weights = (unit.locator(".plot").nth(at) for at in range(3))
    assert tooltip(tab, regret, 0.1) == "round: 10\nregret: 3.21\nbound: 0.5"
    assert tooltip(tab, sleep, 0.45) == "rounds 1 to 10\nrounds asleep: 0%"
    assert tooltip(tab, sleep, 0.55) == "rounds 11 to 20\nrounds asleep: 80%"
    assert tooltip(tab, weights, 0.1) == "weight 0\nvalue: -0.75"
    assert tooltip(tab, weights, 0.9) == "bias\nvalue: 3"
    first_layer.click(position={"x": 90, "y": 10})
    expect(unit).to_contain_text("weights were not kept")
    assert unit.locator("h3").inner_text() == f"{MARKUP}, unit 2"
    assert "No bound is known" in unit.inner_text()
    assert tooltip(tab, regret, 0.1) == "round: 20\nregret: -0.5"  # it had none before it woke
    first_layer.click(position={"x": 130, "y": 10})
    expect(unit).to_contain_text("It never woke")
    tab.get_by_role("button", name=f"{LONG}, unit 0").press("Enter")
    expect(unit).to_contain_text("It was awake in every round")
    lines = ["round: 20", "bound on PS-Pred regret: 7", "regret: 0.4", "PS-Pred regret: 0.125"]
    assert tooltip(tab, regret, 0.9).split("\n") == lines


def test_legends_toggle_and_users_text_stays_text(visit, small):
    tab = visit(small)
    group = tab.locator("[data-charts]")
    group.get_by_role("button", name="Show all 7").click()
    last = group.locator(".plot").nth(6)
    assert tooltip(tab, last, 0.5) == f"round: 2\nother: 1e+30\n{MARKUP}: 2"
    expect(last.locator(".mark-line path")).to_have_count(2)
    group.get_by_role("button", name="other").click()
    assert tooltip(tab, last, 0.5) == f"round: 2\n{MARKUP}: 2"
    expect(last.locator(".mark-line path")).to_have_count(1)
    group.get_by_role("button", name="other").click(modifiers=["Shift"])
    assert tooltip(tab, last, 0.9) == "round: 2\nother: 1e+30"
    assert tab.locator("img, script[src]").count() == 0
    for place in (
        "h1",
        ".layer",
        "#list td",
        "#unit h3",
        "#unit p",
        ".legend >> nth=1",
        "figcaption",
    ):
        assert MARKUP in tab.locator(place).first.inner_text()


def test_a_narrow_window_does_not_scroll_sideways_and_reveals_a_pick(visit, small):
    tab = visit(small)
    tab.set_viewport_size({"width": 340, "height": 600})
    expect(tab.locator("#map canvas").first).to_have_css("width", re.compile(r"^[23]\d\dpx"))
    tab.locator("#map canvas").first.click(position={"x": 50, "y": 10})
    expect(tab.locator("#unit h3")).to_have_text(f"{MARKUP}, unit 0")
    expect(tab.locator("#unit h3")).to_be_in_viewport()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_long_list_has_pages_and_a_thinned_history_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "BUDGET", 0)
    figures = {"regret": np.arange(25.0), "waking_rounds": np.ones(25), "weights": np.ones(25)}
    history = [Snapshot(at, {"wide": 25}, figures) for at in range(1, 6)]
    page = Report("", "", [], units=Units(history[-1], history, "now"))
    tab = visit(write_page(page, tmp_path / "report.html"))
    assert "curves have 2 of 5 points and two digits" in tab.inner_text("#unit")
    tab.click("#next", click_count=2)
    assert listed(tab) == [4, 3, 2, 1, 0] and tab.is_disabled("#next")


def test_a_runs_page_shows_what_its_folder_holds(visit, run):
    certify(run)
    edit_json(run / "summary.json", warnings=[MARKUP])
    tab, metrics = visit(write_report(run, figures=False)), pd.read_csv(run / "metrics.csv")
    assert tab.inner_text(".warning") == MARKUP
    tab.select_option("#measure", "gap_upper")
    for row, gap in enumerate(["at most 0.5", "0.123 to 0.125", "unknown"]):
        tab.locator("#list tbody tr").nth(row).click()
        expect(tab.locator("#unit dl")).to_contain_text(f"Gap{gap}")
    assert tab.locator(".pictured > canvas").get_attribute("width") == "2"
    shown = tooltip(tab, tab.locator("[data-charts] .plot").first, 0.5)
    assert shown.startswith("round: 8") and f"online: {metrics['online_loss'][1]:.3g}" in shown


def test_a_unit_that_only_a_sample_left_asleep_is_not_called_dead(visit, run):
    pd.read_csv(run / "units.csv").assign(dead=True).to_csv(run / "units.csv", index=False)
    assert "dead: no training example" in visit(write_report(run, figures=False)).inner_text(
        "#unit"
    )
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["evaluated"] = 5
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    text = visit(write_report(run, figures=False)).inner_text("body")
    assert "nothing in a sample of 5 of the" in text and "dead" not in text.lower()


def test_unlike_folders_are_named_by_folder_with_a_table_of_what_differs(visit, sweep, tmp_path):
    other = Path(__file__).parents[1] / "fixtures/release-0.2/nprop"
    tab = visit(write_report(other, sweep, out=tmp_path, figures=False), width=360)
    names = tab.locator("#section-1 td:first-child").all_inner_texts()
    assert names[:2] == ["1. nprop", "2. sweep: player.learning_rate=0.1"]
    assert tab.inner_text("#data-name") == "on book.txt, images.npz"
    assert "within.name\t-\tbox\tbox" in tab.inner_text("#section-3")
    assert tab.locator("#verdict").count() == 0  # their data differ
    errors = Page(tmp_path / "report.html").series("Validation error")[names[1]]
    assert min(errors["low"]) >= 0 and max(errors["high"]) <= 1


def test_sweeps_diverged_runs_and_released_folders_open(visit, sweep, tmp_path):
    released = Path(__file__).parents[1] / "fixtures/release-0.1"
    tab = visit(sweep / "report.html")
    shown = tooltip(tab, tab.locator(".plot").first, 0.5)
    assert re.fullmatch(r"round: 8\n1\. player.learning_rate=0.1: \S+ \(\S+ to \S+\)", shown)
    for at, (folder, text) in enumerate(
        [
            (sweep / "members/0002", "diverged"),
            (released / "finished", "keeps no history"),
            (released / "interrupted", "no figures of single units"),
        ]
    ):
        tab = visit(write_report(folder, out=tmp_path / str(at), figures=False))
        assert text in tab.inner_text("body")
        assert tab.locator(".plot").count() == tab.locator(".plot svg").count() > 0
