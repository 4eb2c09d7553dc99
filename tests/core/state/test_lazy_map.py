"""One mapped function gives the same numbers from every source, whenever it runs."""

import functools
import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import pytree_nb as pt

VALUES = np.random.default_rng(0).normal(0, 0.2, (1536, 96))
SUMS = {
    "mean": lambda w: abs(w).mean(),
    "columns": lambda w: abs(w).sum(0),
    "squares": lambda w: (w * w).reshape(-1, 48).mean(0),
    "deviation": lambda w: w.std(),
    "variance": lambda w: w.T.var(),
    "running": lambda w: abs(w).cumsum(0)[-1],
    "product": lambda w: abs(w).T @ abs(w),
    "centred": lambda w: abs(w) - abs(w).mean() + 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SUMS)
def test_narrow_floats_add_up_alike_from_every_source(tmp_path, dtype, name):
    tree, narrow = {"w": torch.tensor(VALUES).to(getattr(torch, dtype))}, VALUES.astype(dtype)
    for suffix in ("h5", "safetensors"):
        pt.save(tree, tmp_path / f"m.{suffix}")
    sources = [tree, {"w": narrow}, tmp_path / "m.safetensors", pt.open(tmp_path / "m.h5")]
    sources += [pt.map(lambda x: x, sources[-1]), {"w": jnp.asarray(narrow)}]
    for source in sources:
        found = pt.restore(pt.map(SUMS[name], source), to="numpy")["w"]
        np.testing.assert_allclose(np.asarray(found, float), SUMS[name](VALUES), rtol=0.02)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: np.mean(np.abs(w)),
        lambda w: np.sum(np.where(w > 0, w, -w), axis=0),
        lambda w: np.nanmean(np.concatenate([abs(w), abs(w)])),
        lambda w: np.einsum("ij,ij->j", w, w),
        lambda w: np.std(w, axis=0, keepdims=True),
        lambda w: abs(w).sum(dtype="float32"),
        lambda w: np.linalg.norm(w),
        lambda w: np.linalg.norm(w, 1),
        lambda w: abs(w.astype("float32").astype("float16")).sum(0),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_numpys_functions_add_widely_too(fn, dtype):
    found = pt.map(fn, [VALUES.astype(dtype)])[0]
    np.testing.assert_allclose(np.asarray(found, float), fn(VALUES), rtol=0.02)


def test_a_function_still_sees_and_gives_plain_arrays_of_the_stored_dtype():
    w = VALUES[:4].astype(ml_dtypes.bfloat16)
    assert pt.map(lambda x: x, [w])[0] is w
    for fn in (abs, lambda x: x.sum(0), lambda x: x.view("u2"), lambda x: x.astype("f4"), np.sort):
        found = pt.map(fn, [w])[0]
        assert (type(found), found.dtype) == (np.ndarray, fn(w).dtype)


def test_an_array_on_disk_adds_itself_widely(tmp_path):
    pt.save([abs(VALUES).astype(ml_dtypes.bfloat16)], tmp_path / "m.h5")
    w = pt.open(tmp_path / "m.h5")[0]
    for found in (w.mean(), np.mean(w), np.sum(w) / w.size):
        assert float(found) == pytest.approx(abs(VALUES).mean(), rel=0.02)


@pytest.fixture
def steps(tmp_path):
    store = pt.Store(tmp_path, format="hdf5")
    for value in (0.0, 10, 20, 30):
        store.save({"w": np.full(2, float(value))})
    return [store.open(step) for step in store.steps()]


LOOPS = [
    "mean = pt.map(lambda a, b: a + (b - a) / (n + 1), mean, steps[n])",
    "mean = pt.map(lambda a, b: a + share(b - a), mean, steps[n])",
    "mean = pt.map(functools.partial(lambda k, a, b: a + sum((b - a) / (n + k) for _ in 'x'), 1), mean, steps[n])",  # noqa: E501
    "mean = pt.map(lambda _, a, b: a + share(b - a), mean, steps[n], with_path=True)",
    "mean = pt.map(torch.no_grad()(lambda a, b: a + share(b - a)), mean, steps[n])",
]


@pytest.mark.parametrize("line", LOOPS)
@pytest.mark.parametrize("in_function", [False, True])
def test_a_map_made_in_a_loop_uses_the_loop_variable_of_its_own_turn(steps, line, in_function):
    body = ["def share(x): return x / (n + 1)", "mean = steps[0]", f"for n in (1, 2, 3): {line}"]
    if in_function:
        body = ["def run():", *(f"  {x}" for x in body), "  return mean", "mean = run()"]
    names = {"pt": pt, "steps": steps, "functools": functools, "torch": torch}
    exec("\n".join(body), names)
    assert pt.restore(names["mean"])["w"].tolist() == [15, 15]


@pytest.mark.parametrize(
    "wrap", [jax.jit, np.vectorize, functools.partial(functools.partial, jax.tree.map)]
)
def test_a_wrapped_function_is_refused_if_its_variable_has_changed(steps, wrap):
    maps = [pt.map(wrap(lambda x: x * n), steps[1]) for n in (1, 2)]  # noqa: B023
    with pytest.raises(ValueError, match="changed after it was made"):
        maps[0]["w"][0]
    with warnings.catch_warnings(action="error"):
        assert maps[1]["w"][0] == 20


def test_a_variable_that_the_function_assigns_stays_shared(steps):
    calls, maps = 0, []
    for n in (1, 2):

        def scaled(x):
            nonlocal calls
            calls += 1
            return x * n  # noqa: B023

        maps.append(pt.map(scaled, steps[1]))
    assert [x["w"][0] for x in maps] == [10, 20]
    assert calls == 2


def test_a_function_that_assigns_globals_is_refused_if_another_has_changed(steps):
    names = {"n": 1}
    exec("def scaled(x):\n  global last\n  last = x\n  return x * n", names)
    mapped = pt.map(names["scaled"], steps[1])
    assert mapped["w"][0] == names["last"][0] == 10
    names["n"] = 2
    with pytest.raises(ValueError, match="n changed after it was made"):
        mapped["w"][0]


def test_a_chain_longer_than_the_recursion_limit_is_computed_saved_and_sent(steps, tmp_path):
    total, length = steps[1], sys.getrecursionlimit() + 100
    for _ in range(length):
        total = pt.map(np.maximum, pt.map(np.add, total, {"w": np.ones(2)}), {"w": np.ones(2)})
    pt.save(total, tmp_path / "total.h5")
    for source in (total, pickle.loads(pickle.dumps(total)), tmp_path / "total.h5"):
        assert pt.restore(source)["w"][0] == 10 + length


def test_a_result_that_is_used_twice_is_computed_once_and_not_changed(steps):
    calls = []

    def added(a, b):
        calls.append(1)
        a += 1
        return a + b - 1

    total = pt.map(np.copy, steps[1])
    for _ in range(20):
        total = pt.map(added, total, total)
    assert (total["w"][0], len(calls)) == (10 * 2**20, 20)
