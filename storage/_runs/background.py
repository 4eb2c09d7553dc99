"""Saves in flight, at most one for each store, and their failures."""

from __future__ import annotations

import atexit
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from ...core._remedies import Message, message_of
from ...core._runtime.threads import Worker, uninterrupted
from .._errors import CheckpointError
from .._process import exit_status
from .._process.signals import signals_deferred
from .._save.receipt import Receipt


@dataclass(eq=False)
class _Flight:
    worker: Worker
    what: str
    ended: bool = False
    failure: CheckpointError | None = None
    reported: bool = False


_FLIGHTS: dict[str, _Flight] = {}
_TURNS: dict[str, threading.RLock] = {}


def turn(directory: str) -> threading.RLock:
    """Held from waiting for one save until the next has started."""
    return _TURNS.setdefault(directory, threading.RLock())


def start(directory: str, what: str, work: Callable[[], object], receipt: Receipt) -> None:
    waiting = [work]

    def run() -> None:
        try:
            waiting.pop()()  # so that a failure's traceback does not keep it
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            cls = type(error) if isinstance(error, CheckpointError) else CheckpointError
            cause = message_of(error) or repr(error)
            failure = cls(Message(f"The background save of {what} failed. ", cause))
            failure.__cause__ = error
            if isinstance(error, OSError) and isinstance(failure, OSError):
                failure.errno = error.errno
            flight.failure = failure
            exit_status.at_worker_exit(_report_at_exit, lambda: _FLIGHTS.get(directory) is flight)
        flight.ended = True

    def launch() -> None:
        _FLIGHTS[directory], receipt.in_background = flight, True
        flight.worker.start()

    flight = _Flight(Worker(run, "pytree-nb save"), what)
    uninterrupted(launch)
    if not exit_status.waits_for_threads():
        wait(directory)


def join(directory: str) -> _Flight | None:
    """Wait for the store's save. Its failure is left for `wait`."""
    flight = _FLIGHTS.get(directory)
    if flight is None or flight.worker.is_current:
        return None
    with signals_deferred():
        flight.worker.wait()
    return flight


def wait(directory: str) -> None:
    """Wait for the store's save, and raise its failure, once."""
    if (flight := join(directory)) is None:
        return
    with turn(directory):
        if _FLIGHTS.get(directory) is not flight:
            return
        del _FLIGHTS[directory]
    if flight.failure is not None:
        if exit_status.is_ending():  # there an exception leaves the exit status at 0
            exit_status.fail([str(flight.failure)])
        raise flight.failure


def under_way() -> list[str]:
    """The steps that are being written now, such as `runs/exp@5`."""
    return [flight.what for flight in list(_FLIGHTS.values()) if not flight.ended]


def take_failures() -> list[BaseException]:
    """The failures that nobody has been shown. The store's next call still raises each."""
    found: list[BaseException] = []
    for flight in list(_FLIGHTS.values()):
        if flight.failure is not None and not flight.reported:
            flight.reported = True
            found.append(flight.failure)
    return found


@atexit.register
@signals_deferred()
def _report_at_exit() -> None:
    flights = [flight for flight in map(join, list(_FLIGHTS)) if flight]
    if messages := [str(flight.failure) for flight in flights if flight.failure is not None]:
        exit_status.fail(messages)


def _forget() -> None:
    _FLIGHTS.clear()
    _TURNS.clear()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget)
