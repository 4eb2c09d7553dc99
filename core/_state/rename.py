"""Moving leaves to other paths: by a dict of prefixes, or by whatever else `rename=` takes."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .._remedies import RedactedError
from .._runtime.text import quoted_path
from .._tree import state_node_types as state
from .._tree.branch import Branch
from .._tree.keys import bare_key
from .._tree.node_types import dict_keys
from .._tree.path_text import child_path, key_text, parse_path, unquoted
from .flat import Flat
from .prune import with_items
from .selector import suggest


class RenameError(RedactedError, ValueError):
    """A rename rule is unused, or sends two leaves to one path."""


class Renaming(ABC):
    """The base of what `rename=` takes besides a dict. One with no rules is falsy."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _apply(self, flat: Flat) -> Flat:
        """The tree in its new layout. No value is read."""

    @abstractmethod
    def _kept(self, template: Flat) -> set[str]:
        """The paths at which a template is to keep its own values, where the tree has none."""

    @abstractmethod
    def _new_path(self, path: str) -> str:
        """The new path of a leaf, unquoted. A leaf that is dropped or split keeps its old one."""


Rename = Mapping[str, str] | Renaming | None
_Keys = list[tuple[str, object]]
"""The keys along a path, each as its text and its bare key."""


@dataclass
class _NewNode:
    """A node of the renamed tree while it is built, with the old nodes that move to its path."""

    key: object = None
    nodes: list[tuple[str, object]] = field(default_factory=list)
    below: dict[str, _NewNode] = field(default_factory=dict)

    def add(self, keys: _Keys, old_path: str, node: object) -> None:
        """Put an old node at the place that `keys` lead to from here."""
        target = self
        for text, key in keys:
            target = target.below.setdefault(text, _NewNode(key))
        target.nodes.append((old_path, node))


def _rule_for(path: str, rules: list[str]) -> tuple[str, str] | None:
    """The longest rule that `path` starts with, and the rest of the path."""
    for old in rules:
        for form in (path, unquoted(path)):
            rest = form[len(old) :]
            if form.startswith(old) and (old[-1:] in ("", "/", ".") or rest[:1] in ("", "/", ".")):
                return old, rest
    return None


def renamed_path(path: str, rules: Rename) -> str:
    """Where `rename` puts the leaf at `path`, without quotes."""
    if isinstance(rules, Renaming):
        return rules._new_path(path)
    rules = rules or {}
    if found := _rule_for(path, sorted(rules, key=len, reverse=True)):
        old, rest = found
        path = rules[old] + rest if rules[old] else rest.lstrip("./")
    return unquoted(path)


def rename(flat: Flat, rules: Rename) -> Flat:
    """Move what lies under each old prefix to its new one. Moved nodes keep their types."""
    if not rules:
        return flat
    if isinstance(rules, Renaming):
        return rules._apply(flat)
    if not isinstance(rules, Mapping) or {*map(type, (*rules, *rules.values()))} != {str}:
        raise RenameError(
            "rename= is a dict from old prefixes to new ones, both text, or pt.Rules(...)."
        )
    ordered = sorted(rules, key=len, reverse=True)
    unused = set(rules)
    top = _NewNode()

    def place(node: object, path: str, keys: _Keys) -> None:
        inner = type(node) is Branch and bool(node.children)
        # An inner node goes where its children go, so the rule "model/" moves the node "model".
        found = _rule_for(path + "/" if inner and path else path, ordered)
        moved = keys
        if found is not None:
            old, rest = found
            new = rules[old] + (rest if rules[old] else rest.removeprefix("."))
            moved = _keys_of(new, keys)
            if inner and not path and not new.endswith("/"):
                # The end of the prefix becomes part of each child's own key.
                moved = _keys_of(new.rpartition("/")[0], keys)
            if not inner:
                unused.discard(old)
        top.add(moved, path, node)
        if type(node) is Branch:
            for (text, child), entry in zip(node.named(), node.keys, strict=True):
                place(child, child_path(path, text), [*keys, (text, bare_key(entry))])

    place(flat.root, "", [])
    for old in unused:
        raise RenameError(f"The rename rule {old!r} applies to no path.{suggest(old, flat.paths)}")
    return Flat(_build(top, "") if _has_terminals(top) else flat.root)


