"""Reading many short spans of one file, with one call for those that lie close together."""

from __future__ import annotations

from collections.abc import Sequence

from .protocol import Blob

MAX_GAP = 8 << 10
"""Bytes that are quicker to read past than to skip with another call."""
_MAX_RUN = 1 << 20


def read_bytes(blob: Blob, offset: int, length: int) -> bytearray:
    """Up to `length` bytes: fewer only at the end of the file."""
    data = bytearray(max(0, min(length, blob.size - offset)))
    del data[blob.read_into(data, offset) if data else 0 :]
    return data


def read_spans(blob: Blob, starts: Sequence[int], sizes: Sequence[int]) -> list[memoryview | None]:
    """The bytes of each span, or None for one that is empty or does not lie within the file."""
    found: list[memoryview | None] = [None] * len(starts)
    run: list[int] = []
    first = end = 0

    def read_run() -> None:
        data = memoryview(read_bytes(blob, first, end - first))
        length = len(data)
        for n in run:
            if (low := starts[n] - first) < (high := low + sizes[n]) <= length:
                found[n] = data[low:high]

    for n in sorted(range(len(starts)), key=starts.__getitem__):
        if (start := starts[n]) > end + MAX_GAP or end > first + _MAX_RUN:
            read_run()
            run, first, end = [], start, start
        run.append(n)
        if start + sizes[n] > end:
            end = start + sizes[n]
    read_run()
    return found
