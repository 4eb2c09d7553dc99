"""Which rows the table has, and in what order: searching, folding and sorting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._display.outline import Node
from ..core._arrays.spec import Array, Spec
from ..core._runtime.text import natural_key, plural
from .leaf_table import Columns, Groups, LeafTable, members
from .messages import Listing
from .path_search import SearchResult

_FIRST_ROWS = 22
"""A tree starts unfolded as far as this many rows allow."""
_MOST_FOUND = 5000
"""Up to this many leaves, what a search finds is unfolded in full."""
_FIXED_SORTS = (None, "name", "shape", "dtype")


class VisibleRow(NamedTuple):
    """One row of the table. A chain of nodes that each have a single child makes one row."""

    id: str
    name: str
    depth: int
    parent: int
    entries: Sequence[int] | Array
    leaf: int | None
    kind: str = ""
    open: bool | None = None
    about: str = ""


def _id(node: Node) -> str:
    return ("=" if node.leaf is not None else "/" if node.kind else ".") + node.path


def _ranks(keys: Sequence[tuple[object, ...] | None]) -> Array:
    order = {key: rank for rank, key in enumerate(sorted({x for x in keys if x is not None}))}
    return np.array([np.nan if key is None else order[key] for key in keys], float)


class VisibleRows:
    """The rows for one state of the table's controls."""

    def __init__(self, table: LeafTable, listing: Listing, found: SearchResult) -> None:
        self.table, self.listing, self.found = table, listing, found
        self._version = table.version
        self.mask = found.mask
        if listing["broken"]:
            broken = table.columns["nan"] + table.columns["inf"] > 0
            self.mask = broken if self.mask is None else self.mask & broken
        self.matched = self.entries(table.outline)
        self._lines: list[tuple[Node, int, int, bool]] = []
        self._order: Array | None = None
        if listing["flat"]:
            self._order = self._list_order()
        elif table.outline.leaf is None:
            self._unfolded = self._first_unfolded() if listing["base"] == "auto" else None
            self._add(table.outline, 0, -1)
        elif len(self.matched):
            self._lines = [(table.outline, 0, -1, False)]

    @property
    def outdated(self) -> bool:
        moves = self.listing["broken"] or self.listing["sort"] not in _FIXED_SORTS
        return bool(moves) and self._version != self.table.version

    def __len__(self) -> int:
        return len(self._lines if self._order is None else self._order)

    def why_empty(self) -> str:
        if self.found.problem or not self.listing["broken"] or not self.table.paths:
            return self.found.problem or "This tree has no leaves."
        among = slice(None) if self.found.mask is None else self.found.mask
        said = "No leaf" if self.found.mask is None else "No leaf that the search finds"
        unknown = [
            f" {plural(n, 'leaf', 'leaves')} {words}."
            for name, words in (("pending", "still to be read"), ("failed", "could not be read"))
            if (n := int(self.table.columns[name][among].sum()))
        ]
        return f"{said} {'is known to have' if unknown else 'has'} NaN or Inf.{''.join(unknown)}"

    def entries(self, node: Node) -> Sequence[int] | Array:
        if self.mask is None:
            return node.leaves
        if node.leaf is not None:
            return node.leaves if self.mask[node.leaf] else ()
        below = members([node.leaves])
        chosen: Array = below[self.mask[below]]
        return chosen

    def _children(self, node: Node) -> Sequence[Node]:
        if self.mask is None:
            return node.children
        return [child for child in node.children if len(self.entries(child))]

    def chain_from(self, node: Node) -> tuple[str, Node, bool]:
        """The name of the row that starts at `node`, its last node, and whether that opens."""
        name = node.name
        while not (self.mask is None and node.surely_forks):
            if len(children := self._children(node)) != 1:
                return name, node, bool(children)
            node = children[0]
            name += node.joint + node.name
        return name, node, True

    def _first_unfolded(self) -> set[str] | None:
        """The ids of the rows that start unfolded, or None for all.

        Whole levels unfold while they fit, and then the first group, as a sample.
        """
        if self.mask is not None and len(self.matched) <= _MOST_FOUND:
            return None
        unfolded: set[str] = set()
        level = self._children(self.table.outline)
        rows = len(level)
        while level and rows <= _FIRST_ROWS:
            groups = [(x, below) for x in level if (below := self._children(self.chain_from(x)[1]))]
            if rows + sum(len(below) for _, below in groups) > _FIRST_ROWS:
                # A list of layers is worth opening at the top even if it runs off the screen.
                groups = [x for x in groups[:1] if rows + len(x[1]) <= _FIRST_ROWS or not unfolded]
            unfolded.update(_id(node) for node, _ in groups)
            level = [child for _, below in groups for child in below]
            rows += len(level)
        return unfolded

    def _add(self, top: Node, depth: int, parent: int) -> None:
        folds, base, unfolded = self.listing["folds"], self.listing["base"], self._unfolded
        for node in self._sorted(self._children(top)):
            shown = False
            if node.leaf is None:
                row_id = _id(node)
                shown = folds.get(
                    row_id, base != "closed" if unfolded is None else row_id in unfolded
                )
            self._lines.append((node, depth, parent, shown))
            if shown:
                self._add(self.chain_from(node)[1], depth + 1, len(self._lines) - 1)

    def _sorted(self, nodes: Sequence[Node]) -> Sequence[Node]:
        if (sort := self.listing["sort"]) is None or len(nodes) < 2:
            return nodes
        groups = [self.entries(node) for node in nodes]
        return [nodes[i] for i in self._argsort(sort, [node.name for node in nodes], groups)]

    def _list_order(self) -> Array:
        order = self.table.natural_order()
        order = order if self.mask is None else order[self.mask[order]]
        if (sort := self.listing["sort"]) is None:
            return order
        names = [self.table.paths[i] for i in order] if sort == "name" else []
        chosen: Array = order[self._argsort(sort, names, order[:, None])]
        return chosen

    def _argsort(self, sort: str, names: list[str], groups: Groups) -> Array:
        """The order of `groups` by a column. Groups without a value come last either way."""
        keys = self.sort_keys(sort, names, groups)
        return np.argsort(-keys if self.listing["descending"] else keys, kind="stable")

    def sort_keys(self, sort: str, names: list[str], groups: Groups) -> Array:
        specs = self.table.specs
        if sort == "name":
            keys = _ranks([(natural_key(name.casefold()), name) for name in names])
        elif sort in ("shape", "dtype"):
            alone = [specs[group[0]] if len(group) == 1 else None for group in groups]
            keys = _ranks([_spec_key(x, sort) if isinstance(x, Spec) else None for x in alone])
        else:
            sums = self.table.rollup(groups)
            sums["range"] = np.fmax(sums["max"], -sums["min"])
            sums["nonfinite"] = sums["nan"] + sums["inf"]
            keys = sums[sort]
            if sort == "change":
                keys = _change_ranks(sums)
        return keys

    def rows(self, start: int, stop: int) -> Iterator[VisibleRow]:
        if self._order is not None:
            for i in self._order[start:stop].tolist():
                path = self.table.paths[i]
                yield VisibleRow(f"={path}", path or "(root)", 0, -1, [i], i)
            return
        for node, depth, parent, shown in self._lines[start:stop]:
            name, last, opens = self.chain_from(node)
            about = last.about or node.about
            below = self.entries(last), last.leaf, last.kind, shown if opens else None
            yield VisibleRow(_id(node), name or "(root)", depth, parent, *below, about)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {_id(line[0]): place for place, line in enumerate(self._lines)}

    def place_of(self, row_id: str | None) -> int | None:
        if row_id is None or self._order is None:
            return None if row_id is None else self._places.get(row_id)
        places = np.flatnonzero(self._order == self.table.find(row_id[1:]))
        return int(places[0]) if len(places) else None


def _change_ranks(sums: Columns) -> Array:
    """Sort keys for the relative change.

    The change is infinite both where a value became NaN and where a leaf left zero. As in `diff`,
    the NaN ranks higher. A leaf that differs but has no figure, such as an added one, counts as 0.
    """
    change = np.where(np.isnan(sums["change"]) & (sums["differing"] > 0), 0, sums["change"])
    broke = sums["broke"] > 0
    among_infinite = np.where(np.isinf(change), np.nan_to_num(sums["delta"]), 0)
    keys = np.stack([among_infinite, change, broke & (sums["nonfinite"] > 0), broke])
    order = np.lexsort(keys)  # the last key counts most
    ranks = np.zeros(len(order))
    ranks[order[1:]] = (keys[:, order[1:]] != keys[:, order[:-1]]).any(0).cumsum()
    return np.where(np.isnan(change), np.nan, ranks)


def _spec_key(spec: Spec, sort: str) -> tuple[object, ...]:
    return (len(spec.shown_shape), spec.shown_shape) if sort == "shape" else (spec.shown_dtype,)
