"""Reading a store's records: statistics and metrics by step, with no weights behind them."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...core._analysis.check import Fault
from ...core._arrays.dtypes import dtype_from_json
from ...core._arrays.lazy import LazyArray, Reader
from ...core._arrays.spec import Array, Spec
from ...core._runtime.text import quoted_path
from ...core._runtime.threads import run_all
from ...core._state.flat import Flat
from ...core._state.rename import with_leaves_moved
from ...core._state.selector import Selector
from ...core._tree.path_text import unquoted
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    Damage,
    MissingError,
    UsageError,
    explained,
)
from .._logs.logged import Logged
from .._native.inspection import Inspection
from .._native.record_file import Names, RecordFile
from .._native.record_folder import RecordEntry, visible
from .._native.store_files import StoreFiles
from .._open.contents import Contents
from .._places.protocol import Readable

T = TypeVar("T")
_BATCH, _LAST_FILES = 256, 32


class RecordedArray(LazyArray):
    """An array of which only the statistics were kept."""

    _has_values = False

    def __init__(self, path: str, spec: Spec, statistics: object = None) -> None:
        self._path, self._described, self._statistics = path, spec, statistics

    @property
    def _spec(self) -> Spec:
        return self._described

    @property
    def _recorded_stats(self) -> Any:
        return self._statistics

    def _reader(self) -> Reader:
        raise UsageError(f"Only the statistics of {quoted_path(self._path)} were recorded.")


class Sheet(NamedTuple):
    """The figures of some leaves in one file. `rows` are their positions in `names`."""

    step: int
    names: Names
    rows: Sequence[int]
    figures: Array


class RecordHeader(NamedTuple):
    """The totals from the headers of one step's files."""

    time: float
    leaves: int
    nonfinite: int


