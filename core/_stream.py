"""Reducing leaves block by block in bounded memory, on threads here or on an executor."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ._arrays import cell_of, reader, spec_of
from ._grid import Box, box_shape, cells, grid_shape, slab_shape
from ._lazy import LazyArray, Reader
from ._spec import Array, Spec
from ._threads import progress, run_all

Part = TypeVar("Part")
Result = TypeVar("Result")
Job = tuple[Any, ...]
"""Arrays to be read side by side."""

_SMALL_BYTES = 64 << 10
_MOST_PARTS = 32
_TASK_BYTES = 32 << 20
_TASK_PIECES = 256
_MOST_TASKS = 1024
_MOST_SENT_BYTES = 96 << 20


@dataclass(frozen=True)
class Reduction(Generic[Part, Result]):
    """What to do with a job. Its functions are module-level ones, so that they can be sent.

    Attributes:
        known: The result, in a tuple, if the arrays need not be read; else None.
        block: The part for the same box of each array.
        merge: The part for any number of parts, in any order.
        finish: The result, from the arrays' specs and the part for all their boxes.
    """

    known: Callable[[Job], tuple[Result] | None]
    block: Callable[..., Part]
    merge: Callable[[Sequence[Part]], Part]
    finish: Callable[[Sequence[Spec], Part], Result]


def is_deferred(leaf: Any) -> bool:
    return LazyArray in type(leaf).__mro__ and bool(leaf._deferred)


class _Computed(LazyArray):
    """A deferred array, held while it is in use so that it is computed once."""

    def __init__(self, leaf: LazyArray) -> None:
        self._read = leaf._reader()
        self._described = leaf._spec

    @property
    def _spec(self) -> Spec:
        return self._described

    def _reader(self) -> Reader:
        return self._read


class _Tally(Generic[Part, Result]):
    """The parts of one job, as they arrive from any thread."""

    def __init__(self, how: Reduction[Part, Result], job: Job, done: Callable[[Result], None]):
        self.specs = [spec_of(leaf) for leaf in job]
        self.itemsize = sum(spec.dtype.itemsize for spec in self.specs)
        shape = self.specs[0].shape
        # Stored chunks are read whole, so theirs is the grid to follow.
        stored = [cell_of(leaf) for leaf in job if isinstance(leaf, LazyArray) and leaf._cell]
        widest = max(spec.dtype.itemsize for spec in self.specs)
        cell = max(stored, key=math.prod) if stored else slab_shape(shape, widest)
        self.boxes = (box for _, box in cells(shape, cell))
        self._missing = math.prod(grid_shape(shape, cell))
        self._parts: list[Part] = []
        self._how, self._done, self._lock = how, done, threading.Lock()
        if not self._missing:
            done(how.finish(self.specs, how.merge([])))

    def nbytes(self, box: Box) -> int:
        return math.prod(box_shape(box)) * self.itemsize

    def add(self, part: Part, boxes: int = 1) -> None:
        with self._lock:
            self._parts.append(part)
            self._missing -= boxes
            if not self._missing:
                self._done(self._how.finish(self.specs, self._how.merge(self._parts)))
            elif len(self._parts) >= _MOST_PARTS:
                self._parts = [self._how.merge(self._parts)]


def reduce_all(
    how: Reduction[Part, Result],
    jobs: Sequence[Job],
    label: str,
    executor: Executor | None = None,
    threads: int | None = None,
) -> list[Result]:
    """The result of each job. The arrays of a job that is not `known` have the same shape."""
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise TypeError(
            f"executor= takes a concurrent.futures.Executor; got {type(executor).__name__}."
        )
    results: dict[int, Result] = {}
    todo: dict[int, Job] = {}
    deferred = False
    for number, job in enumerate(jobs):
        if any(map(is_deferred, job)):
            todo[number], deferred = job, True
        elif known := how.known(job):
            results[number] = known[0]
        else:
            todo[number] = job
    if todo:
        sizes = (spec_of(leaf).nbytes for job in todo.values() for leaf in job)
        total = None if deferred else sum(sizes)
        with progress(label, total) as advance:
            if executor is not None:
                _run_on(executor, _remote_tasks(how, todo, results, advance))
            else:
                alone = len(todo) == 1 and total is not None and total <= _SMALL_BYTES
                run_all(_local_tasks(how, todo, results, advance), 1 if alone else threads)
    return [results[number] for number in range(len(jobs))]


def _local_tasks(
    how: Reduction[Part, Result],
    todo: dict[int, Job],
    results: dict[int, Result],
    advance: Callable[[int], object],
) -> Iterator[Callable[[], None]]:
    def work(tally: _Tally[Part, Result], readers: list[Reader], box: Box) -> None:
        tally.add(how.block(*[read(box) for read in readers]))
        advance(tally.nbytes(box))

    for number, job in todo.items():
        if any(map(is_deferred, job)):
            job = tuple(_Computed(leaf) if is_deferred(leaf) else leaf for leaf in job)
            if known := how.known(job):
                results[number] = known[0]
                continue
        readers = [reader(leaf) for leaf in job]
        specs = [spec_of(leaf) for leaf in job]
        nbytes = sum(spec.nbytes for spec in specs)
        if nbytes <= _SMALL_BYTES and not any(LazyArray in type(x).__mro__ for x in job):
            # Threads would only fight over the GIL for these, so they are done while drawing.
            box = tuple(slice(0, n) for n in specs[0].shape)
            results[number] = how.finish(specs, how.block(*[read(box) for read in readers]))
            advance(nbytes)
            continue
        tally = _Tally(how, job, functools.partial(results.__setitem__, number))
        for box in tally.boxes:
            yield functools.partial(work, tally, readers, box)
        del readers


_Piece = tuple[list[LazyArray | list[Array]], list[Box]]
"""Some boxes, and for each array of a job either itself, if lazy, or its values in the boxes."""

_Task = tuple[Callable[[], Any], Callable[[Any], None], int]
"""What to run elsewhere, what to do here with its result, and the bytes of values it carries."""


def _reduce_pieces(how: Reduction[Part, Any], pieces: list[_Piece]) -> list[Part]:
    merged = []
    for sides, boxes in pieces:
        blocks = [side if isinstance(side, list) else map(reader(side), boxes) for side in sides]
        merged.append(how.merge(list(map(how.block, *blocks))))
    return merged


def _remote_tasks(
    how: Reduction[Part, Result],
    todo: dict[int, Job],
    results: dict[int, Result],
    advance: Callable[[int], object],
) -> Iterator[_Task]:
    """Tasks of about `_TASK_BYTES`: part of a large leaf, or many small ones."""
    pieces: list[_Piece] = []
    owners: list[tuple[_Tally[Part, Result], int]] = []
    nbytes = sent = 0

    def collect(owners: list[tuple[_Tally[Part, Result], int]], size: int, parts: Any) -> None:
        for (tally, boxes), part in zip(owners, parts, strict=True):
            tally.add(part, boxes)
        advance(size)

    def task() -> _Task:
        run = functools.partial(_reduce_pieces, how, pieces)
        return run, functools.partial(collect, owners, nbytes), sent

    def keep(number: int, found: list[Result]) -> None:
        results[number] = found[0]

    for number, job in todo.items():
        if any(map(is_deferred, job)):
            live = sum(spec_of(x).nbytes for x in job if not isinstance(x, LazyArray))
            run = functools.partial(reduce_all, how, [job], "", None, 1)
            yield run, functools.partial(keep, number), live
            continue
        tally = _Tally(how, job, functools.partial(results.__setitem__, number))
        readers = [None if isinstance(leaf, LazyArray) else reader(leaf) for leaf in job]
        for box in tally.boxes:
            boxes = [box, *itertools.islice(tally.boxes, _TASK_BYTES // (tally.nbytes(box) + 1))]
            sides = [
                leaf if read is None else [read(box) for box in boxes]
                for leaf, read in zip(job, readers, strict=True)
            ]
            pieces.append((sides, boxes))
            owners.append((tally, len(boxes)))
            nbytes += sum(map(tally.nbytes, boxes))
            sent += sum(x.nbytes for side in sides if isinstance(side, list) for x in side)
            if nbytes >= _TASK_BYTES or len(pieces) >= _TASK_PIECES:
                yield task()
                pieces, owners, nbytes, sent = [], [], 0, 0
    if pieces:
        yield task()


def _call(task: Callable[[], Any]) -> Any:
    return task()


def _run_on(executor: Executor, tasks: Iterator[_Task]) -> None:
    pending: deque[tuple[Future[Any], Callable[[Any], None], int]] = deque()
    in_flight = 0
    try:
        for run, collect, sent in tasks:
            pending.append((executor.submit(_call, run), collect, sent))
            in_flight += sent
            while len(pending) > _MOST_TASKS or in_flight > _MOST_SENT_BYTES:
                in_flight -= _settle(pending)
        while pending:
            _settle(pending)
    finally:
        for future, _, _ in pending:
            future.cancel()


def _settle(pending: deque[tuple[Future[Any], Callable[[Any], None], int]]) -> int:
    future, collect, sent = pending[0]
    collect(future.result())
    pending.popleft()
    return sent
