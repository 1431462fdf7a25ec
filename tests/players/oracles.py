"""Each rule as a plain NumPy loop, and projections by SciPy. Nothing here imports deepgames.

A set is (kind, size). A rule is a generator: it yields a play and is sent the gradient there.
"""

import itertools

import numpy as np
from scipy import linalg, optimize


def corners(within, d):
    kind, size = within
    return np.eye(d) if kind == "simplex" else size * np.r_[np.eye(d), -np.eye(d)]


def diameter(within, d):
    kind, size = within
    return {"simplex": np.sqrt(2), "box": 2 * size * np.sqrt(d)}.get(kind, 2 * size)


def least_loss(within, g):
    """The least <g, u> over the set, along the last axis of g."""
    kind, size = within
    if kind == "simplex":
        return g.min(-1)
    return -size * np.linalg.norm(g, {"l2": 2, "l1": np.inf, "box": 1}[kind], axis=-1)


def excess(within, w):
    """How far outside the set each row of w is."""
    kind, size = within
    if kind == "simplex":
        return np.maximum(-w.min(-1), abs(w.sum(-1) - 1))
    return np.linalg.norm(w, {"l2": 2, "l1": 1, "box": np.inf}[kind], axis=-1) / size - 1


def project(within, w, factor=None):
    """argmin over the set of ‖factor (v - w)‖."""
    (kind, size), d = within, len(w)
    if excess(within, w) <= 1e-14:
        return w
    factor = np.eye(d) if factor is None else factor / np.linalg.norm(factor, 2)
    if kind == "box":
        return optimize.lsq_linear(factor, factor @ w, (-size, size), "bvls", tol=1e-30).x
    if kind == "l2":
        _, values, axes = linalg.svd(factor)

        def point(log_multiplier):
            return values**2 / (values**2 + np.exp(log_multiplier)) * (axes @ w)

        root = optimize.brentq(lambda m: linalg.norm(point(m)) - size, -90, 60, xtol=1e-14)
        return axes.T @ point(root)
    # The point of a convex hull nearest to 0, from one non-negative least squares problem.
    hull = factor @ (corners(within, d) - w).T
    system = np.r_[hull, np.full((1, hull.shape[1]), abs(hull).max())]
    mixture = optimize.nnls(system, np.eye(d + 1)[d], maxiter=10_000)[0]
    return mixture / mixture.sum() @ corners(within, d)


def replay(rule, gradients):
    return np.array([next(rule), *map(rule.send, gradients)])


def ogd(w, within, rate):
    squares = 0
    for t in itertools.count(1):
        g = yield w
        squares += g @ g
        w = project(within, w - rate(t, squares) * g) if squares else w


def optimistic_ogd(w, within, rate):
    anchor = w
    while True:
        g = yield w
        anchor = project(within, anchor - rate * g)
        w = project(within, anchor - rate * g)


def adagrad(w, within):
    squares, side = 0, 1 if within[0] == "simplex" else 2 * within[1]
    while True:
        g = yield w
        squares = squares + g * g
        if np.any(squares):
            w = w - side / np.sqrt(2) * g / np.sqrt(squares)
            w = project(within, w, np.diag(squares**0.25))


def nprop(w, within, rate, epsilon):
    metric = epsilon * np.eye(len(w))
    while True:
        g = yield w
        metric = metric + np.outer(g, g)
        w = project(within, w - rate * linalg.solve(metric, g), linalg.cholesky(metric))


def coin_betting(w, within):
    first, bet, largest, total, sizes, reward = w, w, 1e-8, 0, 0, 0
    while True:
        g = yield w
        if excess(within, bet) > 1e-13 and g @ (bet - w) < 0:
            g = g - (g @ (bet - w)) * (bet - w) / np.sum((bet - w) ** 2)
        largest, total, sizes = np.maximum(largest, abs(g)), total - g, sizes + abs(g)
        reward = np.maximum(reward - g * (bet - first), 0)
        share = total / (largest * np.maximum(sizes + largest, 100 * largest))
        bet = first + share * (largest + reward)
        w = project(within, bet)


def matching(p, mass, plus=False, predictive=False, discount=1.0):
    """Over corners: it yields a mixture and is sent each corner's loss."""
    regrets = mass * p
    while True:
        losses = yield p
        gains = p @ losses - losses
        regrets = np.maximum(discount * regrets + gains, 0 if plus else -np.inf)
        masses = np.maximum(regrets + predictive * gains, 0)
        p = masses / masses.sum() if masses.any() else p


def hedge(p, rate, mix=0.01):
    masses = (1 - mix) * p + mix / len(p)
    while True:
        masses = masses * np.exp(-rate * (yield p))
        p = masses / masses.sum()


def blum_mansour(p, learner):
    copies = [learner(p) for _ in p]
    advice = [next(copy) for copy in copies]
    while True:
        losses = yield p
        advice = np.array([c.send(share * losses) for c, share in zip(copies, p, strict=True)])
        (p,) = linalg.null_space(advice.T - np.eye(len(p)), rcond=1e-12).T
        p = p / p.sum()


def over_corners(w, within, learner):
    points, (kind, size) = corners(within, len(w)), within
    p = w
    if kind == "l1":
        p = np.maximum(np.r_[w, -w], 0) / size + (1 - abs(w).sum() / size) / len(points)
    mixer = learner(p)
    p = next(mixer)
    while True:
        p = mixer.send(points @ (yield p @ points))


def affine_maps(w, within):
    radius, eye, squares = within[1], np.eye(len(w)), 0
    matrix, shift, lean = 0 * eye, w / radius, np.sqrt(np.finfo(float).eps)
    while True:
        g = yield w
        squares += (g @ g) * (w @ w + radius**2)
        step = g / np.sqrt(squares or 1)
        matrix, shift = matrix - np.outer(step, w), shift - radius * step
        (left, values, right), length = linalg.svd(matrix), linalg.norm(shift)
        if values[0] + length > 1:

            def slope(share, values=values, length=length):
                return max(length - 1 + share, 0) - np.maximum(values - share, 0).sum()

            share = 0 if slope(0) >= 0 else 1 if slope(1) <= 0 else None
            share = optimize.brentq(slope, 0, 1, xtol=1e-15) if share is None else share
            matrix = left * np.minimum(values, share) @ right
            shift = shift * min(1, (1 - share) / length)
        w = linalg.solve(eye - (1 - lean) * matrix, (1 - lean) * radius * shift + lean * w)
