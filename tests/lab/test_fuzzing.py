"""Any config, override or table is accepted or refused as bad input. Nothing else is raised."""

import contextlib
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, configuration, given, settings
from hypothesis import strategies as st

from deepgames.lab import BadInput, load_data, run
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import load_config, parse_overrides
from deepgames.lab.config.schema import Config, DataConfig, LayerConfig, TrainConfig
from deepgames.lab.data.new_rows import prepare_rows
from deepgames.lab.store.folder import write_config
from tests.lab.runs import experiment_of

# Hypothesis keeps caches even with no database, by default in the working folder.
_HOME = tempfile.TemporaryDirectory()
configuration.set_hypothesis_home_dir(_HOME.name)
fuzz = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

CONFIG = {
    "data": {"name": "regimes", "examples": 20},
    "network": [{"dense": 2}, {"dense": "outputs"}],
    "player": {"name": "ogd", "learning_rate": 0.1},
}
KEYS = [
    *Config.model_fields,
    *(f"data.{key}" for key in DataConfig.model_fields),
    *(f"train.{key}" for key in TrainConfig.model_fields),
    *(f"network.0.{key}" for key in LayerConfig.model_fields),
    *("player.name", "player.learning_rate", "within.name", "network.9", "network.²", "seed.x"),
]
WORDS = st.sampled_from(
    [
        *"0 1 -1 2 0.5 1e400 .nan null true No ${x ??? ~x *a &a << = !!bool !!set relu ogd".split(),
        *("digits", "l2_ball", "csv", "utf-16", "hex", "\\0", "''", str(10**12), str(10**400)),
    ]
)
VALUES = st.recursive(
    WORDS | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(st.just("name") | inner, inner).map(lambda pair: f"{{{pair[0]}: {pair[1]}}}")
    ),
    max_leaves=4,
)
CELLS = st.sampled_from(
    [*'0 1 2 1.5 1,5 1,200 01 1e39 inf NA - a b y " "a" 1:2 ² total ${x'.split(), "", " ", "\0"]
)
TABLE_KEYS = st.fixed_dictionaries(
    {"target": st.sampled_from(["y", 0, -1, None])},
    optional={
        "header": st.booleans(),
        "quotes": st.booleans(),
        "skip": st.sampled_from([1, 10**30]),
        "separator": st.sampled_from([",", " ", '"', "\n", "ab"]),
        "encoding": st.sampled_from(["utf-8", "latin-1", "hex"]),
        "decimal": st.sampled_from(".,"),
        "task": st.sampled_from(["classification", "regression", "autoencoding"]),
        "missing": st.lists(CELLS, max_size=1),
        "categorical": st.sampled_from([0, -1]),
        "ignore": st.sampled_from([0, -1]),
    },
)


@st.composite
def tables(draw):
    """A sound table with a few cells spoilt, or a heap of cells."""
    rows = [["x", "z", "y"], *([str(row), "ab"[row % 2], str(row % 2)] for row in range(8))]
    for row, place, cell in draw(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2), CELLS))):
        rows[row][place] = cell
    rows = draw(st.just(rows) | st.lists(st.lists(CELLS, max_size=4), max_size=6))
    separator = draw(st.sampled_from(",;\t| "))
    return "\n".join(map(separator.join, rows)).encode()


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.1")


@pytest.mark.slow
@fuzz
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2), st.booleans())
def test_overrides(tmp_path, changes, is_for_file):
    (tmp_path / "table.csv").write_text("x,y\n" + "1,a\n2,b\n" * 5)
    table = {"data": {"path": str(tmp_path / "table.csv"), "target": "y"}}
    words = [f"{key}={value}" for key, value in changes.items()]
    with contextlib.suppress(BadInput):
        parse_overrides(words, grid=True)
    try:
        source = CONFIG | table if is_for_file else CONFIG
        config = experiment_of(source, parse_overrides(words)).config
    except BadInput:
        return
    write_config(tmp_path, config)
    assert load_config(tmp_path / "config.yaml", {}, Catalogue()).data == config.data


@fuzz
@given(st.dictionaries(st.sampled_from([*Config.model_fields, "<<", "1"]), VALUES, max_size=2))
def test_config_files(tmp_path, changes):
    text = "".join(f"{key}: {value}\n" for key, value in (CONFIG | changes).items())
    (tmp_path / "config.yaml").write_text(text, "utf-8")
    with contextlib.suppress(BadInput):
        experiment_of(tmp_path / "config.yaml")


@fuzz
@given(tables(), TABLE_KEYS)
def test_tables(tmp_path, content, keys):
    (tmp_path / "table.txt").write_bytes(content)
    with contextlib.suppress(BadInput):
        data = load_data(path=str(tmp_path / "table.txt"), **keys)
        assert np.isfinite(data.x).all() and len(data.x) == len(data.y)


@fuzz
@given(tables())
def test_rows_to_predict(tmp_path, content):
    (tmp_path / "new.csv").write_bytes(content)
    columns = [{"name": "x", "fill": 0, "mean": 0, "scale": 1}, {"name": "z", "categories": ["a"]}]
    known = {"columns": columns, "reading": {"columns": ["x", "z", "y"]}}
    with contextlib.suppress(BadInput):
        assert prepare_rows(tmp_path / "new.csv", known, DataConfig(), {})[0].shape[1] == 2


@fuzz
@given(st.binary(max_size=30), st.sampled_from("csv gz bz2 xz zip zst tar xlsx pq npz bin".split()))
def test_bytes_under_any_suffix(tmp_path, content, suffix):
    (path := tmp_path / f"data.{suffix}").write_bytes(content)
    with contextlib.suppress(BadInput):
        load_data(path=str(path), task="autoencoding")


@pytest.mark.parametrize(
    ("key", "value"), [("examples", 10**9), ("examples", 10**400), ("drift", [10**20])]
)
def test_a_huge_count_is_refused_by_its_key(key, value):
    with pytest.raises(BadInput, match=f"data.{key}"):
        run(CONFIG, {f"data.{key}": value})
