"""Reporting the progress of long work to whoever has a screen."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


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
