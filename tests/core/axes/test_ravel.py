"""ravel_pytree, judged by jax.flatten_util and by each library's own promotion."""

import pickle

import jax
import jax.flatten_util
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from pytree_nb.core import ravel_pytree, tree_leaves, tree_map

LIBRARIES = pytest.mark.parametrize("array", [np.asarray, jnp.asarray, torch.as_tensor])


def mixed(array):
    return {"w": array(np.float32([[1, 2], [3, 4]])), "n": [array(np.int8(5)), None]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "float32"),
        ("bfloat16", "float16"),
        ("int32", "float16"),
        ("bool", "complex64"),
        ("uint8", "int8"),
    ],
)
def test_jax_arrays_are_raveled_as_by_jax(dtypes):
    tree = {"b": jnp.arange(6).reshape(2, 3).astype(dtypes[0]), "a": (jnp.ones((), dtypes[1]),)}
    tree["c"] = jnp.zeros((0, 2), dtypes[0])
    (ours, back), (theirs, their_back) = ravel_pytree(tree), jax.flatten_util.ravel_pytree(tree)
    assert repr((ours, back(ours))) == repr((theirs, their_back(theirs)))


@pytest.mark.parametrize(
    ("array", "common"),
    [(np.asarray, np.float64), (jnp.asarray, jnp.float16), (torch.as_tensor, torch.float16)],
)
def test_the_common_dtype_follows_the_leaves_own_library(array, common):
    tree = [array(np.int32([1, 2])), array(np.float16([0.5]))]
    vector, unravel = ravel_pytree(tree)
    assert (type(vector), vector.dtype, vector.tolist()) == (type(tree[0]), common, [1, 2, 0.5])
    assert repr(unravel(vector)) == repr(tree)


@LIBRARIES
def test_one_dtype_takes_any_vector_and_mixed_dtypes_do_not(array):
    vector = array(np.arange(5, dtype="float16"))
    uniform = ravel_pytree([array(np.ones(2, "int8")), array(np.ones(3, "int8"))])[1]
    assert repr(uniform(vector)) == repr([vector[:2], vector[2:]])
    with pytest.raises(TypeError, match="float16, but expected dtype float32"):
        ravel_pytree(mixed(array))[1](vector)


@LIBRARIES
def test_unravel_is_a_value(array):
    first, second = (ravel_pytree(mixed(array))[1] for _ in range(2))
    assert len({first, second, pickle.loads(pickle.dumps(first))}) == 1
    flat = tree_map(lambda x: x.reshape(-1), mixed(array))
    recast = mixed(lambda x: array(x.astype("float32")))
    assert first not in [ravel_pytree(x)[1] for x in (flat, recast, [mixed(array)])]


@LIBRARIES
def test_a_numpy_vector_goes_back_to_the_trees_library(array):
    tree = mixed(array)
    assert repr(ravel_pytree(tree)[1](np.float32([5, 1, 2, 3, 4]))["w"]) == repr(tree["w"])


def test_an_empty_tree_is_an_empty_float32_vector():
    vector, unravel = ravel_pytree({"a": None})
    assert (vector.shape, vector.dtype, unravel(vector)) == ((0,), np.float32, {"a": None})


def test_python_numbers_and_bfloat16_need_no_jax():
    vector, unravel = ravel_pytree([1, 2.5, np.ones(1, ml_dtypes.bfloat16).astype("float32")])
    assert vector.tolist() == [1, 2.5, 1]
    tree = [np.ones(1, ml_dtypes.bfloat16), np.ones(1, "float32")]
    vector, unravel = ravel_pytree(tree)
    assert [x.dtype for x in unravel(vector)] == [ml_dtypes.bfloat16, np.float32]


def test_the_tree_the_vector_and_the_unraveled_tree_share_no_memory():
    leaf = np.ones(3)
    vector, unravel = ravel_pytree([leaf])
    assert not np.shares_memory(vector, leaf)
    assert not np.shares_memory(vector, unravel(vector)[0])


def test_gradients_pass_both_ways():
    def loss(vector, unravel):
        return sum((leaf**2).sum() for leaf in tree_leaves(unravel(vector)))

    vector, unravel = ravel_pytree({"a": jnp.array([1.0, 2]), "b": jnp.array(3.0)})
    assert jax.jit(jax.grad(loss), static_argnums=1)(vector, unravel).tolist() == [2, 4, 6]
    weight = torch.tensor([[1.0, 2.0]], requires_grad=True)
    loss(*ravel_pytree([weight, torch.ones(1)])).backward()
    assert weight.grad.tolist() == [[2, 4]]


def test_bad_input_is_explained():
    with pytest.raises(TypeError, match=r"pytree\['name'\] is 'relu'"):
        ravel_pytree({"a": 1, "name": "relu"})
    with pytest.raises(TypeError, match="both JAX and PyTorch"):
        ravel_pytree([jnp.ones(1), torch.ones(1)])
    with pytest.raises(ValueError, match=r"shape \(3,\), but expected shape \(2,\)"):
        ravel_pytree([1, 2])[1](np.ones(3))


@pytest.mark.parametrize("array", [jnp.asarray, torch.as_tensor])
def test_an_integer_too_large_for_the_common_dtype_is_refused(array):
    half = array(np.float16([1]))
    assert ravel_pytree([half, array(np.int32([2048]))])[0].tolist() == [1, 2048]
    with pytest.raises(ValueError, match=r"pytree\[1\] holds 70000.* float16"):
        ravel_pytree([half, array(np.int32([70000]))])
