"""The bytes of one chunk: padding at an array's edge, and compression."""

from __future__ import annotations

import math
import struct

import numpy as np

from ...core._arrays.grid import Shape, whole
from ...core._arrays.spec import Array
from .._errors import Damage
from .._limits import MAX_RATIO
from .._places.protocol import Buffer
from . import shuffled_deflate
from .manifest import Entry

BLOSC_BLOCK = 1 << 20
WORTH_COMPRESSING = 4096  # bytes


def is_prefix(shape: Shape, cell: Shape) -> bool:
    """Whether a chunk cut down to `shape` is the first bytes of the full chunk, `cell`.

    That holds if the two differ only up to the first axis on which `cell` is longer than 1. Then
    each cell of an array of `shape` is also one contiguous run of its bytes.
    """
    if shape == cell:
        return True
    first = next((axis for axis, n in enumerate(cell) if n != 1), len(cell))
    return shape[first + 1 :] == cell[first + 1 :]


def _elements(data: Array | Buffer, shape: Shape, itemsize: int) -> Array:
    return np.frombuffer(data, f"V{itemsize}", math.prod(shape)).reshape(shape)


def padded(data: Array, shape: Shape, entry: Entry) -> Array:
    """The bytes of a block of `shape`, filled up with zeros to a whole cell."""
    if shape == entry.cell:
        return data
    full, width = np.zeros(entry.cell_bytes, np.uint8), entry.spec.dtype.itemsize
    _elements(full, entry.cell, width)[whole(shape)] = _elements(data, shape, width)
    return full


def unpad(full: Array | Buffer, shape: Shape, entry: Entry, out: Array) -> None:
    width = entry.spec.dtype.itemsize
    _elements(out, shape, width)[...] = _elements(full, entry.cell, width)[whole(shape)]


def element_width(entry: Entry) -> int:
    return min(entry.spec.dtype.itemsize, 255)


def compress(full: Array, entry: Entry) -> bytes:
    if entry.codec == "deflate":
        return shuffled_deflate.compress(full, entry.spec.dtype.itemsize)
    from numcodecs import blosc

    options = {"typesize": element_width(entry)}
    data: bytes = blosc.compress(full, b"zstd", 1, blosc.BITSHUFFLE, BLOSC_BLOCK, **options)
    if len(data) * MAX_RATIO < len(full):  # readers would take it for a bomb; zlib stays within
        data = blosc.compress(full, b"zlib", 1, blosc.BITSHUFFLE, 0, **options)
    return data


def max_compressed_size(entry: Entry) -> int:
    """The most bytes that one compressed chunk can have."""
    return entry.cell_bytes + entry.cell_bytes // 8 + 1024


def decompress(data: Buffer, shape: Shape, entry: Entry, out: Array) -> None:
    """Fill `out` with the bytes of the block of `shape` that a compressed chunk holds."""
    size = entry.cell_bytes
    if len(data) * MAX_RATIO < size:
        raise Damage("a compressed chunk is too small for its shape")
    if entry.codec != "deflate":
        from numcodecs import blosc  # outside the `try`: a failed import is not damage
    try:
        if entry.codec == "deflate":
            planes = shuffled_deflate.inflate(data, size)
            planes = planes.reshape(entry.spec.dtype.itemsize, *entry.cell)
            return shuffled_deflate.unshuffle(planes[:, *whole(shape)], out)
        # Blosc trusts the sizes in its header.
        nbytes, block, stored = struct.unpack_from("<III", data, 4)
        if (nbytes, stored) != (size, len(data)) or not 0 < block <= size:
            raise ValueError
        unpad(blosc.decompress(data), shape, entry, out)
    except (ValueError, RuntimeError, struct.error):
        raise Damage("a compressed chunk cannot be unpacked") from None
