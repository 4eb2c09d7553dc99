"""Loops over the first axis of a tree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._tree.functions import tree_flatten
from .._tree.treedef import leaves_like
from . import jax_loops
from .array_ops import JAX, NUMPY, as_arrays, backend_of, common_backend, shape_of
from .collect_results import LoopResults
from .mapped_axes import MappedTree


def map_fn(fn: Callable[[Any], object], elems: object) -> Any:
    """Call `fn` on each slice of `elems` along axis 0, and stack the results. Both may be trees.

    >>> import numpy as np
    >>> map_fn(lambda row: {"sum": row[0] + row[1]}, (np.arange(3), np.arange(3)))
    {'sum': array([0, 2, 4])}
    """
    mapped = MappedTree.along(elems, 0, "elems")
    if common_backend(mapped.leaves, "elems") is JAX:
        return jax_loops.map_elements(lambda arrays: fn(mapped.holding(arrays)), mapped)
    results = LoopResults(mapped.leaves, mapped.size)
    for index, arrays in enumerate(mapped.elements()):
        results.put(index, fn(mapped.holding(arrays)))
    return results.finish()


def scan(
    fn: Callable[[Any, Any], object],
    elems: object,
    initializer: object = None,
    reverse: bool = False,
) -> Any:
    """Run `carry = fn(carry, x)` along axis 0 of `elems`, and stack every carry.

    Args:
        fn: Returns the next carry, with the structure of the last.
        elems: A tree of arrays of one length.
        initializer: The carry before the first step. Without it, the first element visited is
            the first carry and the first result.
        reverse: Whether to go from the last element. The results stay in the order of `elems`.

    >>> import numpy as np
    >>> scan(lambda total, x: total + x, np.array([1, 2, 3]))
    array([1, 3, 6])
    >>> scan(lambda total, x: total + x, np.array([1, 2, 3]), 10, reverse=True)
    array([16, 15, 13])
    """
    mapped = MappedTree.along(elems, 0, "elems")
    start, treedef = tree_flatten(initializer)
    backend = common_backend([*mapped.leaves, *start], "elems and initializer")
    if backend is JAX:
        return jax_loops.scan_elements(fn, mapped, initializer, reverse)
    if initializer is None:
        treedef = mapped.treedef
        if not mapped.size:
            return mapped.holding(mapped.arrays)
    elif not mapped.size:
        arrays = as_arrays([*start, *mapped.leaves], backend)[: len(start)]
        return treedef.unflatten([backend.empty((0, *shape_of(x)), x) for x in arrays])
    results = LoopResults([*mapped.leaves, *start], mapped.size)
    # The first carry is a copy, so that `carry += x` changes neither input.
    carry = None if initializer is None else treedef.unflatten([_copy(x) for x in start])
    for visited, element in enumerate(mapped.elements(reverse)):
        if visited or initializer is not None:
            carry = fn(carry, mapped.holding(element))
            leaves_like(treedef, carry, "carry")
        else:
            carry = mapped.holding([_copy(x) for x in element])
        results.put(mapped.size - 1 - visited if reverse else visited, carry)
    return results.finish()


def _copy(leaf: Any) -> object:
    backend = backend_of(leaf)
    if backend is NUMPY and not isinstance(leaf, np.ndarray):
        return leaf
    return backend.cast(leaf, leaf.dtype)
