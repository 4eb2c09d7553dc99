"""Cutting and joining arrays within their own library, so that gradients and devices are kept."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from .._arrays import jax_adapter, torch_adapter
from .._libraries.jax_private import is_tracer


class NativeArray(Protocol):
    """What the arrays of NumPy, JAX and PyTorch have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> object: ...
    @property
    def real(self) -> NativeArray: ...
    def reshape(self, shape: tuple[int, ...], /) -> NativeArray: ...
    def __getitem__(self, index: tuple[int | slice, ...], /) -> NativeArray: ...


def along(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    return (*[slice(None)] * axis, index)


def shape_of(leaf: object) -> tuple[int, ...]:
    """The shape of an array, or `()` for any other leaf."""
    return tuple(getattr(leaf, "shape", ()))


class NumPy:
    """The operations on NumPy's arrays, which are also the defaults for the other libraries."""

    name = "NumPy"

    @property
    def xp(self) -> ModuleType:
        return np

    def array(self, value: object, like: object = None) -> NativeArray:
        """`value` as an array of this library, on the device of `like`."""
        return np.asarray(value)

    def cast(self, array: Any, dtype: object) -> NativeArray:
        """A copy of `array` with this dtype."""
        copy: NativeArray = array.astype(dtype)
        return copy

    def dtype_name(self, dtype: object) -> str:
        return str(dtype)

    def dtype_named(self, name: str) -> object:
        return np.dtype(name)

    def is_complex(self, dtype: object) -> bool:
        return self.dtype_name(dtype).startswith("complex")

    def common_dtype(self, dtypes: Iterable[object]) -> object:
        return self.xp.result_type(*dtypes)

    def empty(self, shape: Sequence[int], like: NativeArray) -> NativeArray:
        made: NativeArray = self.xp.empty(shape, like.dtype)
        return made

    def is_writable(self, array: NativeArray) -> bool:
        """Whether to copy `array` into the output at once, rather than keep it to join later."""
        return True

    def write(self, output: Any, piece: NativeArray, start: int, axis: int) -> Any:
        """Write `piece` into `output` from `start` on, and return the array to use from then on.

        A piece that lacks the `axis` fills one index of it.
        """
        at = start if piece.ndim < output.ndim else slice(start, start + piece.shape[axis])
        output[along(axis, at)] = piece
        return output

    def equal(self, a: Any, b: NativeArray) -> bool:
        return shape_of(a) == shape_of(b) and bool(((a == b) | ((a != a) & (b != b))).all())

    def split(self, vector: NativeArray, sizes: Sequence[int]) -> Sequence[NativeArray]:
        parts: Sequence[NativeArray] = self.xp.split(vector, np.cumsum(sizes)[:-1])
        return parts

    def shards(self, array: NativeArray, axis: int, size: int) -> Iterator[NativeArray]:
        for start in range(0, array.shape[axis], size):
            yield array[along(axis, slice(start, start + size))]

    def elements(
        self, array: NativeArray, axis: int, reverse: bool = False
    ) -> Iterator[NativeArray]:
        for i in range(array.shape[axis])[:: -1 if reverse else 1]:
            yield array[along(axis, i)]


@functools.cache
def _jax_writer() -> Any:
    """A jitted update that donates its input. An eager update would copy the whole array."""
    jax = sys.modules["jax"]
    return jax.jit(jax.lax.dynamic_update_index_in_dim, static_argnums=3, donate_argnums=0)


class Jax(NumPy):
    name = "JAX"

    @property
    def xp(self) -> ModuleType:
        return sys.modules["jax.numpy"]

    def array(self, value: object, like: object = None) -> Any:
        return self.xp.asarray(value)

    def is_writable(self, array: Any) -> bool:
        return not is_tracer(array) and len(array.devices()) == 1

    def empty(self, shape: Sequence[int], like: NativeArray) -> Any:
        return self.xp.zeros_like(like, shape=shape)

    def write(self, output: NativeArray, piece: Any, start: int, axis: int) -> object:
        return _jax_writer()(output, piece.astype(output.dtype), start, axis)

    def elements(
        self, array: NativeArray, axis: int, reverse: bool = False
    ) -> Iterator[NativeArray]:
        yield from self.xp.unstack(array, axis=axis)[:: -1 if reverse else 1]


class Torch(NumPy):
    name = "PyTorch"

    @property
    def xp(self) -> ModuleType:
        return sys.modules["torch"]

    def array(self, value: object, like: object = None) -> Any:
        if isinstance(value, self.xp.Tensor):
            return value
        if isinstance(value, np.ndarray):
            value = value.copy()  # PyTorch takes neither read-only arrays nor negative strides
        return self.xp.as_tensor(value, device=getattr(like, "device", None))

    def cast(self, array: Any, dtype: object) -> Any:
        return array.to(dtype, copy=True)

    def dtype_name(self, dtype: object) -> str:
        return str(dtype).removeprefix("torch.")

    def dtype_named(self, name: str) -> object:
        return getattr(self.xp, name)

    def common_dtype(self, dtypes: Iterable[object]) -> object:
        return functools.reduce(self.xp.promote_types, dtypes)

    def empty(self, shape: Sequence[int], like: Any) -> Any:
        return like.new_empty(shape)

    # Autograd gives each slice, and each write to a slice, a gradient as large as the whole.
    # Cutting once and joining once keeps the backward pass linear.

    def is_writable(self, array: Any) -> bool:
        return not array.requires_grad

    def split(self, vector: Any, sizes: Sequence[int]) -> Sequence[NativeArray]:
        return list(vector.split(list(sizes)))

    def shards(self, array: Any, axis: int, size: int) -> Iterator[NativeArray]:
        if array.requires_grad:
            yield from array.split(size, axis)
        else:
            yield from super().shards(array, axis, size)

    def elements(self, array: Any, axis: int, reverse: bool = False) -> Iterator[NativeArray]:
        if array.requires_grad:
            yield from array.unbind(axis)[:: -1 if reverse else 1]
        else:
            yield from super().elements(array, axis, reverse)


NUMPY, JAX, TORCH = NumPy(), Jax(), Torch()


def backend_of(leaf: object) -> NumPy:
    """The operations for a leaf's library. What is not JAX's or PyTorch's gets NumPy's."""
    if type(leaf) is np.ndarray:
        return NUMPY
    if torch_adapter.is_tensor(leaf):
        return TORCH
    return JAX if jax_adapter.owns(leaf) else NUMPY


def common_backend(leaves: Iterable[object], what: str) -> NumPy:
    """The operations for the one library of several leaves.

    NumPy arrays and Python numbers go along with either of the other libraries.
    """
    found = {backend_of(leaf) for leaf in leaves} - {NUMPY}
    if len(found) > 1:
        raise TypeError(f"Found both JAX and PyTorch arrays in {what}; convert one kind.")
    return found.pop() if found else NUMPY


def as_arrays(leaves: Sequence[object], backend: NumPy) -> list[NativeArray]:
    like = next((leaf for leaf in leaves if backend_of(leaf) is backend), None)
    return [backend.array(leaf, like) for leaf in leaves]
