"""Running blocks of work on threads, and reporting progress."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")
_MOST_THREADS = 16


def core_count() -> int:
    """The cores that this process may use, up to the number that a disk can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def run_all(tasks: Iterable[Callable[[], T]], threads: int | None = None) -> list[T]:
    """Run `tasks` on the calling thread and its helpers, and give the results in order.

    Tasks are drawn one at a time, so a generator need not hold them all. The first failure, or
    Ctrl-C, stops the drawing; no thread outlives the call.
    """
    supply = enumerate(tasks)
    results: dict[int, T] = {}
    failures: list[BaseException] = []
    helpers: list[threading.Thread] = []
    spare = (threads or core_count()) - 1
    drawing = threading.Lock()

    def work() -> None:
        try:
            while not failures:
                with drawing:
                    number, task = next(supply, (-1, None))
                if task is None:
                    return
                results[number] = task()
                del task  # it may hold a large array, which must go before the next is made
        except BaseException as error:
            failures.append(error)

    try:
        for _ in range(spare):
            helpers.append(threading.Thread(target=work, name="pytree-nb"))
            helpers[-1].start()
        work()
    except BaseException as error:
        failures.append(error)
    for helper in helpers:
        _join(helper, failures)
    if failures:
        interrupts = [error for error in failures if isinstance(error, KeyboardInterrupt)]
        try:
            raise (interrupts or failures)[0]
        finally:
            failures.clear()  # or the traceback and this frame would keep each other alive
            del interrupts
    return [results[number] for number in range(len(results))]


def _join(thread: threading.Thread, failures: list[BaseException]) -> None:
    while thread.is_alive():
        try:
            thread.join()
        except KeyboardInterrupt as error:
            failures.append(error)


def uninterrupted(task: Callable[[], T]) -> T:
    """Run `task` to its end. Ctrl-C reaches only the main thread, so it is raised afterwards."""
    if threading.current_thread() is not threading.main_thread():
        return task()
    results: list[T] = []
    failures: list[BaseException] = []

    def work() -> None:
        try:
            results.append(task())
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=work, name="pytree-nb")
    try:
        thread.start()
    finally:
        _join(thread, failures)
    if failures:
        raise failures.pop(0)
    return results[0]


class Bar(Protocol):
    def update(self, n: float) -> object: ...
    def close(self) -> None: ...


BAR_MAKER: ContextVar[Callable[[str, int | None], Bar] | None] = ContextVar("bars", default=None)
"""Set by whoever has a screen. Takes a label and a total in bytes, or None if that is unknown."""


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Gives a function to call, from any thread, with each number of bytes done."""
    make = BAR_MAKER.get()
    if make is None:
        yield lambda done: None
        return
    bar, lock = make(label, total), threading.Lock()
    token = BAR_MAKER.set(None)  # work within this work shows no bar of its own

    def advance(done: int) -> None:
        with lock:
            bar.update(done)

    try:
        yield advance
    finally:
        BAR_MAKER.reset(token)
        bar.close()
