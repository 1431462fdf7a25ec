"""Weights that a run starts from keep the meaning of their inputs and outputs, or are refused."""

import json

import numpy as np
import pandas as pd
import pytest

from deepgames import lab
from deepgames.lab.config.loading import parse_overrides
from tests.lab.runs import experiment_of

SIZE = np.linspace(0, 1, 60)
PETS = pd.DataFrame({"size": SIZE, "colour": ["red", "grey", "tan"] * 20, "price": 100 * SIZE})
PETS["kind"] = np.array(["ant", "cat", "dog"])[np.digitize(SIZE, [0.3, 0.6])]
# Hidden layers as wide as the inputs and as the outputs must not be taken for the two ends.
WIDTHS = {"first": 5, "second": 3, "head": "outputs"}
TABLE = {
    "network": [{"name": name, "dense": width} for name, width in WIDTHS.items()],
    "player": "still",
    "train": {"rounds": 1},
}
TEXT = {"model": {"name": "transformer", "width": 8, "depth": 1, "heads": 1}, "player": "still"}


@pytest.fixture
def started(tmp_path):
    """The source of a run on `new`, from one on `old`; and the old data."""

    def started(old, new, afresh=None, keys=None, changes=None, model=None):
        for name, content in {"old": old, "new": new}.items():
            is_text = isinstance(content, str)
            (tmp_path / name).write_text(content if is_text else content.to_csv(index=False))
        keys = keys or ({"context": 8, "tokens": "characters"} if is_text else {"target": "kind"})
        data = lab.load_data(path=str(tmp_path / "old"), **keys)
        (tmp_path / "preprocessing.json").write_text(json.dumps(data.preprocessing))
        section = keys | {"path": str(tmp_path / "new")} | (changes or {})
        origin = {"train.start_from": str(tmp_path), "train.start_afresh": afresh}
        config = (TEXT if is_text else TABLE) | {"data": section}
        if model is None:
            return experiment_of(config, origin).source, data
        (tmp_path / "own.py").write_text(model)
        config["model"] = {"name": "own.net"}
        return experiment_of(config, origin, plugins=[tmp_path / "own.py"]).source, data

    return started


@pytest.mark.parametrize("target", ["kind", "price"])
def test_some_of_the_old_rows_are_prepared_as_they_were(target, started):
    rows = np.flatnonzero((PETS["kind"] != "ant") & (PETS["colour"] != "grey"))
    source, old = started(PETS, PETS.iloc[rows, ::-1], keys={"target": target})
    np.testing.assert_equal(source.resident, (old.x[rows], old.y[rows]))


def test_fewer_characters_keep_their_numbers(started):
    source, _ = started("abc" * 100, "cb" * 100)
    assert source.on_host(np.arange(1))[0].tolist() == [[2, 1] * 4]


SPARE_ROWS = """
import flax.linen as nn
def net(outputs):
    return nn.Sequential([nn.Embed(128, 4), nn.Dense(outputs)])
"""


def test_a_table_with_rows_to_spare_keeps_its_characters_under_a_fresh_head(started):
    source, _ = started("abc" * 100, "cb" * 100, ["layers_1"], model=SPARE_ROWS)
    assert source.on_host(np.arange(1))[0].tolist() == [[2, 1] * 4]
    with pytest.raises(lab.BadInput, match="inputs .*layers_0/embedding"):
        started("abc" * 100, "ab!" * 100, ["layers_1"], model=SPARE_ROWS)


@pytest.mark.parametrize(
    ("new", "message", "afresh"),
    [
        (PETS.replace("ant", "elk"), r"classes \['ant'\] are only there, and \['elk'\]", "head"),
        (PETS.rename(columns={"size": "age"}), r"columns \['size'\] are only there", "first"),
        (PETS.replace("tan", "blue"), "inputs .*'tan'.*'blue'", "f*"),
    ],
)
def test_a_table_of_another_meaning_needs_that_end_afresh(new, message, afresh, started):
    with pytest.raises(lab.BadInput, match=message):
        started(PETS, new, ["second"])
    started(PETS, new, [afresh])


def test_a_fresh_head_has_the_new_classes_only(started):
    source, _ = started(PETS, PETS[PETS["kind"] != "ant"], ["head"])
    assert source.preprocessing["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("new", "changes", "message"),
    [("ab!", {}, r"characters \['c'\] are only there"), ("abc", {"tokens": "bytes"}, "bytes here")],
)
def test_other_tokens_are_refused(new, changes, message, started):
    with pytest.raises(lab.BadInput, match=message):
        started("abc" * 100, new * 100, changes=changes)


def test_ids_of_another_vocabulary_are_refused(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(200) % 5)
    section = {"path": str(tmp_path / "ids.npy"), "context": 8, "vocabulary": 5}
    (tmp_path / "preprocessing.json").write_text(json.dumps(lab.load_data(**section).preprocessing))
    changes = {"train.start_from": str(tmp_path), "data.vocabulary": 6}
    with pytest.raises(lab.BadInput, match="vocabulary: 5 there, and 6 here"):
        experiment_of(TEXT | {"data": section}, changes)


def test_a_pattern_in_a_command_is_no_yaml_alias():
    assert parse_overrides(["train.start_afresh=*lora*"]) == {"train.start_afresh": "*lora*"}


@pytest.mark.slow
def test_an_export_carries_its_meaning_into_a_run_that_resumes(tmp_path):
    config = TABLE | {"data": {"target": "kind"}}
    first = lab.run(config, data=PETS, out=tmp_path / "first")
    origin = {"train.start_from": lab.export(first.folder, tmp_path / "w")}
    second = lab.run(config, origin, data=PETS.iloc[30:, ::-1], out=tmp_path / "second")
    (tmp_path / "w").unlink()
    lab.resume(second.folder, {"train.rounds": 2})
    pd.testing.assert_frame_equal(*(lab.load(run.folder).predict(PETS) for run in (first, second)))
    by_place = PETS[["price", "colour", "size"]].to_numpy()  # as the second run's data had them
    pd.testing.assert_frame_equal(*map(lab.load(second.folder).predict, (PETS, by_place)))
