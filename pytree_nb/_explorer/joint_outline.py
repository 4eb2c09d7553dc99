"""One outline for two trees that are compared, with a row for each path of either."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from .._display.outline import Node, outline
from ..core._state.align import align
from ..core._state.flat import Flat
from ..core._tree.branch import Branch, BranchSource
from ..core._tree.keys import DictKey
from .weak_leaves import WeakLeaves

Pair = tuple[int | None, int | None]
"""The index of a leaf in the earlier tree and in the later one. None where a tree lacks it."""


class Joint(NamedTuple):
    """An outline, with the pair and the path of each of its leaves.

    A path is spelled as the later tree has it, if that has it.
    """

    outline: Node
    pairs: list[Pair]
    paths: list[str]


def joint_outline(before: WeakLeaves, after: WeakLeaves) -> Joint:
    if before.paths == after.paths:
        return Joint(after.outline, [(i, i) for i in range(len(after.paths))], after.paths)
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
    return Joint(root, [pair for pair, _ in found], [path for _, path in found])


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
