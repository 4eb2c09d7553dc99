"""The entries of two trees, under the paths by which they pair."""

from __future__ import annotations

from typing import NamedTuple

from .._state.align import ComparedTree, align, state_dict_ties, tree_kind
from .._state.flat import Flat
from .._state.selector import Selector, SelectorError, Where
from .._tree.branch import Branch, BranchSource
from .._tree.node_types import NONE
from .._tree.path_text import child_path
from .quantized_codes import (
    Codes,
)
from .text_entries import text_entries

Entries = dict[str, object]
"""Leaves and empty nodes, by path."""


def _entries(flat: Flat, other: Flat) -> Entries:
    """Leaves and empty nodes by path, without the empty containers that have items in `other`."""
    entries = flat.by_path | flat.empty | text_entries(flat)
    waiting = [("", other.root)] if flat.empty else []
    while waiting:
        path, node = waiting.pop()
        if type(node) is Branch and node.children:
            if path in flat.empty and flat.empty[path].kind is not NONE:
                del entries[path]
            waiting += [(child_path(path, text), child) for text, child in node.named()]
    return entries


def _without_empty(own: Entries, other: Entries) -> Entries:
    """`own` without its empty nodes, except where `other` has a leaf."""
    return {
        path: x
        for path, x in own.items()
        if type(x) is not Branch or type(other.get(path, x)) is not Branch
    }


def _side(tree: object, flat: Flat, entries: Entries) -> ComparedTree:
    return ComparedTree(flat.root, entries, state_dict_ties(flat), tree_kind(tree, flat))


class _Selection(NamedTuple):
    olds: Entries
    news: Entries
    borrowed: list[str]
    quantized: tuple[Codes, Codes]


def paired(old: object, new: object, where: Where) -> _Selection:
    """Align two trees, and keep the entries at the paths that are selected in either."""
    first, second = Flat.of(old), Flat.of(new)
    if isinstance(old, BranchSource) or isinstance(new, BranchSource):
        first, second = first.as_stored(), second.as_stored()
    a, b = _entries(first, second), _entries(second, first)
    sides = _side(old, first, a), _side(new, second, b)
    in_a, in_b, borrowed = align(*sides)
    a, b = {shown: a[p] for shown, p in in_a.items()}, {shown: b[p] for shown, p in in_b.items()}
    quantized = Codes.of(first, in_a), Codes.of(second, in_b)  # `where` may leave the scales out
    selector = Selector(first.selecting(second.selecting(where)))
    tied = set(borrowed)
    hidden = ((shown, p) for side in (in_a, in_b) for shown, p in side.items() if p != shown)
    selector.pair({shown: p for shown, p in hidden if shown not in tied})
    selector.require_matches(list(a | b))
    if any(side.kind == "loose file" for side in sides):
        a, b = _without_empty(a, b), _without_empty(b, a)
    if selector.everything:
        return _Selection(a, b, borrowed, quantized)
    taken = {
        path
        for path, leaf in (*a.items(), *b.items())
        if (selector.takes_empty(path) if type(leaf) is Branch else selector.takes(path, leaf))
    }
    if not taken and (a or b):
        raise SelectorError("The selector takes no leaf of either tree, so nothing was compared.")
    a, b = ({p: x for p, x in side.items() if p in taken} for side in (a, b))
    return _Selection(a, b, [path for path in borrowed if path in taken], quantized)
