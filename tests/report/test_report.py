"""The page and its figures, from one small sweep whose members serve as runs too."""

import base64
import io
import json
import re
import struct
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from tensorboardX.proto.event_pb2 import Event

from deepgames import lab
from deepgames.lab.store.formatting import sweep_table, sweep_verdict
from deepgames.report import charts, comparison, curves, figures, vega, write_report
from deepgames.report.content import Chart, Series
from tests.report.pages import MARKUP, Page, certify, deepgames, edit_json, unpacked

RELEASED = Path(__file__).parents[1] / "fixtures" / "release-0.1"


def page_of(folder, **options):
    return Page(write_report(folder, figures=False, **options))


def test_a_runs_page_has_every_section_and_its_figures(run):
    certify(run)
    page = Page(write_report(run))
    curves = ["Loss and error", "Gradients and steps", "Regret", "Waking and sparsity"]
    assert page.headings == ["Units", *curves, "Layers", "Certificate", "Data", "Config"]
    assert "on images.npz" in page.text
    summary = json.loads((run / "summary.json").read_text())
    assert f"Test error{summary['test_error']:.2%}" in page.text
    assert "learning_rate: 0.1" in page.text
    assert page.text.index("Settled.") < page.text.index("Test error")
    assert '<pre class="indented">  Mostly.</pre>' in (run / "report.html").read_text("utf-8")
    assert page.links == ["data:,"]
    pngs = list(run.glob("figures/*.png"))
    assert {"loss-and-error", "regret", "first-layer-weights"} <= {png.stem for png in pngs}
    assert all(png.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for png in pngs)


def test_the_page_has_each_units_figures_history_and_weights(run):
    page, units = page_of(run), pd.read_csv(run / "units.csv")
    for key in ("regret", "relative_regret", "bound", "awake_share", "waking_rounds"):
        np.testing.assert_allclose(page.figure(key), units[key], rtol=1e-5)
    largest = pd.read_csv(run / "layers.csv").query("layer == 'hidden'")["regret_max"]
    assert page.data["units"]["history"]["at"] == [4, 8, 12]
    np.testing.assert_allclose(page.over_time("regret")[:, :3].max(axis=1), largest, rtol=1e-5)
    weights = unpacked(page.data["units"]["layers"][0]["weights"]["values"]).reshape(3, 5)
    np.testing.assert_allclose(weights[:, :4], np.load(run / "first_layer.npy").reshape(3, 4), 1e-5)
    np.testing.assert_allclose(np.linalg.norm(weights, axis=1), units["norm"][:3], rtol=1e-5)


def test_users_text_stays_text(run):
    folder = run.rename(run.with_name("<b>run"))
    edit_json(folder / "summary.json", data_notes=[MARKUP], warnings=[MARKUP], player=MARKUP)
    certify(folder, sentences=[MARKUP, "\udcff\u202e"])
    with (folder / "config.yaml").open("a") as file:
        file.write(f"# {MARKUP}\n")
    page = page_of(folder)
    assert not {"img", "b"} & set(page.tags) and page.links == ["data:,"]
    assert page.text.count(MARKUP) == 5
    assert "<b>run" in page.text and r"\udcff\u202e" in page.text


def test_a_layer_named_like_a_formula_keeps_its_name(run):
    for name in ("units.csv", "layers.csv"):
        (run / name).write_text((run / name).read_text().replace("hidden", "'=hidden"))
    page = page_of(run)
    assert page.data["units"]["layers"][0]["name"] == "=hidden" and page.series("=hidden")


def test_gaps_are_unknown_where_the_certificate_gives_none(run):
    assert "gap_upper" not in page_of(run).data["units"]["figures"]
    certify(run)
    page, rest = page_of(run), [np.nan] * (len(pd.read_csv(run / "units.csv")) - 2)
    np.testing.assert_allclose(page.figure("gap_upper"), [0.12401, 0.5, *rest], rtol=1e-5)
    np.testing.assert_allclose(page.figure("gap_lower"), [0.12349, np.nan, *rest], rtol=1e-5)
    assert "out of date" not in page.text


@pytest.mark.parametrize(
    ("lower", "upper", "text"),
    [
        (0.12399, 0.12401, "0.123 to 0.125"),
        (0.0, 0.3, "0 to 0.3"),
        (None, 0.3, "at most 0.3"),
        (0.2, None, "at least 0.2"),
        (None, None, "unknown"),
    ],
)
def test_a_saving_is_rounded_outwards_and_may_lack_an_end(lower, upper, text, run):
    saving = {"could_save_now_at_least": lower, "could_save_now": upper, "train_loss": 0.7}
    certify(run, headline=saving)
    assert f"save now{text}with gates held fixed; training loss is 0.7" in page_of(run).text