def with_leaves_moved(
    flat: Flat, taken: Collection[str], new: Iterable[tuple[str, str, object]]
) -> Flat:
    """The tree without the `taken` leaves, and with new ones. Untouched nodes keep their types.

    Args:
        new: Each new leaf as `(path of a taken leaf, new unquoted path, leaf)`. It gets that
            taken leaf's position in the order.
    """
    arriving: dict[str, list[tuple[str, object]]] = {}
    for old, path, leaf in new:
        arriving.setdefault(old, []).append((path, leaf))
    top = _NewNode()

    def place(node: object, path: str, keys: _Keys) -> None:
        if type(node) is Branch or path not in taken:
            top.add(keys, path, node)
        if type(node) is Branch:
            above = child_path(path, "")
            for (text, child), entry in zip(node.named(), node.keys, strict=True):
                if (below := above + text) in arriving or below not in taken:
                    place(child, below, [*keys, (text, bare_key(entry))])
        else:
            for moved, leaf in arriving.get(path, ()):
                top.add(_typed_keys(moved, flat), path, leaf)

    place(flat.root, "", [])
    return Flat(_build(top, "") if _has_terminals(top) else {})


def _typed_keys(path: str, flat: Flat) -> _Keys:
    """The keys of a new path. Digits give an integer, unless the old tree has that string there."""
    keys: _Keys = []
    above = ""
    for part in path.split("/"):
        is_position = re.fullmatch(r"0|[1-9][0-9]{0,17}", part) is not None
        is_position = is_position and child_path(above, key_text(part)) not in flat.nodes
        key = int(part) if is_position else part
        keys.append((key_text(key), key))
        above = child_path(above, keys[-1][0])
    return keys


def _keys_of(path: str, old: _Keys) -> _Keys:
    """The keys of a new path. Those that it shares with the end of the old path keep their type."""
    kept: _Keys = []
    path = path.removesuffix("/")
    for text, key in reversed(old):
        if path != text and not path.endswith("/" + text):
            break
        kept.insert(0, (text, key))
        path = path[: -len(text)].removesuffix("/")
    return [(key_text(key), key) for key in parse_path(path)] + kept


def _terminals(target: _NewNode) -> list[tuple[str, object]]:
    """The leaves and empty nodes that move to `target`, with their old paths."""
    return [(p, node) for p, node in target.nodes if type(node) is not Branch or not node.children]


def _has_terminals(target: _NewNode) -> bool:
    return bool(_terminals(target)) or any(map(_has_terminals, target.below.values()))


def _is_mapping(node: object) -> bool:
    return type(node) is Branch and with_items(node, (), []) is not None


def _build(target: _NewNode, path: str) -> object:
    """Build the Branch or leaf for `target`, reusing an old node's type where one fits."""
    below = {text: child for text, child in target.below.items() if _has_terminals(child)}
    ends = _terminals(target)
    # Mappings merge, so an empty one gives way to another. None and () are values like any other.
    values = [old for old, node in ends if not _is_mapping(node)]
    if values and (len(ends) > 1 or below):
        rivals = [quoted_path(old) for old, _ in ends if old != values[0]]
        raise RenameError(
            f"The rename puts both {quoted_path(values[0])} and "
            f"{rivals[0] if rivals else 'other leaves'} at {quoted_path(path)}."
        )
    if not below:
        return ends[0][1]
    settled = {text: _build(child, child_path(path, text)) for text, child in below.items()}
    branches = [node for _, node in reversed(target.nodes) if type(node) is Branch]
    for branch in branches:
        texts = branch.texts if len(branch.keys) == len(settled) else []
        if set(texts) == settled.keys():
            return branch.holding([settled[text] for text in texts])
    keys, children = tuple(child.key for child in below.values()), list(settled.values())
    mappings = (with_items(branch, keys, children) for branch in branches)
    return next(filter(None, mappings), Branch(state.DICT, keys, dict_keys(keys), children))
