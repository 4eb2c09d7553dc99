"""The HDF5 layout: one file, with a dataset for each array.

It is read by the offsets in its manifest. The HDF5 library is asked only when those do not hold,
as after `h5repack`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ...core._arrays.grid import Box, box_shape, cells
from ...core._arrays.spec import Array
from .._errors import Damage
from .._limits import MAX_MANIFEST, MAX_RATIO
from .._places.local_files import File
from .._places.neighbours import read_bytes, read_spans
from .._places.protocol import Blob, Readable, Writable
from . import chunk_codec
from .hdf5_offsets import LOCATOR, SIGNATURE, slab_offset
from .manifest import Entry, Manifest, checked, checksum
from .protocol import ChunkSink, Layout, WriteHints

if TYPE_CHECKING:
    from .hdf5_fallback import H5pyFile

_HEAD = 4096 + len(SIGNATURE)


class Hdf5Layout(Layout):
    name, step_suffix, manifest_key = "hdf5", ".h5", ""
    is_folder = many_writers = False

    def reader(self, place: Readable, base: str) -> _Hdf5Reader:
        return _Hdf5Reader(place)

    @contextmanager
    def writer(self, place: Writable, hints: WriteHints) -> Iterator[ChunkSink]:
        from .hdf5_write import Hdf5Writer  # it imports h5py, which reading seldom needs

        with File.create(place.path) as file, closing(Hdf5Writer(file)) as writer:
            writer.start(hints.manifest_size(), hints.arrays)
            yield writer

    def is_marked(self, place: Readable) -> bool:
        with closing(place.open()) as blob:
            return LOCATOR.search(read_bytes(blob, 0, _HEAD)) is not None

    def read_manifest(self, place: Readable) -> str | None:
        with closing(place.open()) as blob:
            head = read_bytes(blob, 0, _HEAD)
            signed = any(head[at:].startswith(SIGNATURE) for at in (0, 512, 1024, 2048, 4096))
            # The locator counts only after a signature, or after half of a damaged one, since a
            # zip that holds one of our files has a locator too.
            half_signed = head[:4] == SIGNATURE[:4] or head[4:8] == SIGNATURE[4:]
            found = LOCATOR.search(head) if signed or half_signed else None
            if found and int(found[2], 16) <= MAX_MANIFEST:
                text = read_bytes(blob, int(found[1], 16), int(found[2], 16))
                if checksum(text) == found[3].decode():
                    return checked(text, found[3].decode())
            if not signed and not found:
                return None
            with closing(_open_in_h5py(blob)) as library:
                stored = library.manifest()
            if stored is None and found:
                raise Damage("it is missing")
            return None if stored is None else checked(*stored)

    def validate(self, manifest: Manifest) -> None:
        """No two chunks may overlap, or a small file could stand for any number of arrays."""
        spans: list[tuple[int | None, ...]] = []
        spec, nbytes = None, 0
        for entry in manifest.entries:
            if not entry.checksums:
                continue
            if entry.codec is None:
                if entry.spec is not spec:  # alike arrays share one spec object, and one cell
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

    def foreign_parts(self, place: Writable, manifest: Manifest | None) -> list[str]:
        """What we did not write. A damaged file is not searched."""
        if manifest is None:
            return []
        with closing(place.open()) as blob:
            try:
                with closing(_open_in_h5py(blob)) as library:
                    return library.foreign_parts(manifest)
            except Damage:
                return []


def _open_in_h5py(blob: Blob) -> H5pyFile:
    from .hdf5_fallback import H5pyFile

    return H5pyFile(blob)


class _Hdf5Reader:
    """Reads chunks during one call. It keeps the file open, so a replacement does not affect it."""

    def __init__(self, place: Readable) -> None:
        self._blob = place.open()
        self._by_library = _LibraryFinder(self._blob)

    def finders(self) -> tuple[_Hdf5Reader, _LibraryFinder]:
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
        packed = np.empty(min(size, chunk_codec.max_compressed_size(entry)), np.uint8)
        self._fill(packed, offset)
        chunk_codec.decompress(packed.data, box_shape(box), entry, out)

    def read_small(self, entries: list[Entry]) -> list[memoryview | None]:
        """Each array's unverified bytes. Adjacent arrays share one read."""
        sizes = [0 if x.codec else x.small_bytes for x in entries]
        return read_spans(self._blob, [x.offset or 0 for x in entries], sizes)

    def _fill(self, out: Array, offset: int) -> None:
        if offset > self._blob.size or self._blob.read_into(out.data, offset) < len(out):
            raise Damage("the file is cut short")

    def require_plain(self, entry: Entry) -> None:
        """Raise unless other HDF5 readers would find the same array."""
        self._by_library._opened().require_same(entry)


class _LibraryFinder:
    """Finds chunks through h5py, in a file whose datasets have moved. It opens on first use."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._library: H5pyFile | str | None = None
        self._opening = threading.Lock()

    def _opened(self) -> H5pyFile:
        with self._opening:
            try:
                self._library = self._library or _open_in_h5py(self._blob)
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