def test_what_a_layer_could_save_is_beside_the_verdict_and_links_to_the_layer(run):
    saving = {"layer": "hidden", "layer_could_save": 0.25, "layer_could_save_interval": [0.2, 0.3]}
    certify(run, headline=saving)
    assert "0.25layer hidden; in the real network; 95% interval 0.2 to 0.3" in page_of(run).text
    assert 'layer <a href="#search=hidden">' in (run / "report.html").read_text("utf-8")


def test_a_saving_that_is_not_proved_says_so(run):
    saving = {"could_have_saved": 1, "could_have_saved_estimate": {"rounds": 3}}
    certify(run, headline=saving | {"holds": "if convex"})
    assert "at most 1an estimate; if the error is convex;" in page_of(run).text


def test_a_certificates_warnings_come_first_and_do_not_take_the_place_of_its_verdict(run):
    before, after = "Warning: all are dead.", "Warning: the replay differs."
    certify(run, sentences=[before, "Settled.", after, "The rest."], warnings=[after, before])
    text = page_of(run).text
    assert text.count(before) == text.count(after) == 1
    assert max(text.index(before), text.index(after)) < text.index("Settled.")
    assert text.index("Settled.") < text.index("As of round 12.") < text.index("The rest.")


def test_a_certificate_of_an_earlier_round_says_so(run):
    certify(run, at_round=8)
    page = page_of(run)
    assert "The certificate is of round 8, and the run is at round 12." in page.text
    assert page.data["units"]["gapNote"] == "as of round 8"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_under_a_limit_on_addresses_the_page_is_written_and_says_what_it_lacks(run, tmp_path):
    command = 'ulimit -v 16000000; XDG_CACHE_HOME="$2" exec "$0" -m deepgames.cli report "$1"'
    subprocess.run(["bash", "-c", command, sys.executable, run, tmp_path], check=True)
    assert vega.NO_ENGINE in Page(run / "report.html").text


def test_the_layers_curves_are_of_the_logged_figures(run):
    layers = pd.read_csv(run / "layers.csv").assign(bound_max=9.0)
    steps, regret, _ = curves.layer_sections(layers, {"hidden": "ps_pred"})
    drawn = {series.label: list(series.y) for series in regret.charts[0].series}
    hidden = layers[layers["layer"] == "hidden"]
    assert drawn["median unit"] == hidden["regret_median"].tolist()
    assert drawn["largest"] == hidden["regret_max"].tolist()
    assert drawn["largest bound on PS-Pred regret"] == [9, 9, 9]
    ratio, gradient, length, rate = (chart.series[0].y for chart in steps.charts)
    np.testing.assert_allclose(ratio * hidden["weight_norm"], length)
    np.testing.assert_allclose([gradient, length], hidden[["gradient_norm", "step_norm"]].T)
    np.testing.assert_allclose(rate, 0.1, rtol=1e-4)  # the config's learning rate


def test_the_layers_whose_steps_stand_out_are_named():
    steps = {"a": 1, "fast": 30, "b": 2, "slow": 0.1, "frozen": 0, "norm/bias": 900}
    rows = pd.DataFrame({"layer": list(steps), "step_norm": list(steps.values())})
    rows = rows.assign(round=1, weight_norm=100, gradient_norm=1, units=[4] * 5 + [1])
    ranked, still = curves._steps(dict(list(rows.groupby("layer"))), "").lines
    assert "highest in layer fast (0.3) and lowest in layer slow (0.001)" in ranked
    assert still == "Every step that was measured is 0 in layer frozen."


def test_an_old_folders_medians_leave_out_units_that_never_woke(tmp_path):
    folder = RELEASED.with_name("release-0.2") / "nprop"
    units = pd.read_csv(folder / "units.csv").query("layer == 'tokens/embedding'")
    woke = units["regret"][units["waking_rounds"] > 0]
    assert len(woke) < len(units)
    drawn = page_of(folder, out=tmp_path).series("tokens/embedding")["median unit"]
    np.testing.assert_allclose(
        [drawn[key][-1] for key in ("low", "y", "high")], woke.quantile([0.1, 0.5, 0.9]), 1e-4
    )


