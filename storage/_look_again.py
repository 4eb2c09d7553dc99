"""Retrying a read when a writer has replaced or deleted the file meanwhile."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ._errors import ReplacedError

T = TypeVar("T")

SWAP_TRIES = 3
"""Enough to see past one overwrite, whose two renames may fall between any two calls."""

WRITER_TRIES = 20
"""Enough to finish a read beside a writer that saves and prunes all the time."""


def look_again(read: Callable[[], T], tries: int = WRITER_TRIES) -> T:
    """Call `read` until it does not raise `ReplacedError`. The last try's error is raised."""
    for _ in range(tries - 1):
        with suppress(ReplacedError):
            return read()
    return read()
