"""Independent answers, in NumPy and SciPy: nothing here imports deepgames."""

import numpy as np
from scipy.optimize import linprog, minimize
from scipy.special import log_softmax


def columns(layer):
    """A layer's weights, a column a unit, bias last."""
    bias = np.asarray(layer["bias"], float)
    return np.vstack([np.reshape(layer["kernel"], (-1, len(bias))), bias])


def as_layer(matrix):
    return {"kernel": matrix[:-1], "bias": matrix[-1]}


def with_ones(x):
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1)


def squared(outputs, y):
    return ((outputs - y) ** 2).sum(axis=1)


def cross_entropy(outputs, y):
    return -log_softmax(outputs, axis=1)[np.arange(len(y)), y]


def slopes(function, w, h=1e-6):
    """Central differences, with the axis of `w` last."""
    nudges = h * np.eye(len(w))
    return np.stack([(function(w + e) - function(w - e)) / (2 * h) for e in nudges], axis=-1)


def frozen_outputs(forward, weights, layer, units):
    """The outputs' tangent in those units' weights, as a function of their flat vector."""

    def outputs(w):
        changed = weights[layer].copy()
        changed[:, units] = w.reshape(len(units), -1).T
        return forward(weights | {layer: changed})

    own = weights[layer][:, units].T.ravel()
    at, jacobian = outputs(own), slopes(outputs, own)
    return own, lambda w: at + jacobian @ (w - own)


def least(loss, d, kind, size):
    """The minimum of a smooth convex function over a set."""
    function, start, bounds, limits = loss, np.zeros(d), None, []
    if kind == "box":
        bounds = [(-size, size)] * d
    elif kind == "l2":
        limits = [{"type": "ineq", "fun": lambda w: size**2 - w @ w}]
    elif kind == "l1":
        function, start, bounds = (
            lambda v: loss(v[:d] - v[d:]),
            np.zeros(2 * d),
            [(0, size)] * 2 * d,
        )
        limits = [{"type": "ineq", "fun": lambda v: size - v.sum()}]
    else:
        start, bounds = np.full(d, 1 / d), [(0, 1)] * d
        limits = [{"type": "eq", "fun": lambda w: 1 - w.sum()}]
    options = {"ftol": 1e-12, "maxiter": 500}
    found = minimize(
        function,
        start,
        method="SLSQP",
        jac="3-point",
        bounds=bounds,
        constraints=limits,
        options=options,
    )
    assert found.status in (0, 8), found.message  # 8: no step improves on it
    return found.fun


def least_hinge(margins, d, bound):
    """The least mean over examples of the largest of `margins(w)`, affine in w, over a box."""
    at, jacobian = margins(np.zeros(d)), slopes(margins, np.zeros(d), 1.0)
    n, k = at.shape
    rows = np.hstack([jacobian.reshape(n * k, d), -np.repeat(np.eye(n), k, axis=0)])
    bounds = [(-bound, bound)] * d + [(None, None)] * n
    return linprog(np.r_[np.zeros(d), np.full(n, 1 / n)], rows, -at.ravel(), bounds=bounds).fun


def assert_closed_around(bracket, truth, tolerance=1e-5, oracle_error=1e-7):
    lower, upper = np.asarray(bracket.lower), np.asarray(bracket.upper)
    assert np.all(bracket.closed), (lower, upper)
    assert np.all(lower - oracle_error <= truth), (lower, truth)
    assert np.all(truth <= upper + oracle_error), (upper, truth)
    assert np.all(upper - lower <= tolerance * np.abs(lower) + 1e-11)
