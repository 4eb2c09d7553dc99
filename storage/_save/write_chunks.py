"""The write engine: blocks go from arrays to a layout on threads, and are hashed on the way."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field

from ...core._analysis.block_summary import Summary, merge, small_stats_json, stats_json, summarize
from ...core._arrays.dtypes import is_numeric
from ...core._arrays.grid import BLOCK_BYTES, Box
from ...core._arrays.lazy import LazyArray, Reader
from ...core._arrays.memory import as_bytes, contiguous
from ...core._arrays.spec import Array
from ...core._runtime.text import quoted_path
from ...core._runtime.threads import run_all
from .._errors import CheckpointError
from .._native.chunk_codec import WORTH_COMPRESSING
from .._native.manifest import Entry, checksum
from .._native.protocol import ChunkSink, Layout, WriteHints
from .._places.protocol import Writable
from .._process.executor import run_on
from .prepare import SaveItem, open_computed

_BATCH_ITEMS = 256
_MOST_PARTS = 32


@dataclass(slots=True)
class _RunningStats:
    """The statistics of one array, gathered as its chunks are written.

    `before` is the array's entry in the previous step. Chunks that equal it are listed in `same`,
    and are summarized only if another chunk differs.
    """

    before: Entry | None
    missing: int
    parts: list[Summary] = field(default_factory=list)
    same: list[Box] = field(default_factory=list)


_Chunk = tuple[SaveItem, Reader, _RunningStats | None, int, Box]


@dataclass
class WriteEngine:
    """Writes items, and fills in their entries.

    Attributes:
        earlier: The previous step's entries by path. If it is None, no statistics are recorded.
        threads: How many transfers to run at once, where each waits on a network.
        summaries: By name, the partial statistics of arrays that other processes write too.
    """

    writer: ChunkSink
    compress: bool = False
    earlier: Mapping[str, Entry] | None = None
    threads: int | None = None
    advance: Callable[[int], object] = lambda done: None
    summaries: dict[str, Summary] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, items: list[SaveItem]) -> int:
        """Write every chunk of these items, and give the number of new bytes."""
        new_bytes = self._write([item for item in items if item.entry is not None])
        for item in items:
            if item.entry is None:  # one at a time, since each is whole in memory
                open_computed(item)
                new_bytes += self._write([item])
        return new_bytes

    def _write(self, items: list[SaveItem]) -> int:
        entries = [item.entry for item in items if item.entry is not None]
        if self.compress:
            for entry in entries:
                entry.codec = self.writer.codec if entry.spec.nbytes >= WORTH_COMPRESSING else None
        self.writer.declare(entries)
        small: list[SaveItem] = []
        large: list[SaveItem] = []
        for item in items:
            assert item.entry is not None
            (small if item.entry.spec.nbytes <= self.writer.gathers else large).append(item)
        # The writer buffers small arrays, so more threads would only contend for the GIL.
        new_bytes = run_all(self._tasks(small), 1) if small else []
        return sum(new_bytes + run_all(self._tasks(large), self.threads))

    def _tasks(self, items: list[SaveItem]) -> Iterator[Callable[[], int]]:
        batch: list[_Chunk] = []
        size = 0
        for item in items:
            entry, chunks = item.entry, item.chunks()
            # A reader may hold values, so it must not outlive the writing of its last chunk.
            read, item.read = item.read, None
            assert entry is not None and read is not None
            running = None if self.earlier is None else self._new_stats(item, entry, len(chunks))
            for number, box in chunks:
                batch.append((item, read, running, number, box))
                size += entry.cell_bytes
                if size >= BLOCK_BYTES // 2 or len(batch) >= _BATCH_ITEMS or self.threads:
                    yield functools.partial(self._run, batch)
                    batch, size = [], 0
        if batch:
            yield functools.partial(self._run, batch)

    def _run(self, batch: list[_Chunk]) -> int:
        new_bytes = done = 0
        for item, read, running, number, box in batch:
            entry = item.entry
            assert entry is not None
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
            if running is not None:
                self._add_stats(item, read, running, number, box, block)
            done += len(data)
        self.advance(done)
        return new_bytes

    def _new_stats(self, item: SaveItem, entry: Entry, chunks: int) -> _RunningStats | None:
        if not is_numeric(entry.spec):
            return None
        before = (self.earlier or {}).get(entry.path)
        alike = before and (before.spec[:2], before.cell) == (entry.spec[:2], entry.cell)
        usable = alike and before and before.stats and item.mine is None
        if not entry.checksums:
            entry.stats = stats_json(merge([]))
        return _RunningStats(before if usable else None, chunks)

    def _add_stats(
        self,
        item: SaveItem,
        read: Reader,
        running: _RunningStats,
        number: int,
        box: Box,
        block: Array,
    ) -> None:
        entry = item.entry
        assert entry is not None
        same = running.before and running.before.checksums[number] == entry.checksums[number]
        is_all = len(entry.checksums) == 1 and item.mine is None
        if is_all and not same and (whole := small_stats_json(block)):
            entry.stats = whole
            return
        part = None if same else summarize(block)
        with self._lock:
            if part is None:
                running.same.append(box)
            else:
                running.parts.append(part)
            if len(running.parts) >= _MOST_PARTS:
                running.parts = [merge(running.parts)]
            running.missing -= 1
            if running.missing:
                return
        if running.before and not running.parts:
            entry.stats = running.before.stats
            return
        total = merge(running.parts)
        for waiting in running.same:
            total = merge([total, summarize(read(waiting)) or Summary()])
        if item.mine is None:
            entry.stats = stats_json(total)
        else:
            self.summaries[entry.name] = total


def write_remotely(
    executor: Executor, engine: WriteEngine, layout: Layout, place: Writable, items: list[SaveItem]
) -> tuple[list[SaveItem], int]:
    """Write the lazy items on an executor, whose workers read and write them for themselves.

    Gives the other items, and the number of new bytes.
    """
    sent = [item for item in items if isinstance(item.leaf, LazyArray)]
    write = functools.partial(_write_in_worker, layout, place, engine.compress)
    calls = (functools.partial(write, SaveItem(x.leaf, x.path, x.name, x.aliases)) for x in sent)
    new_bytes = 0
    for (entry, added), item in zip(run_on(executor, calls), sent, strict=True):
        item.entry = entry
        new_bytes += added
        engine.advance(entry.spec.nbytes)
    return [item for item in items if not isinstance(item.leaf, LazyArray)], new_bytes


def _write_in_worker(
    layout: Layout, staging: Writable, compress: bool, item: SaveItem
) -> tuple[Entry, int]:
    place = staging.child("")
    with layout.writer(place, WriteHints()) as writer:
        added = WriteEngine(writer, compress, threads=place.threads).write([item])
    place.flush()
    assert item.entry is not None
    return item.entry, added
