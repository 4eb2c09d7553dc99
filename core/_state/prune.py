"""Copies of opened trees with leaves dropped or replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .._tree import state_node_types as state
from .._tree.branch import Branch
from .._tree.keys import bare_key
from .._tree.node_types import NONE, dict_keys
from .._tree.path_text import child_path
from .._tree.stand_ins import STAND_IN, MissingNames
from .flat import Flat
from .selector import Selector, Where


def with_items(branch: Branch, keys: Sequence[object], children: list[object]) -> Branch | None:
    """A mapping like `branch` that holds other items. None if it is no mapping."""
    kind, aux, keys = branch.kind, branch.aux, tuple(keys)
    if kind.rekey is not None:
        aux = kind.rekey(aux, keys)
    elif kind is STAND_IN and aux.record["type"] == "mapping":
        aux = aux._replace(keys=keys)
    elif not (aux.is_mapping if kind is STAND_IN else issubclass(kind.cls or object, Mapping)):
        return None
    elif type(aux) in (tuple, list) and list(aux) == [bare_key(key) for key in branch.keys]:
        aux = type(aux)(keys)  # a registered mapping whose static data is its keys, as FrozenDict
    elif kind is STAND_IN:
        kind, aux = state.DICT, keys
    else:
        return None
    return replace(branch, kind=kind, aux=aux, keys=dict_keys(keys), children=children)


def prune(flat: Flat, where: Where) -> Flat:
    """Only the selected leaves: the others are dropped from mappings, and None elsewhere."""
    selector = Selector(flat.selecting(where))
    if selector.everything:
        return flat
    selector.require_matches([*flat.paths, *flat.empty])

    def visit(node: object, path: str) -> tuple[object, bool]:
        if type(node) is not Branch:
            return (node, True) if selector.takes(path, node) else (hole(), False)
        if not node.children:
            return node, selector.takes_empty(path)
        visited = [visit(child, child_path(path, text)) for text, child in node.named()]
        children = [child for child, _ in visited]
        kept = [i for i, (_, wanted) in enumerate(visited) if wanted]
        smaller = None
        if len(kept) < len(children):
            keys = [bare_key(node.keys[i]) for i in kept]
            smaller = with_items(node, keys, [children[i] for i in kept])
        return smaller or node.holding(children), bool(kept)

    return Flat(visit(flat.root, "")[0])


def hole() -> Branch:
    return Branch(NONE, None, (), [])


def replace_leaves(node: object, replace: Callable[[object], object]) -> object:
    """A copy of the Branches, with `replace(leaf)` in place of each leaf."""
    if type(node) is not Branch:
        return replace(node)
    return node.holding(
        [replace_leaves(x, replace) if type(x) is Branch else replace(x) for x in node.children]
    )


def detached(node: object) -> object:
    """The same Branches without their live objects, so that nothing is ever loaded into those."""
    if type(node) is not Branch:
        return node
    other = node.holding([x if type(x) is not Branch else detached(x) for x in node.children])
    other.origin, other.stateful = node.origin if type(node.origin) is MissingNames else None, False
    return other
