"""Dropping leaves from opened trees, and moving them to other paths."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._runtime.text import quoted_path
from .._tree import state_node_types as state
from .._tree.branch import Branch
from .._tree.keys import bare_key
from .._tree.node_types import NONE, dict_keys
from .._tree.path_text import child_path, key_text, parse_path, unquoted
from .._tree.stand_ins import STAND_IN
from .flat import Flat
from .selector import Selector, Where, suggest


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


def prune(flat: Flat, where: Where, *, checked: bool = False) -> Flat:
    """Only the selected leaves: the others are dropped from mappings, and None elsewhere."""
    selector = Selector(flat.selecting(where))
    if selector.everything:
        return flat
    if not checked:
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


class RenameError(ValueError):
    """A rename rule is unused, or sends two leaves to one path."""


@dataclass
class _Spot:
    """A path in the renamed tree, and the saved nodes that land on it."""

    key: object = None
    nodes: list[tuple[str, object]] = field(default_factory=list)
    below: dict[str, _Spot] = field(default_factory=dict)


def _rule_for(path: str, rules: list[str]) -> tuple[str, str] | None:
    """The longest rule that `path` starts with, and the rest of the path."""
    for old in rules:
        for form in (path, unquoted(path)):
            rest = form[len(old) :]
            if form.startswith(old) and (old[-1:] in ("", "/", ".") or rest[:1] in ("", "/", ".")):
                return old, rest
    return None


def rule_for(path: str, rules: Mapping[str, str]) -> str | None:
    found = _rule_for(path, sorted(rules, key=len, reverse=True))
    return found[0] if found else None


def renamed_path(path: str, rules: Mapping[str, str] | None) -> str:
    """Where `rename` puts the leaf at `path`, without quotes."""
    rules = rules or {}
    if found := _rule_for(path, sorted(rules, key=len, reverse=True)):
        old, rest = found
        path = rules[old] + rest if rules[old] else rest.lstrip("./")
    return unquoted(path)


def rename(flat: Flat, rules: Mapping[str, str] | None) -> Flat:
    """Move what lies under each old prefix to its new one. Moved nodes keep their types."""
    if not rules:
        return flat
    if not isinstance(rules, Mapping) or {*map(type, (*rules, *rules.values()))} != {str}:
        raise RenameError("rename= is a dict from old prefixes to new ones, both text.")
    ordered = sorted(rules, key=len, reverse=True)
    unused = set(rules)
    top = _Spot()

    def place(node: object, path: str, keys: list[tuple[str, object]]) -> None:
        inner = type(node) is Branch and bool(node.children)
        # An inner node goes where its children go, so the rule "model/" moves the node "model".
        found = _rule_for(path + "/" if inner and path else path, ordered)
        moved = keys
        if found is not None:
            old, rest = found
            new = rules[old] + (rest if rules[old] else rest.removeprefix("."))
            moved = _keys_of(new, keys)
            if inner and not path and not new.endswith("/"):
                moved = _keys_of(
                    new.rpartition("/")[0], keys
                )  # the prefix joins the keys' own text
            if not inner:
                unused.discard(old)
        spot = top
        for text, key in moved:
            spot = spot.below.setdefault(text, _Spot(key))
        spot.nodes.append((path, node))
        if type(node) is Branch:
            for (text, child), entry in zip(node.named(), node.keys, strict=True):
                place(child, child_path(path, text), [*keys, (text, bare_key(entry))])

    place(flat.root, "", [])
    for old in unused:
        near = suggest(old, flat.paths, patterns=False)
        raise RenameError(f"The rename rule {old!r} applies to no path.{near}")
    return Flat(_settle(top, "") if _filled(top) else flat.root)


def _keys_of(path: str, old: list[tuple[str, object]]) -> list[tuple[str, object]]:
    """The keys for a new path. Those that it shares with the end of the old one keep their type."""
    kept: list[tuple[str, object]] = []
    path = path.removesuffix("/")
    for text, key in reversed(old):
        if path != text and not path.endswith("/" + text):
            break
        kept.insert(0, (text, key))
        path = path[: -len(text)].removesuffix("/")
    return [(key_text(key), key) for key in parse_path(path)] + kept


def _ends(spot: _Spot) -> list[tuple[str, object]]:
    return [(p, node) for p, node in spot.nodes if type(node) is not Branch or not node.children]


def _filled(spot: _Spot) -> bool:
    return bool(_ends(spot)) or any(map(_filled, spot.below.values()))


def _settle(spot: _Spot, path: str) -> object:
    below = {text: child for text, child in spot.below.items() if _filled(child)}
    ends = _ends(spot)
    leaves = [(old, node) for old, node in ends if type(node) is not Branch]
    if len(leaves) > 1 or (leaves and below):
        others = quoted_path(leaves[1][0]) if len(leaves) > 1 else "other leaves"
        raise RenameError(
            f"The rename puts both {quoted_path(leaves[0][0])} and {others} at {quoted_path(path)}."
        )
    if not below:
        return (leaves or ends)[0][1]
    settled = {text: _settle(child, child_path(path, text)) for text, child in below.items()}
    branches = [node for _, node in reversed(spot.nodes) if type(node) is Branch]
    for branch in branches:
        texts = [text for text, _ in branch.named()]
        if set(texts) == settled.keys():
            return branch.holding([settled[text] for text in texts])
    keys, children = tuple(child.key for child in below.values()), list(settled.values())
    mappings = (with_items(branch, keys, children) for branch in branches)
    return next(filter(None, mappings), Branch(state.DICT, keys, dict_keys(keys), children))


def replace_leaves(node: object, replace: Callable[[object], object]) -> object:
    """The same Branches over other leaves."""
    if type(node) is not Branch:
        return replace(node)
    return node.holding(
        [replace_leaves(x, replace) if type(x) is Branch else replace(x) for x in node.children]
    )
