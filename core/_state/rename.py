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
    """What `rename=` takes besides a dict. It is false if it has no rule."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _apply(self, flat: Flat) -> Flat:
        """The tree in its new layout. No value is read."""

    @abstractmethod
    def _new_path(self, path: str) -> str:
        """Where the leaf at `path` goes, without quotes. One that has no single place stays."""


Rename = Mapping[str, str] | Renaming | None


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
        raise RenameError(f"The rename rule {old!r} applies to no path.{suggest(old, flat.paths)}")
    return Flat(_settle(top, "") if _filled(top) else flat.root)


def with_leaves_moved(
    flat: Flat, taken: Collection[str], new: Iterable[tuple[str, str, object]]
) -> Flat:
    """The tree without the `taken` leaves, and with new ones. Untouched nodes keep their types.

    Args:
        new: For each: the taken leaf whose turn it takes, its path without quotes, and itself.
    """
    arriving: dict[str, list[tuple[str, object]]] = {}
    for old, path, leaf in new:
        arriving.setdefault(old, []).append((path, leaf))
    top = _Spot()

    def put(keys: list[tuple[str, object]], old: str, node: object) -> None:
        spot = top
        for text, key in keys:
            spot = spot.below.setdefault(text, _Spot(key))
        spot.nodes.append((old, node))

    def place(node: object, path: str, keys: list[tuple[str, object]]) -> None:
        if type(node) is Branch or path not in taken:
            put(keys, path, node)
        if type(node) is Branch:
            for (text, child), entry in zip(node.named(), node.keys, strict=True):
                place(child, child_path(path, text), [*keys, (text, bare_key(entry))])
        else:
            for moved, leaf in arriving.get(path, ()):
                put(_typed_keys(moved, flat), path, leaf)

    place(flat.root, "", [])
    return Flat(_settle(top, "") if _filled(top) else {})


def _typed_keys(path: str, flat: Flat) -> list[tuple[str, object]]:
    """A plain number is a position, unless the old tree has it as text in that very place."""
    keys: list[tuple[str, object]] = []
    above = ""
    for part in path.split("/"):
        is_position = re.fullmatch(r"0|[1-9][0-9]{0,17}", part) is not None
        is_position = is_position and child_path(above, key_text(part)) not in flat.nodes
        key = int(part) if is_position else part
        keys.append((key_text(key), key))
        above = child_path(above, keys[-1][0])
    return keys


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


def _is_mapping(node: object) -> bool:
    return type(node) is Branch and with_items(node, (), []) is not None


def _settle(spot: _Spot, path: str) -> object:
    below = {text: child for text, child in spot.below.items() if _filled(child)}
    ends = _ends(spot)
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
    settled = {text: _settle(child, child_path(path, text)) for text, child in below.items()}
    branches = [node for _, node in reversed(spot.nodes) if type(node) is Branch]
    for branch in branches:
        texts = [text for text, _ in branch.named()]
        if set(texts) == settled.keys():
            return branch.holding([settled[text] for text in texts])
    keys, children = tuple(child.key for child in below.values()), list(settled.values())
    mappings = (with_items(branch, keys, children) for branch in branches)
    return next(filter(None, mappings), Branch(state.DICT, keys, dict_keys(keys), children))
