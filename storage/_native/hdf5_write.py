"""Writing the HDF5 layout. h5py only lays the file out; the blocks go straight to their offsets."""

from __future__ import annotations

import functools
import io
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

from ...core._arrays.dtypes import dtype_to_json, is_ml
from ...core._arrays.grid import SMALL_BYTES, Box, Shape, box_shape
from ...core._arrays.spec import Array, DType
from ...core._libraries.h5py_private import h5py_lock
from ...core._runtime.threads import uninterrupted
from .._places import local_files
from . import chunk_codec
from .array_names import MANIFEST
from .hdf5_fallback import bound_cache
from .hdf5_offsets import LOCATOR_ATTRIBUTE, locator, slab_offset
from .manifest import Entry, checksum, dumps
from .protocol import Render

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_MAX_RANK = 32
_BUFFER_BYTES = 1 << 20


class _FailureProofFile(io.RawIOBase):
    """The file as HDF5 sees it: one on which no write fails.

    HDF5 cannot close a file after a failed write, and leaks it or crashes. So from the first
    failure on, writes are kept in memory, and the failure is raised outside the library.
    """

    def __init__(self, file: local_files.File) -> None:
        self._file, self._at, self._end = file, 0, 0
        self._unwritten: list[tuple[int, bytes]] = []
        self.failure: OSError | None = None

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            self.failure = self.failure or error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._end)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def write(self, buffer: ReadableBuffer) -> int:
        data = memoryview(buffer)
        if self.failure is None:
            self._attempt(lambda: self._file.write(data, self._at))
        if self.failure is not None:
            self._unwritten.append((self._at, bytes(data)))
        self._at += len(data)
        self._end = max(self._end, self._at)
        return len(data)

    def readinto(self, buffer: WriteableBuffer) -> int:
        data = bytearray(len(memoryview(buffer)))
        self._attempt(lambda: self._file.read_into(data, self._at))
        for start, kept in self._unwritten:
            low, high = max(start, self._at), min(start + len(kept), self._at + len(data))
            if low < high:
                data[low - self._at : high - self._at] = kept[low - start : high - start]
        memoryview(buffer)[:] = data
        self._at += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._end = self._at if size is None else size
        self._attempt(lambda: os.ftruncate(self._file.fd, self._end))
        return self._end


class _WriteBuffer:
    """Joins small writes that follow one another in the file."""

    def __init__(self, file: local_files.File) -> None:
        self._file, self._lock = file, threading.Lock()
        self._start, self._held = 0, bytearray()

    def write(self, data: memoryview, offset: int) -> None:
        with self._lock:
            if offset != self._start + len(self._held) or len(self._held) > _BUFFER_BYTES:
                self.flush()
                self._start = offset
            self._held += data

    def flush(self) -> None:
        held, self._held = self._held, bytearray()
        self._file.write(held, self._start)


@functools.lru_cache(maxsize=256)
def _file_type(dtype: DType) -> tuple[object, bool]:
    """HDF5's type, or None for raw bytes, and whether h5py reads it back as `dtype`."""
    if dtype.name == "bfloat16" and dtype.isnative:
        half = h5t.IEEE_F32LE.copy()
        half.set_fields(15, 7, 8, 0, 7)
        half.set_precision(16)
        half.set_size(2)
        return half, False
    if is_ml(dtype) or dtype.kind in "Mm":
        integer = "i" if dtype.kind in "Mm" else "u"
        return h5t.py_create(np.dtype(f"{dtype.str[0]}{integer}{dtype.itemsize}")), False
    try:
        found = h5t.py_create(dtype, logical=True)
        fits = found.dtype == dtype and len(found.encode()) < 32768  # a header holds 64 KiB
    except (TypeError, ValueError, RuntimeError):
        fits = False
    return (found, True) if fits else (None, False)


def _text_attribute(owner: object, name: str, text: str) -> None:
    """Add a fixed-length string. A variable-length one would lie in a heap with no checksum."""
    value = np.array(text.encode("ascii"))
    attribute = h5a.create(owner, name.encode(), h5t.py_create(value.dtype), h5s.create(h5s.SCALAR))
    attribute.write(value)


def _creation_settings(cell: Shape | None = None) -> object:
    settings = h5p.create(h5p.DATASET_CREATE)
    settings.set_obj_track_times(False)
    settings.set_fill_time(h5d.FILL_TIME_NEVER)
    if cell is None:
        settings.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    else:
        settings.set_chunk(cell)
        settings.set_shuffle()
        settings.set_deflate(1)
    return settings


