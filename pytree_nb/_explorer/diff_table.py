"""The entries of two trees side by side."""

from __future__ import annotations

from collections import Counter
from typing import Any

from .._display.outline import outline
from ..core._analysis.diff import _value_key, diff
from ..core._analysis.find_renames import find_renames
from ..core._runtime.text import describe
from ..core._state.flat import Flat
from ..core._tree.branch import Branch, Opened
from ..core._tree.keys import DictKey
from ..core._tree.path_text import unquoted
from .leaf_table import LeafTable
from .messages import Side
from .weak_leaves import WeakLeaves

_STATUSES = ("changed", "reshaped", "recast", "renamed", "added", "removed", "same")
_SIDES: tuple[Side, Side] = ("before", "after")


class _Union(Opened):
    """The nodes of both trees. Each leaf is a pair of indices, None where a tree lacks it."""

    def __init__(self, before: Branch | int, after: Branch | int) -> None:
        roots = _merged(before, after)
        if len(roots) == 1:
            self._top = roots[0]
        else:  # one is a bare leaf, which joins the other's children
            branch, leaf = roots if type(roots[0]) is Branch else roots[::-1]
            keys = [*branch.keys, DictKey("(root)")]
            self._top = Branch(branch.kind, branch.aux, keys, [*branch.children, leaf])

    def _root(self) -> object:
        return self._top


def _merged(a: Branch | int | None, b: Branch | int | None) -> list[Any]:
    """One node for both, or two where a leaf has become a branch."""
    if a is not None and b is not None and (type(a) is Branch) != (type(b) is Branch):
        return [*_merged(a, None), *_merged(None, b)]
    model = a if b is None else b
    if type(model) is not Branch:
        return [(a, b)]
    slots: dict[str, list[Any]] = {}
    for side, branch in ((2, b), (1, a)):
        if type(branch) is Branch:
            for key, (text, child) in zip(branch.keys, branch.named(), strict=True):
                slots.setdefault(text, [key, None, None])[side] = child
    pairs = [(key, child) for key, x, y in slots.values() for child in _merged(x, y)]
    return [Branch(model.kind, model.aux, [key for key, _ in pairs], [x for _, x in pairs])]


def _respelled(loose: WeakLeaves, exact: WeakLeaves) -> list[int | None] | None:
    """For each leaf of `exact`, its index in another tool's file, if that file has no others."""
    if not loose.approximate:
        return None
    index = {unquoted(path): i for i, path in enumerate(loose.paths)}
    found = [index.pop(unquoted(path), None) for path in exact.paths]
    return found if len(found) - found.count(None) == len(loose.paths) else None


class DiffTable(LeafTable):
    """An entry for each path of either tree. Shapes and statistics are the later tree's."""

    def __init__(self, before: WeakLeaves, after: WeakLeaves) -> None:
        self.before, self.leaves = before, after
        self._pairs: list[tuple[int | None, int | None]]
        if before.paths == after.paths:
            self.outline, self._pairs = after.outline, [(i, i) for i in range(len(after.paths))]
        elif (found := _respelled(before, after)) is not None:
            self.outline, self._pairs = after.outline, [(n, i) for i, n in enumerate(found)]
        elif (found := _respelled(after, before)) is not None:
            self.outline, self._pairs = before.outline, list(enumerate(found))
        else:
            union = Flat(_Union(before.skeleton, after.skeleton))
            self.outline, self._pairs = outline(union), union.leaves
        shown = [self.sides(entry)[-1] for entry in range(len(self._pairs))]
        firsts: dict[tuple[str, int], int] = {}
        self._begin(
            [leaves.paths[i] for _, leaves, i in shown],
            [leaves.specs[i] for _, leaves, i in shown],
            [firsts.setdefault((side, x.ties[i]), n) for n, (side, x, i) in enumerate(shown)],
        )
        self.statuses: dict[int, str] = {}
        self.details: dict[int, str] = {}
        self._lone = [n for n, pair in enumerate(self._pairs) if None in pair]
        for n in self._lone:
            self._mark(n, "added" if self._pairs[n][0] is None else "removed")

    def sides(self, entry: int) -> list[tuple[Side, WeakLeaves, int]]:
        both = zip(_SIDES, (self.before, self.leaves), self._pairs[entry], strict=True)
        return [(label, leaves, i) for label, leaves, i in both if i is not None]

    def tally(self) -> list[tuple[str, int]]:
        counts = Counter(self.statuses.values())
        counts["renamed"] //= 2  # each has a row at its old path and one at its new
        return [(status, counts[status]) for status in _STATUSES if counts[status]]

    def _mark(self, entry: int, status: str) -> None:
        self.statuses[entry] = status
        self.columns["differing"][entry] = status != "same"

    def _values(self, entries: list[int], side: int) -> dict[int, object]:
        present = {n: i for n in entries if (i := self._pairs[n][side]) is not None}
        leaves = self.leaves if side else self.before
        return dict(zip(present, leaves.get(present.values()), strict=True))

    def measure(self, entries: list[int]) -> None:
        super().measure(entries)
        if self._lone and not self.columns["pending"].any():
            lone, self._lone = [n for n in self._lone if n not in self.errors], []
            self._guarded(self._find_renames, lone)

    def _measure(self, entries: list[int]) -> None:
        olds, news = self._values(entries, 0), self._values(entries, 1)
        self._take_stats(entries, [news.get(n, olds.get(n)) for n in entries])
        both = [n for n in entries if n in olds and n in news]
        found = diff([olds[n] for n in both], [news[n] for n in both])
        for place, n in enumerate(both):
            kinds = ("reshaped", "recast", "changed")
            self._mark(n, next((x for x in kinds if str(place) in getattr(found, x)), "same"))
            if self.statuses[n] != "same":
                was, now = found._before[str(place)], found._after[str(place)]
                self.details[n] = f"{was} → {now}" if was != now else ""
            if change := found.changed.get(str(place)):
                figures = {
                    "change": change.rel_l2,
                    "delta": change.max_abs,
                    "cosine": change.cosine,
                }
                for name, value in figures.items():
                    self.columns[name][n] = value
                if change.differing and (leaf := self.stats[n]) and leaf.size > 1:
                    share = f"{change.differing:,} of {leaf.size:,} values differ"
                    self.details[n] = "; ".join(filter(None, [self.details[n], share]))

    def _find_renames(self, entries: list[int]) -> None:
        removed, added = (
            {self.paths[n]: leaf for n, leaf in self._values(entries, side).items()}
            for side in (0, 1)
        )
        at = {self.paths[n]: n for n in entries}
        for old, new in find_renames(removed, added, _value_key, None).items():
            for path, detail in ((old, f"now {describe(new)}"), (new, f"was {describe(old)}")):
                self._mark(at[path], "renamed")
                self.details[at[path]] = detail
