"""A tree in the state view, as a list of paths and leaves."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from .._arrays.dispatch import are_surely_untied, tie_key
from .._json.quantized_tensors import is_quantized, opened
from .._tree.branch import Branch, BranchSource, assemble, expand
from .._tree.path_text import child_path
from .selector import Selector, Where
from .torch_parameters import is_optimizer, name_parameters, seeing_parameters


class Flat(BranchSource):
    """The leaves of a live tree or an open checkpoint, in order.

    Attributes:
        root: The top `Branch`, or the only leaf.
        empty: The nodes without children, `None` included, by path.
        holders: The nodes that are the state dicts of live objects, by path.
    """

    def __init__(self, tree: object) -> None:
        self.root = tree if type(tree) is Branch else expand(tree)
        self.paths: list[str] = []
        self.leaves: list[Any] = []
        self.empty: dict[str, Branch] = {}
        self.holders: dict[str, Branch] = {}
        if type(self.root) is Branch:
            self._collect(self.root, "", {})
        else:
            self.paths, self.leaves = [""], [self.root]
        if self.root is not tree and any(is_optimizer(x.origin) for x in self.holders.values()):
            name_parameters(self.by_path, self.holders.values())

    @staticmethod
    def of(tree: object) -> Flat:
        """As `Flat(tree)`, but a source that has one already gives that."""
        own = getattr(tree, "_flat", None) if isinstance(tree, BranchSource) else None
        return own or Flat(tree)

    @property
    def _flat(self) -> Flat:
        return self

    def _root(self) -> object:
        return self.root

    def _collect(self, branch: Branch, path: str, texts: dict[int, list[str]]) -> None:
        if not branch.children:
            self.empty[path] = branch
        if branch.stateful:
            self.holders[path] = branch
        above, keys = child_path(path, ""), branch.keys
        names = texts.get(id(keys)) or texts.setdefault(id(keys), branch.texts)
        for text, child in zip(names, branch.children, strict=True):
            if type(child) is Branch:
                self._collect(child, above + text, texts)
            else:
                self.paths.append(above + text)
                self.leaves.append(child)

    @cached_property
    def by_path(self) -> dict[str, Any]:
        return dict(zip(self.paths, self.leaves, strict=True))

    @cached_property
    def nodes(self) -> dict[str, Any]:
        """Every Branch and leaf, by path."""
        found: dict[str, Any] = {}
        waiting = [("", self.root)]
        while waiting:
            path, node = waiting.pop()
            found[path] = node
            if type(node) is Branch:
                waiting += [(child_path(path, text), child) for text, child in node.named()]
        return found

    @cached_property
    def ties(self) -> list[int]:
        """For each leaf, the index of the first one that is the same array; else its own index."""
        if are_surely_untied(self.leaves):
            return list(range(len(self.leaves)))
        first: dict[object, int] = {}
        keys = map(tie_key, self.leaves)
        return [i if key is None else first.setdefault(key, i) for i, key in enumerate(keys)]

    def as_stored(self) -> Flat:
        """The tree as a file holds it, where a quantized tensor is several leaves."""
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        found = tensor in set(map(type, self.leaves)) and any(map(is_quantized, self.leaves))
        return Flat(opened(self.root)) if found else self

    def selecting(self, where: Where) -> Where:
        """`where`, with its functions given a module's real parameters, not detached ones."""
        return seeing_parameters(where, self.holders.values())

    def select(self, where: Where) -> list[int]:
        """The indices of the selected leaves."""
        selector = Selector(self.selecting(where))
        if selector.everything:
            return list(range(len(self.paths)))
        selector.require_matches([*self.paths, *self.empty])
        return [i for i, path in enumerate(self.paths) if selector.takes(path, self.leaves[i])]

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """New containers like this tree's, holding `leaves`."""
        supply = iter(leaves)
        return assemble(self.root, lambda _: next(supply))
