"""Reading the arrays of our checkpoints.

Each chunk is verified against its checksum, and damage is told apart from a checkpoint that was
replaced after it was opened.
"""

from __future__ import annotations

import errno
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from ...core._arrays.grid import Box, Shape, box_shape, cells, overlap, part_in, within
from ...core._arrays.lazy import LazyArray, Reader, StatsCache
from ...core._arrays.memory import allocate, as_bytes, as_opaque
from ...core._arrays.spec import Array, Spec
from ...core._runtime.threads import run_all
from .._errors import CorruptCheckpointError, Damage, damaged, explained, replaced
from .._look_again import SWAP_TRIES, look_again
from .._places.protocol import Readable
from .._places.schemes import is_on_web
from .layouts import manifest_at
from .manifest import Entry, Manifest, checksum, parse_about, parse_base, parsing
from .protocol import ChunkFinder, ChunkSource, Layout
from .zarr_layout import chunk_keys

_DAMAGE_ERRNOS = (errno.ELOOP, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.ENAMETOOLONG)

Convert = Callable[[Array, Array], None]
"""Puts the values of its second argument into its first."""

_UNCHECKED_BYTES = 8 << 20
"""The most that is allocated without checking that the checkpoint stores as much."""


def _damage_reason(error: Damage | OSError) -> str:
    """What is wrong with a chunk. An error that says nothing about the chunk is raised again."""
    if isinstance(error, Damage):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "a file of it is missing"
    if error.errno in _DAMAGE_ERRNOS:
        return str(error.strerror)
    raise error


class CheckpointHandle:
    """An opened checkpoint, which finds its files again for each read. It can be pickled.

    Attributes:
        stamp: The stamp of the manifest's file when that was last read.
        cache: The cache for the statistics that the manifest lacks.
        remote: Whether reading its arrays downloads them. A bucket of ours does not count.
        first_finder: The index of the finder to try first: 1 once a file proves to be repacked.
    """

    def __init__(
        self,
        place: Readable,
        layout: Layout,
        manifest: Manifest,
        stamp: Hashable,
        cache: StatsCache | None,
    ) -> None:
        self.place, self.layout, self.stamp, self.cache = place, layout, stamp, cache
        self._identity, self.base = manifest.about.id, manifest.base
        self.remote = is_on_web(place.path) and place.needs_download()
        self.first_finder = 0

    def confirm(self) -> Readable:
        """Reread the manifest, and return the place. Raises if it was replaced or deleted."""
        return look_again(self._find, SWAP_TRIES)

    def _find(self) -> Readable:
        place, text = self.place.readable(), None
        try:
            if kind := place.kind():
                stamp, text = place.stamp(self.layout.manifest_key), manifest_at(place, kind)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except CorruptCheckpointError:  # the chunks' checksums still decide
            return place
        with parsing(place):
            if text is None or parse_about(text, place).id != self._identity:
                raise replaced(self.place)
            self.stamp, self.base = stamp, parse_base(text)
        return place

    def current(self) -> Readable:
        """As `confirm`, but the manifest is read only if its file looks different."""
        try:
            if self.place.stamp(self.layout.manifest_key) == self.stamp:
                return self.place
        except (FileNotFoundError, NotADirectoryError):
            pass
        return self.confirm()


