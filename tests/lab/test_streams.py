"""Data that are read as they are needed: shuffles, folders of arrays and sparse files."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import softmax
from scipy.stats import chisquare
from sklearn.datasets import dump_svmlight_file

from deepgames import lab
from deepgames.lab.build.experiment import prepare
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.data.dataset import shuffled
from deepgames.lab.data.source import fixed_sample
from deepgames.lab.train import feeding
from deepgames.lab.train.engine import Engine
from tests.lab.runs import assert_same_run, experiment_of

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(50, 4)).astype(np.float32), np.arange(50) % 3
CONFIG = {
    "network": [{"dense": "outputs", "init": "zeros", "bias": False}],
    "player": {"name": "optax.sgd", "learning_rate": 0.5, "whole": True},
    "train": {"rounds": 17, "batch_size": 8, "log_every": 4},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(feeding, "BLOCK_EXAMPLES", 24)  # three rounds
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/x.npy", X)
    np.save(tmp_path / "arrays/y.npy", Y)
    return tmp_path / "arrays"


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000, 65_537])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(np.arange(count), count, [0, 1])) == list(range(count))


def test_a_shuffle_puts_every_pair_first_equally_often():
    firsts = np.array([shuffled(np.arange(2), 6, [seed]) for seed in range(900)])
    counts = np.unique(firsts, axis=0, return_counts=True)[1]
    assert len(counts) == 30 and chisquare(counts).pvalue > 0.001


def test_a_sample_takes_one_row_from_each_stretch():
    assert ((fixed_sample(range(10, 10**12 + 10), 100) - 10) // 10**10).tolist() == [*range(100)]
    assert fixed_sample(range(3, 6), 100).tolist() == [3, 4, 5]


def test_a_trillion_examples_take_no_memory():
    class Endless:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            return np.array([index / 1e12]), 0.0

    catalogue = Catalogue(objects={"source": Endless()})
    tracemalloc.start()
    experiment = prepare(CONFIG, {"data.name": "given.source"}, catalogue)
    x, _ = experiment.source.on_host(experiment.rows_for(10**9, 10**9 + 50).ravel())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and 0.45 < x.mean() < 0.55


def test_the_splits_of_a_folder_share_no_example_and_lose_none(folder):
    data = lab.load_data(path=str(folder))
    assert [len(rows) for rows in data.rows.values()] == [36, 4, 10]
    x, y = data.read(RNG.permutation(50))
    order, wanted = np.argsort(x[:, 0]), np.argsort(X[:, 0])
    np.testing.assert_array_equal(np.c_[x, y][order], np.c_[X, Y][wanted])


def test_a_folders_own_test_set_is_kept_and_bytes_are_scaled(tmp_path):
    images = RNG.integers(0, 256, (50, 2, 2), np.uint8)
    for end, rows in {"train": slice(40), "test": slice(40, None)}.items():
        np.save(tmp_path / f"x_{end}.npy", images[rows])
        np.save(tmp_path / f"y_{end}.npy", Y[rows])
    data = lab.load_data(path=str(tmp_path))
    x, y = data.read(np.array(data.rows["test"]))
    np.testing.assert_allclose(x, images[40:, :, :, None] / 255, rtol=1e-6)
    assert y.tolist() == Y[40:].tolist()


@pytest.mark.parametrize(
    ("arrays", "keys", "message"),
    [
        ({"y": Y[:49]}, {}, r"x has \[50\] examples but y has \[49\]"),
        ({"x": np.where(np.arange(50)[:, None] == 7, np.nan, X)}, {}, "example 7 is not finite"),
        ({"y": Y - 1}, {}, "example 0 holds -1"),
        ({}, {"pool": 2}, "data.pool does not apply to npy"),
    ],
)
def test_a_bad_folder_is_refused(folder, arrays, keys, message):
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    with pytest.raises(lab.BadInput, match=message):
        lab.load_data(path=str(folder), **keys)


def descended(experiment):
    """The weights after plain gradient descent on the experiment's rounds."""
    x, y = experiment.source.on_host(np.arange(50))
    w = np.zeros((4, 3))
    for rows in experiment.rows_for(0, 17):
        rows = rows[rows >= 0]
        w -= 0.5 * x[rows].T @ (softmax(x[rows] @ w, axis=1) - np.eye(3)[y[rows]]) / len(rows)
    return w


