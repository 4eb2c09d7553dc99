"""Saves in flight, at most one for each store, and their failures."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from ._errors import CheckpointError


@dataclass(eq=False)
class _Flight:
    thread: threading.Thread | None = None
    failure: CheckpointError | None = None
    reported: bool = False


_FLIGHTS: dict[str, _Flight] = {}
_TURNS: dict[str, threading.RLock] = {}


def turn(directory: str) -> threading.RLock:
    """Held from waiting for one save until the next has started."""
    return _TURNS.setdefault(directory, threading.RLock())


def start(directory: str, what: str, work: Callable[[], object]) -> None:
    flight = _Flight()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            cls = type(error) if isinstance(error, CheckpointError) else CheckpointError
            flight.failure = cls(f"The background save of {what} failed. {error}")
            flight.failure.__cause__ = error
            if isinstance(error, OSError) and isinstance(flight.failure, OSError):
                flight.failure.errno = error.errno

    # Not a daemon, so that the interpreter waits for it before it exits.
    flight.thread = threading.Thread(target=run, name="pytree-nb save", daemon=False)
    flight.thread.start()
    _FLIGHTS[directory] = flight


def wait(directory: str) -> None:
    """Wait for the store's save, and raise its failure, once."""
    flight = _FLIGHTS.get(directory)
    if flight is None or flight.thread is None or flight.thread is threading.current_thread():
        return
    flight.thread.join()
    with turn(directory):
        if _FLIGHTS.get(directory) is not flight:
            return
        del _FLIGHTS[directory]
    if flight.failure is not None:
        raise flight.failure


def take_failures() -> list[BaseException]:
    """The failures that nobody has been shown. The store's next call still raises each."""
    found: list[BaseException] = []
    for flight in list(_FLIGHTS.values()):
        if flight.failure is not None and not flight.reported:
            flight.reported = True
            found.append(flight.failure)
    return found


@atexit.register
def _report_at_exit() -> None:
    for flight in list(_FLIGHTS.values()):
        if flight.thread is not None:
            flight.thread.join()
        if flight.failure is not None:
            print(f"pytree-nb: {flight.failure}", file=sys.stderr)


def _forget() -> None:
    _FLIGHTS.clear()
    _TURNS.clear()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget)
