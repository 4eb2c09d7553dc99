"""A bare array pairs with the variable of Flax NNX that stands at its path."""

import jax
import numpy as np
import pytest
from flax import nnx

import pytree_nb as pt

KERNEL, BIAS = np.arange(6, dtype="float32").reshape(2, 3), np.full(3, 7, "float32")
RULES = pt.Rules("fc.weight => dense/kernel | out in -> in out\nfc.bias => dense/bias")
THEIRS = {"fc.weight": KERNEL.T, "fc.bias": BIAS}
BARE = {"dense": {"kernel": KERNEL, "bias": BIAS}}


class Net(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(2, 3, rngs=nnx.Rngs(0))


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Param(jax.numpy.zeros((2, 3)))
        self.head = self.embed


TEMPLATES = {
    "model": Net,
    "abstract model": lambda: nnx.eval_shape(Net),
    "state": lambda: nnx.state(Net()),
    "abstract state": lambda: nnx.state(nnx.eval_shape(Net)),
}


@pytest.mark.parametrize("make", TEMPLATES.values(), ids=TEMPLATES)
def test_rules_fill_variables_without_naming_their_value(make):
    found = pt.plan(THEIRS, make(), rename=RULES)
    assert sorted(found.loaded) == ["dense/bias/value", "dense/kernel/value"]
    assert not (found.missing or found.unexpected)
    model = pt.restore(THEIRS, make(), rename=RULES)
    if isinstance(model, nnx.State):
        model = nnx.merge(nnx.graphdef(Net()), model)
    np.testing.assert_array_equal(model.dense(np.ones(2, "float32")), KERNEL.sum(0) + BIAS)


def test_flat_keys_of_a_file_fill_variables(tmp_path):
    pt.save({"dense/kernel": KERNEL, "dense/bias": BIAS}, tmp_path / "m.safetensors")
    np.testing.assert_array_equal(pt.restore(tmp_path / "m.safetensors", Net()).dense.bias, BIAS)


@pytest.mark.parametrize("where", ["*kernel", "re:kernel$", "dense/kernel/value", "!*bias/value"])
def test_a_selector_names_a_variable_with_or_without_its_value(where):
    model = pt.restore(BARE, Net(), where=where)
    np.testing.assert_array_equal(model.dense.kernel, KERNEL)
    np.testing.assert_array_equal(model.dense.bias, np.zeros(3))


@pytest.mark.parametrize("name", ["embed", "head"])
@pytest.mark.parametrize("make", [Tied, lambda: nnx.eval_shape(Tied)], ids=["real", "abstract"])
def test_a_shared_variable_is_filled_under_either_name(make, name):
    model = pt.restore({name: KERNEL}, make())
    assert model.embed is model.head
    np.testing.assert_array_equal(model.head, KERNEL)


def test_different_values_for_a_shared_variable_are_refused():
    with pytest.raises(pt.MismatchError, match="the saved values differ"):
        pt.restore({"embed": KERNEL, "head": KERNEL + 1}, Tied())


def test_a_plain_key_called_value_is_no_variable():
    found = pt.plan({"attn": KERNEL}, {"attn": {"value": KERNEL}})
    assert (found.missing, found.unexpected) == (["attn/value"], ["attn"])


def test_map_pairs_variables_with_bare_arrays_in_either_order():
    model = pt.restore(BARE, Net())
    np.testing.assert_array_equal(pt.map(lambda a, b: a + b, model, BARE).dense.bias, 2 * BIAS)
    np.testing.assert_array_equal(pt.map(np.add, BARE, model)["dense"]["bias"], 2 * BIAS)


def test_diff_pairs_variables_only_with_a_loose_source():
    model, ported = pt.restore(BARE, Net()), pt.remap(THEIRS, RULES)
    assert not pt.diff(model, ported) and not pt.diff(ported, model)
    assert set(pt.diff(ported, Net()).changed) == {"dense/kernel/value", "dense/bias/value"}
    assert pt.diff(model, BARE)