@pytest.mark.slow
def test_each_member_plays_its_own_epochs_across_blocks(folder):
    members = [experiment_of(CONFIG, {"data.path": str(folder), "seed": s}) for s in (0, 1)]
    epochs = [one.rows_for(0, 10).reshape(2, -1) for one in members]
    assert {tuple(sorted(own)) for own in np.concatenate(epochs)} == {(-1,) * 4 + (*range(36),)}
    assert len(np.unique(np.concatenate(epochs), axis=0)) == 4
    engine = Engine(*members)
    state, losses, _ = engine.play(engine.start(), 0, 7)
    engine.play(
        jax.tree.map(jax.numpy.copy, state), 7, 17
    )  # as when a divergence is looked for, rounds are played again
    (kernels,) = next(iter(engine.play(state, 7, 17)[0].params.values())).values()
    np.testing.assert_allclose(kernels, [descended(one) for one in members], atol=1e-5)
    assert losses.shape == (2, 7)


@pytest.mark.slow
def test_a_streamed_run_resumes_exactly_and_replays(folder, tmp_path):
    config = CONFIG | {"data": {"path": str(folder)}}
    lab.run(config, out=tmp_path / "straight")
    lab.run(config, {"train.rounds": 7}, out=tmp_path / "halves")
    lab.resume(tmp_path / "halves", {"train.rounds": 17})
    assert_same_run(tmp_path / "halves", tmp_path / "straight")
    light = {"certify.nash": {}, "certify.hindsight": {}}
    assert lab.certify(tmp_path / "halves", light)["replay_is_identical"]
    assert len(lab.load(tmp_path / "halves").predict(folder / "x.npy")) == 50
    np.save(folder / "y.npy", Y[::-1])
    with pytest.raises(lab.BadInput, match="The data have changed"):
        lab.resume(tmp_path / "halves", {"train.rounds": 18})


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """A file that a dense table of would not fit; and its matrix."""
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.01")
    matrix = scipy.sparse.random(500, 1000, 0.01, random_state=0).toarray() * 9
    matrix[:, -1] = np.arange(500) % 2 * 4 - 2
    dump_svmlight_file(matrix, matrix[:, -1] > 0, str(tmp_path / "wide"), zero_based=False)
    return str(tmp_path / "wide"), matrix


def test_a_wide_libsvm_file_is_kept_sparse_and_scaled_on_training_rows(wide):
    path, matrix = wide
    data = lab.load_data(path=path)
    largest = np.abs(matrix[data.rows["train"]]).max(axis=0)
    x, y = data.read(np.arange(500))
    np.testing.assert_allclose(x, matrix / np.where(largest, largest, 1), rtol=1e-6)
    assert y.tolist() == [0, 1] * 250
    with pytest.raises(lab.BadInput, match="As a dense table it needs"):
        lab.load_data(path=path, sparse=False)


@pytest.mark.slow
def test_a_sparse_file_trains_and_is_predicted(wide, tmp_path, monkeypatch):
    monkeypatch.delenv("DEEPGAMES_MEMORY_GB")
    path, matrix = wide
    run = lab.run(CONFIG, {"data.path": path, "data.sparse": True}, out=tmp_path / "run")
    trained = lab.load(run.folder)
    assert trained.predict(path)["prediction"].tolist() == [0, 1] * 250
    np.testing.assert_allclose(trained.predict(matrix[:3]), trained.predict(path)[:3], rtol=1e-5)
    (tmp_path / "new").write_text("0 1001:1\n")
    with pytest.raises(lab.BadInput, match="feature 1001"):
        trained.predict(tmp_path / "new")
