"""Fewer requests for small reads, which mostly walk through a header."""

from __future__ import annotations

import threading
from collections.abc import Callable

SMALL_READ = 64 << 10
_LEAST, _MOST, _KEPT = 4 << 10, 1 << 20, 2 << 20


class ReadAhead:
    """The pieces of one file that were fetched last. They double while reading goes straight on."""

    def __init__(self) -> None:
        self._pieces: list[tuple[int, memoryview]] = []
        self._lock = threading.Lock()

    def keep(self, start: int, data: memoryview) -> None:
        with self._lock:
            self._pieces.append((start, data))
            while sum(len(piece) for _, piece in self._pieces) > _KEPT:
                del self._pieces[0]

    def read(
        self, out: memoryview, at: int, size: int, fill: Callable[[memoryview, int], None]
    ) -> None:
        """Fill `out` from the offset `at` in a file of `size` bytes, through `fill` if need be."""
        length = _LEAST if at else SMALL_READ
        with self._lock:
            pieces = self._pieces[::-1]
        for start, piece in pieces:
            if len(out) and start <= at <= start + len(piece):
                part = piece[at - start :][: len(out)]
                out[: len(part)] = part
                out, at, length = out[len(part) :], at + len(part), min(2 * len(piece), _MOST)
        if len(out) >= SMALL_READ:
            fill(out, at)
        elif len(out):
            data = memoryview(bytearray(min(max(length, len(out)), size - at)))
            fill(data, at)
            self.keep(at, data)
            out[:] = data[: len(out)]
