"""When `diff` calls a leaf renamed: constant arrays are equal by chance."""

import numpy as np
import pytest

import pytree_nb as pt


def dense(seed, bias="bias"):
    return {"kernel": np.random.default_rng(seed).random((3, 3)), bias: np.zeros(3)}


def norm():
    return {"scale": np.ones(3), "bias": np.zeros(3)}


@pytest.fixture(params=["live", "file", "store"])
def renamed(request, tmp_path):
    def source(tree, name):
        if request.param == "file":
            pt.save(tree, tmp_path / f"{name}.h5")
        elif request.param == "store":
            pt.Store(tmp_path / f"{name}.h5").save(tree)
        return tree if request.param == "live" else tmp_path / f"{name}.h5"

    return lambda a, b: pt.diff(source(a, "a"), source(b, "b")).renamed


def test_a_zero_bias_follows_its_own_kernel(renamed):
    found = renamed({"old": dense(0), "gone": dense(1)}, {"adapter": dense(2), "head": dense(0)})
    assert found == {"old/kernel": "head/kernel", "old/bias": "head/bias"}


def test_the_zero_biases_of_unrelated_layers_are_not_paired(renamed):
    assert renamed({"gone": dense(1)}, {"adapter": dense(2)}) == {}


@pytest.mark.parametrize("value", [0.0, 1.0, np.nan])
def test_a_constant_on_its_own_is_no_proof(renamed, value):
    assert renamed({"a": {"w": np.full(3, value)}}, {"b": {"w": np.full(3, value)}}) == {}


def test_a_constant_may_change_its_name_beside_a_sibling_that_moved(renamed):
    found = renamed({"old": dense(0, "b")}, {"new": dense(0)})
    assert found == {"old/kernel": "new/kernel", "old/b": "new/bias"}


def test_constants_anywhere_below_a_moved_prefix_go_with_it(renamed):
    model = {"fc": dense(0), "mask": np.ones(3), "deep": {"count": np.zeros(3)}}
    paths = ["fc/kernel", "fc/bias", "mask", "deep/count"]
    assert renamed({"a": model}, {"b": model}) == {f"a/{path}": f"b/{path}" for path in paths}


def test_constant_siblings_that_moved_together_are_paired_if_only_one_way_fits(renamed):
    assert renamed({"a": norm()}, {"b": norm()}) == {"a/scale": "b/scale", "a/bias": "b/bias"}


def test_two_fresh_norms_are_not_told_apart_by_their_order(renamed):
    assert renamed({"a": norm(), "b": norm()}, {"c": norm(), "d": norm()}) == {}


def test_an_array_that_varies_only_in_its_last_block_is_proof(renamed):
    w = np.zeros(600_000)
    w[300_000:] = 1
    assert renamed({"a": w}, {"b": w}) == {"a": "b"}