class Records:
    """The records that a store had when this was made. It is false if there are none.

    Attributes:
        keys: Each step's files, in rising order of steps.
        with_statistics: The same, without the files that hold only metrics.
        pruned: The files with the metrics of pruned checkpoints, in rising order of steps.
        unread: By step, why a file could not be read.
        taken: The paths that the selector of `sheets` has taken.
        faults: What monitors have found, in the files that `heads` has read.
        is_inspected: Whether a monitor that looks for faults wrote any of those files.
        ignored: The kinds of fault that such a monitor was told to ignore.
    """

    def __init__(self, files: StoreFiles | None = None) -> None:
        self.keys: dict[int, list[str]] = {}
        entries: list[RecordEntry] = []
        if files:
            self._place = files.place
            with explained("read", self._place):
                entries = files.record_entries(pruned=True)
        self._written = [x for x in entries if not x.is_mark]
        self.pruned = [x for x in entries if x.is_pruned]
        for entry in visible([x for x in entries if not x.is_pruned]):
            self.keys.setdefault(entry.step, []).append(entry.key)
        self.with_statistics = {
            step: own
            for step, keys in self.keys.items()
            if (own := [x for x in keys if x.endswith(".stats")])
        }
        self.unread: dict[int, str] = {}
        self.taken: set[str] = set()
        self.faults: dict[tuple[str, str], Fault] = {}
        self.is_inspected, self.ignored = False, set[str]()
        self._names: dict[tuple[str, int], Names] = {}
        self._rows: dict[int, dict[str, int]] = {}

    def __bool__(self) -> bool:
        return bool(self.keys)

    def _read_files(
        self, read: Callable[[int, RecordFile], T], keys: Mapping[int, list[str]]
    ) -> Iterator[T]:
        """Call `read` on each file, oldest first. Errors go into `unread`."""

        def one(step: int, key: str) -> list[T]:
            try:
                with closing(self._place.open(key)) as blob:
                    return [read(step, RecordFile(blob))]
            except FileNotFoundError:  # a rewind has deleted it
                pass
            except (Damage, CheckpointError, OSError) as error:
                self.unread[step] = f"{self._place.child(key)}: {error}."
            return []

        tasks = (functools.partial(one, step, key) for step in keys for key in keys[step])
        while batch := list(itertools.islice(tasks, _BATCH)):
            yield from itertools.chain.from_iterable(run_all(batch, self._place.threads or 1))

    def _names_in(self, file: RecordFile) -> Names:
        if (key := (file.names_key, file.leaves)) not in self._names:
            self._names.setdefault(key, file.names())
        return self._names[key]

    def paths(self) -> list[str]:
        """The leaves' paths in the files that have been read so far."""
        return list(dict.fromkeys(path for x in self._names.values() for path in x.paths))

    def pruned_metrics(self, entries: Iterable[RecordEntry]) -> Logged:
        found = self._read_files(lambda _, x: x.metrics.items(), {x.step: [x.key] for x in entries})
        return Logged.of(itertools.chain.from_iterable(found))

    def heads(self, steps: Sequence[int] | None = None) -> tuple[dict[int, RecordHeader], Logged]:
        """The header of each step that has statistics, and the metrics of every step."""
        heads: dict[int, RecordHeader] = {}
        metrics = []
        files = self._read_files(
            lambda *found: found,
            self.keys if steps is None else {step: self.keys[step] for step in steps},
        )
        by_names: dict[int, dict[str, RecordHeader]] = {}
        for step, file in files:
            if file.leaves:  # the same leaves again replace the earlier ones
                head = RecordHeader(file.time, file.leaves, file.nonfinite)
                by_names.setdefault(step, {})[file.names_key] = head
            metrics.append(file.metrics.items())
            if file.inspection is not None:
                self._note(file.inspection)
        for step, found in by_names.items():
            times, leaves, nonfinite = zip(*found.values(), strict=True)
            heads[step] = RecordHeader(max(times), sum(leaves), sum(nonfinite))
        return heads, Logged.of(itertools.chain.from_iterable(metrics))

    def _note(self, inspection: Inspection) -> None:
        self.is_inspected = True
        self.ignored.update(inspection.ignored)
        for x in inspection.faults:  # a monitor finds a fault again after each restart
            self.faults.setdefault((x.kind, x.path), x)
        for x in inspection.withdrawn:
            if self.faults.get((x.kind, x.path)) == x:
                del self.faults[x.kind, x.path]

    def last_inspection(self) -> Inspection | None:
        """What the latest monitor's record says, hidden or not, if it is among the last files."""
        latest = heapq.nlargest(_LAST_FILES, self._written, key=lambda x: x.stamp)
        found = (self._read_files(lambda _, x: x.inspection, {x.step: [x.key]}) for x in latest)
        return next((x for x in itertools.chain.from_iterable(found) if x is not None), None)

    def whole_sheets(self, steps: Iterable[int]) -> Iterator[Sheet]:
        """The figures of all leaves at these steps."""

        def read(step: int, file: RecordFile) -> Sheet:
            return Sheet(step, self._names_in(file), rows := range(file.leaves), file.figures(rows))

        return self._read_files(read, {step: self.with_statistics[step] for step in steps})

    def sheets(
        self, selector: Selector, partner: Callable[[str], str | None] = lambda path: None
    ) -> Iterator[Sheet]:
        """The figures of the selected leaves, and of the `partner` of each."""
        chosen: dict[int, list[int]] = {}

        def read(step: int, file: RecordFile) -> Sheet:
            names = self._names_in(file)
            if id(names) not in chosen:
                shapes = file.shapes() if selector.has_functions else [()] * file.leaves
                taken = {
                    path
                    for path, dtype, shape in zip(names.paths, names.dtypes, shapes, strict=True)
                    if selector.takes(path, RecordedArray(path, Spec(shape, _dtype(dtype))))
                }
                self.taken |= taken
                taken.update(filter(None, [*map(partner, taken)]))
                chosen[id(names)] = [i for i, path in enumerate(names.paths) if path in taken]
            return Sheet(step, names, chosen[id(names)], file.figures(chosen[id(names)]))

        return self._read_files(read, self.with_statistics)

    def leaf(self, step: int, path: str) -> RecordedArray | None:
        """One leaf of a step, as a vector or a scalar, which spares reading every shape."""

        def read(_: int, file: RecordFile) -> RecordedArray | None:
            names = self._names_in(file)
            if id(names) not in self._rows:
                self._rows[id(names)] = {own: i for i, own in enumerate(names.paths)}
            rows = self._rows[id(names)]
            if (row := rows.get(path, rows.get(unquoted(path)))) is None:
                return None
            size = int(file.figures([row])["size"][0])
            spec = Spec(() if size == 1 else (size,), _dtype(names.dtypes[row]))
            return RecordedArray(path, spec, *file.statistics([row], names.dtypes))

        files = self._read_files(read, {step: self.with_statistics.get(step, [])})
        found = [x for x in files if x is not None]
        return found[-1] if found else None

    def place(self, step: int) -> Readable:
        """The last file of a step."""
        if step not in self.with_statistics:
            raise MissingError(f"There is no record of step {step}.")
        return self._place.child(self.keys[step][-1])

    def contents(self, step: int) -> Contents:
        """A step as a tree of arrays that have statistics and no values."""
        place, arrays, (heads, metrics) = self.place(step), self.arrays(step), self.heads([step])
        if step in self.unread:
            raise CorruptCheckpointError(self.unread[step])
        flat = Flat(arrays)
        moves = zip(flat.paths, arrays, flat.leaves, strict=True)
        root = with_leaves_moved(flat, flat.by_path, moves).root if arrays else {}
        opened = Contents(place, "record", lambda _: root, dict, checksummed=True, loose_keys=True)
        time = heads[step].time if heads else None
        return replace(opened, step=step, time=time, metrics=metrics.at(step))

    def arrays(self, step: int) -> dict[str, RecordedArray]:
        """One step's leaves by path."""

        def read(_: int, file: RecordFile) -> dict[str, RecordedArray]:
            names, rows, shapes = self._names_in(file), range(file.leaves), file.shapes()
            return {
                names.paths[i]: RecordedArray(
                    names.paths[i], Spec(shapes[i], _dtype(names.dtypes[i])), statistics
                )
                for i, statistics in zip(rows, file.statistics(rows, names.dtypes), strict=True)
            }

        files = self._read_files(read, {step: self.with_statistics.get(step, [])})
        return {key: x for found in files for key, x in found.items()}


@functools.lru_cache(256)
def _dtype(name: str) -> np.dtype[Any]:
    try:
        return dtype_from_json(name)
    except (TypeError, ValueError):
        raise Damage(f"it has the unknown dtype {name[:40]!r}") from None
