"""Choosing the rows: repeated layers become one, and the rest is cut to a screenful or so."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..core._analysis.oddities import find_outliers
from .leaf_facts import Fact
from .outline import DIGITS, Node, notable_kind

MOST_ROWS = 80
_FEWEST_SHOWN = 4
"""A node that cannot have this many rows for its children stays closed."""


@dataclass(slots=True, eq=False)
class RowGroup:
    """The nodes that share one row: a single node, or several of the same structure.

    Attributes:
        repeats: The number of siblings that its label stands for.
        left_out: Whether this is the "… more" row, for the siblings that did not fit.
        about: The parameters whose optimizer state it holds.
        opened: The cached groups one level down, shown or not.
        below: The rows that are shown one level down.
    """

    label: str
    nodes: list[Node]
    level: int
    kind: str = ""
    repeats: int = 1
    left_out: bool = False
    about: list[str] = field(default_factory=list)
    opened: list[RowGroup] | None = None
    below: list[RowGroup] = field(default_factory=list)

    def leaves(self) -> Iterator[int]:
        return itertools.chain.from_iterable(node.leaves for node in self.nodes)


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
        self._signatures: dict[Node, int] = {}
        # Two or three of a kind, such as ln_1 and ln_2, are folded only to make room.
        for fewest in (4, 2):
            self._fewest_folded, self.cut = fewest, False
            self.top = RowGroup("", [root], 0, root.kind)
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
        nodes = [node for child in others for node in child.nodes]
        rest = RowGroup(f"… {len(others):,} more", nodes, others[0].level, left_out=True)
        return [child for child in children if child in kept] + [rest]

    def _chained(self, group: RowGroup) -> RowGroup:
        """The group joined with its chain of only children, as in `wte.weight` and `h.0-11`."""
        while len(children := self._children(group)) == 1:
            (child,) = children
            if group.repeats > 1 and child.repeats > 1:
                break
            child.label = group.label + child.nodes[0].joint + child.label
            child.kind, child.repeats = child.kind or group.kind, child.repeats * group.repeats
            child.about = child.about or group.about
            group = child
        return group

    def _children(self, group: RowGroup) -> list[RowGroup]:
        if group.opened is None:
            group.opened = [] if group.level == self._depth else self._open(group)
        return group.opened

    def _open(self, group: RowGroup) -> list[RowGroup]:
        siblings = group.nodes[0].children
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
        children = []
        for run in sorted(runs):
            first = siblings[run[0]]
            label = _range_label([siblings[place].name for place in run])
            nodes = [node.children[place] for node in group.nodes for place in run]
            children.append(
                RowGroup(label, nodes, group.level + 1, notable_kind(first.kind), len(run))
            )
            children[-1].about = [node.about for node in nodes] if first.about else []
        return children

    def _signature(self, node: Node) -> int:
        """A number that is equal for nodes that may share a row. An odd layer shares none."""
        if node.leaf is not None:
            fact = self._facts[node.leaf]
            is_zero = fact.size > 1 and fact.figures is not None and fact.figures.zeros == fact.size
            odd = node.leaf if node.leaf in self._odd else "zero" if is_zero else None
            flags = node.leaf in self._nonfinite, odd, fact.tied_to is None, fact.absent
            return self._codes.setdefault((fact.dtype, fact.shape, flags), len(self._codes))
        if node not in self._signatures:
            parts = node.kind, *[(x.name, self._signature(x)) for x in node.children]
            self._signatures[node] = self._codes.setdefault(parts, len(self._codes))
        return self._signatures[node]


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
