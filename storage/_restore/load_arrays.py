"""The read engine: saved leaves go into new arrays on threads, and then to their libraries."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.convert import OutOfRangeError, converted
from ...core._arrays.grid import (
    SMALL_BYTES,
    Box,
    Shape,
    box_shape,
    cells,
    overlap,
    part_in,
    whole,
    within,
)
from ...core._arrays.lazy import is_remote
from ...core._arrays.memory import allocate, as_bytes
from ...core._arrays.spec import Array, Spec
from ...core._runtime.progress import progress
from ...core._runtime.text import quoted_path
from ...core._runtime.threads import TRANSFERS, run_all
from ...core._state.computed_array import Computed
from .._errors import CorruptCheckpointError, Damage, MismatchError, damaged, explained
from .._native.manifest import Entry
from .._native.stored_array import (
    CheckpointHandle,
    ChunkReader,
    Convert,
    StoredArray,
    chunk_tasks,
    copy_values,
    require_room,
)

_BATCH_BYTES = 1 << 30
"""Arrays go to their devices after about this much is read, so the host need not hold them all."""


@dataclass(slots=True, eq=False)
class PendingArray:
    """One array of the result.

    Attributes:
        leaf: Its saved values.
        spec: What it is to become.
        like: The template's leaf, whose device and sharding it takes.
        finish: A last step, from the array to the result's leaf.
        rest: If the array is resized, the template's array, which gives the values not saved.
    """

    leaf: Any
    spec: Spec
    paths: list[str]
    like: object = None
    finish: Callable[[Array], object] | None = None
    value: Any = None
    rest: object = None


def load(pending_arrays: Sequence[PendingArray], verify: bool) -> None:
    """Give each pending array its value, or raise, naming every damaged leaf."""
    with ExitStack() as stack:
        total = sum(pending.spec.nbytes for pending in pending_arrays)
        advance = stack.enter_context(progress("restore", total))
        loader = _Loader(stack, verify, advance)
        for batch in _batches(pending_arrays):
            loader.run(batch)
    if loader.damage:
        broken = [pending for pending in pending_arrays if pending in loader.damage]
        reasons = {path: loader.damage[pending] for pending in broken for path in pending.paths}
        raise damaged(loader.where, reasons)


def _batches(pending_arrays: Sequence[PendingArray]) -> Iterator[list[PendingArray]]:
    batch, size = list[PendingArray](), 0
    for pending in pending_arrays:
        if type(pending.leaf) is Computed:  # each is whole in memory while it is read
            yield [pending]
            continue
        batch.append(pending)
        size += pending.spec.nbytes if pending.spec.library != "numpy" else 0
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


class _Loader:
    def __init__(self, stack: ExitStack, verify: bool, advance: Callable[[int], object]) -> None:
        self._stack, self._verify, self._advance = stack, verify, advance
        self._readers: dict[CheckpointHandle, ChunkReader] = {}
        self._threads: int | None = None
        self.damage: dict[PendingArray, str] = {}
        self.where: object = None

    def _connect(self, origin: CheckpointHandle) -> None:
        self._stack.enter_context(explained("read", origin.place))
        self._readers[origin] = self._stack.enter_context(ChunkReader(origin, self._verify))
        self._threads = self._threads or origin.place.threads

    def run(self, batch: list[PendingArray]) -> None:
        groups: dict[CheckpointHandle, list[PendingArray]] = defaultdict(list)
        large: list[PendingArray] = []
        sharded: list[PendingArray] = []
        for pending in batch:
            leaf, spec = pending.leaf, pending.spec
            stored = type(leaf) is StoredArray
            if is_remote(leaf):
                self._threads = TRANSFERS
            if stored and leaf._origin not in self._readers:
                self._connect(leaf._origin)
            adapter = arrays.ADAPTERS.get(spec.library)
            if adapter is not None and adapter.is_sharded(spec.traits, pending.like):
                sharded.append(pending)
            elif stored and not self._threads and _is_small(leaf._entry, spec):
                groups[leaf._origin].append(pending)
            else:
                large.append(pending)
        for origin, group in groups.items():
            self._read_small(origin, group)
        small = [pending for group in groups.values() for pending in group]
        if len(large) == 1:  # a computed leaf's function runs here, on the caller's thread
            run_all(list(self._tasks(large[0], whole(large[0].spec.shape))), self._threads)
        elif large:
            run_all((x for w in large for x in self._tasks(w, whole(w.spec.shape))), self._threads)
        if self.damage:
            for pending in small + large:
                pending.value = None
        else:
            _to_libraries(small + large)
        for pending in sharded:
            self._read_shards(pending)

    def _read_small(self, origin: CheckpointHandle, pending_arrays: list[PendingArray]) -> None:
        """Read small arrays on this thread, since more threads would only contend for the GIL."""
        reader, done = self._readers[origin], 0
        entries = [pending.leaf._entry for pending in pending_arrays]
        fetched = reader.fetch_small(entries)
        for pending, entry, data in zip(pending_arrays, entries, fetched, strict=True):
            shape, dtype, library, _ = pending.spec
            plain = library != "jax" and dtype.names is None  # a copy would skip fields' padding
            if data is not None and plain:
                out = pending.value = np.ndarray(shape, dtype, data).copy()
            else:
                out = pending.value = allocate(shape, dtype, aligned=library == "jax")
                try:
                    if data is None:
                        reader.fetch(entry, 0, whole(shape), as_bytes(out))
                    else:
                        as_bytes(out)[:] = data
                except Damage as damage:
                    self._note_damage(pending, origin.place, str(damage))
            done += out.nbytes
        self._advance(done)

    def _read_shards(self, pending: PendingArray) -> None:
        def read(box: Box) -> Array:
            run_all(self._tasks(pending, box), self._threads)
            if pending in self.damage:
                raise Damage
            out: Array = pending.value
            return out

        spec = pending.spec
        try:
            made = arrays.ADAPTERS[spec.library].from_reader(
                read, spec.shape, spec.traits, pending.like
            )
            pending.value = pending.finish(made) if pending.finish else made
        except Damage:
            pending.value = None

    def _tasks(self, pending: PendingArray, box: Box) -> Iterator[Callable[[], object]]:
        """Tasks that make `pending.value` the values in `box`."""
        leaf, spec = pending.leaf, pending.spec
        saved = arrays.spec_of(leaf)
        convert = (
            copy_values if saved.dtype == spec.dtype else functools.partial(_cast, pending.paths[0])
        )
        reader = self._readers[leaf._origin] if type(leaf) is StoredArray else None
        shared = box if pending.rest is None else overlap(box, whole(saved.shape))
        if reader is not None and shared is not None:
            self._run_task(pending, functools.partial(require_room, reader, leaf._entry, shared))
            if pending in self.damage:
                return
        out = pending.value = allocate(box_shape(box), spec.dtype, aligned=spec.library != "numpy")
        if pending.rest is not None:
            for part in _beyond(box, saved.shape):
                rest = part_in(out, within(part, box))
                yield from _copy_tasks(pending.rest, part, rest, copy_values)
        if shared is None:
            return
        target = part_in(out, within(shared, box)) if shared is not box else out
        for task in (
            _copy_tasks(leaf, shared, target, convert)
            if reader is None
            else chunk_tasks(reader, leaf._entry, shared, target, convert)
        ):
            yield functools.partial(self._run_task, pending, task)

    def _run_task(self, pending: PendingArray, task: Callable[[], int | None]) -> None:
        try:
            if pending not in self.damage:
                self._advance(task() or 0)
        except Damage as damage:
            self._note_damage(pending, pending.leaf._origin.place, str(damage))
        except CorruptCheckpointError as error:
            if error._damage is None:
                raise
            self._note_damage(pending, *error._damage)

    def _note_damage(self, pending: PendingArray, where: object, reason: str) -> None:
        self.damage[pending], self.where, pending.value = reason, where, None


def _beyond(box: Box, saved: Shape) -> Iterator[Box]:
    """Boxes that together are the part of `box` outside an array of the shape `saved`."""
    inside: list[slice] = []
    for axis, (part, length) in enumerate(zip(box, saved, strict=True)):
        if part.stop > length:
            yield (*inside, slice(max(part.start, length), part.stop), *box[axis + 1 :])
        if part.start >= length:
            return
        inside.append(slice(part.start, min(part.stop, length)))


def _cast(path: str, target: Array, values: Array) -> None:
    try:
        target[...] = converted(values, target.dtype, quoted_path(path))
    except OutOfRangeError as error:
        raise MismatchError(
            f"Nothing was restored: {error} Give the template a wider dtype there, or bring the "
            "values into range with pt.map."
        ) from None


def _copy_tasks(
    leaf: object, box: Box, out: Array, convert: Convert
) -> Iterator[Callable[[], int]]:
    """Tasks that together fill `out` with the values of `leaf` in `box`."""
    read = arrays.reader(leaf)

    def copy(part: Box) -> int:
        values = read(part)
        convert(part_in(out, within(part, box)), values)
        return values.nbytes

    for _, cell in cells(arrays.spec_of(leaf).shape, arrays.cell_of(leaf), box):
        yield functools.partial(copy, overlap(cell, box) or ())


def _is_small(entry: Entry, wanted: Spec) -> bool:
    saved = entry.spec
    same = saved is wanted or saved.dtype == wanted.dtype
    return same and entry.cell == saved.shape == wanted.shape and 0 < saved.nbytes <= SMALL_BYTES


def _to_libraries(pending_arrays: list[PendingArray]) -> None:
    """Turn the NumPy values of each pending array into the result's leaf."""
    if for_jax := [pending for pending in pending_arrays if pending.spec.library == "jax"]:
        parts = [(pending.value, pending.spec.traits, pending.like) for pending in for_jax]
        made = arrays.ADAPTERS["jax"].from_numpy_together(parts)
        for pending, value in zip(for_jax, made, strict=True):
            pending.value = value
    for pending in pending_arrays:
        if pending.spec.library == "torch":
            pending.value = arrays.from_numpy(pending.value, pending.spec, pending.like)
        if pending.finish:
            pending.value = pending.finish(pending.value)
