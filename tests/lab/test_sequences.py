"""Arrays whose inputs are token ids, or whose labels have one for each step."""

import flax.linen as nn
import numpy as np
import pytest
from scipy.special import log_softmax

from deepgames import lab
from tests.lab.runs import experiment_of

RNG = np.random.default_rng(0)
IDS, REALS = RNG.integers(0, 30, (40, 6)), RNG.normal(size=(40, 6, 2)).astype(np.float32)
CONFIG = {
    "model": {"name": "transformer", "width": 8, "depth": 1, "heads": 2},
    "player": {"name": "optax.sgd", "learning_rate": 0.1},
    "train": {"rounds": 3, "batch_size": 4, "log_every": 3},
}


@pytest.fixture(params=["npz", "npy"])
def opened(request, tmp_path):
    def opened(x, y, model=None, **keys):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        np.save(tmp_path / "x.npy", x)
        np.save(tmp_path / "y.npy", y)
        path = tmp_path / "data.npz" if request.param == "npz" else tmp_path
        changes = {"data": {"path": str(path), **keys}}
        changes |= {"model": "given.model"} if model else {}
        return experiment_of(CONFIG, changes, **({"model": model} if model else {}))

    return opened


def pairs(experiment):
    x, y = experiment.source.on_host(np.arange(40))
    return sorted(zip(x.tolist(), y.tolist(), strict=True)), x.dtype


def test_integers_of_one_shape_are_tokens_with_a_note(opened):
    experiment = opened(IDS, IDS // 2)
    known = experiment.source.preprocessing
    assert (known["labels"], known["outputs"]) == ("tokens", 30)
    assert "Took x and y to be tokens" in known["notes"][0]
    assert pairs(experiment) == (sorted(zip(IDS.tolist(), (IDS // 2).tolist(), strict=True)), "i4")
    assert opened(IDS, IDS, vocabulary=50).setup.model.vocabulary == 50


def test_ids_with_one_label_are_kept_as_they_are(opened):
    experiment = opened(IDS, IDS[:, 0] % 2, tokens="ids")
    wanted = sorted(zip(IDS.tolist(), (IDS[:, 0] % 2).tolist(), strict=True))
    assert pairs(experiment) == (wanted, "i4")


def test_regression_on_integers_must_be_asked_for(opened):
    with pytest.raises(lab.BadInput, match="data.task: .*sequence .*regression"):
        opened(REALS, IDS)
    assert opened(IDS, IDS, nn.Dense(6), task="regression").setup.task.labels == "numbers"


@pytest.mark.parametrize(
    ("x", "y", "keys", "message"),
    [
        (IDS, IDS, {"vocabulary": 29}, r"example \d+ holds 29, but ids run from 0 to 28"),
        (IDS, IDS - 1, {}, "holds -1"),
        (IDS, REALS, {"task": "sequence"}, "a sequence needs integers"),
        (REALS, IDS[:, 0], {"tokens": "ids"}, "x must be integers"),
        (IDS, IDS[:, 0], {"vocabulary": 30}, "data.vocabulary needs"),
        (IDS, IDS % 2, {"task": "sequence"}, "the inputs have 30 ids.*Set it to 30"),
    ],
)
def test_bad_sequences_are_refused(opened, x, y, keys, message):
    with pytest.raises(lab.BadInput, match=message):
        opened(x, y, **keys).check()


@pytest.mark.slow
def test_a_label_for_each_step_is_learnt_in_nats_a_step_and_predicted(tmp_path):
    x, y = REALS, IDS % 3
    data = {"x_train": x[:30], "y_train": y[:30], "x_test": x[30:], "y_test": y[30:]}
    run = lab.run(CONFIG, {"data.task": "sequence"}, data=data, out=tmp_path, model=nn.Dense(3))
    with pytest.warns(UserWarning, match="Objects have no hash"):
        trained = lab.load(run.folder, model=nn.Dense(3))
    logits = x[30:] @ trained.variables["params"]["kernel"] + trained.variables["params"]["bias"]
    nats = -np.take_along_axis(log_softmax(logits, axis=2), y[30:, :, None], axis=2).mean()
    assert run.summary["test_loss"] == pytest.approx(nats, rel=1e-5)
    np.testing.assert_array_equal(trained.predict(x[30:]), logits.argmax(2))
