"""Pausing the garbage collector while the nodes of a large tree are made."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: list[object] = []
"""A token for each pause that has not ended."""


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def collector_paused() -> Iterator[None]:
    """A context in which the garbage collector does not run.

    Otherwise building a large tree would trigger many collections, each of which scans all its
    nodes. The setting is process-wide, so only the main thread changes it: a background save would
    undo what the program sets meanwhile.
    """
    if not _is_main_thread() or not gc.isenabled():
        yield
        return
    token = object()
    try:
        _pauses.append(token)
        gc.disable()
        yield
    finally:
        if token in _pauses:
            _pauses.remove(token)
            gc.enable()


@contextmanager
def collector_resumed() -> Iterator[None]:
    """Within a pause, let the collector run, for work that is long or may leave large garbage."""
    tokens = _pauses[-1:] if _is_main_thread() and not gc.isenabled() else []
    try:
        if tokens:
            gc.enable()
        yield
    finally:
        if tokens and tokens[0] in _pauses:  # after Ctrl-C, this may run when the pause has ended
            gc.disable()


def _end_all() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):  # a child may never reach the end of its parent's pause
    os.register_at_fork(after_in_child=_end_all)
