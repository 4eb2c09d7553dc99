"""HDF5's strings of variable length, checked and measured before the library reads them.

It loops for ever on a heap whose entries do not add up, and it clears as much memory as a string
claims, up to 4 GiB, before it looks at the heap.
"""

from __future__ import annotations

import io
import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5z

from ....core._arrays.spec import Array
from ..._errors import Damage
from ..._places.file_range import BlobStream, FileRange
from ..._places.protocol import OutBuffer
from .plain_strings import Allowance, Unsupported, nested

_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_LZF, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)
_LEAST_CHUNK = 512  # bytes that a chunk counts for, since each costs time
_HEAP_HEADER = 16  # bytes, of a heap and of each entry in it
_REFERENCE = 16  # bytes: a string's length, its heap's address, and its number there
_VARIABLE = 9  # the class of a type, in the low bits of its first byte


def claimed_lengths(references: Array, source: FileRange, width: int = _REFERENCE) -> int:
    """The bytes that the strings with these references claim together."""
    lengths = references.reshape(-1, width)[:, :4].copy().view("<u4")
    if lengths.max(initial=0) > source.size:
        raise Damage("a string declares more bytes than the file has")
    return int(lengths.sum(dtype="u8"))


class Guard:
    """The file object to give to h5py. It sees whatever the library reads."""

    def __init__(self, stream: io.BufferedReader[BlobStream], source: FileRange) -> None:
        self._stream, self._source = stream, source
        self.seek, self.tell, self.read = stream.seek, stream.tell, stream.read
        self._reads: list[tuple[int, int]] = []
        self._searched: dict[str, int] = {}

    def readinto(self, buffer: OutBuffer) -> int:
        start, count = self.tell(), self._stream.readinto(buffer)
        self._reads.append((start, count))
        if bytes(memoryview(buffer).cast("B")[:4]) == b"GCOL":
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        size = int.from_bytes(self._source.read(start + 8, 8).data, "little")
        heap, at = self._source.part(start, size).read(0, size).data, _HEAP_HEADER
        while at + _HEAP_HEADER <= size:
            number, length = struct.unpack_from("<H6xQ", heap, at)
            # Entry 0 is the free space, whose length counts its header.
            at += _HEAP_HEADER + length + -length % 8 if number else length
            if at > size or (length < _HEAP_HEADER and not number):
                raise Damage("a heap of strings is malformed")

    def check_attribute(self, name: str) -> None:
        """Check the length of an open attribute that is one string.

        The library does not tell where an attribute lies, so we look for its name in what was read.
        """
        text = name.encode(errors="surrogateescape") + b"\0"
        # A version, flags, and the sizes of the name, the type and the shape that come next.
        sizes = b"." + re.escape(struct.pack("<H", len(text))) + b"(....)"
        message = re.compile(b"(?s)(?:([\1\2])%b|\3%b.)%b" % (sizes, sizes, re.escape(text)))
        reads, self._searched[name] = self._reads[self._searched.get(name, 0) :], len(self._reads)
        for start, count in reads:
            for found in message.finditer(self._source.read(start, count + len(text) + 9).data):
                parts = len(text), *struct.unpack("<HH", found[2] or found[3])
                padded = [n + -n % 8 if found[1] == b"\1" else n for n in parts]
                at = start + found.end() - len(text)
                if (self._source.read(at + padded[0], 1) & 15 == _VARIABLE).any():
                    run = self._source.part(at + sum(padded), _REFERENCE)
                    claimed_lengths(run.read(0, _REFERENCE), self._source)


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
