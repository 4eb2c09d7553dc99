"""What a tree keeps of the source that it was made from: its metadata and its model's files.

`map` and its kin give the user's own containers, such as plain dicts, to which nothing can be
attached. So the provenance is looked up by the arrays that they made.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...core._arrays.dispatch import is_array
from ...core._state.flat import Flat
from ...core._state.path_mapping import PathMapping
from .._errors import CheckpointError
from .._open.checkpoint import Checkpoint
from .._places.schemes import is_http
from . import model_files
from .model_files import ModelFiles

_INCIDENTAL = ("transformers_version", "dtype", "torch_dtype", "use_cache")


@dataclass(frozen=True)
class Provenance:
    """The checkpoint or the live model at the start of a chain of derivations.

    Attributes:
        own_files: A copy of the model's files, which comes before those beside the checkpoint.
            It keeps no live model alive, and outlasts a change of the folder.
        is_renamed: Whether rules have moved its leaves since.
    """

    checkpoint: Checkpoint | None = None
    own_files: ModelFiles | None = None
    is_renamed: bool = False

    def __bool__(self) -> bool:
        return self.checkpoint is not None or self.own_files is not None

    def config(self) -> dict[str, Any]:
        """The model's configuration. It is empty if the source is no model."""
        if self.checkpoint is None or self.own_files:
            return self.files().config
        folder = model_files.own_folder(self.checkpoint)
        return model_files.config_in(folder) if folder else {}

    def files(self) -> ModelFiles:
        """The configuration and the tokenizer's files, in an object that the caller may change."""
        if self.checkpoint is None or self.own_files:
            return self.own_files.copy() if self.own_files else ModelFiles()
        folder = model_files.own_folder(self.checkpoint)
        if folder is None or is_http(folder.path):  # a server lists no files
            return ModelFiles()
        return model_files.of_folder(folder, self.checkpoint)

    def with_files_read(self) -> Provenance:
        """For a tree in memory, which would not notice that another model has taken the folder."""
        try:
            return replace(self, own_files=self.files())
        except CheckpointError:  # the weights are of use all the same, and an export will warn
            return replace(self, own_files=ModelFiles())

    def shared_with(self, others: Iterable[Provenance]) -> Provenance:
        """For a mixture. It has no model's files if the configurations of its parts disagree."""
        configs = [_essentials(config) for x in (self, *others) if (config := x.config())]
        agree = all(config == configs[0] for config in configs)
        return self if agree else replace(self, own_files=ModelFiles())

    def renamed(self) -> Provenance:
        return replace(self, is_renamed=True)


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    """A configuration without what two saves of one architecture may differ in."""
    return {key: x for key, x in config.items() if key[:1] != "_" and key not in _INCIDENTAL}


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
