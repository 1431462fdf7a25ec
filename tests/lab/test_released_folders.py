"""Run folders as releases 0.1 and 0.2 wrote them. Never regenerate them: add a migration.

The JSON file beside them holds what that release itself gave when each was extended.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import deepgames as dg
from deepgames import lab
from deepgames.lab.build.experiment import prepare
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.store.checkpoints import read_checkpoint
from deepgames.lab.store.folder import read_summary
from deepgames.lab.store.naming import names_of
from deepgames.lab.store.reopening import reopen
from deepgames.report import write_report
from deepgames.units.ledger import accounts
from deepgames.units.stacks import unpacked
from tests.lab.runs import stored_state

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.1"
EXTENDED = json.loads((FIXTURES / "after-6-epochs.json").read_text())
ENDED = ["finished", "sweep/members/0001", "shared-ignoring-layout", "galore"]
MISPLAYED = {"galore": "works on matrices", "shared-ignoring-layout": "protagonist"}

pytestmark = pytest.mark.filterwarnings("ignore:This run was begun by an older release")


@pytest.fixture
def copies(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "copies")


@pytest.mark.parametrize("name", ["finished", "sweep/members/0001", "interrupted"])
def test_every_stored_array_is_in_the_state_and_the_count_that_it_lacks_is_unknown(name):
    catalogue = Catalogue([], read_summary(FIXTURES / name))
    experiment = reopen(FIXTURES / name, {}, catalogue, [])
    state = read_checkpoint(FIXTURES / name).state(experiment.shapes)
    arrays = jax.tree.leaves(state.replace(key=jax.random.key_data(state.key)))
    units = {layer.name: layer.units for layer in state.division.layers}
    by_layer = accounts(state), [unpacked(part, units) for part in state.awake_examples]
    held = {np.asarray(values).tobytes() for values in arrays + jax.tree.leaves(by_layer)}
    # The layers' clocks, which say only when sums are next tidied, have become one.
    stored = {n: v for n, v in stored_state(FIXTURES / name).items() if not n.endswith(":clock")}
    assert all(values.tobytes() in held for values in stored.values())
    assert np.isnan(dg.skipped_rounds(state))


@pytest.mark.parametrize("name", ENDED)
def test_it_predicts_with_the_test_loss_that_it_reported(name):
    data, trained = lab.load_data(name="parity", bits=5), lab.load(FIXTURES / name)
    rows = data.rows["test"]
    shares = trained.predict(data.x[rows])[["p(0)", "p(1)"]].to_numpy()
    loss = -np.log(shares[np.arange(len(rows)), data.y[rows]]).mean()
    assert loss == pytest.approx(trained.summary["test_loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXTENDED if name not in MISPLAYED])
def test_it_goes_on_as_it_would_have_in_its_own_release(name, copies):
    lab.resume(copies / name, {"train.epochs": 5})  # so that the newest format is read back too
    ended = lab.resume(copies / name, {"train.epochs": 6})
    summaries = [ended.summary] if isinstance(ended, lab.Run) else ended.to_dict("records")
    for summary, wanted in zip(summaries, EXTENDED[name], strict=True):
        assert {key: summary[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
        assert (summary["format"], summary["first_format"]) == (3, 1)
        assert pd.isna(summary["skipped_rounds"])


@pytest.mark.parametrize("name", MISPLAYED)
def test_one_that_was_played_wrongly_opens_but_is_not_played_again(name, copies, tmp_path):
    folder = copies / name
    for play in (lambda: lab.resume(folder, {"train.epochs": 6}), lambda: lab.certify(folder)):
        with pytest.raises(lab.BadInput, match=f"played this run's .*{MISPLAYED[name]}"):
            play()
    assert "Layers" in write_report(folder, figures=False).read_text("utf-8")
    assert lab.export(folder, tmp_path / "weights.safetensors").stat().st_size
    changes = {"player": "still", "train.start_from": str(folder), "train.rounds": 1}
    started = lab.run(folder / "config.yaml", changes, out=tmp_path / "new").summary
    assert started["test_loss"] == pytest.approx(read_summary(folder)["test_loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finished", "interrupted", "sweep/members/0000"])
def test_it_is_certified_with_the_regret_that_it_logged(name, copies):
    certificate = lab.certify(copies / name, {"certify.windows": 2})
    logged = pd.read_csv(copies / name / "metrics.csv").iloc[-1]
    assert certificate["at_round"] == logged["round"]
    epsilon = certificate["measures"]["equilibrium"]["coarse"]
    assert epsilon == pytest.approx(logged["max_regret"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [("finished", "Certificate"), ("interrupted", "10 rounds"), ("sweep", "2 runs")],
)
def test_it_is_reported(name, text, copies):
    assert text in write_report(copies / name).read_text("utf-8")


FORMAT_2 = FIXTURES.with_name("release-0.2")
LONGER = json.loads((FORMAT_2 / "after-12-rounds.json").read_text())


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "copies"))  # their text is book.txt


@pytest.mark.slow
@pytest.mark.parametrize("name", LONGER)
def test_layers_that_were_stored_apart_go_on_as_a_stack(name, format_2):
    summary = lab.resume(name, {"train.rounds": 12}).summary
    assert {key: summary[key] for key in LONGER[name]} == pytest.approx(LONGER[name], rel=1e-4)
    assert (summary["format"], summary["first_format"]) == (3, 2)


@pytest.mark.slow
def test_a_format_2_run_is_certified_and_reported(format_2):
    assert lab.certify("sleeping", {"certify.windows": 2})["replay_difference"] < 1e-4
    assert "Certificate" in write_report("sleeping", figures=False).read_text("utf-8")


def test_one_whose_roles_were_misread_still_predicts_but_cannot_go_on(format_2):
    assert len(lab.load("nprop").predict("3 times", length=4)["continuation"][0]) == 4
    catalogue = Catalogue([], read_summary(Path("nprop")))
    as_read_now = prepare("nprop/config.yaml", {"layers.block0/up.role": "output"}, catalogue)
    with pytest.raises(lab.BadInput, match="misread its layers or their roles"):
        read_checkpoint(Path("nprop")).state(as_read_now.shapes)


def test_a_new_link_in_a_chain_renames_no_array():
    def names(*links):
        tx = dg.per_unit(optax.chain(*links))
        return set(names_of(jax.eval_shape(tx.init, {"w": np.zeros(2)})))

    before = names(optax.adam(optax.constant_schedule(0.1)))
    assert before == {f"inner:layers:w:{name}" for name in ("count", "mu", "nu", "count:2")}
    assert before < names(dg.players.average(), optax.adam(optax.constant_schedule(0.1)))


@pytest.mark.slow
def test_a_race_of_release_0_2_is_reported_and_takes_another_seed(tmp_path):
    """Its runs' checkpoints are left out, since a race never reads those of a finished run."""
    folder = shutil.copytree(FIXTURES.with_name("release-0.2") / "race", tmp_path / "race")
    assert "adamw against sgd" in write_report(folder, figures=False).read_text("utf-8")
    before = pd.read_csv(folder / "finals.csv")
    results = lab.resume(folder, {"race.seeds": 2})
    finals = pd.read_csv(folder / "finals.csv")
    assert finals["validation_loss"][::2].tolist() == before["validation_loss"].tolist()
    # Nothing shows that the old runs took turns, so only the new ones are timed.
    assert results["seconds"].tolist() == pytest.approx(finals["train_seconds"][1::2].tolist())
