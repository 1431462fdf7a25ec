"""One deliberately broken player for each fault. The built-ins pass in test_contract.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import players as p

BALL = dg.L2Ball(1.0)


def rule(step, start=jnp.zeros_like):
    """A player from step(g, state, w) -> (update, state), projected onto BALL."""
    return optax.chain(optax.GradientTransformation(start, step), p.project(BALL))


def follow_the_leader(g, total, w):
    total = total + g
    return -total / (jnp.linalg.norm(total) + 1e-12) - w, total


FAULTS = {
    "leaves the set": optax.sgd(0.1),
    r"state changes shape or dtype: .* float32\[4\] to float32\[5\]": rule(
        lambda g, s, w: (-g, jnp.append(s, 0))
    ),
    r"state changes shape or dtype: .* int32\[\] to float32\[\]": rule(
        lambda g, s, w: (-g, s + 0.5), lambda _: jnp.zeros((), int)
    ),
    "update has the wrong shape": optax.stateless(lambda g, _: g.sum()),
    "fails under jit .* Use jnp.where": rule(lambda g, s, w: (-g if g[0] > 0 else g, s)),
    "fails under vmap": rule(
        lambda g, s, w: (jax.pure_callback(np.negative, jax.ShapeDtypeStruct((4,), "f"), g), s)
    ),
    "NaN on a zero gradient": rule(lambda g, s, w: (-0.01 * g / jnp.linalg.norm(g), s)),
    "reaches NaN on random": rule(lambda g, s, w: (-g * jnp.sqrt(50 - s), s + 1)),
    "does not fall on random .* against the gradient": rule(lambda g, s, w: (0.01 * g, s)),
    "does not fall on drifting": rule(lambda g, s, w: (-g * 0.9**s, s + 1)),
    "does not fall on adversarial .* regularise": rule(follow_the_leader),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message):
    with pytest.raises(ValueError, match=message):
        dg.check_player(FAULTS[message], BALL)


def test_follow_the_leader_is_rejected_on_the_simplex():
    def step(g, total, w):
        return jax.nn.one_hot(jnp.argmin(total + g), len(w)) - w, total + g

    with pytest.raises(ValueError, match="does not fall on adversarial"):
        dg.check_player(optax.GradientTransformation(jnp.zeros_like, step), dg.Simplex())


def test_a_player_that_never_moves_is_rejected_on_exp_concave_losses():
    with pytest.raises(ValueError, match="does not fall on random exp-concave"):
        dg.check_player(optax.set_to_zero(), BALL, losses="exp-concave")


def test_a_refereed_rule_may_leave_the_set_and_its_regret_is_as_theory_says():
    """Against the punishing stream OGD hops across the centre, and loses η/2 a round."""
    report = dg.check_player(optax.sgd(0.04), BALL, refereed=True)
    assert report["adversarial"][1] == pytest.approx(0.04 / 2 / 2, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"within": None}, "must be an action set"),
        ({"player": "sgd"}, "optax transformation"),
        ({"player": dg.whole(optax.scale(0.001))}, "does not train a small network"),
        (
            {"player": dg.whole(optax.stateless_with_tree_map(lambda g, w: -g / jnp.abs(g)))},
            "zero gradient",
        ),
        ({"player": optax.conditionally_mask(optax.sgd(0.1), lambda t: t % 3 == 0)}, "once in 3"),
        ({"player": optax.lbfgs()}, "value function"),
        ({"player": p.ogd(0.1, dg.Box(1.0))}, "keeps to Box"),
        ({"losses": "convex"}, "Unknown class of losses"),
        ({"d": 1}, "d must be"),
        ({"rounds": 10}, "rounds must be"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        dg.check_player(**{"player": p.ogd(0.1), "within": BALL} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "player", [dg.nprop_optimiser, dg.whole(optax.adam(0.01)), dg.players.nprop_shared(0.1, 1.0)]
)
def test_a_rule_for_a_layer_or_a_model_is_tried_on_a_network(player):
    short, long = dg.check_player(player, rounds=300)["network"]
    assert 0 < long < short < 1
