"""What a tree keeps of the source that it was made from: its metadata and its model's files.

`map` and its kin give the user's own containers, such as plain dicts, to which nothing can be
attached. So the provenance is looked up by the arrays that they made.
"""

from __future__ import annotations

import weakref
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...core._arrays.dispatch import is_array
from ...core._state.flat import Flat
from ...core._state.path_mapping import PathMapping
from .._open.checkpoint import Checkpoint
from . import model_files
from .model_files import ModelFiles


@dataclass(frozen=True)
class Provenance:
    """The checkpoint or the live model at the start of a chain of derivations.

    Attributes:
        live_files: A copy of a live model's files, so that the model itself is not kept alive.
        is_renamed: Whether rules have moved its leaves since.
    """

    checkpoint: Checkpoint | None = None
    live_files: ModelFiles | None = None
    is_renamed: bool = False

    def __bool__(self) -> bool:
        return self.checkpoint is not None or self.live_files is not None

    def config(self) -> dict[str, Any]:
        """The model's configuration. It is empty if the source is no model."""
        if self.checkpoint is None:
            return self.files().config
        folder = model_files.own_folder(self.checkpoint)
        return model_files.config_in(folder) if folder else {}

    def files(self) -> ModelFiles:
        """The configuration and the tokenizer's files, in an object that the caller may change."""
        if self.checkpoint is None:
            return self.live_files.copy() if self.live_files else ModelFiles()
        folder = model_files.own_folder(self.checkpoint)
        return model_files.of_folder(folder, self.checkpoint) if folder else ModelFiles()

    def renamed(self) -> Provenance:
        return replace(self, is_renamed=True)


class _ProvenanceRef(weakref.ref[Any]):
    """A weak reference to the object at `path` of a derived tree, with the tree's provenance."""

    __slots__ = ("key", "path", "provenance")
    key: int
    path: str | None
    provenance: Provenance


_REFS: dict[int, _ProvenanceRef] = {}


def _forget(mark: Any) -> None:
    _REFS.pop(mark.key, None)


def _markable(tree: object) -> list[tuple[str | None, object]]:
    """The objects that carry a tree's provenance: the tree itself if it is ours, or its leaves."""
    return [(None, tree)] if isinstance(tree, PathMapping) else [*Flat.of(tree).by_path.items()]


def mark(tree: object, provenance: Provenance, borrowed: Container[int]) -> None:
    """Attach a provenance to a derived tree.

    `borrowed` has the ids of live leaves that passed through unchanged. They belong to the original
    tree, and are not marked.
    """
    for path, part in _markable(tree):
        if id(part) not in borrowed and (path is None or is_array(part)):
            with suppress(TypeError):  # NumPy's scalars have no weak references
                found = _REFS[id(part)] = _ProvenanceRef(part, _forget)
                found.key, found.path, found.provenance = id(part), path, provenance


def provenance_of(tree: object) -> Provenance:
    """The provenance of a derived tree. It is empty for any other tree, or a mixture of several."""
    if not _REFS:
        return Provenance()
    marks = ((path, _REFS.get(id(part))) for path, part in _markable(tree))
    found = {id(x.provenance): x.provenance for path, x in marks if x and x.path == path}
    return found.popitem()[1] if len(found) == 1 else Provenance()
