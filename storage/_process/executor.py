"""Running calls on the user's executor, a bounded number at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

from .._errors import UsageError

T = TypeVar("T")
_MOST_IN_FLIGHT = 256


def run_on(executor: Executor, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Run the calls, and yield their results in order. A failure waits for the other calls."""
    if not callable(getattr(executor, "submit", None)):
        raise UsageError(
            f"executor= takes a concurrent.futures.Executor; got {type(executor).__name__}."
        )
    # No future is cancelled: Dask agrees to cancel a call that is running, and lets it write on.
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
