"""Choosing the rows: repeated layers become one, and the rest is cut to a screenful or so."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..core._analysis.oddities import find_outliers
from ..core._arrays.spec import Array
from .leaf_facts import Fact
from .outline import DIGITS, Node, notable_kind

MOST_ROWS = 80
_FEWEST_SHOWN = 4
"""A node that cannot have this many rows for its children stays closed."""


@dataclass(slots=True, eq=False)
class RowGroup:
    """The nodes that share one row: a single node, or several of the same structure.

    Attributes:
        first: The first of those nodes. The others are known only by their leaves.
        copies: For each node, its leaves in order.
        repeats: The number of siblings that its label stands for.
        left_out: Whether this is the "… more" row, for the siblings that did not fit.
        about: The first parameter whose optimizer state it holds, and whether there are more.
        opened: The cached groups one level down, shown or not.
        below: The rows that are shown one level down.
    """

    label: str
    first: Node
    copies: Array
    level: int
    kind: str = ""
    repeats: int = 1
    left_out: bool = False
    about: tuple[str, bool] | None = None
    opened: list[RowGroup] | None = None
    below: list[RowGroup] = field(default_factory=list)

    @staticmethod
    def of(root: Node) -> RowGroup:
        return RowGroup("", root, np.array([root.leaves], int), 0, root.kind)

    def leaves(self) -> list[int]:
        found: list[int] = self.copies.ravel().tolist()
        return found


class Folding:
    """The rows for an outline.

    Attributes:
        top: The root's group; the rows are below it.
        cut: Whether anything is closed or left out for lack of room.
    """

    def __init__(self, root: Node, facts: Mapping[int, Fact], depth: int | None) -> None:
        self._facts, self._depth = facts, depth
        self._nonfinite = {i for i, fact in facts.items() if fact.nonfinite != (0, 0)}
        measured = {x.path: (x.shape, x.figures) for x in facts.values() if x.figures and x.shape}
        odd = find_outliers(measured)
        self._odd = {i for i, fact in facts.items() if fact.path in odd}
        self._codes: dict[object, int] = {}
        self._leaf_codes = {i: self._leaf_code(i, fact) for i, fact in facts.items()}
        self._signatures: dict[Node, int] = {}
        # Two or three of a kind, such as ln_1 and ln_2, are folded only to make room.
        for fewest in (4, 2):
            self._fewest_folded, self.cut = fewest, False
            self.top = RowGroup.of(root)
            self._fill()
            if not self.cut:
                break

    def _fill(self) -> None:
        """Open the tree a level at a time. Narrow nodes go first; wide ones share the rest."""
        room, level = MOST_ROWS, [self.top]
        while level:
            waiting = [(group, self._children(group)) for group in level]
            waiting = sorted((x for x in waiting if x[1]), key=lambda x: len(x[1]))
            needed = sum(len(children) for _, children in waiting)
            level = []
            for done, (group, children) in enumerate(waiting):
                share = room if needed <= room else room // (len(waiting) - done)
                if len(children) > share and self._needs_attention(group):
                    share = max(share, min(room, _FEWEST_SHOWN))
                needed -= len(children)
                if len(children) > share:
                    self.cut = True
                    children = self._truncated(children, share) if share >= _FEWEST_SHOWN else []
                group.below = [x if x.left_out else self._chained(x) for x in children]
                room -= len(children)
                level += [child for child in group.below if not child.left_out]

    def _needs_attention(self, group: RowGroup) -> bool:
        """Whether the group has a leaf with NaN or Inf, or one that stands out."""
        return any(x and not x.isdisjoint(group.leaves()) for x in (self._nonfinite, self._odd))

    def _truncated(self, children: list[RowGroup], rows: int) -> list[RowGroup]:
        """The children that fit, preferring those that need attention, and a row for the rest."""
        ranked = sorted(children, key=lambda child: not self._needs_attention(child))
        kept, others = set(ranked[: rows - 1]), ranked[rows - 1 :]
        leaves = np.concatenate([child.copies for child in others], axis=None)
        label, first = f"… {len(others):,} more", others[0]
        rest = RowGroup(label, first.first, leaves[None], first.level, left_out=True)
        return [child for child in children if child in kept] + [rest]

    def _chained(self, group: RowGroup) -> RowGroup:
        """The group joined with its chain of only children, as in `wte.weight` and `h.0-11`."""
        while len(children := self._children(group)) == 1:
            (child,) = children
            if group.repeats > 1 and child.repeats > 1:
                break
            child.label = group.label + child.first.joint + child.label
            child.kind, child.repeats = child.kind or group.kind, child.repeats * group.repeats
            child.about = child.about or group.about
            group = child
        return group

    def _children(self, group: RowGroup) -> list[RowGroup]:
        if group.opened is None:
            group.opened = [] if group.level == self._depth else self._open(group)
        return group.opened

    def _open(self, group: RowGroup) -> list[RowGroup]:
        siblings = group.first.children
        families: dict[str, list[int]] = {}
        for place, node in enumerate(siblings):
            families.setdefault(DIGITS.sub("0", node.name), []).append(place)
        runs: list[list[int]] = []
        for places in families.values():
            alike: dict[int, list[int]] = {}
            for place in places:
                code = (
                    self._signature(siblings[place])
                    if len(places) >= self._fewest_folded
                    else place
                )
                alike.setdefault(code, []).append(place)
            for run in alike.values():
                runs += [run] if len(run) >= self._fewest_folded else [[place] for place in run]
        return [_child(group, [siblings[place] for place in run]) for run in sorted(runs)]

    def _leaf_code(self, leaf: int, fact: Fact) -> int:
        """A number that is equal for leaves that may share a row. An odd leaf shares none."""
        is_zero = fact.figures is not None and 1 < fact.size == fact.figures.zeros
        odd = leaf if leaf in self._odd else "zero" if is_zero else None
        key = (
            fact.dtype,
            fact.shape,
            leaf in self._nonfinite,
            odd,
            fact.tied_to is None,
            fact.absent,
        )
        return self._codes.setdefault(key, len(self._codes))

    def _signature(self, node: Node) -> int:
        """The same for a node."""
        if node not in self._signatures:
            key = node.kind, node.form, *map(self._leaf_codes.__getitem__, node.leaves)
            self._signatures[node] = self._codes.setdefault(key, len(self._codes))
        return self._signatures[node]


def _child(group: RowGroup, run: list[Node]) -> RowGroup:
    """The row for some alike children of a group's first node, and their twins in its others."""
    first = run[0]
    places = np.searchsorted(group.copies[0], np.array([node.leaves for node in run], int))
    copies = group.copies[:, places].reshape(len(group.copies) * len(run), len(first.leaves))
    label, kind = _range_label([node.name for node in run]), notable_kind(first.kind)
    about = (first.about, len(copies) > 1) if first.about else None
    return RowGroup(label, first, copies, group.level + 1, kind, len(run), about=about)


def _range_label(names: Sequence[str]) -> str:
    """A label such as `layer_0-6,8-11`."""
    if len(names) == 1:
        return names[0]
    columns = list(zip(*map(DIGITS.findall, names), strict=True))
    varying = [n for n, column in enumerate(columns) if len(set(column)) > 1]
    if len(varying) != 1:
        return f"{names[0]} … {names[-1]}"
    numbers = columns[varying[0]]
    pieces = []
    for _, run in itertools.groupby(enumerate(numbers), lambda x: int(x[1]) - x[0]):
        first, *others = (number for _, number in run)
        pieces.append(f"{first}–{others[-1]}" if others else first)
    if len(pieces) > 4:
        pieces[2:-1] = ["…"]
    start, end = list(DIGITS.finditer(names[0]))[varying[0]].span()
    return f"{names[0][:start]}{','.join(pieces)}{names[0][end:]}"
