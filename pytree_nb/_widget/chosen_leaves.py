"""The leaves that an action is for, as a `where=` that is short and takes exactly those."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._display.outline import Node
from .._explorer.leaf_table import members
from .._explorer.python_text import literal
from .._explorer.weak_leaves import WeakLeaves
from ..core._arrays.spec import Array
from ..core._state.exact_selectors import takes_exactly
from ..core._state.selector import Where

_MOST_SELECTORS = 24


class ChosenLeaves(NamedTuple):
    """The leaves that an action is for.

    Attributes:
        where: A selector that takes exactly these.
        code: The Python for `where`. None if it takes everything.
        words: A few words for them, such as "3 selected leaves".
    """

    indices: list[int]
    where: Where
    code: str | None
    words: str

    @property
    def option(self) -> str:
        return "" if self.code is None else f", where={self.code}"


def _cover(node: Node, mask: Array) -> Iterator[str]:
    """The paths of the fewest nodes that hold the chosen leaves and no others."""
    for child in node.children:
        below = mask[members([child.leaves])]
        if below.any():
            yield from [child.path] if below.all() else _cover(child, mask)


def choose(
    leaves: WeakLeaves, paths: list[str] | None, searched: list[str], words: str
) -> ChosenLeaves:
    """The leaves at `paths`, or all. The selectors `searched` are tried first for them."""
    everything = list(range(len(leaves.paths)))
    index = leaves.index
    indices = everything if paths is None else sorted({index[p] for p in paths if p in index})
    noun = "leaf" if len(indices) == 1 else "leaves"
    if len(indices) == len(everything):
        return ChosenLeaves(indices, None, None, f"all {len(indices):,} {noun}")
    words = f"{len(indices):,} {words} {noun}"
    chosen = {leaves.paths[i] for i in indices}
    mask = np.zeros(len(everything), bool)
    mask[indices] = True
    cover = (path for path, _ in zip(_cover(leaves.outline, mask), range(99), strict=False))
    for selectors in (searched, cover):
        short = list(selectors)
        if 0 < len(short) <= _MOST_SELECTORS and takes_exactly(short, leaves.paths, chosen):
            listed = ", ".join(map(literal, short))
            return ChosenLeaves(indices, short, listed if len(short) == 1 else f"[{listed}]", words)
    # A path is also a selector for its dotted extensions, and may hold a `*` or start with `!`.
    listed = ", ".join(literal(leaves.paths[i]) for i in indices)
    code = f"lambda path, _: path in {{{listed}}}"
    return ChosenLeaves(indices, lambda path, _: path in chosen, code, words)
