"""Pausing the garbage collector while the nodes of a large tree are made."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """A context in which the garbage collector does not run.

    Otherwise building a large tree would trigger many collections, each of which scans all its
    nodes. The setting is process-wide, so only the main thread changes it: a background save would
    undo what the program sets meanwhile.
    """
    if threading.current_thread() is not threading.main_thread() or not gc.isenabled():
        yield
        return
    try:
        _pause()
        yield
    finally:
        _resume()


@contextmanager
def collector_resumed() -> Iterator[None]:
    """Within a pause, let the collector run. Work on large arrays may leave large garbage."""
    if not _paused or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _resume()
        yield
    finally:
        _pause()


def _pause() -> None:
    global _paused
    _paused = True
    gc.disable()


def _resume() -> None:
    global _paused
    if _paused:
        gc.enable()
        _paused = False


if hasattr(os, "register_at_fork"):  # a child may never reach the end of its parent's pause
    os.register_at_fork(after_in_child=_resume)
