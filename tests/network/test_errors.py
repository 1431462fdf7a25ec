import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from deepgames import errors

RNG = np.random.default_rng(0)
OUT, TARGETS = 2 * RNG.normal(size=(2, 6, 3))
LABELS, BITS = np.array([0, 1, 2, 2, 1, 0]), np.array([0, 1, 1, 0, 1, 0])
SIGNS, SHARES = 2 * BITS - 1, softmax(TARGETS, axis=1)
MARGINS = [max(0, 1 + np.delete(out, y).max() - out[y]) for out, y in zip(OUT, LABELS, strict=True)]
CASES = {
    "squared": (errors.squared, OUT, TARGETS, ((OUT - TARGETS) ** 2).sum(1)),
    "squared column": (errors.squared, OUT[:, :1], BITS, (OUT[:, 0] - BITS) ** 2),
    "logistic bits": (errors.logistic, OUT[:, :1], BITS, np.log1p(np.exp(-SIGNS * OUT[:, 0]))),
    "logistic signs": (errors.logistic, OUT[:, 0], SIGNS, np.log1p(np.exp(-SIGNS * OUT[:, 0]))),
    "logistic large": (errors.logistic, np.array([1e4, 1e4]), BITS[:2], [1e4, 0]),
    "hinge": (errors.hinge, OUT[:, :1], BITS, np.maximum(0, 1 - SIGNS * OUT[:, 0])),
    "hinge classes": (errors.hinge, OUT, LABELS, MARGINS),
    "entropy": (errors.cross_entropy, OUT, LABELS, -log_softmax(OUT, 1)[np.arange(6), LABELS]),
    "entropy soft": (errors.cross_entropy, OUT, SHARES, -(SHARES * log_softmax(OUT, 1)).sum(1)),
}


@pytest.mark.parametrize("case", CASES)
def test_one_loss_an_example(case, x64):
    error, outputs, y, expected = CASES[case]
    np.testing.assert_allclose(jax.jit(error)(outputs, y), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("error", "width", "label"),
    [
        (errors.cross_entropy, 3, -1),
        (errors.cross_entropy, 3, 3),
        (errors.hinge, 3, 3),
        (errors.logistic, 1, 2),
    ],
)
def test_a_label_out_of_range_is_refused_or_under_jit_is_nan(error, width, label):
    outputs, y = np.float32(OUT[:2, :width]), np.array([1, label])
    with pytest.raises(ValueError, match=f"but got {label}"):
        error(outputs, y)
    assert np.isnan(jax.jit(error)(outputs, y)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("error", "outputs", "y", "message"),
    [
        (errors.squared, OUT, TARGETS[:, :1], "one target for each output"),
        (errors.cross_entropy, OUT[:, :1], BITS, "use logistic"),
        (errors.cross_entropy, OUT, LABELS * 1.0, "integer labels"),
    ],
)
def test_shapes_never_broadcast(error, outputs, y, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(error, outputs, y)
