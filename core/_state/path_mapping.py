"""Sources that are indexed by path: their base class, and the one that holds a derived tree."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from .._runtime.gc_pause import collector_paused
from .._tree.branch import Branch, BranchSource
from .._tree.path_text import key_text
from .align import by_spelling
from .flat import Flat
from .prune import detached
from .rename import Rename, rename
from .selector import suggest


class PathMapping(BranchSource, Mapping[str, Any]):
    """A mapping from each leaf's path to the leaf. The path of a node gives the part below it."""

    @abstractmethod
    def _below(self, path: str) -> PathMapping: ...

    @property
    def _name(self) -> str:
        """The source's name in messages."""
        return "The source"

    @cached_property
    def _flat(self) -> Flat:
        return Flat(self._root())

    def __getitem__(self, path: str) -> Any:
        text = path if isinstance(path, str) else key_text(path)
        if text in self._flat.by_path:
            return self._flat.by_path[text]
        nodes = self._flat.nodes
        found = self._spelled.get(text, [])
        if not found:
            hint = suggest(text, self._flat.paths)
            raise _NoPathError(f"{self._name} has no path {text!r}.{hint}")
        if len(found) > 1:
            raise _NoPathError(f"{text!r} could be any of {', '.join(found)}. Write one of those.")
        node = nodes[found[0]]
        if type(node) is not Branch:
            return node
        if not node.children:
            return node.kind.build(node.aux, [])
        return self._below(found[0])

    def __contains__(self, path: object) -> bool:
        text = path if isinstance(path, str) else key_text(path)
        return text in self._flat.by_path or text in self._spelled

    @cached_property
    def _spelled(self) -> dict[str, list[str]]:
        return by_spelling(self._flat.nodes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._flat.paths)

    def __len__(self) -> int:
        return len(self._flat.paths)

    __eq__ = object.__eq__  # a Mapping's own would read every array
    __hash__ = object.__hash__


class _NoPathError(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Remapped(PathMapping):
    """What `remap` and `merge_lora` give: a mapping from each new path to its leaf."""

    def __init__(self, root: object) -> None:
        self._top = root

    @staticmethod
    @collector_paused()
    def of(tree: object, rules: Rename) -> Remapped:
        return Remapped(rename(Flat(detached(Flat.of(tree).root)), rules).root)

    @property
    def _loose_keys(self) -> bool:
        """True, since rules do not say whether a key is a number, or which nodes are empty."""
        return True

    def _root(self) -> object:
        return self._top

    def _below(self, path: str) -> Remapped:
        return Remapped(self._flat.nodes[path])

    def __repr__(self) -> str:
        return f"<derived source of {len(self):,} leaves>"
