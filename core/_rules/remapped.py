"""The source that `remap` and `merge_lora` give."""

from __future__ import annotations

from .._state.flat import Flat
from .._state.path_mapping import PathMapping
from .._state.prune import detached
from .._state.rename import Rename, rename


class Remapped(PathMapping):
    """A mapping from each new path to a lazy array, or to the leaf that was only renamed."""

    def __init__(self, root: object) -> None:
        self._top = root

    @staticmethod
    def of(tree: object, rules: Rename) -> Remapped:
        return Remapped(rename(Flat(detached(Flat.of(tree).root)), rules).root)

    @property
    def _loose_keys(self) -> bool:
        """A rule's text does not say whether a key is a number, or which nodes are empty."""
        return True

    def _root(self) -> object:
        return self._top

    def _below(self, path: str) -> Remapped:
        return Remapped(self._flat.nodes[path])

    def __repr__(self) -> str:
        return f"<derived source of {len(self):,} leaves>"
