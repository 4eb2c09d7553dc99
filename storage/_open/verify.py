"""Checking every byte of a checkpoint, in bounded memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np

from ...core._arrays.dispatch import cell_of
from ...core._arrays.grid import SMALL_BYTES, Box, box_shape, cells
from ...core._arrays.lazy import LazyArray
from ...core._remedies import message_of
from ...core._runtime.progress import progress
from ...core._runtime.threads import run_all
from ...core._state.exact_selectors import with_advice
from ...core._state.flat import Flat
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    Damage,
    ReplacedError,
    StorageError,
    damaged,
    explained,
)
from .._native.manifest import Entry
from .._native.stored_array import CheckpointHandle, ChunkReader, StoredArray, require_room
from .._process.executor import run_on
from .checkpoint import Checkpoint
from .each_process import process_trees

_BATCH_BYTES, _BATCH_ARRAYS = 256 << 20, 1000


def verify(checkpoint: Checkpoint, executor: Executor | None, *, advise: bool = True) -> None:
    """Raise one error for all damaged leaves. With `advise`, it says how to restore the rest."""
    flat, place = Flat.of(checkpoint), checkpoint._contents.place
    checkpoint.metadata  # noqa: B018 - decoding it is the check
    leaves = [x for tree in (flat, *process_trees(checkpoint)) for x in tree.by_path.items()]
    stored = [leaf for _, leaf in leaves if isinstance(leaf, StoredArray)]
    entries = list({id(leaf): leaf._entry for leaf in stored}.values())
    found: dict[str, str] = {}
    with progress("verify", sum(entry.spec.nbytes for entry in entries) or None) as advance:
        if stored and executor is None:
            found = _find_damage(stored[0]._origin, entries, advance)
        elif stored and executor is not None:
            batches = list(_batches(entries))
            calls = (functools.partial(_find_damage, stored[0]._origin, batch) for batch in batches)
            for reasons, batch in zip(run_on(executor, calls), batches, strict=True):
                found |= reasons
                advance(sum(entry.spec.nbytes for entry in batch))
        reasons, unread = dict[str, str](), list[CheckpointError]()
        for path, leaf in leaves:
            if isinstance(leaf, StoredArray):
                reasons[path] = reasons.get(path) or found.get(leaf._entry.name, "")
            elif isinstance(leaf, LazyArray):
                try:
                    reasons[path] = _foreign_damage(leaf, advance)
                except (ReplacedError, StorageError):
                    raise
                except CheckpointError as error:  # a placeholder must not hide the others' damage
                    unread.append(error)
    if any(reasons.values()):
        damage = damaged(place, {path: reason for path, reason in reasons.items() if reason})
        if not advise:
            raise damage
        text = with_advice(
            message_of(damage), damage.paths, flat.paths, None, verb="restore the rest"
        )
        raise CorruptCheckpointError(text, damage.paths)
    if unread:
        raise unread[0]


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Split the entries into tasks for an executor."""
    most = min(_BATCH_BYTES, sum(entry.spec.nbytes for entry in entries) // 16)
    batch, size = list[Entry](), 0
    for entry in entries:
        batch.append(entry)
        size += entry.spec.nbytes
        if size > most or len(batch) >= _BATCH_ARRAYS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _find_damage(
    origin: CheckpointHandle,
    entries: list[Entry],
    advance: Callable[[int], object] = lambda done: None,
) -> dict[str, str]:
    """What is wrong with each damaged array, by its stored name."""
    reasons: dict[str, str] = {}

    def run_check(entry: Entry, check: Callable[..., None], *arguments: object) -> None:
        try:
            if entry.name not in reasons:
                check(entry, *arguments)
        except Damage as damage:
            reasons.setdefault(entry.name, str(damage))

    def read(entry: Entry, number: int, box: Box) -> None:
        require_room(reader, entry, box)
        out = np.empty(math.prod(box_shape(box)) * entry.spec.dtype.itemsize, np.uint8)
        reader.fetch(entry, number, box, out)
        advance(len(out))

    def tasks(small: bool) -> Iterator[Callable[[], None]]:
        for entry in (x for x in entries if (x.spec.nbytes <= SMALL_BYTES) == small):
            for number, box in cells(entry.spec.shape, entry.cell) if entry.checksums else ():
                yield functools.partial(run_check, entry, read, number, box)
            yield functools.partial(run_check, entry, reader.require_plain)

    with explained("verify", origin.place), ChunkReader(origin) as reader:
        run_all(tasks(True), origin.place.threads or 1)  # small reads are bound by the GIL
        run_all(tasks(False), origin.place.threads)
    return reasons


def _foreign_damage(leaf: LazyArray, advance: Callable[[int], object]) -> str:
    """Read another tool's array, which has no checksum. Gives the reason if that fails, else ""."""
    try:
        read = leaf._reader()
        for _, box in cells(leaf.shape, cell_of(leaf)):
            advance(read(box).nbytes)
    except CorruptCheckpointError as error:
        return error._damage[1] if error._damage else "it cannot be read"
    return ""
