"""Reading the HDF5 layout by the offsets in its manifest, without the HDF5 library.

The library is asked only when the offsets do not hold, as after `h5repack`.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core._arrays.grid import Box, box_shape, cells
from ...core._arrays.spec import Array
from .._errors import Damage
from .._limits import MAX_BYTES, MAX_RATIO
from .._places.protocol import Blob, Place
from . import chunk_codec
from .manifest import Entry, Manifest, checked, checksum

if TYPE_CHECKING:
    from .hdf5_fallback import Library

ROOT = ""
"""The key of the file that holds the manifest."""
LOCATOR_ATTRIBUTE = "pytree_nb"
_LOCATOR = re.compile(rb"pytree-nb manifest ([0-9a-f]{16}) ([0-9a-f]{16}) ([0-9a-f]{16})")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD = 4096 + len(_SIGNATURE)
_GAP, _RUN = 4096, 1 << 20  # the bytes that one read of small arrays may pass over, and span


def locator(offset: int, length: int, digest: str) -> str:
    return f"pytree-nb manifest {offset:016x} {length:016x} {digest}"


def slab_offset(entry: Entry, box: Box) -> int:
    """Where a chunk of a contiguous dataset starts."""
    elements = 0
    for part, length in zip(box, entry.spec.shape, strict=True):
        elements = elements * length + part.start
    return (entry.offset or 0) + elements * entry.spec.dtype.itemsize


def _read(blob: Blob, offset: int, length: int) -> bytearray:
    data = bytearray(max(0, min(length, blob.size - offset)))
    del data[blob.read_into(data, offset) if data else 0 :]
    return data


def _library(blob: Blob) -> Library:
    from .hdf5_fallback import Library

    return Library(blob)


def is_marked(place: Place) -> bool:
    """Whether a file is a checkpoint of ours, sound or not."""
    with closing(place.open()) as blob:
        return _LOCATOR.search(_read(blob, 0, _HEAD)) is not None


def read_manifest(place: Place) -> str | None:
    """The checked text of the manifest, or None if the file is not one of ours."""
    with closing(place.open()) as blob:
        head = _read(blob, 0, _HEAD)
        signed = any(head[at:].startswith(_SIGNATURE) for at in (0, 512, 1024, 2048, 4096))
        # Another format may hold the text, as a zip does that holds one of our files.
        found = _LOCATOR.search(head) if signed or head[4:8] == _SIGNATURE[4:] else None
        found = found or (_LOCATOR.search(head) if head[:4] == _SIGNATURE[:4] else None)
        if found and int(found[2], 16) <= MAX_BYTES:
            text = _read(blob, int(found[1], 16), int(found[2], 16))
            if checksum(text) == found[3].decode():
                return checked(text, found[3].decode())
        if not signed and not found:
            return None
        with closing(_library(blob)) as library:
            stored = library.manifest()
        if stored is None and found:
            raise Damage("it is missing")
        return None if stored is None else checked(*stored)


def validate(manifest: Manifest) -> None:
    """No two chunks may overlap, or a small file could stand for any number of arrays."""
    spans: list[Any] = []
    spec, nbytes = None, 0
    for entry in manifest.entries:
        if not entry.checksums:
            continue
        if entry.codec is None:
            if entry.spec is not spec:  # arrays that are alike share theirs, and their cell
                spec, nbytes = entry.spec, entry.spec.nbytes
                if not chunk_codec.is_prefix(spec.shape, entry.cell):
                    raise Damage(f"the chunks of {entry.name!r} are not runs of its bytes")
            spans.append((entry.offset, nbytes))
        elif entry.codec == "deflate" and len(entry.extents or ()) == len(entry.checksums):
            spans += map(tuple, entry.extents or ())
        else:
            raise Damage(f"the chunks of {entry.name!r} have no places")
    end = 0
    for offset, size in sorted(spans):
        if type(offset) is not int or type(size) is not int or offset < end or size < 1:
            raise Damage("two chunks overlap")
        end = offset + size


class Reader:
    """Reads chunks during one call. The file stays open, so replacing it harms no one."""

    def __init__(self, place: Place, base: str = "") -> None:
        self._blob = place.open()
        self._by_library = _ByLibrary(self._blob)

    def ways(self) -> tuple[Reader, _ByLibrary]:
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
        chunk_codec.unpad(chunk_codec.decompress(packed, entry), box_shape(box), entry, out)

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
        data = memoryview(_read(self._blob, start, spans[-1][1] if spans else 0))
        size = len(data)
        return [data[low:high] if low < high <= size else None for low, high in spans]

    def _fill(self, out: Array, offset: int) -> None:
        if offset > self._blob.size or self._blob.read_into(out, offset) < len(out):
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
                self._library = self._library or _library(self._blob)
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


def foreign_parts(place: Place, manifest: Manifest | None) -> list[str]:
    """What a checkpoint of ours holds besides its own datasets, as far as it can be read."""
    if manifest is None:
        return []
    with closing(place.open()) as blob:
        try:
            with closing(_library(blob)) as library:
                return library.foreign_parts(manifest)
        except Damage:
            return []
