"""Strings of variable length. They are read when a file is opened, and become nested lists."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ....core._arrays.grid import Shape
from ..._limits import MAX_ARRAYS, MAX_BYTES

_MAX_STRINGS = 100_000  # in one entry. Each becomes a leaf, so they add a second to opening.


class Unsupported(Exception):
    """One entry is not read, and gets a placeholder with this reason."""


class StringBudget:
    """What is left of the limits on one file's strings. Only the entry that passes one is lost."""

    def __init__(self) -> None:
        self._strings, self.bytes = MAX_ARRAYS, MAX_BYTES

    def take_strings(self, shape: Shape) -> None:
        count = math.prod(max(n, 1) for n in shape)  # empty lists take room too
        if count > _MAX_STRINGS:
            raise Unsupported(f"it has more than the limit of {_MAX_STRINGS:,} strings")
        if count > self._strings:
            raise Unsupported(f"it takes its file past the limit of {MAX_ARRAYS:,} strings")
        self._strings -= count

    def require_bytes(self, count: int) -> None:
        if count > self.bytes:
            raise Unsupported(f"it takes its file past the limit of {MAX_BYTES >> 20} MiB of text")

    def take_bytes(self, count: int) -> None:
        self.require_bytes(count)
        self.bytes -= count


def nested(values: Sequence[str | bytes], shape: Shape) -> object:
    """Lists within lists, or the one value of an array with no axes."""
    return np.fromiter(values, object, len(values)).reshape(shape).tolist()
