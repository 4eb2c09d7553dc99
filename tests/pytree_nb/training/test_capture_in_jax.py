"""`capture` in Flax NNX and Equinox."""

import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pytree_nb as pt

X = jnp.arange(12.0).reshape(3, 4) / 6


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Plain(nnx.Linear):
    pass


class Net(nnx.Module):
    def __init__(self, seed=0, wrap=lambda f: f):
        rngs, self.wrap = nnx.Rngs(seed), wrap
        self.layers = nnx.List(
            [cls(4, 4, rngs=rngs) for cls in (nnx.Linear, Doubled, Plain, Plain)]
        )

    def __call__(self, x):
        for layer in self.layers:
            x = self.wrap(lambda layer, x: layer(x))(layer, x)
        return self.layers[0](x)


def by_hand(model):
    found, x = {}, X
    for n, layer in enumerate(model.layers):
        found[f"layers/{n}"] = x = layer(x)
    return found | {"layers/0#2": model.layers[0](x)}


def assert_same(found, expected):
    assert [*found] == [*expected]
    pt.testing.assert_close(found, expected, atol=1e-5)


CALLS = {
    "plain": lambda model: model(X),
    "jit": nnx.jit(lambda model: model(X)),
    "grad": nnx.jit(nnx.grad(lambda model: model(X).sum())),
    "vmap": lambda model: jax.vmap(model, 1)(X.T),
}


@pytest.mark.every_case
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_outputs_have_values_under_every_transform_and_only_within_the_block(call):
    model, other = Net(), Net(1)
    call(model)  # compiled before
    with pt.capture(model) as found:
        call(other), call(model)
    call(model)
    assert_same(found, by_hand(model))


def test_layers_that_are_copied_one_by_one_keep_their_names():
    model = Net(wrap=nnx.jit)
    with pt.capture(model, ["layers/2", "layers/3"]) as found:
        model(X)
    assert_same(found, {key: x for key, x in by_hand(model).items() if key[-2:] in ("/2", "/3")})


def test_each_step_of_a_scan_is_a_call():
    model = nnx.Sequential(nnx.vmap(lambda key: Net(key))(jax.random.split(jax.random.key(0), 2)))
    step = nnx.scan(lambda x, net: (net(x),) * 2, in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    with pt.capture(model, lambda path, layer: isinstance(layer, Net)) as found:
        step(X, model.layers[0])
    expected = step(X, model.layers[0])[1]
    assert_same(found, {"layers/0": expected[0], "layers/0#2": expected[1]})


def test_equinox_gives_whole_batches_under_nested_maps():
    model = eqx.nn.MLP(2, 3, 5, 1, key=jax.random.key(0))
    x = X.reshape(3, 2, 2)
    with pt.capture(model) as found:
        y = eqx.filter_jit(lambda model: jax.vmap(eqx.filter_vmap(model))(x))(model)
    first = model.layers[0]
    assert_same(found, {"layers/0": x @ first.weight.T + first.bias, "layers/1": y})


def test_no_class_stays_patched_on_any_exit_in_any_order():
    classes = (Net, Doubled, Plain, nnx.Linear)
    before = [vars(cls).get("__call__") for cls in classes]
    a, b = Net(), Net(1)
    first, second = pt.capture(a), pt.capture(b)
    with jax.disable_jit(False):
        ours, theirs = first.__enter__(), second.__enter__()
        a(X)
        first.__exit__(None, None, None)
        a(X), b(X)
        second.__exit__(None, None, None)
    assert_same(ours, by_hand(a))
    assert_same(theirs, by_hand(b))
    with pytest.raises(KeyboardInterrupt), pt.capture(a):
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="matches no path"), pt.capture(a, "nothing"):
        pass
    assert [vars(cls).get("__call__") for cls in classes] == before
    assert not jax.config.jax_disable_jit


def test_another_thread_is_not_captured():
    model, results = Net(), []
    with pt.capture(model) as found:
        (thread := threading.Thread(target=lambda: results.append(model(X)))).start()
        thread.join()
    assert not found
    np.testing.assert_allclose(results[0], by_hand(model)["layers/0#2"])


def test_a_layer_without_values_is_an_error_unless_it_is_left_out():
    model = nnx.Sequential(Net(wrap=nnx.remat))
    with pytest.raises(ValueError, match=r"nnx\.remat"), pt.capture(model):
        model(X)
    with pt.capture(model, lambda path, layer: isinstance(layer, Net)) as found:
        y = model(X)
    assert_same(found, {"layers/0": y})
