"""Reading the HDF5 layout by the offsets in its manifest, without the HDF5 library.

The library is asked only when the offsets do not hold, as after `h5repack`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from ...core._arrays.grid import Box, box_shape, cells
from ...core._arrays.spec import Array
from .._errors import Damage
from .._limits import MAX_RATIO
from .._places.protocol import Blob, Readable
from . import chunk_codec
from .hdf5_offsets import slab_offset
from .manifest import Entry

if TYPE_CHECKING:
    from .hdf5_fallback import Library

_GAP, _RUN = 4096, 1 << 20  # the bytes that one read of small arrays may pass over, and span


def read_bytes(blob: Blob, offset: int, length: int) -> bytearray:
    data = bytearray(max(0, min(length, blob.size - offset)))
    del data[blob.read_into(data, offset) if data else 0 :]
    return data


def open_library(blob: Blob) -> Library:
    from .hdf5_fallback import Library

    return Library(blob)


class Reader:
    """Reads chunks during one call. The file stays open, so replacing it harms no one."""

    def __init__(self, place: Readable) -> None:
        self._blob = place.open()
        self._by_library = _ByLibrary(self._blob)

    def finders(self) -> tuple[Reader, _ByLibrary]:
        return self, self._by_library

    def close(self) -> None:
        with closing(self._blob):
            self._by_library.close()

    def require(self, entry: Entry, box: Box) -> None:
        if entry.codec is None:
            if (entry.offset or 0) + entry.spec.nbytes > self._blob.size:
                raise Damage("the file is cut short")
            return
        assert entry.extents is not None
        for number, _ in cells(entry.spec.shape, entry.cell, box):
            offset, size = entry.extents[number]
            if offset + size > self._blob.size or size * MAX_RATIO < entry.cell_bytes:
                raise Damage("the file is cut short")

    def read(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        if entry.extents is None or entry.codec is None:
            return self._fill(out, slab_offset(entry, box) if number else entry.offset or 0)
        offset, size = entry.extents[number]
        packed = np.empty(min(size, chunk_codec.most_stored(entry)), np.uint8)
        self._fill(packed, offset)
        chunk_codec.unpad(chunk_codec.decompress(packed.data, entry), box_shape(box), entry, out)

    def read_small(self, entries: list[Entry]) -> Iterator[memoryview | None]:
        """Each array's bytes, unchecked. Those that lie side by side share one read."""
        spans: list[tuple[int, int]] = []
        spec, nbytes, start, end = None, 0, 0, 0
        for entry in entries:
            if entry.spec is not spec:
                spec, nbytes = entry.spec, entry.spec.nbytes
            offset, size = (0, 0) if entry.codec else (entry.offset or 0, nbytes)
            if not end <= offset <= end + _GAP or end - start > _RUN:
                yield from self._read_run(start, spans)
                start, spans = offset, []
            end = offset + size
            spans.append((offset - start, end - start))
        yield from self._read_run(start, spans)

    def _read_run(self, start: int, spans: list[tuple[int, int]]) -> list[memoryview | None]:
        data = memoryview(read_bytes(self._blob, start, spans[-1][1] if spans else 0))
        size = len(data)
        return [data[low:high] if low < high <= size else None for low, high in spans]

    def _fill(self, out: Array, offset: int) -> None:
        if offset > self._blob.size or self._blob.read_into(out.data, offset) < len(out):
            raise Damage("the file is cut short")

    def require_plain(self, entry: Entry) -> None:
        """Raise unless other HDF5 readers would find the same array."""
        self._by_library._opened().require_same(entry)


class _ByLibrary:
    """The slow way, for a file whose datasets have moved. The library is opened on first use."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._library: Library | str | None = None
        self._opening = threading.Lock()

    def _opened(self) -> Library:
        with self._opening:
            try:
                self._library = self._library or open_library(self._blob)
            except Damage as damage:
                self._library = str(damage)
        if isinstance(self._library, str):
            raise Damage(self._library)
        return self._library

    def require(self, entry: Entry, box: Box) -> None:
        self._opened().dataset(entry)

    def read(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        self._opened().read(entry, box, out)

    def close(self) -> None:
        if not isinstance(self._library, str | None):
            self._library.close()
