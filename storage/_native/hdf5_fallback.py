"""Reading untrusted files through the HDF5 library."""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5l, h5o, h5s, h5t, h5z

from ...core._arrays.grid import Box, box_shape, cells
from ...core._arrays.spec import Array
from .._errors import CheckpointError, Damage
from .._limits import MAX_MANIFEST, MAX_RATIO
from .._places.file_range import BlobStream
from .._places.protocol import Blob
from .array_names import MANIFEST
from .hdf5_offsets import LOCATOR_ATTRIBUTE, slab_offset
from .manifest import Entry, Manifest, checksum

# Any other filter would have the library search its plugin folders for code.
BUILT_IN_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF)
_H5PY_ERRORS = (OSError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)
_SLACK = 1 << 20
_MAX_OPEN = 32  # datasets; each takes 10 KB
_MANIFEST_RATIO = 50  # lower than for arrays, since parsing multiplies it again


def open_stream(stream: object) -> Any:
    """Open a file object in h5py, for reading."""
    try:
        return h5py.File(stream, "r")
    except Exception as error:
        # Its frames hold HDF5's handle on the stream, which may hold this error. No collection can
        # free that cycle, and a handle that is left at exit crashes the process.
        traceback.clear_frames(error.__traceback__)
        raise


def bound_cache(file: Any) -> None:
    """Limit HDF5's metadata cache. It counts bytes on disk, which take 30 times that in memory."""
    settings = file.id.get_mdc_config()
    settings.set_initial_size = True
    settings.initial_size = settings.min_size = settings.max_size = 1 << 20
    file.id.set_mdc_config(settings)


def _holds_pointers(file_type: Any) -> bool:
    kind = file_type.get_class()
    if kind == h5t.COMPOUND:
        members = map(file_type.get_member_type, range(file_type.get_nmembers()))
        return any(map(_holds_pointers, members))
    if kind == h5t.ARRAY:
        return _holds_pointers(file_type.get_super())
    return kind in (h5t.VLEN, h5t.REFERENCE) or (kind == h5t.STRING and file_type.is_variable_str())


def require_contained(dataset: Any) -> int:
    """Raise unless a dataset's bytes are in its own file, and about as many as it declares.

    Returns the number of bytes that it declares.
    """
    settings, file_type = dataset.get_create_plist(), dataset.get_type()
    if settings.get_layout() == h5d.VIRTUAL or settings.get_external_count():
        raise Damage("its data lies in another file")
    filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
    if any(code not in BUILT_IN_FILTERS for code in filters):
        raise Damage("it needs a filter that is not built into h5py")
    if sum(code in (h5z.FILTER_DEFLATE, h5z.FILTER_LZF) for code in filters) > 1:
        raise Damage("it is compressed more than once")  # the ratios would multiply
    if _holds_pointers(file_type):
        raise Damage("its type is not of a fixed size")
    declared = math.prod(dataset.shape or ()) * int(file_type.get_size())
    chunk = settings.get_chunk() if settings.get_layout() == h5d.CHUNKED else (0,)
    room = dataset.get_storage_size() * (MAX_RATIO if filters else 1) + _SLACK
    if max(declared, math.prod(chunk) * file_type.get_size()) > room:
        raise Damage("it declares far more bytes than it stores")
    return declared


