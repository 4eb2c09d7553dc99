"""Mapping along axes, judged by direct computation with NumPy."""

import functools
import weakref
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from pytree_nb import core
from pytree_nb.core import map_fn, scan, sharded_apply, sharded_map, tree_stack, tree_unstack

Point = namedtuple("Point", "x y")
RNG = np.random.default_rng(0)
X, Y, W = (RNG.normal(size=shape).astype("float32") for shape in [(7, 3), (3, 7), (3, 4)])
MAKERS = {"numpy": np.array, "jax": jnp.asarray, "jit": jnp.asarray, "torch": torch.tensor}


@pytest.fixture(params=MAKERS)
def run(request):
    """Calls a function with one library's arrays, and gives its results as NumPy's."""
    make = MAKERS[request.param]

    def call(function, *args):
        result = (jax.jit(function) if request.param == "jit" else function)(
            *jax.tree.map(make, args)
        )
        assert {type(x) for x in jax.tree.leaves(result)} == {type(make(X))}
        return jax.tree.map(np.asarray, result)

    call.name = request.param
    return call


def close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype.kind) == (np.shape(b), np.asarray(b).dtype.kind)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shard", [1, 3, 7, 100, None])
def test_sharded_apply_equals_one_call(run, shard):
    def fun(batch, w):
        rows = batch["x"] * batch["y"].T
        return {"rows": rows @ w, "more": Point(rows.T, rows.sum(1)), "fixed": w.sum(0)}

    in_axes, out_axes = ({"x": 0, "y": -1}, None), {"rows": 0, "more": Point(-1, 0), "fixed": None}
    args = {"x": X, "y": Y}, W
    close(run(sharded_apply(fun, shard, in_axes, out_axes), *args), fun(*args))


@pytest.mark.parametrize("shard", [1, 3, 100, None])
def test_sharded_map_equals_a_loop(run, shard):
    def fun(x, y, w):
        return [(x * y) @ w, {"outer": x[:, None] * w}]

    found = run(sharded_map(fun, shard, (0, -1, None), [0, -2]), X, Y, W)
    close(found, [(X * Y.T) @ W, {"outer": np.einsum("nd,de->dne", X, W)}])


def test_sharded_map_stacks_a_result_that_ignores_the_element(run):
    found = run(sharded_map(lambda x, w: (1.5, w, w), 3, (0, None), (0, 0, None)), X, W)
    close(found, (np.full(7, 1.5), np.broadcast_to(W, (7, 3, 4)), W))


def test_a_function_may_give_several_rows_for_each_or_one_for_each_shard(run):
    found = run(sharded_apply(lambda x: (x.reshape(-1), x.sum(0)[None]), 3), X)
    close(found, (X.reshape(-1), np.add.reduceat(X, [0, 3, 6])))


def test_keywords_are_cut_and_unmapped_arguments_may_be_anything(run):
    def fun(x, mode, *, y):
        return x + y if mode == "add" else x

    close(run(lambda x: sharded_apply(fun, 2, (0, None))(x, "add", y=x), X), 2 * X)


def test_shards_have_the_size_asked_and_only_one_result_is_alive():
    sizes, alive = [], []

    def fun(x):
        assert not any(ref() is not None for ref in alive)
        sizes.append(len(x))
        alive.append(weakref.ref(result := x + 1))
        return result

    close(sharded_apply(fun, 3)(X), X + 1)
    assert sizes == [3, 3, 1]


@pytest.mark.parametrize("convert", [jnp.asarray, torch.tensor])
def test_numpy_inputs_may_give_another_librarys_results(convert):
    alive = []

    def fun(x):
        assert not any(ref() is not None for ref in alive)
        alive.append(weakref.ref(result := convert(x.T + 1)))
        return result

    for found in (sharded_apply(fun, 3, out_axes=1)(X), sharded_map(fun, out_axes=1)(X)):
        assert type(found) is type(convert(X))
        close(np.asarray(found), X.T + 1)


def test_numpy_inputs_may_meet_a_traced_closure():
    gradient = jax.grad(lambda w: sharded_apply(lambda x: x * w, 3)(X).sum())(2.0)
    close(gradient, X.sum())


def test_a_later_result_of_a_wider_dtype_is_not_truncated():
    assert map_fn(lambda x: 0 if x < 1 else x / 2, np.arange(3)).tolist() == [0, 0.5, 1]
    assert map_fn(lambda x: "a" * x, np.arange(1, 3)).tolist() == ["a", "aa"]


def test_map_fn_takes_and_gives_trees(run):
    found = run(lambda e: map_fn(lambda p: {"a": p.x * p.y[0], "b": [p.x.sum()]}, e), Point(X, [X]))
    close(found, {"a": X * X, "b": [X.sum(1)]})


