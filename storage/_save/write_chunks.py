"""The write engine: blocks go from arrays to a layout on threads, and are hashed on the way."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from ...core._analysis.block_summary import Summary, merge, small_stats_json, stats_json, summarize
from ...core._arrays.dtypes import is_numeric
from ...core._arrays.grid import BLOCK_BYTES, Box
from ...core._arrays.memory import as_bytes, contiguous
from ...core._arrays.spec import Array
from ...core._runtime.text import quoted_path
from ...core._runtime.threads import run_all
from .._errors import CheckpointError
from .._native.chunk_codec import WORTH_COMPRESSING
from .._native.manifest import Entry, checksum
from .._native.protocol import ChunkSink
from .prepare import Item, compute

_BATCH_ITEMS = 256
_MOST_PARTS = 32


@dataclass(slots=True)
class _Tally:
    """The statistics of one array so far. Chunks equal to those of `before` wait in `same`."""

    before: Entry | None
    missing: int
    parts: list[Summary] = field(default_factory=list)
    same: list[Box] = field(default_factory=list)


@dataclass
class Engine:
    """Writes items, and fills in their entries.

    Attributes:
        earlier: To record statistics: the previous step's entries by path, if any. Else None.
        threads: How many transfers to run at once, where each waits on a network.
        summaries: For arrays that are only partly written here, what was seen, by name.
    """

    writer: ChunkSink
    compress: bool = False
    earlier: Mapping[str, Entry] | None = None
    threads: int | None = None
    advance: Callable[[int], object] = lambda done: None
    summaries: dict[str, Summary] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, items: list[Item]) -> int:
        """Write every chunk of these items, and give the number of new bytes."""
        new_bytes = self._write([item for item in items if item.entry is not None])
        for item in items:
            if item.entry is None:  # one at a time, since each is whole in memory
                compute(item)
                new_bytes += self._write([item])
                item.read = None
        return new_bytes

    def declare(self, items: list[Item]) -> None:
        entries = [item.entry for item in items if item.entry is not None]
        for entry in entries if self.compress else ():
            entry.codec = self.writer.codec if entry.spec.nbytes >= WORTH_COMPRESSING else None
        self.writer.declare(entries)

    def _write(self, items: list[Item]) -> int:
        self.declare(items)
        small: list[Item] = []
        large: list[Item] = []
        for item in items:
            assert item.entry is not None
            (small if item.entry.spec.nbytes <= self.writer.gathers else large).append(item)
        # Where small writes need no call to the system, threads would only fight over Python.
        new_bytes = run_all(self._tasks(small), 1) if small else []
        return sum(new_bytes + run_all(self._tasks(large), self.threads))

    def _tasks(self, items: list[Item]) -> Iterator[Callable[[], int]]:
        batch: list[tuple[Item, _Tally | None, int, Box]] = []
        size = 0
        for item in items:
            entry, chunks = item.entry, item.chunks()
            assert entry is not None
            tally = None if self.earlier is None else self._tally(item, entry, len(chunks))
            for number, box in chunks:
                batch.append((item, tally, number, box))
                size += entry.cell_bytes
                if size >= BLOCK_BYTES // 2 or len(batch) >= _BATCH_ITEMS or self.threads:
                    yield functools.partial(self._run, batch)
                    batch, size = [], 0
        if batch:
            yield functools.partial(self._run, batch)

    def _run(self, batch: list[tuple[Item, _Tally | None, int, Box]]) -> int:
        new_bytes = done = 0
        for item, tally, number, box in batch:
            entry, read = item.entry, item.read
            assert entry is not None and read is not None
            block = contiguous(read(box))
            data = as_bytes(block)
            digest = entry.checksums[number] = checksum(data.data)
            new_bytes += self.writer.write(entry, number, box, data)
            # Otherwise a checkpoint that can never be read would replace one that can.
            if checksum(data.data) != digest:
                raise CheckpointError(
                    f"Nothing was saved: the array at {quoted_path(item.path)} changed while it "
                    "was being written. Pause whatever changes it, or save a copy."
                )
            if tally is not None:
                self._count(item, tally, number, box, block)
            done += len(data)
        self.advance(done)
        return new_bytes

    def _tally(self, item: Item, entry: Entry, chunks: int) -> _Tally | None:
        if not is_numeric(entry.spec):
            return None
        before = (self.earlier or {}).get(entry.path)
        alike = before and (before.spec[:2], before.cell) == (entry.spec[:2], entry.cell)
        usable = alike and before and before.stats and item.mine is None
        if not entry.checksums:
            entry.stats = stats_json(merge([]))
        return _Tally(before if usable else None, chunks)

    def _count(self, item: Item, tally: _Tally, number: int, box: Box, block: Array) -> None:
        entry, read = item.entry, item.read
        assert entry is not None and read is not None
        same = tally.before and tally.before.checksums[number] == entry.checksums[number]
        is_all = len(entry.checksums) == 1 and item.mine is None
        if is_all and not same and (whole := small_stats_json(block)):
            entry.stats = whole
            return
        part = None if same else summarize(block)
        with self._lock:
            if part is None:
                tally.same.append(box)
            else:
                tally.parts.append(part)
            if len(tally.parts) >= _MOST_PARTS:
                tally.parts = [merge(tally.parts)]
            tally.missing -= 1
            if tally.missing:
                return
        if tally.before and not tally.parts:
            entry.stats = tally.before.stats
            return
        total = merge(tally.parts)
        for waiting in tally.same:
            total = merge([total, summarize(read(waiting)) or Summary()])
        if item.mine is None:
            entry.stats = stats_json(total)
        else:
            self.summaries[entry.name] = total
