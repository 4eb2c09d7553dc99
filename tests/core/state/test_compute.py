"""`map` with `compute=`."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import pytree_nb as pt

MAKERS = {
    "numpy": lambda x, name: np.array(x, getattr(ml_dtypes, name, name)),
    "jax": lambda x, name: jnp.array(x, name),
    "torch": lambda x, name: torch.tensor(x, dtype=getattr(torch, name)),
}


def name_of(array):
    return str(array.dtype).removeprefix("torch.")


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("library", MAKERS)
def test_floats_are_widened_for_the_function_and_return_to_their_own_dtype(
    library, saved, tmp_path
):
    make, seen = MAKERS[library], set()
    tree = {
        "b": make([1.0, 2.0], "bfloat16"),
        "h": make([1.0, 2.0], "float16"),
        "n": make([1, 2], "int32"),
    }
    pt.save(tree, tmp_path / "m.h5")

    def there_and_back(x, y):
        seen.add((name_of(x), name_of(y)))
        return (x + 4096 * y) - 4096 * y

    source = pt.open(tmp_path / "m.h5") if saved else tree
    assert not pt.diff(pt.map(there_and_back, source, tree, compute="float32"), tree)
    assert seen == {("float32", "float32"), ("int32", "int32")}
    assert sorted(pt.diff(pt.map(there_and_back, source, tree), tree).changed) == ["b", "h"]


@pytest.mark.parametrize("dtype", [np.float32, torch.float32, jnp.float32, "f4"])
def test_any_librarys_dtype_will_do_and_other_results_stay_as_they_are(dtype):
    tree = {"w": np.ones(2, "f2"), "n": np.arange(2)}
    assert pt.map(lambda x: x > 0, tree, compute=dtype)["w"].dtype == bool
    assert pt.map(lambda x: x / 2, tree, compute=dtype)["n"].tolist() == [0, 0.5]


@pytest.mark.parametrize("library", MAKERS)
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_value_too_large_for_its_dtype_is_refused_on_the_way_in_or_out(library, dtype):
    narrow = {"w": MAKERS[library]([-1.0, np.nan], dtype)}
    with pytest.raises(ValueError, match=f"result for 'w' holds -1000000.0, .* fit in {dtype}"):
        pt.map(lambda x: x * 1e6, narrow, compute="float32")
    with pytest.raises(ValueError, match=f"array at 'w' holds 1000000.0, .* fit in {dtype}"):
        pt.map(lambda x: x, {"w": MAKERS[library]([1e6], "float32")}, compute=dtype)
    assert not pt.diff(pt.map(lambda x: x * 1, narrow, compute="float32"), narrow)


@pytest.mark.parametrize("library", MAKERS)
def test_what_was_infinite_may_stay_so(library):
    tree = {"w": MAKERS[library]([np.inf, -np.inf, 2], "float16")}
    assert pt.map(abs, tree, compute="float32")["w"].tolist() == [np.inf, np.inf, 2]


def test_it_can_be_traced():
    double = jax.jit(lambda tree: pt.map(lambda x: x * 2, tree, compute="float32"))
    assert double([jnp.ones(1, "float16")])[0] == 2


def test_a_module_is_changed_in_place():
    layer = torch.nn.Linear(2, 2).bfloat16()
    expected = (layer.weight.float() / 3).bfloat16()
    pt.map(lambda x: x / 3, layer, compute="float32", in_place=True)
    assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize("dtype", ["int32", "float33", 3])
def test_a_dtype_that_is_not_of_floats_is_refused(dtype):
    with pytest.raises(ValueError, match="compute= takes a dtype of floats"):
        pt.map(abs, {}, compute=dtype)
