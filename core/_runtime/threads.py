"""Running blocks of work on threads."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from .._libraries.h5py_private import holds_h5py_lock

T = TypeVar("T")
_MOST_THREADS = 16
_MOST_INTERRUPTS = 100

TRANSFERS = 16
"""The number of concurrent requests. Most of their time is spent waiting."""


def core_count() -> int:
    """The number of cores that this process may use, capped at what a disk can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


class Worker:
    """A thread that runs `work`, which must not raise, exactly once whatever Ctrl-C does.

    A plain Thread is not enough. An interrupted `start` may or may not have started it, and before
    Python 3.13 an interrupted `join` marks it as ended while it still runs.
    """

    def __init__(self, work: Callable[[], None], name: str = "pytree-nb") -> None:
        self._work, self._name = [work], name
        self._threads: list[threading.Thread] = []
        self._started = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._runner: int | None = None

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:  # the thread of an interrupted `start` has taken the work
            return
        try:
            self._runner = threading.get_ident()
            work()
        finally:
            self._runner = None
            self._unfinished.release()

    @property
    def is_current(self) -> bool:
        return self._runner == threading.get_ident()

    def start(self) -> None:
        """Start the work unless it has started. After an interrupt, call this again."""
        if not self._started and holds_h5py_lock():
            self._run()  # another thread would wait for that lock for ever
            self._started = True
        if not self._started:
            # Not a daemon, so that the interpreter waits for it before it exits.
            self._threads.append(threading.Thread(target=self._run, name=self._name, daemon=False))
            try:
                self._threads[-1].start()
            except RuntimeError:  # there are no more threads, or the interpreter is exiting
                self._run()
            self._started = True

    def wait(self) -> None:
        """Wait until the work has ended. Ctrl-C stops the waiting, but not the work."""
        self.start()
        with self._unfinished:
            pass
        for thread in self._threads:
            if thread.is_alive():
                thread.join()


def _retry_interrupted(action: Callable[[], None], interrupts: list[BaseException]) -> None:
    """Retry `action` until it returns, collecting what signal handlers raise meanwhile."""
    for _ in range(_MOST_INTERRUPTS):
        try:
            return action()
        except BaseException as error:
            interrupts.append(error)


def run_all(tasks: Iterable[Callable[[], T]], threads: int | None = None) -> list[T]:
    """Run `tasks` on the calling thread and helper threads, and return the results in order.

    Tasks are taken one at a time, so a generator need not hold them all. After the first failure,
    or Ctrl-C, no new task starts. No thread outlives the call.
    """
    supply = enumerate(tasks)
    results: dict[int, T] = {}
    failures: list[BaseException] = []
    helpers: list[Worker] = []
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
            helpers.append(Worker(work))
            helpers[-1].start()
        work()
    except BaseException as error:
        failures.append(error)
    for helper in helpers:
        _retry_interrupted(helper.wait, failures)
    if failures:
        failures.sort(key=lambda error: not isinstance(error, KeyboardInterrupt))
        for failure in failures:
            if isinstance(failure, KeyboardInterrupt):
                # Its frames may hold a file that no `with` will close.
                traceback.clear_frames(failure.__traceback__)
        try:
            raise failures[0]
        finally:
            failures.clear()  # or the traceback and this frame would keep each other alive
            del failure
    return [results[number] for number in range(len(results))]


def uninterrupted(task: Callable[[], T]) -> T:
    """Run `task` to its end on another thread. A Ctrl-C during it is raised afterwards."""
    if threading.current_thread() is not threading.main_thread():
        return task()
    results: list[T] = []
    failures: list[BaseException] = []

    def work() -> None:
        try:
            results.append(task())
        except BaseException as error:
            failures.append(error)

    interrupts: list[BaseException] = []
    _retry_interrupted(Worker(work).wait, interrupts)
    if interrupts or failures:
        try:
            raise (interrupts or failures)[0]
        finally:
            interrupts.clear()
            failures.clear()
    return results[0]


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action`, which must not raise, on a thread every so many seconds."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, name="pytree-nb", daemon=True)
    try:
        with suppress(RuntimeError):  # Python 3.12 starts no thread in an `atexit` handler
            thread.start()
        yield
    finally:
        stop.set()
        if thread.is_alive():
            thread.join()