def test_no_panel_is_empty_and_a_flat_one_becomes_a_sentence(run):
    layers = pd.read_csv(run / "layers.csv").assign(zero_weights=0, dead_on_validation=np.nan)
    layers = layers.assign(wake_rate=1, awake_share=np.where(layers["layer"] == "hidden", 0.5, 1))
    *_, waking = curves.layer_sections(layers, {})
    assert [(c.title, len(c.series)) for c in waking.charts] == [("Awake share so far", 1)]
    assert "Awake share so far: always 100% in 1 of 2 layers" in waking.lines[0]
    assert "exactly zero: always 0% in 2 of 2 layers" in waking.lines[0]


def test_a_figure_has_every_shape_marks_log_scales_and_keeps_text_as_text():
    x = np.linspace(1e5, 2e6, 5)
    spans = [1.5, 6, 90, 1e4, 1e300]
    drawn = [Chart(MARKUP, "round", [Series(MARKUP, x, np.geomspace(1, s, 5))]) for s in spans]
    shapes = [Series(shape, [1, 2, 3], [1, 9, 99], shape=shape) for shape in charts.SHAPES]
    (svg,) = vega.as_svg([charts.sheet_spec([*drawn, Chart("shapes", "x", shapes)])])
    root = ElementTree.fromstring(svg)
    texts = list(root.itertext())
    assert texts.count("log scale") == 4 and MARKUP in texts and "NaN" not in svg
    for group in root.iterfind(".//*[@class='mark-text role-axis-label']"):
        assert sum(bool(label.text) and label.get("opacity") != "0" for label in group) >= 2
    symbols = root.iterfind(".//*[@class='mark-symbol role-mark']")
    assert sum(map(len, symbols)) == 5 * 3  # of the eight shapes, five have them


def test_the_sheet_of_weights_has_a_tile_for_each_unit_in_red_and_blue():
    svg = figures.weights_sheet(np.array([[2.0, -2], [0, 0]]).reshape(2, 1, 2, 1))
    png = base64.b64decode(re.search('base64,([^"]+)', svg)[1])
    red, blue, *rest = np.asarray(Image.open(io.BytesIO(png)))[0].tolist()
    assert (red, blue, rest) == ([207, 52, 52], [31, 111, 180], [[255] * 3] * 4)


def test_a_diverged_run_says_so(sweep, tmp_path):
    page = Page(write_report(sweep / "members/0002", out=tmp_path))
    assert "The run diverged in round" in page.text
    assert {"Units", "Regret"} <= set(page.headings)
    assert "Regret is not finite in hidden" in page.text


@pytest.mark.parametrize("rows", [0, 1])
def test_a_run_killed_in_a_row_of_metrics_is_reported(rows, run):
    edit_json(run / "summary.json", status="interrupted", rounds=0, layers={}, test_error=None)
    lines = (run / "metrics.csv").read_text().splitlines(keepends=True)
    (run / "metrics.csv").write_text("".join(lines[: rows + 1]) + "8,0.")
    for name in ["weights", "12", "8", "4"][: 4 - rows]:
        (run / f"history/{name}.npz").unlink()
    page = page_of(run)
    assert "interrupted" in page.text and "Test error" not in page.text
    assert ("Loss and error" in page.headings) == ("Units" in page.headings) == bool(rows)
    if rows:  # the units.csv that is there is not of this round
        assert "after round 4" in page.text and page.figure("waking_rounds").max() == 4
    else:
        assert "no figures of single units" in page.text


def test_a_released_folder_shows_its_units_and_says_what_it_lacks(tmp_path):
    page = page_of(RELEASED / "finished", out=tmp_path)
    assert "no history of single units" in page.text and "history" not in page.data["units"]
    assert "relative_regret" not in page.data["units"]["figures"]
    regrets = pd.read_csv(RELEASED / "finished/units.csv")["regret"]
    np.testing.assert_allclose(page.figure("regret"), regrets, rtol=1e-5)


def test_a_damaged_history_is_named(run):
    (run / "history/8.npz").write_bytes((run / "history/8.npz").read_bytes()[:100])
    with pytest.raises(lab.BadInput, match="8.npz"):
        write_report(run)


def test_a_sweep_ends_with_a_comparison_of_its_settings(swept):
    sweep, printed = swept
    assert all(text in printed for text in ("±", "2 diverged"))
    assert re.search(r"^ *0\.1 .* best *$", printed, re.MULTILINE)
    page = Page(sweep / "report.html")
    assert "The best setting is player.learning_rate=0.1." in page.text
    assert page.headings == ["Results", "Comparison", "Config of the first run"]
    for text in ("4 runs in 2 settings", "player.learning_rate=0.1", "2 diverged"):
        assert text in page.text
    assert (sweep / "figures/comparison.pdf").is_file()


