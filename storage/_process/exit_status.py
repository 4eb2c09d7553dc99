"""Making a program that is about to end say that it failed, and exit with a status above 0."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

_GUARD = "pytree-nb exit"


def is_ending() -> bool:
    """Whether this is the main thread after the program's last line, as in an `atexit` handler."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def waits_for_threads() -> bool:
    """Whether a thread started now would run to its end. A pool's worker can be killed any time."""
    return not is_ending() and not multiprocessing.current_process().daemon


def _is_worker() -> bool:
    return multiprocessing.parent_process() is not None


def fail(messages: list[str]) -> None:
    """Print the messages, and make the program exit with a failure. It must be ending already."""
    for message in messages:
        with suppress(OSError, ValueError):
            print(f"pytree-nb: {message}", file=sys.stderr, flush=True)
    if _is_worker():  # it is about to call os._exit itself, with a status that is already chosen
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        os._exit(1)
    sys.stderr = _FailingStream(sys.stderr)


class _FailingStream:
    """A stream whose last flush fails, which makes Python exit with 120: see `sys.exit`.

    An `atexit` handler has no other way to set the status but `os._exit`, which would skip the
    program's other handlers and lose what its open files have buffered.
    """

    closed = False

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A background save failed.")


def at_worker_exit(action: Callable[[], None], wanted: Callable[[], bool]) -> None:
    """In a process of `multiprocessing`, call `action` at its end if that is still `wanted`.

    Such a process runs none of its parent's `atexit` handlers, but does wait for its threads.
    """

    def guard() -> None:
        while wanted():
            if not any(
                x.is_alive() and not x.daemon and x.name != _GUARD for x in threading.enumerate()
            ):
                return action()
            time.sleep(0.05)

    if _is_worker():
        with suppress(RuntimeError):  # Python is exiting, and so does run its `atexit` handlers
            threading.Thread(target=guard, name=_GUARD, daemon=False).start()
