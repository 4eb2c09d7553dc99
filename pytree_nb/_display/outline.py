"""A tree as people read it: dotted keys split into levels, and numbered siblings in order."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..core._runtime.text import natural_key, printable
from ..core._state.flat import Flat
from ..core._state.torch_parameters import named_states
from ..core._tree.branch import Branch
from ..core._tree.keys import bare_key
from ..core._tree.path_text import child_path, key_texts, unquoted
from ..core._tree.stand_ins import class_name

_SPLIT_DEPTH = 64
"""Keys are split down to this level only, so that a key of many dots cannot exhaust the stack."""
_FIRST_PART = re.compile(r"""([^./"']+)([./])(?=[^./])""")
_BOOKKEEPING = ("PytreeState", "ObjectState")
"""The classes of the empty node that Flax NNX puts in every module."""
DIGITS = re.compile(r"[0-9]{1,18}")


@dataclass(slots=True, eq=False)
class _Structure:
    """A Branch without its values. A child that is a leaf is None."""

    kind: str
    keys: Sequence[object]
    children: list[_Structure | None]
    size: int
    about: str = ""


_Member = tuple[str, str, bool, str, "_Structure | None", int, Sequence[int]]
"""A child of a Branch, as a plain tuple for speed: the part of its key that the levels above have
not used, its joint, whether the key splits, its path, its structure, the index of its first leaf,
and the indices of its chosen leaves."""


@dataclass(slots=True, eq=False)
class Node:
    """One row of the outline. It holds no values, so it keeps no array alive.

    Attributes:
        name: Its key, or its part of a dotted key. Safe to print, but not escaped for HTML.
        joint: What stands between its parent's name and its own: "/" or ".".
        path: A leaf's path, or a selector for what is below the node. Siblings can share one,
            as the keys "a" and "a.b" do.
        leaves: The indices in the `Flat` of the chosen leaves at or below it, ascending.
        leaf: Its own index, or None if it is no leaf.
        kind: The class name of a real node; "" for a leaf, and for a part of a dotted key.
    """

    name: str
    joint: str
    path: str
    leaves: Sequence[int]
    leaf: int | None = None
    kind: str = ""
    _depth: int = field(default=0, repr=False)
    _filtered: bool = field(default=False, repr=False)
    _content: _Member | list[_Member] | None = field(default=None, repr=False)
    _children: list[Node] | None = field(default=None, repr=False)

    @property
    def children(self) -> Sequence[Node]:
        """The nodes one level down, made on first use."""
        if self._children is None:
            if self._content is None:
                return ()
            self._children = _natural(self._grouped(self._content))
        return self._children

    @property
    def about(self) -> str:
        """For a part of an optimizer's state, the path of its parameter; else nothing."""
        structure = self._content[4] if isinstance(self._content, tuple) else None
        return structure.about if structure else ""

    @property
    def surely_forks(self) -> bool:
        """A cheap test for two or more children, which builds none. False may be wrong."""
        if self._filtered or not isinstance(self._content, tuple) or self._content[4] is None:
            return False
        first = key_texts(self._content[4].keys[:2])
        return len(first) == 2 and not any("." in text or "/" in text for text in first)

    @property
    def form(self) -> Hashable:
        """A key that is equal for nodes with the same names and classes below them, in one order.

        It builds no nodes.
        """
        return self._form(self._content) if self._content else None

    def _form(self, content: _Member | list[_Member]) -> Hashable:
        members = content if isinstance(content, list) else self._members(content)
        return tuple(
            [x[:3] if x[4] is None else (*x[:3], x[4].kind, self._form(x)) for x in members]
        )

    def _members(self, of: _Member) -> Iterator[_Member]:
        *_, above, structure, start, chosen = of
        assert structure is not None
        above, filtered = child_path(above, ""), self._filtered
        for entry, text, child in zip(
            structure.keys, key_texts(structure.keys), structure.children, strict=True
        ):
            stop = start + (1 if child is None else child.size)
            leaves: Sequence[int] = range(start, stop)
            if filtered:
                leaves = chosen[bisect_left(chosen, start) : bisect_left(chosen, stop)]
            if leaves or not filtered:
                rest, splits = text, False
                if "." in text or "/" in text:
                    key = bare_key(entry)
                    slashed = text[0] == '"' and text[1:-1] == key and _FIRST_PART.match(key)
                    splits = type(key) is str and (text == key or bool(slashed and "/" in key))
                    rest = key if splits else text
                yield rest, "/", splits, above + text, child, start, leaves
            start = stop

    def _grouped(self, content: _Member | list[_Member]) -> list[Node]:
        nodes: list[Node] = []
        groups: dict[tuple[str, str], tuple[list[_Member], list[int]]] = {}
        depth, filtered = self._depth + 1, self._filtered
        for member in content if isinstance(content, list) else self._members(content):
            rest, joint, splits, path, structure, start, leaves = member
            found = _FIRST_PART.match(rest) if splits and depth < _SPLIT_DEPTH else None
            if found is None:
                nodes.append(_node(member, depth, filtered))
                continue
            name, after = found.groups()
            if (group := groups.get((name, joint))) is None:
                plain = unquoted(path)
                members: list[_Member] = []
                below: list[int] = []
                prefix = plain[: len(plain) - len(rest)] + name
                nodes.append(Node(name, joint, prefix, below, None, "", depth, filtered, members))
                group = groups[name, joint] = members, below
            group[0].append((rest[len(name) + 1 :], after, True, path, structure, start, leaves))
            if structure is None:
                group[1].append(start)
            else:
                group[1].extend(leaves)
        return nodes


def notable_kind(kind: str) -> str:
    """A node's class name, or "" for a plain container."""
    return "" if kind in ("dict", "OrderedDict", "list", "tuple") else kind


def _node(member: _Member, depth: int, filtered: bool) -> Node:
    name, joint, _, path, structure, start, leaves = member
    if structure is None:
        return Node(name, joint, path, leaves, start)
    return Node(name, joint, path, leaves, None, structure.kind, depth, filtered, member)


def _natural(nodes: list[Node]) -> list[Node]:
    """The nodes, with names that differ only in their numbers sorted among themselves.

    So `h.2` precedes `h.10`, and a model's parts still come in the order it defines them.
    """
    families: dict[str, list[int]] = {}
    names = [node.name for node in nodes]  # printable, so none holds a newline
    for place, family in enumerate(DIGITS.sub("0", "\n".join(names)).split("\n")):
        families.setdefault(family, []).append(place)
    ordered = list(nodes)
    for family, places in families.items():
        if len(places) > 1:
            if family.count("0") == 1:  # a fast path for a model's many layers
                start, stop = family.index("0"), family.index("0") + 1 - len(family) or None
                by_number = sorted(places, key=lambda i: int(names[i][start:stop]))
            else:
                by_number = sorted(places, key=lambda i: natural_key(names[i]))
            for place, source in zip(places, by_number, strict=True):
                ordered[place] = nodes[source]
    return ordered


def _structure_of(branch: Branch, names: dict[Branch, str]) -> _Structure:
    if branch.parameters:
        names.update(named_states(branch))
    children: list[_Structure | None] = [None] * len(branch.children)
    size = len(children)
    for place, child in enumerate(branch.children):
        if type(child) is Branch:
            structure = children[place] = _structure_of(child, names)
            size += structure.size - 1
    kind = "dict" if type(branch.origin) is dict else class_name(branch)  # a fast path
    keys: Sequence[object] = branch.keys
    if any(child and child.kind in _BOOKKEEPING and not child.size for child in children):
        shown = [i for i, x in enumerate(children) if not x or x.size or x.kind not in _BOOKKEEPING]
        keys, children = [keys[i] for i in shown], [children[i] for i in shown]
    return _Structure(kind, keys, children, size, printable(names.get(branch, "")))


def outline(flat: Flat, chosen: Sequence[int] | None = None) -> Node:
    """The root of `flat`'s outline.

    With `chosen`, ascending leaf indices, nodes that hold none of them are left out.
    """
    structure = _structure_of(flat.root, {}) if type(flat.root) is Branch else None
    leaves = range(len(flat.leaves)) if chosen is None else chosen
    return _node(("", "/", False, "", structure, 0, leaves), 0, chosen is not None)
