"""The table that compares two trees, with a row for each path of either."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

from .._display.outline import Node, outline
from ..core._analysis.diff import diff, value_key
from ..core._analysis.find_renames import find_renames
from ..core._analysis.stats import leaf_stats
from ..core._arrays.dispatch import is_abstract
from ..core._arrays.dtypes import is_numeric
from ..core._arrays.lazy import has_values
from ..core._runtime.text import format_number, listing, plural, quoted_path, shorten
from ..core._state.align import align
from ..core._state.flat import Flat
from ..core._state.selector import SelectorError
from ..core._tree.branch import Branch, BranchSource
from ..core._tree.keys import DictKey
from ..storage._errors import CheckpointError
from .heatmap import values_text
from .leaf_table import LeafTable
from .messages import Side
from .subjects import Subject
from .weak_leaves import NonArray, WeakLeaves, describe
from .wire import RefusalError

_STATUSES = ("changed", "reshaped", "recast", "renamed", "added", "removed", "same")
_SIDES: tuple[Side, Side] = ("before", "after")
Pair = tuple[int | None, int | None]
"""The index of a leaf in the earlier tree and in the later one. None where a tree lacks it."""


class DiffTable(LeafTable):
    """An entry for each path of either tree. Shapes and statistics are the later tree's.

    Attributes:
        shifts: For each single value that has changed, what it was and what it is.
    """

    def __init__(self, before: WeakLeaves, after: WeakLeaves) -> None:
        self.before, self.leaves = before, after
        self.outline, self._pairs, paths = _joint_outline(before, after)
        shown = [self.sides(entry)[-1] for entry in range(len(self._pairs))]
        firsts: dict[tuple[str, int], int] = {}
        self._set_up(
            paths,
            [leaves.specs[i] for _, leaves, i in shown],
            [firsts.setdefault((side, x.ties[i]), n) for n, (side, x, i) in enumerate(shown)],
        )
        self.statuses: dict[int, str] = {}
        self.details: dict[int, str] = {}
        self.shifts: dict[int, str] = {}
        self._unpaired = [n for n, pair in enumerate(self._pairs) if None in pair]
        for n in self._unpaired:
            self._mark(n, "added" if self._pairs[n][0] is None else "removed")
            self.columns["gone"][n] = self._pairs[n][1] is None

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
        if self._unpaired and not self.columns["pending"].any():
            unpaired, self._unpaired = [n for n in self._unpaired if n not in self.errors], []
            self._guarded(self._find_renames, unpaired)

    def _measure(self, entries: list[int]) -> None:
        olds, news = self._values(entries, 0), self._values(entries, 1)
        self._take_stats(entries, [news.get(n, olds.get(n)) for n in entries])
        both = [n for n in entries if n in olds and n in news]
        recorded = {n for n in both if not (has_values(olds[n]) and has_values(news[n]))}
        for n in recorded:
            self._compare_statistics(n, olds[n])
        both = [n for n in both if n not in recorded]
        found = diff([olds[n] for n in both], [news[n] for n in both])
        for place, n in enumerate(both):
            kinds = ("reshaped", "recast", "changed")
            self._mark(n, next((x for x in kinds if str(place) in getattr(found, x)), "same"))
            if self.statuses[n] != "same":
                was, now = found._before[str(place)], found._after[str(place)]
                self.details[n] = f"{was} → {now}" if was != now else ""
                if None not in (values := (_scalar_text(olds[n]), _scalar_text(news[n]))):
                    self.shifts[n] = "{} → {}".format(*values)
            schemes = [x.schemes.get(x.paths[i]) for _, x, i in self.sides(n)]
            if self.statuses[n] != "same" and (scheme := schemes[1] or schemes[0]):
                codes = f"codes of {scheme}, and no weights: compare with pt.dequantize of it"
                self.details[n] = "; ".join(filter(None, [self.details[n], codes]))
            elif change := found.changed.get(str(place)):
                figures = {
                    "change": change.rel_l2,
                    "delta": change.max_abs,
                    "cosine": change.cosine,
                    "broke": change.nonfinite,
                }
                for name, value in figures.items():
                    self.columns[name][n] = value
                if change.differing and (leaf := self.stats[n]) and leaf.size > 1:
                    share = f"{change.differing:,} of {leaf.size:,} values differ"
                    self.details[n] = "; ".join(filter(None, [self.details[n], share]))

    def _compare_statistics(self, entry: int, old: object) -> None:
        before, after = leaf_stats(old), self.stats[entry]
        self._mark(entry, "same" if before == after else "changed")
        norms = " → ".join(format_number(x.l2) for x in (before, after) if x)
        self.details[entry] = f"norm {norms}; a record has no values to compare"

    def _find_renames(self, entries: list[int]) -> None:
        removed, added = (
            {
                self.paths[n]: leaf
                for n, leaf in self._values(entries, side).items()
                if has_values(leaf)
            }
            for side in (0, 1)
        )
        at = {self.paths[n]: n for n in entries}
        for old, new in find_renames(removed, added, value_key, None).items():
            for path, detail in (
                (old, f"now {quoted_path(new)}"),
                (new, f"was {quoted_path(old)}"),
            ):
                self._mark(at[path], "renamed")
                self.details[at[path]] = detail


def _scalar_text(leaf: object) -> str | None:
    """The text of a number or other plain value. None for an array of several."""
    if isinstance(spec := describe(leaf), NonArray):
        return shorten(" ".join(spec.text.split("\n")), 60)
    return None if spec.shape or is_abstract(leaf) or not is_numeric(spec) else values_text(leaf)


class _JointOutline(NamedTuple):
    """One outline for both trees, with the pair and the path of each of its leaves.

    A path is spelled as in the later tree, if that tree has the leaf.
    """

    outline: Node
    pairs: list[Pair]
    paths: list[str]


def _joint_outline(before: WeakLeaves, after: WeakLeaves) -> _JointOutline:
    if before.paths == after.paths:
        return _JointOutline(after.outline, [(i, i) for i in range(len(after.paths))], after.paths)
    first, second, borrowed = align(before.side, after.side)
    tied = set(borrowed)
    forth: dict[int, int] = {}
    back: dict[int, int] = {}
    for path in first.keys() & second.keys():
        i, j = before.index[first[path]], after.index[second[path]]
        if path not in tied or first[path] == path:
            forth[i] = j
        if path not in tied or second[path] == path:
            back[j] = i
    # A leaf with two spellings gets one row, in the tree whose spelling `diff` reports.
    moved = [
        path
        for path in second
        if path in first and path not in tied and first[path] != second[path]
    ]
    left = _without(before.skeleton, {before.index[first[p]] for p in moved if first[p] != p})
    right = _without(after.skeleton, {after.index[second[p]] for p in moved if second[p] != p})
    rows: list[Pair]
    if left is None:
        root, rows = after.outline, [(None, j) for j in range(len(after.paths))]
    elif right is None:
        root, rows = before.outline, [(i, None) for i in range(len(before.paths))]
    else:
        union = Flat(_Union(left, right))
        root, rows = outline(union), union.leaves

    def completed(i: int | None, j: int | None) -> tuple[Pair, str]:
        if j is not None:
            return (back.get(j), j), after.paths[j]
        assert i is not None
        j, path = forth.get(i), before.paths[i]
        return (i, j), path if j is None or path in tied else after.paths[j]

    found = [completed(*row) for row in rows]
    return _JointOutline(root, [pair for pair, _ in found], [path for _, path in found])


def _without(node: Branch | int, dropped: Container[int]) -> Branch | int | None:
    """A skeleton less these leaves, and less the branches that held only them."""
    if not isinstance(node, Branch):
        return None if node in dropped else node
    children = [_without(child, dropped) for child in node.children]
    kept = [n for n, child in enumerate(children) if child is not None]
    if children and not kept:
        return None
    return Branch(node.kind, node.aux, [node.keys[n] for n in kept], [children[n] for n in kept])


class _Union(BranchSource):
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


def notice_of_empty_nodes(before: Subject, after: Subject) -> str | None:
    """A sentence that names any empty nodes, such as `None`, that differ. They have no rows."""
    old, new = before.leaves.empty, after.leaves.empty
    paths = [
        path
        for path in old | new
        if old.get(path) != new.get(path)
        and path not in before.leaves.index
        and path not in after.leaves.index
    ]
    if paths and (paths := _differing_empty_nodes(before, after, paths)):
        count = plural(len(paths), "empty node differs", "empty nodes differ")
        return f"{count}, with no row here: {listing(paths, 5)}."
    return None


def _differing_empty_nodes(before: Subject, after: Subject, paths: list[str]) -> list[str]:
    """The `paths` that really differ.

    `diff` knows which formats drop empty nodes, and which nodes were only filled.
    """
    exactly = re.compile(rf"\A(?:{'|'.join(map(re.escape, paths))})\Z")
    try:
        found = diff(before.tree(), after.tree(), exactly)
    except SelectorError:
        return []
    except (CheckpointError, LookupError, RefusalError):  # a tree is gone
        return paths
    return [*found.changed, *found.renamed, *found.renamed.values(), *found.added, *found.removed]
