"""Choosing the rows: repeated layers become one, and the rest is cut to a screenful or so."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..core._analysis.oddities import find_outliers
from .leaf_facts import Fact
from .outline import DIGITS, Node

MOST_ROWS = 80
_FEWEST_SHOWN = 4
"""A node that cannot have this many rows for its children stays closed."""
_PLAIN_KINDS = ("", "dict", "OrderedDict", "list", "tuple")


@dataclass(slots=True, eq=False)
class Group:
    """One row: a node, or nodes of the same structure that stand for each other.

    Attributes:
        repeats: The number of siblings that its label stands for.
        left_out: Whether it stands for siblings of any structure that there was no room for.
        about: The parameters whose optimizer state it holds.
        opened: All the groups one level down, once known.
        below: The rows that are shown one level down.
    """

    label: str
    nodes: list[Node]
    level: int
    kind: str = ""
    repeats: int = 1
    left_out: bool = False
    about: list[str] = field(default_factory=list)
    opened: list[Group] | None = None
    below: list[Group] = field(default_factory=list)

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
        self._alarming = {i for i, fact in facts.items() if fact.nonfinite != (0, 0)}
        measured = {x.path: (x.shape, x.figures) for x in facts.values() if x.figures and x.shape}
        odd = find_outliers(measured)
        self._odd = {i for i, fact in facts.items() if fact.path in odd}
        self._codes: dict[object, int] = {}
        self._signatures: dict[Node, int] = {}
        # Two or three of a kind, such as ln_1 and ln_2, are folded only to make room.
        for fewest in (4, 2):
            self._fewest, self.cut = fewest, False
            self.top = Group("", [root], 0, root.kind)
            self._fill()
            if not self.cut:
                break

    def _fill(self) -> None:
        """Open a level at a time. The narrow nodes go first, and the wide share what is left."""
        room, level = MOST_ROWS, [self.top]
        while level:
            waiting = [(group, self._children(group)) for group in level]
            waiting = sorted((x for x in waiting if x[1]), key=lambda x: len(x[1]))
            needed = sum(len(children) for _, children in waiting)
            level = []
            for done, (group, children) in enumerate(waiting):
                share = room if needed <= room else room // (len(waiting) - done)
                if len(children) > share and self._alarms(group):
                    share = max(share, min(room, _FEWEST_SHOWN))
                needed -= len(children)
                if len(children) > share:
                    self.cut = True
                    children = self._some(children, share) if share >= _FEWEST_SHOWN else []
                group.below = [x if x.left_out else self._chained(x) for x in children]
                room -= len(children)
                level += [child for child in group.below if not child.left_out]

    def _alarms(self, group: Group) -> bool:
        return any(x and not x.isdisjoint(group.leaves()) for x in (self._alarming, self._odd))

    def _some(self, children: list[Group], rows: int) -> list[Group]:
        """The first children, those with NaN or Inf before all, and one row for the others."""
        ranked = sorted(children, key=lambda child: not self._alarms(child))
        kept, others = set(ranked[: rows - 1]), ranked[rows - 1 :]
        nodes = [node for child in others for node in child.nodes]
        rest = Group(f"… {len(others):,} more", nodes, others[0].level, left_out=True)
        return [child for child in children if child in kept] + [rest]

    def _chained(self, group: Group) -> Group:
        """A node with one row below it shares that row, as in `wte.weight` and `h.0-11`."""
        while len(children := self._children(group)) == 1:
            (child,) = children
            if group.repeats > 1 < child.repeats:
                break
            child.label = group.label + child.nodes[0].joint + child.label
            child.kind, child.repeats = child.kind or group.kind, child.repeats * group.repeats
            child.about = child.about or group.about
            group = child
        return group

    def _children(self, group: Group) -> list[Group]:
        if group.opened is None:
            group.opened = [] if group.level == self._depth else self._open(group)
        return group.opened

    def _open(self, group: Group) -> list[Group]:
        siblings = group.nodes[0].children
        families: dict[str, list[int]] = {}
        for place, node in enumerate(siblings):
            families.setdefault(DIGITS.sub("0", node.name), []).append(place)
        runs: list[list[int]] = []
        for places in families.values():
            alike: dict[int, list[int]] = {}
            for place in places:
                code = self._signature(siblings[place]) if len(places) >= self._fewest else place
                alike.setdefault(code, []).append(place)
            for run in alike.values():
                runs += [run] if len(run) >= self._fewest else [[place] for place in run]
        children = []
        for run in sorted(runs):
            first = siblings[run[0]]
            label = _span([siblings[place].name for place in run])
            nodes = [node.children[place] for node in group.nodes for place in run]
            children.append(Group(label, nodes, group.level + 1, _notable(first), len(run)))
            children[-1].about = [node.about for node in nodes] if first.about else []
        return children

    def _signature(self, node: Node) -> int:
        """Equal for nodes that may share a row. A layer that stands out shares none."""
        if node.leaf is not None:
            fact = self._facts[node.leaf]
            is_zero = fact.size > 1 and fact.figures is not None and fact.figures.zeros == fact.size
            odd = node.leaf if node.leaf in self._odd else is_zero and "zero"
            flags = node.leaf in self._alarming, odd, fact.tied_to is None, fact.absent
            return self._codes.setdefault((fact.dtype, fact.shape, flags), len(self._codes))
        if node not in self._signatures:
            parts = node.kind, *[(x.name, self._signature(x)) for x in node.children]
            self._signatures[node] = self._codes.setdefault(parts, len(self._codes))
        return self._signatures[node]


def _notable(node: Node) -> str:
    return "" if node.kind in _PLAIN_KINDS else node.kind


def _span(names: Sequence[str]) -> str:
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
