"""What every monitor promises, and each update rule against NumPy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import deepgames as dg
from deepgames import monitors as m

ROUNDS, SEEDS = 2000, 4
# The programs are small, so compiling is most of the cost.
jit = functools.partial(
    jax.jit,
    compiler_options={"xla_backend_optimization_level": 0},
)


def first_sign(context):
    return context.features[0] > 0


# name: (monitor, arms, whether the best arm depends on the context)
TABLE = {
    "epsilon_greedy": (m.epsilon_greedy(0.02), 3, True),
    "linucb": (m.linucb(), 3, True),
    "apple_tasting": (m.apple_tasting(0.5, loss_range=(0, 1)), 2, True),
    "exp3": (m.exp3(), 3, False),
    "exp4": (m.exp4([lambda _: 2, lambda _: jnp.array([0.5, 0, 0.5]), first_sign]), 3, True),
    "square_cb": (m.square_cb(), 3, True),
    "square_cb with ogd": (m.square_cb(dg.players.ogd(0.02, within=dg.L2Ball(2.0))), 3, True),
    "online_cover": (m.online_cover(), 3, True),
    "softmax_policy": (m.softmax_policy(), 3, True),
    "from_rule": (m.from_rule(m.linucb(), 300), 3, True),
}
every_monitor = pytest.mark.parametrize("name", TABLE)


def problem(name):
    """Features and noisy outcomes for each seed, and mean losses, which are linear in features."""
    _, arms, contextual = TABLE[name]
    rng = np.random.RandomState(0)
    x = rng.uniform(-1, 1, (SEEDS, ROUNDS, 2))
    lead = 0.3 * x[..., 0] if contextual else np.full((SEEDS, ROUNDS), 0.2)
    means = np.stack([0.5 + 0 * lead, 0.5 - lead, 0.8 + 0 * lead][:arms], axis=-1)
    return x, means + rng.uniform(-0.15, 0.15, means.shape) * (np.arange(arms) > 0), means


@functools.cache
def compiled(name):
    keys = jax.random.split(jax.random.key(0), SEEDS)
    return functools.partial(jit(jax.vmap(functools.partial(m.play, TABLE[name][0]))), keys)


def assert_distributions(choices):
    p, arm = np.asarray(choices.probabilities), np.asarray(choices.arm)
    assert (p >= 0).all()
    np.testing.assert_allclose(p.sum(-1), 1, atol=1e-5)
    assert (np.take_along_axis(p, arm[..., None], -1) > 0).all()


def test_the_table_has_every_monitor():
    assert set(m.RULES) <= set(TABLE)


@every_monitor
@pytest.mark.slow
def test_regret_falls_under_jit_vmap_and_scan(name):
    x, outcomes, means = problem(name)
    choices = compiled(name)(x, outcomes).choices
    regret = np.take_along_axis(means, np.asarray(choices.arm)[..., None], -1)[..., 0]
    regret -= means.min(-1)
    assert regret[:, :50].mean() > 1.5 * regret[:, :500].mean() > 2.25 * regret[:, 1000:].mean()
    assert regret[:, 1000:].mean() < 0.02


@pytest.mark.slow
@every_monitor
def test_arms_are_drawn_with_the_probabilities_given(name):
    choices = compiled(name)(*problem(name)[:2]).choices
    assert_distributions(choices)
    p = np.asarray(choices.probabilities, float).reshape(SEEDS * ROUNDS, -1)
    counts = np.bincount(choices.arm.ravel(), minlength=p.shape[1])
    assert (abs(counts - p.sum(0)) <= 4 * np.sqrt((p * (1 - p)).sum(0))).all()


@every_monitor
def test_outcomes_of_arms_not_chosen_leave_the_state_identical(name):
    x, outcomes, _ = problem(name)
    first = compiled(name)(x, outcomes)
    chosen = np.eye(outcomes.shape[-1], dtype=bool)[np.asarray(first.choices.arm)]
    second = compiled(name)(x, np.where(chosen, outcomes, np.nan))
    chex.assert_trees_all_equal((first.state, first.choices), (second.state, second.choices))
    third = compiled(name)(x, np.where(chosen, 1 - outcomes, outcomes))
    assert (third.choices.arm != first.choices.arm).any()


@every_monitor
def test_outlying_losses_are_clipped_and_nan_is_the_worst(name):
    x, wild, _ = problem(name)
    tame = wild.copy()
    for t, (outlier, end) in enumerate([(np.nan, 1), (np.inf, 1), (-np.inf, 0), (-1e38, 0)]):
        wild[:, t::50], tame[:, t::50] = outlier, end
    state = compiled(name)(x, wild).state
    chex.assert_tree_all_finite(state)
    chex.assert_trees_all_equal(state, compiled(name)(x, tame).state)


@every_monitor
def test_outlying_features_leave_the_state_finite(name):
    x, outcomes, _ = problem(name)
    x[:, 100, 0], x[:, 200, 1] = [1e30, np.inf, -np.inf, np.nan], [np.nan, -1e30, 1e20, np.inf]
    history = compiled(name)(x, outcomes)
    chex.assert_tree_all_finite(history.state)
    assert_distributions(history.choices)


@every_monitor
def test_with_no_key_the_choice_is_greedy_and_certain(name):
    monitor, arms, contextual = TABLE[name]
    contexts = m.Context(jnp.array([[-0.8, 0.0], [0.8, 0.0]]), jnp.zeros(2, int))
    greedy = jax.vmap(jax.vmap(lambda s, c: monitor.choose(s, c, None), (None, 0)), (0, None))
    choices = jit(greedy)(compiled(name)(*problem(name)[:2]).state, contexts)
    best = [[0, 1] if contextual else [1, 1]] * SEEDS
    assert choices.arm.tolist() == best
    np.testing.assert_array_equal(choices.probabilities, np.eye(arms)[best])


def short_play(monitor, arms=3):
    """The probabilities played, and for each round (t, x with its bias, rule, arm, loss)."""
    rng = np.random.RandomState(1)
    x, outcomes, rules = rng.normal(size=(40, 2)), rng.rand(40, arms), rng.randint(arms, size=40)
    history = jax.device_get(
        jit(functools.partial(m.play, monitor))(jax.random.key(0), x, outcomes, rules)
    )
    arm = history.choices.arm
    columns = range(1, 41), np.c_[x, np.ones(40)], rules, arm, outcomes[range(40), arm]
    return zip(history.choices.probabilities, zip(*columns, strict=True), strict=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)


def evenly(scores):
    best = np.isclose(scores, scores.max(), atol=1e-12, rtol=0)
    return best / best.sum()


class Regression:
    """Ridge regression by its normal equations."""

    def __init__(self, ridge):
        self.gram, self.moment = ridge * np.eye(3), 0

    def add(self, x, target):
        self.gram, self.moment = self.gram + np.outer(x, x), self.moment + np.outer(x, target)

    def at(self, x):
        return np.squeeze(np.dot(np.linalg.solve(self.gram, x), self.moment + np.zeros((3, 1))))

    def doubt(self, x):
        return np.sqrt(x @ np.linalg.solve(self.gram, x))


@pytest.mark.parametrize(
    ("monitor", "width", "epsilon"),
    [(m.linucb(0.7, 2.0, (-1, 3)), 0.7, 0), (m.epsilon_greedy(0.6, 2.0, (-1, 3)), 0, 0.6)],
    ids=["linucb", "epsilon_greedy"],
)
def test_ridge_monitors_follow_the_normal_equations(monitor, width, epsilon, x64):
    fits = [Regression(2.0) for _ in range(3)]
    for p, (_, x, _, arm, loss) in short_play(monitor):
        hopes = np.array([fit.at(x) + width * fit.doubt(x) for fit in fits])
        assert_close(p, (1 - epsilon) * evenly(hopes) + epsilon / 3)
        fits[arm].add(x, 1 - (loss + 1) / 4)


def test_apple_tasting_learns_only_when_it_wakes(x64):
    fit, arms = Regression(1.0), []
    for p, (_, x, _, arm, loss) in short_play(m.apple_tasting(0.3, width=0.2), arms=2):
        assert_close(p, np.eye(2)[int(fit.at(x) + 0.2 * fit.doubt(x) >= 0)])
        arms.append(arm)
        if arm:
            fit.add(x, (0.3 - loss) / 2)
    assert 3 < sum(arms) < 37


@pytest.mark.parametrize("with_rule", [False, True], ids=["exp3", "exp4"])
def test_exponential_weights_use_importance_weighted_losses(with_rule, x64):
    totals = np.zeros(3 + with_rule)
    for p, (t, _, rule, arm, loss) in short_play([m.exp3, m.exp4][with_rule](exploration=0.1)):
        advice = np.eye(3)[[rule] * with_rule + [0, 1, 2]]
        rate = np.sqrt(np.log(len(totals)) / (3 * t))
        assert_close(p, 0.9 * softmax(-rate * totals) @ advice + 0.1 / 3)
        totals += advice[:, arm] * loss / p[arm]


def test_square_cb_weights_by_inverse_gaps(x64):
    w = np.zeros((3, 3))
    for p, (t, x, _, arm, loss) in short_play(m.square_cb(optax.sgd(0.1), gamma=2.0)):
        guess = w @ x
        expected = 1 / (3 + 2 * np.sqrt(t) * (guess - guess.min()))
        expected[guess.argmin()] += 1 - expected.sum()
        assert_close(p, expected)
        w[arm] -= 0.1 * 2 * (guess[arm] - loss) * x


def test_softmax_policy_is_reinforce_with_a_running_baseline(x64):
    w, losses = np.zeros((3, 3)), []
    for p, (_, x, rule, arm, loss) in short_play(m.softmax_policy(optax.sgd(0.5), 1.5, 0.2)):
        own = softmax(w @ x + 1.5 * np.eye(3)[rule])
        assert_close(p, 0.8 * own + 0.2 / 3)
        surprise = loss - np.mean(losses or [0])
        w -= 0.5 * own[arm] / p[arm] * surprise * np.outer(np.eye(3)[arm] - own, x)
        losses.append(loss)


def test_online_cover_rewards_arms_that_earlier_policies_neglect(x64):
    oracles, fits = ([Regression(1.0) for _ in range(3)] for _ in range(2))
    for p, (t, x, _, arm, loss) in short_play(m.online_cover(3, exploration=0.5, diversity=0.7)):
        floor = 0.5 * min(1 / 3, 1 / np.sqrt(3 * t))
        votes = np.eye(3)[[np.argmin(oracle.at(x)) for oracle in oracles]]
        assert_close(p, (1 - 3 * floor) * votes.mean(0) + floor)
        costs = np.clip([fit.at(x) for fit in fits], 0, 1)
        costs[arm] += (loss - costs[arm]) / p[arm]
        for i, oracle in enumerate(oracles):
            bonus = floor / ((1 - 3 * floor) * votes[:i].mean(0) + floor) if i else 0
            oracle.add(x, costs - 0.7 * bonus)
        fits[arm].add(x, loss)


def test_from_rule_hands_over_linearly_and_teaches_with_the_true_probabilities(x64):
    totals = np.zeros(3)
    for p, (t, _, rule, arm, loss) in short_play(m.from_rule(m.exp3(0.3), 25)):
        trust = min((t - 1) / 25, 1)
        assert_close(p, (1 - trust) * np.eye(3)[rule] + trust * softmax(-0.3 * totals))
        totals[arm] += loss / p[arm]


def test_advantages_and_regret_over_seeds():
    always_0 = m.exp4([lambda _: 0])
    history = m.play(always_0, jax.random.key(0), np.ones((2, 1)), [[1, 0.5], [0, 0.25]])
    found = history.advantages([[0, 0], [1, 1], [1, 0], [2, 0], [-1, 0]])
    np.testing.assert_array_equal(found, [0, 0.125, 0.25, np.nan, np.nan])
    regrets = m.over_seeds([[4.0, 0.0], [-2.0, 1.0]])
    assert (regrets.expected_regret, regrets.pseudo_regret) == (2.5, 1.0)


def play_on(monitor, arms):
    return m.play(monitor, jax.random.key(0), np.ones((3, 1)), np.ones((3, arms)))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: m.epsilon_greedy(1.5), "epsilon must be a probability"),
        (lambda: m.exp3(exploration=-0.1), "exploration must be a probability"),
        (lambda: m.softmax_policy(exploration=np.nan), "exploration must be a probability"),
        (lambda: m.online_cover(exploration=0), "exploration must be above 0"),
        (lambda: m.linucb(width=-1), "width must be"),
        (lambda: m.square_cb(gamma=0), "gamma must be"),
        (lambda: m.square_cb("adam"), "A player is an optax transformation"),
        (lambda: m.linucb(loss_range=(1, 1)), "width must be above 0"),
        (lambda: m.exp3(loss_range=1), r"must be \(low, high\)"),
        (lambda: m.apple_tasting(sleep_loss=2), "sleep_loss must be inside loss_range"),
        (lambda: m.exp4([]), "one or more functions"),
        (lambda: m.exp4(first_sign), "one or more functions"),
        (lambda: m.from_rule(m.linucb, 10), "A monitor has init, choose and learn"),
        (lambda: play_on(m.linucb(), 1), "number of arms must be a whole number of at least 2"),
        (lambda: play_on(m.apple_tasting(), 3), "two arms"),
        (lambda: play_on(m.exp4([lambda _: jnp.ones(5)]), 2), "an arm, or 2 probabilities"),
        (lambda: play_on(m.exp4([lambda _: 2]), 2), "arms are 0 to 1"),
    ],
)
def test_bad_input_is_refused_with_the_reason(build, reason):
    with pytest.raises(ValueError, match=reason):
        build()
