"""HDF5's datasets of strings of variable length, measured before the library reads them."""

from __future__ import annotations

import io
import math
import zlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5z

from ....core._arrays.spec import Array
from ..._errors import Damage
from ..._places.file_range import FileRange
from .plain_hdf5_guard import claimed_lengths
from .plain_strings import Allowance, Unsupported, nested

_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_LZF, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)
_LEAST_CHUNK = 512  # bytes that a chunk counts for, since each costs time


def read_strings(node: Any, source: FileRange, allowance: Allowance) -> object:
    allowance.take_strings(node.shape)
    if not node.size:
        return nested([], node.shape)
    width = 8 + node.file.id.get_create_plist().get_sizes()[0]  # a length, an address, a number
    settings = node.id.get_create_plist()
    runs = _references(node, width, source, allowance)
    total = sum(claimed_lengths(run, source, width) for run in runs)
    if settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        total += len(node.fillvalue or b"") * node.size
    allowance.take_bytes(total)  # many strings can point to the same long text
    texts = [x.decode(errors="surrogateescape") for x in node[...].flat]
    return nested(texts, node.shape)


def _references(node: Any, width: int, source: FileRange, allowance: Allowance) -> Iterator[Array]:
    """The stored bytes that say where each string lies, and how long it is."""
    settings = node.id.get_create_plist()
    if settings.get_layout() == h5d.COMPACT:
        raise Unsupported("its strings are stored in its header, where we cannot check them")
    if settings.get_layout() != h5d.CHUNKED:
        if node.id.get_storage_size():
            run = source.part(node.id.get_offset(), node.size * width)
            yield run.read(0, run.size)
        return
    filters = [settings.get_filter(i) for i in range(settings.get_nfilters())]
    codes = [code for code, *_ in filters]
    if not set(codes) <= set(_FILTERS):
        raise Unsupported("it needs a filter that is not built into h5py")
    if len(set(codes)) < len(codes) or {h5z.FILTER_DEFLATE, h5z.FILTER_LZF} <= set(codes):
        raise Unsupported("it is compressed more than once")
    size = math.prod(node.chunks) * width
    allowance.take_bytes(max(size, _LEAST_CHUNK) * max(node.id.get_num_chunks(), 1))
    chunks: list[Any] = []
    node.id.chunk_iter(chunks.append)
    source.part(0, sum(chunk.size for chunk in chunks))
    for chunk in chunks:
        skipped, data = node.id.read_direct_chunk(chunk.chunk_offset)
        for i, (code, _, values, _) in reversed(list(enumerate(filters))):
            data = data if skipped >> i & 1 else _undone(code, values, data, size)
        if len(data) != size:
            raise Damage("a chunk does not unpack to the size of its shape")
        yield np.frombuffer(data, np.uint8)


def _undone(code: int, values: tuple[int, ...], data: bytes, size: int) -> bytes:
    """A chunk before one of its filters. The library checks any checksum later."""
    if code == h5z.FILTER_FLETCHER32:
        return data[:-4]
    if code == h5z.FILTER_DEFLATE:
        return zlib.decompressobj().decompress(data, size + 8)
    if code == h5z.FILTER_SHUFFLE:
        whole = len(data) - len(data) % values[0]
        return (
            np.frombuffer(data, np.uint8, whole).reshape(values[0], -1).T.tobytes() + data[whole:]
        )
    with h5py.File(io.BytesIO(), "w") as scratch:  # h5py offers its LZF only through a dataset
        dataset = scratch.create_dataset("chunk", (size,), "u1", chunks=(size,), compression="lzf")
        dataset.id.write_direct_chunk((0,), data)
        return bytes(dataset[...])
