"""The leaves that an action is for, as a `where=` that is short and takes exactly those."""

from __future__ import annotations

from typing import NamedTuple

from .._explorer.python_text import literal
from .._explorer.weak_leaves import WeakLeaves
from ..core._runtime.text import listing
from ..core._state.exact_selectors import MOST_PARTS, including, takes_exactly
from ..core._state.selector import Where
from .messages import RetryOptions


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

    def unless_retried(self, options: RetryOptions) -> ChosenLeaves:
        """These leaves, or those of a retry's `where`. `indices` stay the same."""
        if "where" not in options:
            return self
        if (where := options["where"]) is None:
            return ChosenLeaves(self.indices, None, None, "all leaves")
        return ChosenLeaves(self.indices, where, literal(where), f"the leaves {listing(where)}")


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
    fits = 0 < len(searched) <= MOST_PARTS and takes_exactly(searched, leaves.paths, chosen)
    if short := searched if fits else including(leaves.paths, chosen):
        listed = ", ".join(map(literal, short))
        return ChosenLeaves(indices, short, listed if len(short) == 1 else f"[{listed}]", words)
    listed = ", ".join(literal(leaves.paths[i]) for i in indices)
    code = f"lambda path, _: path in {{{listed}}}"
    return ChosenLeaves(indices, lambda path, _: path in chosen, code, words)
