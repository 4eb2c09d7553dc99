"""Telling versions of a file apart by its bytes, where its server gives no ETag and no date."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO

import xxhash

_BLOCK = 1 << 20


@dataclass
class ContentsSeen:
    """The start of a file, as far as readers may have seen it."""

    length: int = 0
    digest: int = xxhash.xxh3_128_intdigest(b"")

    def extend(self, copy: IO[bytes], length: int) -> bool:
        """Take note of a new copy of the first `length` bytes. False if it starts otherwise."""
        if length < self.length or _digest(copy, self.length) != self.digest:
            return False
        if length > self.length:
            self.length, self.digest = length, _digest(copy, length)
        return True


def _digest(file: IO[bytes], length: int) -> int:
    state = xxhash.xxh3_128()
    file.seek(0)
    for start in range(0, length, _BLOCK):
        state.update(file.read(min(_BLOCK, length - start)))
    return state.intdigest()
