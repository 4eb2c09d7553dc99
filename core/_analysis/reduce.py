"""Reducing arrays block by block in bounded memory, on threads here or on an executor."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from .._arrays.dispatch import cell_of, reader, small_values, spec_of
from .._arrays.grid import SMALL_BYTES, Box, Shape, box_shape, cells, grid_shape, slab_shape, whole
from .._arrays.lazy import DerivedArray, LazyArray, Reader, is_deferred, is_lazy, is_remote
from .._arrays.spec import Array, Spec
from .._runtime.gc_pause import collector_paused, collector_resumed
from .._runtime.progress import progress
from .._runtime.text import quoted_path
from .._runtime.threads import TRANSFERS, core_count, run_all

Part = TypeVar("Part")
Result = TypeVar("Result")
Operands = tuple[Any, ...]
"""Arrays to be read side by side."""

_SCRATCH_BYTES = 8 << 20
_WORKING_BYTES = 160 << 20
_MOST_PARTS = 32
_TASK_BYTES = 32 << 20
_TASK_PIECES = 256
_MOST_TASKS = 1024
_MOST_SENT_BYTES = 96 << 20


@dataclass(frozen=True)
class Reduction(Generic[Part, Result]):
    """A computation over blocks of arrays. Its functions are module-level, so that they pickle.

    Attributes:
        known: The result, in a tuple, if the arrays need not be read; else None.
        block: The part for a box, given the box and each array's values in it.
        merge: The part for any number of parts, in any order.
        finish: The result, from the arrays' specs and the part for all their boxes.
        small: A fast path to the result, from the specs and all values of small arrays. If it
            returns None, the usual path is taken.
        any_grid: Whether the boxes may follow the stored chunks, and not the spec alone.
    """

    known: Callable[[Operands], tuple[Result] | None]
    block: Callable[..., Part]
    merge: Callable[[Sequence[Part]], Part]
    finish: Callable[[Sequence[Spec], Part], Result]
    any_grid: bool = True
    small: Callable[..., Result | None] | None = None


class _ComputedOnce(DerivedArray):
    """A deferred array that is computed once and kept in memory while it is in use."""

    def __init__(self, leaf: LazyArray) -> None:
        super().__init__([leaf])
        self._read = leaf._reader()
        self._described = leaf._spec

    @property
    def _spec(self) -> Spec:
        return self._described

    def _reader(self) -> Reader:
        return self._read


def _reader(path: str, leaf: object) -> Reader:
    """A reader whose errors name the leaf, as a lazy array's errors already do."""
    if is_lazy(leaf):
        return reader(leaf)

    def named(action: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return action(argument)
        except ValueError as error:
            raise ValueError(f"Cannot read {quoted_path(path)}: {error}.") from None

    return functools.partial(named, named(reader, leaf))


def _cell(how: Reduction[Part, Result], job: Operands) -> Shape:
    """The shape of the boxes in which to read a job, following its stored chunks if it has any."""
    itemsize = max(spec_of(leaf).dtype.itemsize for leaf in job)
    if not itemsize:  # however many elements it has, there is nothing to read
        return tuple(max(n, 1) for n in spec_of(job[0]).shape)
    if how.any_grid and any(is_lazy(leaf) and leaf._cell for leaf in job):
        # Where one array is cut by rows and the other by columns, a box of either kind would
        # read each of the other's chunks many times. If a box that holds both is too large,
        # rows are the better kind, since a rearranged array can give them in one pass.
        stored = [cell_of(leaf) for leaf in job if is_lazy(leaf)]
        both = tuple(map(max, zip(*stored, strict=True)))
        return both if both in stored or math.prod(both) * itemsize <= _TASK_BYTES else min(stored)
    return slab_shape(spec_of(job[0]).shape, itemsize)


def _thread_count(how: Reduction[Part, Result], jobs: Collection[Operands]) -> int:
    """One thread for each core or transfer, or fewer if their blocks would take too much memory."""
    blocks = (
        math.prod(_cell(how, job)) * sum(spec_of(leaf).dtype.itemsize for leaf in job)
        for job in jobs
        if any(map(is_lazy, job)) and not any(map(is_deferred, job))
    )
    each = max(blocks, default=0) + _SCRATCH_BYTES
    remote = any(is_remote(leaf) for job in jobs for leaf in job)
    return min(TRANSFERS if remote else core_count(), max(_WORKING_BYTES // each, 1))


class _PartCollector(Generic[Part, Result]):
    """Collects and merges the parts of one job, as they arrive from any thread."""

    def __init__(
        self, how: Reduction[Part, Result], path: str, job: Operands, results: dict[str, Result]
    ) -> None:
        self._path, self._how, self._results = path, how, results
        self._specs = [spec_of(leaf) for leaf in job]
        self._sizes = [spec.dtype.itemsize for spec in self._specs]
        shape = self._specs[0].shape
        cell = _cell(how, job)
        self.boxes = (box for _, box in cells(shape, cell))
        self._missing = math.prod(grid_shape(shape, cell))
        self._parts: list[Part] = []
        self._lock = threading.Lock()
        if not self._missing:
            self.add(how.merge([]), 0)

    def nbytes(self, box: Box) -> int:
        return math.prod(box_shape(box)) * sum(self._sizes)

    def add(self, part: Part, boxes: int = 1) -> None:
        with self._lock:
            self._parts.append(part)
            self._missing -= boxes
            if not self._missing or len(self._parts) >= _MOST_PARTS:
                self._parts = [self._how.merge(self._parts)]
            if not self._missing:
                self._results[self._path] = self._how.finish(self._specs, self._parts.pop())


@collector_paused()
def reduce_all(
    how: Reduction[Part, Result],
    jobs: Mapping[str, Operands],
    label: str,
    executor: Executor | None = None,
    threads: int | None = None,
) -> dict[str, Result]:
    """The result of each job, by path. The arrays of a job that is not `known` have one shape."""
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise TypeError(
            f"executor= takes a concurrent.futures.Executor; got {type(executor).__name__}."
        )
    results: dict[str, Result] = {}
    todo: dict[str, Operands] = {}
    deferred = False
    for path, job in jobs.items():
        if any(map(is_deferred, job)):
            todo[path], deferred = job, True
        elif known := how.known(job):
            results[path] = known[0]
        else:
            todo[path] = job
    if executor is None:
        todo = _run_small(how, todo, results)
    if todo:
        sizes = (spec_of(leaf).nbytes for job in todo.values() for leaf in job)
        total = None if deferred else sum(sizes)
        with progress(label, total) as advance, collector_resumed():
            if executor is not None:
                _run_on(executor, _remote_tasks(how, todo, results), advance)
            else:
                alone = len(todo) == 1 and total is not None and total <= SMALL_BYTES
                threads = 1 if alone else threads or _thread_count(how, todo.values())
                run_all(_local_tasks(how, todo, results, advance), threads)
    return {path: results[path] for path in jobs}


def _run_small(
    how: Reduction[Part, Result], todo: dict[str, Operands], results: dict[str, Result]
) -> dict[str, Operands]:
    """Run the small jobs on this thread, since they are bound by the GIL. Return the others."""
    rest: dict[str, Operands] = {}
    jobs = iter(todo.items())
    while batch := list(itertools.islice(jobs, _TASK_PIECES)):
        sides = [small_values(side) for side in zip(*(job for _, job in batch), strict=True)]
        for (path, job), found in zip(batch, zip(*sides, strict=True), strict=True):
            if None in found:
                rest[path] = job
                continue
            specs, values = zip(*found, strict=True)
            result = how.small and how.small(specs, *values)
            results[path] = result or how.finish(specs, how.block(whole(specs[0].shape), *values))
    return rest


def _local_tasks(
    how: Reduction[Part, Result],
    todo: dict[str, Operands],
    results: dict[str, Result],
    advance: Callable[[int], object],
) -> Iterator[Callable[[], None]]:
    def work(collector: _PartCollector[Part, Result], readers: list[Reader], box: Box) -> None:
        collector.add(how.block(box, *[read(box) for read in readers]))
        advance(collector.nbytes(box))

    def tasks(path: str, job: Operands) -> Iterator[Callable[[], None]]:
        if any(map(is_deferred, job)):
            job = tuple(_ComputedOnce(leaf) if is_deferred(leaf) else leaf for leaf in job)
            if known := how.known(job):
                results[path] = known[0]
                return
        readers = [_reader(path, leaf) for leaf in job]
        collector = _PartCollector(how, path, job, results)
        for box in collector.boxes:
            yield functools.partial(work, collector, readers, box)

    for path, job in todo.items():
        yield from tasks(path, job)


_Piece = tuple[list[Box], list[LazyArray | list[Array]]]
"""Some boxes, and for each array of a job either itself, if lazy, or its values in the boxes."""


class _Task(NamedTuple):
    """A call for an executor, and the function that collects its result."""

    call: tuple[Any, ...]
    collect: Callable[[Any], None]
    read_bytes: int
    sent_bytes: int


def _reduce_pieces(how: Reduction[Part, Result], pieces: list[_Piece]) -> list[Part]:
    merged = []
    for boxes, sides in pieces:
        blocks = [side if isinstance(side, list) else map(reader(side), boxes) for side in sides]
        merged.append(how.merge(list(map(how.block, boxes, *blocks))))
    return merged


def _remote_tasks(
    how: Reduction[Part, Result], todo: dict[str, Operands], results: dict[str, Result]
) -> Iterator[_Task]:
    """Tasks of about `_TASK_BYTES`: part of a large array, or many small ones."""
    pieces: list[_Piece] = []
    owners: list[tuple[_PartCollector[Part, Result], int]] = []
    nbytes = sent = 0

    def collect(owners: list[tuple[_PartCollector[Part, Result], int]], parts: list[Part]) -> None:
        for (collector, boxes), part in zip(owners, parts, strict=True):
            collector.add(part, boxes)

    def task() -> _Task:
        return _Task(
            (_reduce_pieces, how, pieces), functools.partial(collect, owners), nbytes, sent
        )

    for path, job in todo.items():
        if any(map(is_deferred, job)):
            live = sum(spec_of(leaf).nbytes for leaf in job if not is_lazy(leaf))
            yield _Task((_reduce_alone, how, path, job), results.update, 0, live)
            continue
        collector = _PartCollector(how, path, job, results)
        readers = [None if is_lazy(leaf) else _reader(path, leaf) for leaf in job]
        for box in collector.boxes:
            boxes = [
                box,
                *itertools.islice(collector.boxes, _TASK_BYTES // (collector.nbytes(box) + 1)),
            ]
            sides = [
                leaf if read is None else [read(box) for box in boxes]
                for leaf, read in zip(job, readers, strict=True)
            ]
            pieces.append((boxes, sides))
            owners.append((collector, len(boxes)))
            nbytes += sum(map(collector.nbytes, boxes))
            sent += sum(x.nbytes for side in sides if isinstance(side, list) for x in side)
            if nbytes >= _TASK_BYTES or len(pieces) >= _TASK_PIECES:
                yield task()
                pieces, owners, nbytes, sent = [], [], 0, 0
    if pieces:
        yield task()


def _reduce_alone(how: Reduction[Part, Result], path: str, job: Operands) -> dict[str, Result]:
    return reduce_all(how, {path: job}, "", threads=1)


class _OpaqueCall:
    """A call that is one opaque object, since Dask rebuilds the containers among arguments."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def run(self) -> object:
        return self._function(*self._arguments)


def _run_on(executor: Executor, tasks: Iterator[_Task], advance: Callable[[int], object]) -> None:
    pending: deque[tuple[Future[object], _Task]] = deque()
    in_flight = 0

    def settle() -> int:
        future, task = pending[0]
        task.collect(future.result())
        pending.popleft()
        advance(task.read_bytes)
        return task.sent_bytes

    try:
        for task in tasks:
            pending.append(
                (executor.submit(_OpaqueCall.run, _OpaqueCall(*task.call)), task._replace(call=()))
            )
            in_flight += task.sent_bytes
            while len(pending) > _MOST_TASKS or in_flight > _MOST_SENT_BYTES:
                in_flight -= settle()
        while pending:
            settle()
    finally:
        for future, _ in pending:
            future.cancel()
