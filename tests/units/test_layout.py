import jax
import numpy as np
import pytest

import deepgames as dg


def layer(kernel, bias=None):
    shapes = {"kernel": kernel} | ({} if bias is None else {"bias": bias})
    rng = np.random.default_rng(0)
    return {role: rng.normal(size=shape).astype(np.float32) for role, shape in shapes.items()}


def test_roster_recognises_each_kind_of_layer():
    params = {
        "block": {"dense": layer((4, 3), (3,)), "conv": layer((3, 3, 2, 5), (5,))},
        "query": layer((6, 2, 4), (2, 4)),
        "bare": layer((4, 3)),
        "norm": {"scale": np.ones(7, np.float32), "bias": np.ones(7, np.float32)},
    }
    found = dg.roster(params)
    assert {name: (entry.units, entry.size) for name, entry in found.items()} == {
        "block/dense": (3, 5),
        "block/conv": (5, 19),
        "query": (8, 7),
        "bare": (3, 4),
        "norm/scale": (1, 7),
        "norm/bias": (1, 7),
    }
    assert "block/conv: 5 x 19" in repr(found)
    matrices, again = jax.jit(lambda p: (found.split(p), found.join(found.split(p))))(params)
    conv = params["block"]["conv"]
    filter_2 = [*conv["kernel"][..., 2].ravel(), conv["bias"][2]]
    np.testing.assert_array_equal(matrices["block/conv"][:, 2], filter_2)
    jax.tree.map(np.testing.assert_array_equal, again, params)


def test_stacked_layers_are_refused_until_a_layout_is_given():
    params = {"stack": layer((2, 4, 3), (2, 3))}
    with pytest.raises(ValueError, match="'stack'.*layout="):
        dg.roster(params)
    found = dg.roster(params, layout={"stack": (0, -1)})
    unit = [*params["stack"]["kernel"][1, :, 2], params["stack"]["bias"][1, 2]]
    np.testing.assert_array_equal(jax.jit(found.split)(params)["stack"][:, 5], unit)
    assert dg.roster(params, layout={"stack": ()})["stack"].size == 30


@pytest.mark.parametrize(
    ("layout", "message"),
    [({"dence": -1}, "Did you mean 'dense'"), ({"dense": 2}, "axes"), ({"dense": (1, -1)}, "axes")],
)
def test_bad_layouts_are_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        dg.roster({"dense": layer((4, 3), (3,))}, layout=layout)