class ChunkReader:
    """Reads and checks chunks during one call, from any number of threads."""

    def __init__(self, origin: CheckpointHandle, verify: bool = True) -> None:
        self._origin, self._verify = origin, verify
        self._readers = ExitStack()
        self._reconnecting = threading.Lock()
        self._confirmed = False
        try:
            self._connect(origin.current())
        except FileNotFoundError:
            self._connect(origin.confirm())

    def _connect(self, place: Readable) -> None:
        self._connected_to = place.path, self._origin.base
        self.reader = self._origin.layout.reader(place, self._origin.base)
        self._readers.callback(self.reader.close)
        self._finders: tuple[ChunkFinder, ...] = self.reader.finders()

    def __enter__(self) -> ChunkReader:
        return self

    def __exit__(self, *_: object) -> None:
        self._readers.close()

    def _moved(self, since: ChunkSource) -> bool:
        """After a failed read, reconnect if the checkpoint has moved. True if a retry may help."""
        with self._reconnecting:
            if self.reader is since:
                # With a coarse clock, a new file can have the stamp of the one it replaced.
                trusted = self._confirmed and self._origin.stamp
                place = self._origin.current() if trusted else self._origin.confirm()
                self._confirmed = True
                if (place.path, self._origin.base) != self._connected_to:
                    self._connect(place)
            return self.reader is not since

    def _in_order(self) -> tuple[ChunkFinder, ...]:
        return self._finders[::-1] if self._origin.first_finder else self._finders

    def require(self, entry: Entry, box: Box) -> None:
        reader, reasons = self.reader, []
        for finder in self._in_order():
            try:
                return finder.require(entry, box)
            except (Damage, OSError) as error:
                reasons.append(_damage_reason(error))
        if not self._moved(reader):
            raise Damage(reasons[0])
        self.require(entry, box)

    def fetch(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        """Fill `out` with one chunk's bytes, or raise `Damage`."""
        reader, reasons, complete = self.reader, [], []
        for finder in self._in_order():
            try:
                finder.read(entry, number, box, out)
            except (Damage, OSError) as error:
                reasons.append(_damage_reason(error))
                continue
            if checksum(out.data) == entry.checksums[number]:
                if reasons:
                    self._origin.first_finder = self._finders.index(finder)
                return
            reasons.append("its checksum does not match")
            complete.append(finder)
        if self._moved(reader):
            return self.fetch(entry, number, box, out)
        if self._verify or not complete:
            raise Damage(reasons[0])
        # The last finder is the one that follows a repacked file.
        max(complete, key=self._finders.index).read(entry, number, box, out)

    def fetch_small(self, entries: list[Entry]) -> list[Array | None]:
        """The verified values of each single-chunk array, or None where `fetch` must read it."""
        if not self._origin.first_finder:
            with suppress(OSError):
                return [
                    np.ndarray(entry.cell, entry.spec.dtype, data).copy()
                    if data is not None and checksum(data) == entry.checksums[0]
                    else None
                    for entry, data in zip(entries, self.reader.read_small(entries), strict=True)
                ]
        return [None] * len(entries)

    def require_plain(self, entry: Entry) -> None:
        """Raise unless the format's own library would see this array, too."""
        reader = self.reader
        try:
            reader.require_plain(entry)
        except (Damage, OSError) as error:
            if not self._moved(reader):
                raise Damage(_damage_reason(error)) from None
            self.require_plain(entry)


def copy_values(target: Array, values: Array) -> None:
    as_opaque(target)[...] = as_opaque(values)


class StoredArray(LazyArray):
    """An array on disk. Index it to read a part, or pass it to NumPy to read it all."""

    def __init__(self, origin: CheckpointHandle, entry: Entry) -> None:
        self._origin, self._entry, self._remote = origin, entry, origin.remote
        self._stats_slot = (origin.cache, entry.name) if origin.cache else None

    @property
    def _spec(self) -> Spec:
        return self._entry.spec

    @property
    def _cell(self) -> Shape:
        return self._entry.cell

    @property
    def _digest(self) -> Hashable:
        entry = self._entry
        return entry.spec.dtype, entry.spec.shape, entry.cell, tuple(entry.checksums)

    @property
    def _files(self) -> Hashable | None:
        """The steps of a Zarr store on a disk share their equal chunks through hard links."""
        origin, entry = self._origin, self._entry
        if not origin.place.is_local or not origin.layout.is_folder:
            return None
        folder = os.path.join(origin.place.path, origin.base)
        try:
            found = [os.lstat(os.path.join(folder, key)) for key in chunk_keys(entry)]
        except OSError:  # reading it says what is wrong
            return None
        # A file system without hard links may make its inode numbers up.
        linked = all(x.st_nlink > 1 for x in found)
        return (entry.codec, *((x.st_dev, x.st_ino) for x in found)) if linked else None

    @property
    def _recorded_stats(self) -> object:
        return self._entry.stats or super()._recorded_stats

    @property
    def _family(self) -> Hashable | None:
        origin = self._origin
        return origin if self._entry.small_bytes and origin.place.is_local else None

    def _read_together(self, family: Sequence[StoredArray]) -> list[Array | None]:
        with explained("read", self._origin.place), ChunkReader(self._origin) as reader:
            return reader.fetch_small([array._entry for array in family])

    def _reader(self) -> Reader:
        return self._read

    def _read(self, box: Box) -> Array:
        place = self._origin.place
        try:
            with explained("read", place), ChunkReader(self._origin) as reader:
                require_room(reader, self._entry, box)
                out = allocate(box_shape(box), self.dtype)
                tasks = list(chunk_tasks(reader, self._entry, box, out))
                run_all(tasks, 1 if len(tasks) < 2 else place.threads)
                return out
        except Damage as damage:
            raise damaged(place, {self._entry.path: str(damage)}) from None


def require_room(reader: ChunkReader, entry: Entry, box: Box) -> None:
    """Raise unless the checkpoint stores about as much as reading `box` would allocate."""
    if entry.checksums and entry.cell_bytes * len(entry.checksums) > _UNCHECKED_BYTES:
        reader.require(entry, box)


def chunk_tasks(
    reader: ChunkReader, entry: Entry, box: Box, out: Array, convert: Convert = copy_values
) -> Iterator[Callable[[], int]]:
    """Tasks that together fill `out` with the values in `box`. Each gives its count of bytes."""

    def read(number: int, cell: Box) -> int:
        part = overlap(cell, box)
        assert part is not None
        target: Array = part_in(out, within(part, box))
        if part == cell and target.flags.c_contiguous and convert is copy_values:
            reader.fetch(entry, number, cell, as_bytes(target))
            return target.nbytes
        block = allocate(box_shape(cell), entry.spec.dtype)
        reader.fetch(entry, number, cell, as_bytes(block))
        convert(target, part_in(block, within(part, cell)))
        return block.nbytes

    if entry.checksums:
        for number, cell in cells(entry.spec.shape, entry.cell, box):
            yield functools.partial(read, number, cell)
