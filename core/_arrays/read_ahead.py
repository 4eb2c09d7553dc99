"""Reading many arrays one after another, with small neighbours read in one call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from .dispatch import blocks_of, reader, small_values
from .grid import Box, part_in
from .lazy import Reader, is_lazy
from .spec import Array

_BATCH = 256


def readers_of(leaves: Sequence[object]) -> list[Reader]:
    """A reader for each leaf. If all are small, a read brings its neighbours' values too."""
    if len(leaves) < 2 or not all(map(_has_family, leaves)):
        return [*map(reader, leaves)]
    batch = functools.lru_cache(1)(lambda n: small_values(leaves[n * _BATCH : (n + 1) * _BATCH]))

    def read(place: int, box: Box) -> Array:
        found = batch(place // _BATCH)[place % _BATCH]
        return reader(leaves[place])(box) if found is None else part_in(found[1], box)

    return [functools.partial(read, place) for place in range(len(leaves))]


def _has_family(leaf: object) -> bool:
    return is_lazy(leaf) and leaf._family is not None


class ReadAhead:
    """Gives each leaf's values once, and is quickest in the order of `leaves`.

    A leaf that has been taken is removed from `leaves`, so that a spilled one gives its room back.
    """

    def __init__(self, leaves: dict[str, object]) -> None:
        self._leaves, self._ready = leaves, dict[str, Array | None]()
        self._small = [name for name, x in leaves.items() if _has_family(x)]
        self._places = {name: n for n, name in enumerate(self._small)}

    def blocks(self, name: str) -> Iterable[Array]:
        """The leaf's values in C order, a few MiB at a time."""
        if name not in self._ready and (at := self._places.get(name)) is not None:
            names = [x for x in self._small[at : at + _BATCH] if x in self._leaves]
            found = small_values([self._leaves[x] for x in names])
            self._ready = {x: y and y[1] for x, y in zip(names, found, strict=True)}
        leaf, values = self._leaves.pop(name), self._ready.get(name)
        return blocks_of(leaf) if values is None else [values]
