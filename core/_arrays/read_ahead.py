"""Streaming many arrays one after another, with small neighbours read in one call."""

from __future__ import annotations

from collections.abc import Iterable

from .dispatch import blocks_of, small_values
from .lazy import is_lazy
from .spec import Array

_BATCH = 512


class ReadAhead:
    """Gives each leaf's values once, and is quickest in the order of `leaves`.

    A leaf that has been taken is removed from `leaves`, so that a spilled one gives its room back.
    """

    def __init__(self, leaves: dict[str, object]) -> None:
        self._leaves, self._ready = leaves, dict[str, Array | None]()
        self._small = [name for name, x in leaves.items() if is_lazy(x) and x._family is not None]
        self._places = {name: n for n, name in enumerate(self._small)}

    def blocks(self, name: str) -> Iterable[Array]:
        """The leaf's values in C order, a few MiB at a time."""
        if name not in self._ready and (at := self._places.get(name)) is not None:
            names = [x for x in self._small[at : at + _BATCH] if x in self._leaves]
            found = small_values([self._leaves[x] for x in names])
            self._ready = {x: y and y[1] for x, y in zip(names, found, strict=True)}
        leaf, values = self._leaves.pop(name), self._ready.get(name)
        return blocks_of(leaf) if values is None else [values]
