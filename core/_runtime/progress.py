"""Reporting the progress of long work to a front end that can show it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Bar(Protocol):
    """A progress bar, such as tqdm's."""

    def update(self, n: float) -> object: ...
    def close(self) -> None: ...


BAR_MAKER: ContextVar[Callable[[str, int | None], Bar] | None] = ContextVar("bars", default=None)
"""A front end's function that makes a bar from a label and a total in bytes, which may be None."""


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """A context that shows a bar. It gives a function that adds bytes to it, from any thread."""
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
