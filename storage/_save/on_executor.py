"""Work on an executor. Only lazy arrays are sent, so each worker reads and writes for itself."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

from ...core._arrays.lazy import LazyArray
from .._errors import UsageError
from .._native import zarr_layout
from .._native.manifest import Entry
from .._places.protocol import Place
from .prepare import Item
from .write_chunks import Engine

T = TypeVar("T")
_MOST_IN_FLIGHT = 256


def run_on(executor: Executor, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The results in order. After a failure, no call is still running when it is raised."""
    if not callable(getattr(executor, "submit", None)):
        raise UsageError(
            f"executor= takes a concurrent.futures.Executor; got {type(executor).__name__}."
        )
    # None is cancelled: Dask agrees to cancel a call that is running, and lets it write on.
    futures: deque[Future[T]] = deque()
    try:
        for call in calls:
            futures.append(executor.submit(call))
            if len(futures) >= _MOST_IN_FLIGHT:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        wait(futures)


def write_remotely(
    executor: Executor, engine: Engine, place: Place, items: list[Item]
) -> tuple[list[Item], int]:
    """Write the lazy items. Gives the other items, and the number of new bytes."""
    sent = [item for item in items if isinstance(item.leaf, LazyArray)]
    calls = (
        functools.partial(_write_alone, place, engine.compress, x.leaf, x.path, x.name, x.aliases)
        for x in sent
    )
    new_bytes = 0
    for (entry, added), item in zip(run_on(executor, calls), sent, strict=True):
        item.entry = entry
        new_bytes += added
        engine.advance(entry.spec.nbytes)
    return [item for item in items if not isinstance(item.leaf, LazyArray)], new_bytes


def _write_alone(staging: Place, compress: bool, *described: Any) -> tuple[Entry, int]:
    place, item = staging.child(""), Item(*described)
    added = Engine(zarr_layout.Writer(place), compress, threads=place.threads).write([item])
    place.flush()
    assert item.entry is not None
    return item.entry, added
