"""An open checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...core._state.align import by_spelling
from ...core._state.flat import Flat
from ...core._state.selector import suggest
from ...core._tree.branch import Branch, BranchSource
from ...core._tree.path_text import key_text
from .contents import Contents


class Checkpoint(BranchSource, Mapping[str, Any]):
    """An open checkpoint: a mapping from each leaf's path to a lazy array, or to its value.

    `pt.open` and `Store.open` give one. Indexing it with the path of a node gives the part of the
    checkpoint below that node. No file stays open, so there is nothing to close.
    """

    __module__ = "pytree_nb"

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def path(self) -> str:
        """The checkpoint's absolute path or URL."""
        return self._contents.place.path

    @property
    def format(self) -> str:
        """The format's name: "hdf5" or "zarr" for ours, or another tool's, such as "torch"."""
        return self._contents.format

    @cached_property
    def metadata(self) -> Any:
        """What was given to `save` as `metadata`; else an empty dict."""
        return self._contents.metadata()

    @property
    def step(self) -> int | None:
        """The number of the step, if a store saved it; else None."""
        return self._contents.step

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were saved with a step; else an empty dict."""
        return dict(self._contents.metrics)

    @property
    def time(self) -> float | None:
        """When it was saved, in seconds since the epoch. None for another tool's file."""
        return self._contents.time

    @property
    def _whence(self) -> list[str]:
        """What its path leaves open: the file that a folder stood for, and the commit."""
        file, commit = self._contents.file, self._contents.place.commit()
        return [*filter(None, [file, commit and f"commit {commit[:7]}"])]

    @property
    def _checksummed(self) -> bool:
        return self._contents.checksummed

    @cached_property
    def _tree(self) -> object:
        return self._contents.decode(False)

    @cached_property
    def _flat(self) -> Flat:
        return Flat(self._tree)

    @property
    def _loose_keys(self) -> bool:
        return self._contents.loose_keys

    def _root(self) -> object:
        return self._tree

    def _validated(self) -> Checkpoint:
        self._root()
        return self

    def __getitem__(self, path: str) -> Any:
        text = path if isinstance(path, str) else key_text(path)
        if text in self._flat.by_path:
            return self._flat.by_path[text]
        nodes = self._flat.nodes
        found = self._spelled.get(text, [])
        if not found:
            hint = suggest(text, self._flat.paths, patterns=False)
            raise _NoPathError(f"{self._contents.place} has no path {text!r}.{hint}")
        if len(found) > 1:
            raise _NoPathError(f"{text!r} could be any of {', '.join(found)}. Write one of those.")
        node = nodes[found[0]]
        if type(node) is not Branch:
            return node
        if not node.children:
            return node.kind.build(node.aux, [])
        decode = self._contents.decode
        return Checkpoint(replace(self._contents, decode=lambda x: Flat(decode(x)).nodes[found[0]]))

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

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to close."""

    __eq__ = object.__eq__  # a Mapping's own would read every array
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"<Checkpoint {self._contents.place}: {self.format}{step}, {len(self):,} leaves>"


class _NoPathError(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])
