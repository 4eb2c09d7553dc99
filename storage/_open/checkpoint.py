"""An open checkpoint."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from ...core._state.flat import Flat
from ...core._state.path_mapping import PathMapping
from ...core._state.selector import Where
from ...core._tree.path_text import child_path
from .contents import Contents


class Checkpoint(PathMapping):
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
        return self._contents.logged() | self._contents.metrics

    @property
    def time(self) -> float | None:
        """When it was saved, in seconds since the epoch. None for another tool's file."""
        return self._contents.time

    @property
    def _whence(self) -> list[str]:
        """Details for a title: which file of a folder was read, and the Hub's commit."""
        file, commit = self._contents.file, self._contents.place.commit()
        return [text for text in (file, commit and f"commit {commit[:7]}") if text]

    @property
    def _checksummed(self) -> bool:
        return self._contents.checksummed

    @cached_property
    def _tree(self) -> object:
        return self._contents.decode(False)

    @property
    def _loose_keys(self) -> bool:
        return self._contents.loose_keys

    @cached_property
    def _flat(self) -> Flat:
        return Flat.of(self._tree)

    def _root(self) -> object:
        return self._tree.root if isinstance(self._tree, Flat) else self._tree

    def _validated(self) -> Checkpoint:
        """Decode the tree, so that a damaged manifest raises here and not at first use."""
        self._root()
        return self

    def _below(self, path: str) -> Checkpoint:
        decode, trees = self._contents.decode, self._contents.processes
        return Checkpoint(
            replace(
                self._contents,
                decode=lambda importing: Flat.of(decode(importing)).nodes[path],
                processes=trees and trees.below(path),
                below=child_path(self._contents.below, path),
            )
        )

    def _of_process(self, process: int | None, where: Where) -> Checkpoint:
        """The checkpoint as a restore with these options sees it."""
        if (trees := self._contents.processes) is None:
            return self
        decode = trees.decoder_for(process, where, self._name)
        return Checkpoint(replace(self._contents, decode=decode))

    @property
    def _name(self) -> str:
        return str(self._contents.place)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to close."""

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"<Checkpoint {self._contents.place}: {self.format}{step}, {len(self):,} leaves>"


def contents_of(tree: object) -> Contents | None:
    """What was read on opening `tree`, if it is a checkpoint."""
    return tree._contents if isinstance(tree, Checkpoint) else None
