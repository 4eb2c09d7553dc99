"""HDF5's shuffle and deflate filters, done faster than the library does them.

The shuffle regroups a chunk into *planes*: the first byte of every element, then the second, and so
on. In weights, the first planes hold the low bits of the mantissa, which are noise. They go into
deflate's stored blocks, which are only copied, and ISA-L compresses the rest.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

import numpy as np
from isal import igzip_lib, isal_zlib

from ...core._arrays.spec import Array
from .._places.protocol import Buffer

_ZLIB_HEADER = b"\x78\x01"
_MAX_STORED = 0xFFFF  # bytes in one stored block
_SHIFTED_WIDTHS = (2, 4)  # NumPy shifts such integers faster than it copies every Nth byte


def _shuffle(data: Array, width: int) -> Array:
    if width not in _SHIFTED_WIDTHS:
        return np.ascontiguousarray(data.reshape(-1, width).T)
    words = data.view(f"<u{width}")
    planes = np.empty((width, len(words)), np.uint8)
    for number, plane in enumerate(planes):
        np.right_shift(words, 8 * number, out=plane, casting="unsafe")
    return planes


def unshuffle(planes: Array, out: Array) -> None:
    """Fill the bytes `out` with the elements of `planes`, whose first axis counts the planes."""
    width, *shape = planes.shape
    if width in _SHIFTED_WIDTHS:
        words = out.view(f"<u{width}").reshape(shape)
        words[...] = planes[-1]
        for plane in planes[-2::-1]:
            words <<= 8
            words |= plane
    elif width <= 16:  # stacking is the quicker way, but takes an object for each plane
        np.stack([*planes], -1, out=out.reshape(*shape, width))
    else:
        out.reshape(*shape, width)[...] = np.moveaxis(planes, 0, -1)


def _is_noise(plane: Array) -> bool:
    """Whether a byte equals its neighbour about as often as by chance, which is once in 256.

    Runs and common values make that more frequent. Counters and other patterns make it rarer.
    """
    repeats = int(np.count_nonzero(plane[1:] == plane[:-1]))
    return 0.8 < 256 * repeats / len(plane) < 1.2


def _stored_blocks(data: Buffer) -> Iterator[Buffer]:
    """Blocks that are not compressed, and do not end the stream (RFC 1951, section 3.2.4)."""
    for start in range(0, len(data), _MAX_STORED):
        block = data[start : start + _MAX_STORED]
        yield struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF)
        yield block


def compress(data: Array, width: int) -> bytes:
    """An ordinary zlib stream of the shuffled `data`, whose elements have `width` bytes."""
    planes = _shuffle(data, width)
    # ISA-L ends the stream, so only the planes that come before its part can be stored.
    noisy = len(list(itertools.takewhile(_is_noise, planes)))
    stored = _stored_blocks(planes[:noisy].ravel().data)
    # The smallest window finds only runs. In weights, other matches are accidents, which take more
    # bits and more time than the Huffman codes that they replace.
    rest = igzip_lib.compress(planes[noisy:].ravel().data, 1, igzip_lib.COMP_DEFLATE, hist_bits=1)
    trailer = struct.pack(">I", isal_zlib.adler32(planes.data))
    return b"".join([_ZLIB_HEADER, *stored, rest, trailer])


def inflate(data: Buffer, size: int) -> Array:
    """At most `size` bytes of any zlib stream. A damaged one raises `ValueError`."""
    try:
        shuffled = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB).decompress(data, size)
    except igzip_lib.IsalError as error:
        raise ValueError(error) from None
    return np.frombuffer(shuffled, np.uint8)