class Hdf5Writer:
    """Writes one new file.

    Calls into HDF5 are not interrupted, since Ctrl-C in a callback to Python would break it.
    """

    codec, gathers = "deflate", SMALL_BYTES

    def __init__(self, file: local_files.File) -> None:
        self._file = file
        self._stream, self._small = _FailureProofFile(file), _WriteBuffer(file)
        self._h5: Any = None
        self._chunked: dict[Entry, Any] = {}
        self._spaces: dict[Shape, object] = {}
        self._room = self._manifest_at = 0
        self._contiguous = _creation_settings()
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_create_intermediate_group(True)
        self._links.set_char_encoding(h5t.CSET_UTF8)

    def _call_hdf5(self, action: Callable[[], object]) -> None:
        try:
            uninterrupted(action)
        finally:
            if self._stream.failure is not None:
                raise self._stream.failure

    def start(self, manifest_room: int, arrays: int) -> None:
        """The manifest goes first, so that a truncated file's early arrays can still be read."""

        def begin() -> None:
            # From version 1.10 on, all of HDF5's own structures have checksums.
            layout = {"alignment_threshold": 1 << 18, "alignment_interval": 4096}
            # With their headers kept together, small arrays lie side by side.
            layout["meta_block_size"] = min(2048 + 100 * arrays, 1 << 17)
            self._h5 = h5py.File(self._stream, "w", libver=("v110", "v110"), **layout)
            bound_cache(self._h5)
            _text_attribute(self._h5["/"].id, LOCATOR_ATTRIBUTE, locator(0, 0, "0" * 16))
            self._reserve(manifest_room)

        self._call_hdf5(begin)

    def _reserve(self, room: int) -> None:
        dataset = self._create(MANIFEST, h5t.STD_U8LE, (room,), self._contiguous)
        self._room, self._manifest_at = room, dataset.get_offset()

    def _create(self, name: str, file_type: object, shape: Shape, settings: object) -> Any:
        if shape not in self._spaces:
            self._spaces[shape] = h5s.create_simple(shape)
        space = self._spaces[shape]
        return h5d.create(self._h5.id, name.encode(), file_type, space, settings, self._links)

    def declare(self, entries: list[Entry]) -> None:
        def declare_all() -> None:
            for entry in entries:
                self._declare(entry)

        self._call_hdf5(declare_all)
        if spans := [(x.offset, x.offset + x.spec.nbytes) for x in entries if x.offset]:
            self._file.reserve(min(spans)[0], max(spans)[1])

    def _declare(self, entry: Entry) -> None:
        shape, dtype = entry.spec[:2]
        file_type, is_exact = _file_type(dtype)
        rank = len(shape) + 1 if file_type is None else len(shape)  # raw bytes add an axis
        if rank > _MAX_RANK:
            shape, entry.codec = (entry.spec.size,), None
        if file_type is None:
            file_type, shape, entry.codec = h5t.STD_U8LE, (*shape, dtype.itemsize), None
        settings = _creation_settings(entry.cell) if entry.codec else self._contiguous
        dataset = self._create(entry.name, file_type, shape, settings)
        if not is_exact:
            name = dtype_to_json(dtype)
            _text_attribute(dataset, "dtype", name if isinstance(name, str) else dumps(name))
        for alias in entry.aliases:
            self._h5.id.links.create_hard(
                alias.encode(), self._h5.id, entry.name.encode(), lcpl=self._links
            )
        if entry.codec:
            self._chunked[entry], entry.extents = dataset, [[]] * entry.chunk_count
        elif entry.checksums:
            entry.offset = dataset.get_offset()

    def write(self, entry: Entry, number: int, box: Box, data: Array) -> int:
        if entry.extents is None:
            offset = slab_offset(entry, box) if number else entry.offset or 0
            (self._file if len(data) > self.gathers else self._small).write(data.data, offset)
            return len(data)
        packed = chunk_codec.compress(chunk_codec.padded(data, box_shape(box), entry), entry)
        dataset, corner, extents = self._chunked[entry], tuple(s.start for s in box), entry.extents

        def store() -> None:
            with h5py_lock():
                dataset.write_direct_chunk(corner, packed)
            extents[number] = [dataset.get_chunk_info_by_coord(corner).byte_offset, len(packed)]

        self._call_hdf5(store)
        return len(packed)

    def finish(self, entries: list[Entry], render: Render, /) -> None:
        manifest = render("")

        def end() -> None:
            if len(manifest) > self._room:
                del self._h5[MANIFEST]
                self._reserve(len(manifest))
            digest = checksum(manifest)
            _text_attribute(self._h5[MANIFEST].id, "checksum", digest)
            where = np.array(locator(self._manifest_at, len(manifest), digest).encode())
            h5a.open(self._h5["/"].id, LOCATOR_ATTRIBUTE.encode()).write(where)

        self._small.flush()
        self._call_hdf5(end)
        self._call_hdf5(self.close)
        self._file.write(manifest.ljust(self._room), self._manifest_at)
        self._file.sync()

    def close(self) -> None:
        self._chunked.clear()
        if self._h5 is not None:
            h5, self._h5 = self._h5, None
            uninterrupted(h5.close)
