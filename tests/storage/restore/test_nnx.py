"""Flax's NNX, whose models and states change much from one release to the next."""

import warnings

import jax
import pytest
from exact import assert_same
from flax import nnx

import pytree_nb as pt


def test_nnx_state_comes_back_without_a_template(saved):
    state = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    with warnings.catch_warnings(action="error"):
        found = pt.restore(saved(state))
    assert jax.tree.structure(found) == jax.tree.structure(state)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(state))


def test_nnx_state_fills_its_template(saved):
    first, second = (nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    assert_same(jax.tree.leaves(pt.restore(saved(first), second)), jax.tree.leaves(first))


def test_a_shared_nnx_parameter_stays_shared_and_refuses_two_values(saved):
    def model(tied):
        net = nnx.List([nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1)])
        if tied:
            net[1].kernel = net[0].kernel
        return net

    found = pt.restore(saved(model(True)), model(True))
    assert found[0].kernel is found[1].kernel
    with pytest.raises(pt.MismatchError, match="the saved values differ"):
        pt.restore(saved(model(False)), model(True))


def test_every_function_takes_jax_state():
    state = {"model": nnx.Linear(2, 3, rngs=nnx.Rngs(0)), "key": jax.random.key(0)}
    doubled = pt.map(lambda x: 2 * x, state, where="*kernel*")
    assert type(doubled["model"]) is nnx.Linear
    (path,) = pt.diff(state, doubled).changed
    assert pt.stats(doubled)[path].max == 2 * float(state["model"].kernel[...].max())
    assert not pt.diff(pt.combine(*pt.partition(state, "*bias*")), state)
    assert not pt.check(state)
    assert "kernel" in repr(pt.show(state))
