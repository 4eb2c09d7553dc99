"""Calling a function on its arguments piece by piece, to bound the memory that it needs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .._runtime.text import brief
from .._tree.functions import tree_flatten, tree_leaves
from . import jax_loops
from .array_ops import JAX, TORCH, NumPy, as_arrays, backend_of, common_backend
from .collect_results import LoopResults, result_axes
from .jax_loops import OfArrays
from .mapped_axes import MappedTree, axes_over, leaf_name

_Run = Callable[[OfArrays, MappedTree, int | None, object], object]


def sharded_apply(
    fun: Callable[..., object],
    shard_size: int | None = 1,
    in_axes: object = 0,
    out_axes: object = 0,
) -> Callable[..., Any]:
    """Wrap `fun` so that it runs on `shard_size` rows at a time, and so needs less memory.

    Args:
        fun: A function of batches, in which the rows do not affect each other.
        shard_size: The rows in each call; the last may have fewer. None makes one call.
        in_axes: The axis along which to cut, as a prefix of the tuple of positional arguments.
            None passes a leaf whole. Keyword arguments are cut along axis 0, as by `jax.vmap`.
        out_axes: The axis along which to join, as a prefix of the result. None is for a leaf that
            is the same in every call.

    >>> import numpy as np
    >>> project = sharded_apply(np.matmul, shard_size=2, in_axes=(0, None))
    >>> project(np.ones((5, 3)), np.ones((3, 4))).shape
    (5, 4)
    """
    return _wrap(_apply, fun, shard_size, in_axes, out_axes)


def sharded_map(
    fun: Callable[..., object],
    shard_size: int | None = 1,
    in_axes: object = 0,
    out_axes: object = 0,
) -> Callable[..., Any]:
    """Like `sharded_apply`, for a `fun` written for one element: `vmap`, done in pieces.

    Each shard goes through `jax.vmap` or `torch.vmap`. NumPy has no such thing, so there `fun` is
    called once for each element.

    >>> import numpy as np
    >>> sharded_map(np.dot, shard_size=2)(np.eye(3), np.ones((3, 3)))
    array([1., 1., 1.])
    """
    return _wrap(_map, fun, shard_size, in_axes, out_axes)


def _wrap(
    run: _Run, fun: Callable[..., object], shard_size: int | None, in_axes: object, out_axes: object
) -> Callable[..., object]:
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {brief(fun)}.")
    if shard_size is not None:
        if isinstance(shard_size, bool) or not hasattr(shard_size, "__index__"):
            raise TypeError(f"shard_size must be an integer or None, got {brief(shard_size)}.")
        if (shard_size := operator.index(shard_size)) < 1:
            raise ValueError(f"shard_size must be at least 1, got {shard_size}.")
    if type(in_axes) is list:
        in_axes = tuple(in_axes)

    @functools.wraps(fun, updated=())  # the attributes of a module are not the wrapper's
    def sharded(*args: object, **kwargs: object) -> object:
        leaves, treedef = tree_flatten((args, kwargs))
        axes = axes_over("in_axes", args, in_axes)
        positional = len(axes)

        def name(i: int) -> str:
            if i < positional:
                return leaf_name("args", args, i)
            return leaf_name("kwargs", kwargs, i - positional)

        axes += [0] * (len(leaves) - positional)
        mapped = MappedTree.of(leaves, treedef, axes, name, "the arguments")

        def call(arrays: Sequence[object]) -> object:
            args, kwargs = mapped.holding(arrays)
            return fun(*args, **kwargs)

        return run(call, mapped, shard_size, out_axes)

    return sharded


def _apply(fun: OfArrays, mapped: MappedTree, step: int | None, out_axes: object) -> object:
    if step is None or mapped.size <= step:
        result = fun(mapped.arrays)
        result_axes(result, tree_leaves(result), out_axes, added=0)  # fails as a larger input would
        return result
    if common_backend(mapped.leaves, "the arguments") is JAX:
        return jax_loops.apply_in_shards(fun, mapped, step, out_axes)
    results = LoopResults(mapped.leaves, mapped.size, out_axes, step)
    for index, arrays in enumerate(mapped.shards(step)):
        results.put(index, fun(arrays))
    return results.finish()


def _map(fun: OfArrays, mapped: MappedTree, step: int | None, out_axes: object) -> object:
    backend = common_backend(mapped.leaves, "the arguments")
    if backend is JAX or all(backend_of(x) is TORCH for x in mapped.arrays):
        return _apply(_vectorized(fun, backend, mapped.axes, out_axes), mapped, step, out_axes)
    results = LoopResults(mapped.leaves, mapped.size, out_axes)
    for index, arrays in enumerate(mapped.elements()):
        results.put(index, fun(arrays))
    return results.finish()


def _vectorized(fun: OfArrays, backend: NumPy, in_axes: list[int], out_axes: object) -> OfArrays:
    """`fun` under `vmap`. The library sees only flat lists, so all our node types work."""

    def batched(arrays: Sequence[object]) -> object:
        seen = []

        def flat(*xs: object) -> tuple[list[object], list[object]]:
            result = fun(xs)
            leaves, treedef = tree_flatten(result)
            axes = result_axes(result, leaves, out_axes, added=1)
            seen.append((treedef, axes))
            pairs = list(zip(as_arrays([*leaves, *xs], backend), axes, strict=False))
            return [x for x, a in pairs if a is not None], [x for x, a in pairs if a is None]

        if backend is JAX:
            import jax

            vmapped = jax.vmap(flat, tuple(in_axes), (0, None))
        else:
            vmapped = backend.xp.vmap(flat, tuple(in_axes), (0, None), randomness="different")
        moving, fixed = map(iter, vmapped(*arrays))
        treedef, axes = seen[0]
        move = backend.xp.moveaxis
        return treedef.unflatten(
            [next(fixed) if axis is None else move(next(moving), 0, axis) for axis in axes]
        )

    return batched