def running(x, reverse):
    return np.cumsum(x[::-1], 0)[::-1] if reverse else np.cumsum(x, 0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 7])
def test_scan_without_an_initializer_starts_from_the_first_element(run, reverse, length):
    def step(carry, x):
        return {"sum": carry["sum"] + x["sum"], "first": carry["first"]}

    x = X[:length]
    found = run(lambda e: scan(step, e, reverse=reverse), {"sum": x, "first": x})
    first = np.broadcast_to(x[-1 if reverse else 0], x.shape)
    close(found, {"sum": running(x, reverse), "first": first})


@pytest.mark.parametrize("reverse", [False, True])
def test_a_carry_may_differ_from_the_elements_and_widen_at_the_first_step(run, reverse):
    def step(carry, x):
        return Point(carry.x + x[0] * x[1], carry.y + 1)

    found = run(lambda *e: scan(step, e, Point(0, 10), reverse), X, X)
    close(found, Point(running(X * X, reverse), 10 + running(np.ones(7, int), reverse)))


def test_integers_may_be_scanned_into_floats(run):
    found = run(lambda e: scan(lambda c, x: c / 2 + x, e), np.int32([1, 2, 3]))
    close(found, np.array([1, 2.5, 4.25]))


@pytest.mark.parametrize(
    "make", [np.array, torch.tensor, lambda x: 1 * torch.tensor(x, dtype=float, requires_grad=True)]
)
def test_a_step_that_works_in_place_changes_no_input(make):
    def step(carry, x):
        carry += x
        return carry

    elems, start = make([[1], [2]]), make([10])
    assert scan(step, elems).tolist() == [[1], [3]]
    assert scan(step, elems, start).tolist() == [[11], [13]]
    assert (elems.tolist(), start.tolist()) == ([[1], [2]], [10])


def test_empty_inputs_give_empty_results_where_the_shape_is_known(run):
    empty = X[:0]
    close(run(sharded_apply(lambda x, w: x @ w, 2, (0, None)), empty, W), empty @ W)
    close(run(lambda e: scan(max, e), empty), empty)
    close(run(lambda e, w: scan(lambda c, x: c + x.sum(), e, w), empty, W), np.zeros((0, 3, 4)))
    for loop in (functools.partial(map_fn, abs), sharded_map(abs)):
        if run.name == "numpy" or (run.name == "torch" and type(loop) is functools.partial):
            with pytest.raises(ValueError, match="length 0"):
                run(loop, empty)
        else:
            close(run(loop, empty), empty)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack_and_unstack_are_inverses(run, axis):
    trees = [{"a": X * i, "b": (W + i, None)} for i in range(2)]
    expected = {"a": np.stack([0 * X, X], axis), "b": (np.stack([W, W + 1], axis), None)}
    close(run(lambda xs: tree_stack(iter(xs), axis), trees), expected)
    close(run(lambda x: tree_unstack(x, axis), expected), trees)