class H5pyFile:
    """One file, open in h5py. The library's errors are raised as `Damage`."""

    def __init__(self, blob: Blob) -> None:
        self._stream = BlobStream(blob, 0, blob.size)
        self._size = blob.size
        self._budget = blob.size * MAX_RATIO  # for all datasets, since links can repeat one
        self._counted: set[str] = set()
        self._open_cached = functools.lru_cache(_MAX_OPEN)(self._open)
        with self._as_damage():
            self._file = open_stream(self._stream)
            bound_cache(self._file)

    @contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except _H5PY_ERRORS as error:
            if self._stream.failure is not None:
                raise self._stream.failure from None
            raise Damage(f"HDF5 says: {error}") from None

    def close(self) -> None:
        self._open_cached.cache_clear()
        self._file.close()

    def _open(self, name: str) -> Any:
        node = self._file.id
        for part in name.encode().split(b"/"):
            if not isinstance(node, h5py.h5g.GroupID) or not node.links.exists(part):
                raise Damage("its dataset is missing")
            if node.links.get_info(part).type != h5l.TYPE_HARD:
                raise Damage("it is a link")
            node = h5o.open(node, part)
        if not isinstance(node, h5d.DatasetID):
            raise Damage("it is no dataset")
        declared = require_contained(node)
        if name not in self._counted:
            self._budget -= declared
            self._counted.add(name)
        if self._budget < 0:
            raise Damage("the file declares far more bytes than it stores")
        return node

    def manifest(self) -> tuple[bytes, str] | None:
        """The manifest's bytes and their checksum, if the file has one."""
        with self._as_damage():
            if not self._file.id.links.exists(MANIFEST.encode()):
                return None
            dataset = self._open(MANIFEST)
            (size,) = dataset.shape
            if size > MAX_MANIFEST + _SLACK:
                raise Damage(f"it has {size:,} bytes, past the limit of {MAX_MANIFEST:,}")
            if size > _SLACK + _MANIFEST_RATIO * self._size:
                raise Damage(f"it is over {_MANIFEST_RATIO} times the size of its file")
            text = np.empty(size, np.uint8)
            dataset.read(h5s.ALL, h5s.ALL, text)
            attribute, digest = h5a.open(dataset, b"checksum"), np.empty((), "S16")
            if attribute.shape != () or _holds_pointers(attribute.get_type()):
                raise Damage("its checksum is malformed")
            attribute.read(digest)
            return text.tobytes().rstrip(b" "), digest.item().decode()

    def dataset(self, entry: Entry) -> Any:
        with self._as_damage():
            dataset, spec = self._open_cached(entry.name), entry.spec
            width = dataset.get_type().get_size()
            shapes = (spec.shape, (spec.size,)) if len(spec.shape) >= 32 else (spec.shape,)
            raw = width == 1 and dataset.shape in [(*s, spec.dtype.itemsize) for s in shapes]
            if not raw and (width != spec.dtype.itemsize or dataset.shape not in shapes):
                raise Damage("its dataset has another shape or type")
            return dataset

    def read(self, entry: Entry, box: Box, out: Array) -> None:
        dataset = self.dataset(entry)
        with self._as_damage():
            start, count = [s.start for s in box], list(box_shape(box))
            if len(dataset.shape) < len(box):  # too many axes for HDF5, so it is stored flat
                skipped = slab_offset(entry, box) - (entry.offset or 0)
                start, count = [skipped // entry.spec.dtype.itemsize], [math.prod(count)]
            if len(dataset.shape) > len(start):
                start, count = [*start, 0], [*count, dataset.shape[-1]]
            space = dataset.get_space()
            if start:
                space.select_hyperslab(tuple(start), tuple(count))
            # With the file's own type as the one in memory, nothing is converted.
            dataset.read(h5s.create_simple(tuple(count)), space, out, dataset.get_type())

    def require_same(self, entry: Entry) -> None:
        """Verify each chunk that the library finds at another offset than the manifest gives.

        An edit can leave the old bytes at their offset, where they still match their checksum.
        """
        dataset = self.dataset(entry)
        for number, box in cells(entry.spec.shape, entry.cell) if entry.checksums else ():
            if not self._in_place(dataset, entry, number, box):
                out = np.empty(math.prod(box_shape(box)) * entry.spec.dtype.itemsize, np.uint8)
                self.read(entry, box, out)
                if checksum(out.data) != entry.checksums[number]:
                    raise Damage("its dataset was changed")

    def _in_place(self, dataset: Any, entry: Entry, number: int, box: Box) -> bool:
        with self._as_damage():
            if entry.codec is None or entry.extents is None:
                return bool(dataset.get_offset() == entry.offset)
            settings = dataset.get_create_plist()
            if settings.get_layout() != h5d.CHUNKED or settings.get_chunk() != entry.cell:
                return False
            found = dataset.get_chunk_info_by_coord(tuple(s.start for s in box))
            return [found.byte_offset, found.size] == entry.extents[number]

    def foreign_parts(self, manifest: Manifest) -> list[str]:
        own = {MANIFEST}
        for name in (name for e in manifest.entries for name in (e.name, *e.aliases)):
            while name and name not in own:
                own.add(name)
                name = name.rpartition("/")[0]
        links: list[bytes] = []
        found: list[str] = []
        with self._as_damage():
            self._file.id.links.visit(links.append)
            for link in [b"/", *links]:
                name = link.decode(errors="surrogateescape")
                if link != b"/" and (
                    name not in own or self._file.id.links.get_info(link).type != h5l.TYPE_HARD
                ):
                    found.append(name)
                    continue
                keys: list[bytes] = []
                h5a.iterate(h5o.open(self._file.id, link), keys.append)
                added = {key.decode(errors="surrogateescape") for key in keys}
                added -= {LOCATOR_ATTRIBUTE, "checksum", "dtype"}
                found += [f"the attribute {key} of {name}" for key in sorted(added)]
        return found
