"""NumPy arrays as memory: allocating them, ordering them and comparing their bytes."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from .dtypes import is_ml, number_kind
from .grid import Shape
from .spec import Array, DType

_TILE_BYTES = 128 << 10


def allocate(shape: Shape, dtype: DType, *, aligned: bool = False) -> Array:
    """A new array. With `aligned` it starts on 64 bytes, so JAX adopts it without a copy."""
    if not aligned:
        return np.ndarray(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def contiguous(array: Array) -> Array:
    """`array` in C order, copied only if need be. Padding between fields is kept too."""
    if array.flags.c_contiguous:
        return array
    out = np.empty(array.shape, array.dtype)
    copy_into(out, array)
    return out


def copy_into(out: Array, values: Array) -> None:
    """Copy the bits of `values` into an array of their shape and dtype."""
    out, values = as_opaque(out), as_opaque(values)
    if values.nbytes > _TILE_BYTES and values.ndim > 1 and values.shape[-1] >= 16:
        steps = [abs(step) for step, n in zip(values.strides, values.shape, strict=True) if n > 1]
        if steps[-1] > min(steps):
            # Copied at once, a transposed array misses the cache at each element. A tile fits.
            width = max(1, _TILE_BYTES * values.shape[-1] // values.nbytes)
            for start in range(0, values.shape[-1], width):
                out[..., start : start + width] = values[..., start : start + width].copy("K")
            return
    out[...] = values


def as_opaque(array: Array) -> Array:
    """A view whose elements are copied bit for bit."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


def as_bytes(array: Array) -> npt.NDArray[np.uint8]:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def same_bytes(a: npt.NDArray[np.uint8], b: npt.NDArray[np.uint8]) -> bool:
    words = len(a) // 8 * 8  # compared eight at a time, which is several times quicker
    return (
        len(a) == len(b)
        and np.array_equal(a[:words].view(np.uint64), b[:words].view(np.uint64))
        and np.array_equal(a[words:], b[words:])
    )


def native(values: Array) -> Array:
    """`values` in this machine's byte order."""
    if values.dtype.isnative:
        return values
    dtype = values.dtype.newbyteorder("=")
    if not is_ml(dtype):
        return values.astype(dtype)
    parts = 2 if number_kind(dtype) == "c" else 1  # they swap separately
    unit = np.dtype(f"u{dtype.itemsize // parts}")
    return np.ascontiguousarray(values).view(unit).byteswap().view(dtype)
