"""Read-ahead for remote files, since small reads mostly walk through a header."""

from __future__ import annotations

import threading
from collections.abc import Callable

from .protocol import OutBuffer

SMALL_READ = 64 << 10
_MAX_FETCH, _MAX_CACHED = 1 << 20, 4 << 20


class ReadAhead:
    """A cache of the last pieces fetched of one file. They double while reads are sequential.

    Args:
        page: The least that is fetched. Pieces start at a multiple of it.
    """

    def __init__(self, page: int = 4 << 10) -> None:
        self._page = page
        self._pieces: list[tuple[int, memoryview]] = []
        self._lock = threading.Lock()

    def keep(self, start: int, data: memoryview) -> None:
        with self._lock:
            self._pieces.append((start, data))
            while sum(len(piece) for _, piece in self._pieces) > _MAX_CACHED:
                del self._pieces[0]

    def read(
        self, buffer: OutBuffer, at: int, size: int, fill: Callable[[memoryview, int], None]
    ) -> int:
        """As `Blob.read_into`, for a file of `size` bytes. `fill` fetches what is not held."""
        out = memoryview(buffer)[: max(size - at, 0)]
        count, length = len(out), self._page if at else SMALL_READ
        with self._lock:
            pieces = self._pieces[::-1]
        for start, piece in pieces:
            if len(out) and start <= at <= start + len(piece):
                part = piece[at - start :][: len(out)]
                out[: len(part)] = part
                out, at, length = out[len(part) :], at + len(part), min(2 * len(piece), _MAX_FETCH)
        if len(out) >= SMALL_READ:
            fill(out, at)
        elif len(out):
            start = at - at % self._page
            stop = min(max(start + length, at + len(out)), size)
            fill(data := memoryview(bytearray(stop - start)), start)
            self.keep(start, data)
            out[:] = data[at - start :][: len(out)]
        return count