LOOPS = {
    "sharded_apply": lambda x, w: sharded_apply(lambda x, w: x * w, 3, (0, None))(x, w),
    "sharded_map": lambda x, w: sharded_map(lambda x: x * w, 3)(x),
    "map_fn": lambda x, w: map_fn(lambda x: x * w, x),
    "scan": lambda x, w: scan(lambda c, x: 0 * c + x * w, x, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_gradients_reach_arguments_and_closures(name):
    def loss(x, w):
        return (LOOPS[name](x, w) ** 2).sum()

    w = W[:, 0]
    expected = 2 * X * w**2, 2 * w * (X**2).sum(0)
    close(jax.grad(loss, (0, 1))(jnp.asarray(X), jnp.asarray(w)), expected)
    tensors = [torch.tensor(a, requires_grad=True) for a in (X, w)]
    close(tuple(g.numpy() for g in torch.autograd.grad(loss(*tensors), tensors)), expected)


@pytest.mark.parametrize("name", LOOPS)
def test_nothing_unrolls_under_jit(name):
    def lines(rows):
        return str(jax.make_jaxpr(LOOPS[name])(np.ones((rows, 3)), np.ones(3))).count(" = ")

    assert lines(10) == lines(1000)


def test_jax_needs_memory_for_the_output_and_about_one_shard():
    x = jax.ShapeDtypeStruct((1030, 256), "float32")
    fun = sharded_apply(lambda x: jnp.sin(x) @ jnp.ones((256, 256)), 100)
    spare = jax.jit(fun).lower(x).compile().memory_analysis().temp_size_in_bytes
    assert spare < 1030 * 256 * 4 / 2


def test_flatten_axes_spreads_a_prefix_in_which_none_is_a_value():
    treedef = core.tree_structure(({"b": 0, "a": [0, 0]}, 0, None))
    assert core.flatten_axes("axes", treedef, ({"a": None, "b": -1}, 2, 0)) == [None, None, -1, 2]
    assert core.flatten_axes("axes", treedef, None) == [None] * 4
    with pytest.raises(ValueError, match=r"(?s)my_axes specification.*my_axes\[0\]\['a'\]"):
        core.flatten_axes("my_axes", treedef, ({"a": [0], "b": 0}, 0, 0))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda x: sharded_apply(max)({"a": x}, k=x[:2]),
            r"args\[0\]\['a'\] has size 7 along axis 0, but kwargs\['k'\] has size 2",
        ),
        (lambda x: sharded_map(max, 1, 2)(x), r"args\[0\] has no axis 2"),
        (lambda x: sharded_map(max, 1, (0, 0))(x), "in_axes specification"),
        (lambda x: sharded_map(abs, 1, None)(x), "no array to map over"),
        (lambda x: sharded_map(abs, 2, 0, [0])(x), "out_axes specification"),
        (lambda x: sharded_map(abs, 2, 0, 2)(x), "result has no axis 2"),
        (lambda x: sharded_apply(lambda x: [x.sum()], 2)(x), r"result\[0\] has no axis 0"),
        (lambda x: sharded_apply(lambda x: [x.sum()], 9)(x), r"result\[0\] has no axis 0"),
        (lambda x: sharded_apply(lambda x: [x.sum()], 2, 0, None)(x), r"None for result\[0\]"),
        (lambda x: sharded_apply(lambda x: {"g": x @ x.T}, 2)(x), r"result\['g'\] has shape"),
        (lambda x: sharded_apply(lambda x: [x] * len(x), 2)(x), "different lengths of list"),
        (lambda x: map_fn(max, [x, x[:2]]), r"elems\[0\] has size 7.*elems\[1\] has size 2"),
        (lambda x: scan(lambda c, x: [x], x), r"(?s)carry\n.*Expected a leaf"),
        (lambda x: scan(lambda c, x: [c[0][1:]], x, [x]), r"\[0\] has shape \(6, 3\).*\(5, 3\)"),
        (lambda x: tree_stack([[x], [x.T]]), r"\(7, 3\), but trees\[1\]\[0\] has shape \(3, 7\)"),
        (lambda x: tree_stack([]), "at least one tree"),
        (lambda x: tree_unstack({"a": x, "step": 1}), r"tree\['step'\] has no axis 0"),
    ],
)
def test_a_bad_shape_or_axis_is_named(run, call, words):
    with pytest.raises(ValueError, match=words):
        run(call, X)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: sharded_apply(abs, 0), ValueError, "at least 1"),
        (lambda: sharded_apply(abs, 2.0), TypeError, "integer or None"),
        (lambda: sharded_apply(X), TypeError, "callable"),
        (lambda: sharded_apply(abs, 1, "rows")(X), TypeError, "must be an integer"),
        (lambda: map_fn(max, [jnp.ones(1), torch.ones(1)]), TypeError, "both JAX and PyTorch"),
        (lambda: tree_stack({"a": X}), TypeError, "list of trees"),
    ],
)
def test_a_bad_option_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


ROW2, ROW3 = [1, 2], [1, 2, 3]


@pytest.mark.parametrize(
    ("dimensions", "arg", "axis", "expected"),
    [
        ([2, 3], np.ones((2, 5)), -1, False),
        ([2, 3], [ROW2], -1, False),
        ([2, 3], (np.ones(9), torch.ones(9)), -1, True),
        ([1, 1], [1.0, 2.0], -1, True),
        ([None], [ROW2], -1, False),
        ([None, None], [ROW2, ROW3], -1, True),
        ([None, None], [ROW2, ROW2], -1, "ambiguous"),
        ([2, 3], [ROW2, ROW3], -1, True),
        ([2, None], [ROW2, np.ones(7)], -1, True),
        ([2, 1], [[ROW3, ROW3], [ROW3]], -2, True),
        ([2, 1], [ROW3, ROW3], -1, False),
        ([1, None], [ROW3, ROW3], -1, False),
        ([2, 2], [ROW3, ROW3], -1, "do not match"),
        ([3, 2], [ROW2, ROW3], -1, "do not match"),
        ([2, 3], [ROW2, ROW3], -2, r"arg\[0\] has no axis -2"),
        ([2], [[ROW2, ROW3]], 0, r"arg\[0\] is no array"),
    ],
)
def test_blocks_are_told_from_one_array_by_the_first_rule_that_applies(
    dimensions, arg, axis, expected
):
    if isinstance(expected, bool):
        assert core.arg_is_blockwise(dimensions, arg, axis) is expected
    else:
        with pytest.raises(ValueError, match=expected):
            core.arg_is_blockwise(dimensions, arg, axis)