def test_curves_are_means_over_seeds_by_rounds_and_by_seconds(sweep):
    runs = [pd.read_csv(sweep / f"members/000{index}/metrics.csv") for index in (0, 1)]
    mean, drawn = (runs[0] + runs[1]) / 2, comparison.curves({"both": runs}).charts
    half = 12.7062 * (runs[0] - runs[1])["online_loss"].abs() / 2  # Student's t, 1 df
    for chart, x in zip(drawn, ("round", "seconds"), strict=False):
        (series,) = chart.series
        np.testing.assert_allclose([series.x, series.y], mean[[x, "online_loss"]].T)
        np.testing.assert_allclose(series.band[1], mean["online_loss"] + half, rtol=1e-5)


def settings(*errors):
    rows = [
        {"rate": rate, "seed": seed, "validation_error": error, "validation_loss": 1}
        for rate, by_seed in enumerate(errors)
        for seed, error in enumerate(by_seed)
    ]
    return lab.summarise(pd.DataFrame(rows).assign(online_loss=1, test_loss=1, test_error=0.5))


@pytest.mark.parametrize(
    ("errors", "notes", "verdict"),
    [
        ([[0.1, 0.2, 0.3], [0.15, 0.251, 0.349]], ["best", ""], "The best setting is rate=0."),
        ([[0.1, 0.2, 0.3], [0.3, 0.2, 0.2], [0.9] * 3], ["lowest", "tied", ""], "from 1 other"),
        ([[0.1, 0.3], [0.11, 0.31]], ["lowest", "tied"], "No setting is clearly best."),
        ([[0.1], [0.9]], ["lowest", ""], "one seed cannot show"),
    ],
)
def test_a_setting_is_best_only_if_the_seeds_tell_it_from_the_rest(errors, notes, verdict):
    table = settings(*errors)
    assert [row[-1] for row in sweep_table(table).rows] == notes
    assert verdict in sweep_verdict(table)


def test_a_clear_lead_is_that_of_a_paired_t_test():
    draws = np.random.default_rng(0).normal([[0.3], [0.33]], 0.02, (20, 2, 4))
    expected = [stats.ttest_rel(*errors).pvalue < 0.05 for errors in draws]
    assert [settings(*errors)["clear_lead"].any() for errors in draws] == expected
    assert 3 < sum(expected) < 17


def test_an_interval_of_errors_stays_between_none_and_all():
    rows = sweep_table(settings([0.2, 0.34], [0.02, 0.03], [0.5, 0.51])).rows
    cells = ["27.00% (0.0% to 100.0%)", "2.50% (0.0% to 8.9%)", "50.50% ± 6.35%"]
    assert [row[3] for row in rows] == cells


def test_runs_are_compared_by_the_keys_in_which_they_differ(sweep, run, tmp_path):
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("name: ogd", f"name: '{MARKUP}'"))
    edit_json(run / "summary.json", data_sha256="other")
    others = [sweep / "members/0000", sweep / "members/0001"]
    assert deepgames("report", run, *others, "--out", tmp_path / "out").exit_code == 0
    page = Page(tmp_path / "out/report.html")
    for text in ("3 runs in 2 settings", f"player.name{MARKUP}ogd", "not all have the same data"):
        assert text in page.text
    assert "img" not in page.tags and "lowest" not in page.text.partition("Comparison\n")[0]


def test_what_is_not_a_run_is_refused(run, tmp_path):
    for folders, message in [([tmp_path], "not a run folder"), ([run, run], "each once")]:
        with pytest.raises(lab.BadInput, match=message):
            write_report(*folders)


def test_tensorboard_has_the_rows_of_metrics(run):
    logged = {}
    for path in (run / "tensorboard").iterdir():
        records = path.read_bytes()
        while records:  # a length and its checksum, then an event and its checksum
            (size,) = struct.unpack("<Q", records[:8])
            event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
            logged |= {(v.tag, event.step): v.simple_value for v in event.summary.value}
    metrics = pd.read_csv(run / "metrics.csv")
    found = [logged["online_loss", at] for at in metrics["round"]]
    np.testing.assert_allclose(found, metrics["online_loss"], rtol=1e-6)
    assert ("regret_max/hidden", 12) in logged
