"""A tree as one vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arrays.convert import require_in_range
from .._arrays.dispatch import is_array, spec_of
from .._arrays.dtypes import dtype_from_json, number_kind
from .._runtime.text import brief
from .._tree.functions import tree_flatten
from .._tree.treedef import PyTreeDef
from .array_ops import NUMPY, NumPy, as_arrays, backend_of, common_backend, shape_of
from .mapped_axes import leaf_name


@dataclass(frozen=True, slots=True)
class Unravel:
    """The function from `ravel_pytree` that turns a vector back into a tree.

    It is hashable and compares by value, so `jax.jit` takes it as a static argument.
    """

    _treedef: PyTreeDef
    _shapes: tuple[tuple[int, ...], ...]
    _dtypes: tuple[str, ...]
    _common: str = field(compare=False)
    _backend: NumPy = field(compare=False)

    def __repr__(self) -> str:
        return f"<unravel to {len(self._shapes)} leaves>"

    def __call__(self, vector: object) -> Any:
        # A NumPy vector, as from SciPy's optimizers, goes back to the tree's own library.
        backend = self._backend if backend_of(vector) is NUMPY else backend_of(vector)
        vector = backend.array(vector)
        sizes = [math.prod(shape) for shape in self._shapes]
        shape = shape_of(vector)
        if shape[:1] != (sum(sizes),) or math.prod(shape) != sum(sizes):
            raise ValueError(
                f"unravel function given array of shape {shape}, but expected shape {(sum(sizes),)}"
            )
        if not sizes:
            return self._treedef.unflatten([])
        uniform, given = len(set(self._dtypes)) == 1, backend.dtype_name(vector.dtype)
        if not uniform and given != self._common:
            raise TypeError(
                f"unravel function given array of dtype {given}, but expected dtype {self._common}"
            )
        leaves = []
        parts = backend.split(vector, sizes)
        for part, shape, name in zip(parts, self._shapes, self._dtypes, strict=True):
            dtype = vector.dtype if uniform else backend.dtype_named(name)
            if backend.is_complex(part.dtype) and not backend.is_complex(dtype):
                part = part.real
            leaves.append(backend.cast(part.reshape(shape), dtype))
        return self._treedef.unflatten(leaves)


def _is_numeric(leaf: object) -> bool:
    if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
        return isinstance(leaf, int | float | complex)
    dtype = leaf.dtype
    return not isinstance(dtype, np.dtype) or (dtype.kind not in "OSUTMm" and not dtype.names)


def _require_no_overflow(tree: object, arrays: Sequence[object], common: str) -> None:
    """Refuse integers that overflow the narrow float to which JAX or PyTorch would promote them."""
    if common.startswith(("float16", "float8", "float6_", "float4")):
        for i, array in enumerate(arrays):
            if is_array(array) and number_kind(spec_of(array).dtype) == "i":
                require_in_range(array, dtype_from_json(common), leaf_name("pytree", tree, i))


def ravel_pytree(pytree: object) -> tuple[Any, Callable[[Any], Any]]:
    """Join a tree's elements into one vector. Return it and `unravel`, which turns it back.

    The vector has the leaves' library and their common dtype. If the leaves all have one dtype,
    `unravel` takes a vector of any dtype and keeps that. Otherwise it gives each leaf its dtype
    back, and a vector of another dtype is a `TypeError`.

    >>> vector, unravel = ravel_pytree({"w": np.ones((1, 2)), "b": np.zeros(1)})
    >>> vector
    array([0., 1., 1.])
    >>> unravel(vector + 1)
    {'b': array([1.]), 'w': array([[2., 2.]])}
    """
    leaves, treedef = tree_flatten(pytree)
    if not leaves:
        return np.empty(0, np.float32), Unravel(treedef, (), (), "float32", NUMPY)
    for i, leaf in enumerate(leaves):
        if not _is_numeric(leaf):
            raise TypeError(
                f"ravel_pytree takes numbers and arrays of numbers, "
                f"but {leaf_name('pytree', pytree, i)} is {brief(leaf)}."
            )
    backend = common_backend(leaves, "the tree")
    arrays = as_arrays(leaves, backend)
    common = backend.common_dtype(dict.fromkeys(array.dtype for array in arrays))
    _require_no_overflow(pytree, arrays, backend.dtype_name(common))
    vector = backend.xp.concatenate(
        [(x if x.dtype == common else backend.cast(x, common)).reshape((-1,)) for x in arrays]
    )
    shapes = tuple(shape_of(array) for array in arrays)
    dtypes = tuple(backend.dtype_name(array.dtype) for array in arrays)
    return vector, Unravel(treedef, shapes, dtypes, backend.dtype_name(common), backend)
