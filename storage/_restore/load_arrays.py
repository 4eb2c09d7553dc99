"""The read engine: saved leaves go into new arrays on threads, and then to their libraries."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.convert import OutOfRangeError, converted
from ...core._arrays.grid import (
    Box,
    Shape,
    box_shape,
    cells,
    overlap,
    part_in,
    whole,
    within,
)
from ...core._arrays.lazy import is_lazy, is_remote
from ...core._arrays.memory import allocate
from ...core._arrays.spec import Array, Spec
from ...core._runtime.gc_pause import collector_resumed
from ...core._runtime.progress import progress
from ...core._runtime.text import quoted_path
from ...core._runtime.threads import TRANSFERS, run_all
from ...core._state.computed_array import Computed
from .._errors import CorruptCheckpointError, Damage, MismatchError, damaged, explained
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
_SMALL_BATCH = 512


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
        families: dict[Hashable, list[PendingArray]] = defaultdict(list)
        large: list[PendingArray] = []
        sharded: list[PendingArray] = []
        for pending in batch:
            leaf, spec = pending.leaf, pending.spec
            if type(leaf) is StoredArray and leaf._origin not in self._readers:
                self._connect(leaf._origin)
            if spec.library != "numpy" and _is_sharded(pending):
                sharded.append(pending)
            elif (family := _family(leaf, spec)) is not None and not self._threads:
                families[family].append(pending)
            else:
                large.append(pending)
        if any(is_remote(pending.leaf) for pending in (*large, *sharded)):
            self._threads = TRANSFERS
        small = [x for family in families.values() for x in self._read_small(family, large)]
        if large:
            tasks = (task for x in large for task in self._tasks(x, whole(x.spec.shape)))
            with collector_resumed():
                # A lone computed leaf's function runs here, on the caller's thread.
                run_all(tasks if large[1:] else list(tasks), self._threads)
        if self.damage:
            for pending in small + large:
                pending.value = None
        else:
            _to_libraries(small + large)
        for pending in sharded:
            self._read_shards(pending)

    def _read_small(
        self, family: list[PendingArray], failed: list[PendingArray]
    ) -> list[PendingArray]:
        """Read small arrays on this thread, since more threads would only contend for the GIL.

        Gives those that were read. The others go into `failed`, for a read that says why.
        """
        for at in range(0, len(family), _SMALL_BATCH):
            leaves = [pending.leaf for pending in family[at : at + _SMALL_BATCH]]
            if type(first := leaves[0]) is StoredArray:
                found = self._readers[first._origin].fetch_small([x._entry for x in leaves])
            else:
                found = first._read_together(leaves)
            for pending, values in zip(family[at : at + _SMALL_BATCH], found, strict=True):
                pending.value = values
            self._advance(sum(values.nbytes for values in found if values is not None))
        failed += [pending for pending in family if pending.value is None]
        return [pending for pending in family if pending.value is not None]

    @collector_resumed()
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
            where, reason = error._damage
            if (source := error.paths[0]) not in pending.paths:
                reason = f"from {quoted_path(source)}: {reason}"
            self._note_damage(pending, where, reason)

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


def _is_sharded(pending: PendingArray) -> bool:
    return arrays.ADAPTERS[pending.spec.library].is_sharded(pending.spec.traits, pending.like)


def _family(leaf: object, wanted: Spec) -> Hashable | None:
    """The key of the small arrays with which a leaf is read, if it is wanted as it was saved."""
    if not is_lazy(leaf) or (family := leaf._family) is None:
        return None
    return family if (saved := leaf._spec) is wanted or saved[:2] == wanted[:2] else None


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
