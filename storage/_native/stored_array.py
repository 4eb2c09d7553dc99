"""An array in one of our checkpoints."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ...core._arrays.grid import Box, Shape, box_shape, cells, overlap, part_in, within
from ...core._arrays.lazy import LazyArray, Reader
from ...core._arrays.memory import allocate, as_bytes, as_opaque
from ...core._arrays.spec import Array, Spec
from ...core._runtime.threads import run_all
from .._errors import Damage, damaged, explained
from .chunk_reader import ChunkReader, Origin
from .manifest import Entry
from .zarr_documents import chunk_keys

Convert = Callable[[Array, Array], None]
"""Puts the values of its second argument into its first."""

_UNCHECKED_BYTES = 8 << 20
"""So much may be allocated on the manifest's word."""


def copy_values(target: Array, values: Array) -> None:
    as_opaque(target)[...] = as_opaque(values)


class StoredArray(LazyArray):
    """An array on disk. Index it to read a part, or pass it to NumPy to read it all."""

    def __init__(self, origin: Origin, entry: Entry) -> None:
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
        entry = self._entry
        return (
            self._origin if entry.cell == entry.spec.shape and self._origin.place.is_local else None
        )

    def _read_together(self, family: Sequence[StoredArray]) -> list[Array | None]:
        entries = [array._entry for array in family]
        with explained("read", self._origin.place), ChunkReader(self._origin) as session:
            return [
                None if data is None else np.ndarray(x.cell, x.spec.dtype, bytes(data))
                for x, data in zip(entries, session.fetch_small(entries), strict=True)
            ]

    def _reader(self) -> Reader:
        return self._read

    def _read(self, box: Box) -> Array:
        place = self._origin.place
        try:
            with explained("read", place), ChunkReader(self._origin) as session:
                require_room(session, self._entry, box)
                out = allocate(box_shape(box), self.dtype)
                tasks = list(chunk_tasks(session, self._entry, box, out))
                run_all(tasks, 1 if len(tasks) < 2 else place.threads)
                return out
        except Damage as damage:
            raise damaged(place, {self._entry.path: str(damage)}) from None


def require_room(session: ChunkReader, entry: Entry, box: Box) -> None:
    """Raise unless the checkpoint stores about as much as reading `box` would allocate."""
    if entry.checksums and entry.cell_bytes * len(entry.checksums) > _UNCHECKED_BYTES:
        session.require(entry, box)


def chunk_tasks(
    session: ChunkReader, entry: Entry, box: Box, out: Array, convert: Convert = copy_values
) -> Iterator[Callable[[], int]]:
    """Tasks that together fill `out` with the values in `box`. Each gives its count of bytes."""

    def read(number: int, cell: Box) -> int:
        part = overlap(cell, box)
        assert part is not None
        target: Array = part_in(out, within(part, box))
        if part == cell and target.flags.c_contiguous and convert is copy_values:
            session.fetch(entry, number, cell, as_bytes(target))
            return target.nbytes
        block = allocate(box_shape(cell), entry.spec.dtype)
        session.fetch(entry, number, cell, as_bytes(block))
        convert(target, part_in(block, within(part, cell)))
        return block.nbytes

    if entry.checksums:
        for number, cell in cells(entry.spec.shape, entry.cell, box):
            yield functools.partial(read, number, cell)
