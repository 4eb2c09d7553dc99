"""An open checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...core._json.decode import Decoder
from ...core._runtime.gc_pause import collector_paused
from ...core._state.flat import Flat
from ...core._state.selector import suggest
from ...core._tree.branch import Branch, Opened, expand
from ...core._tree.path_text import key_text, unquoted
from .._errors import CheckpointError, CorruptCheckpointError, MissingError, explained
from .._native.chunk_reader import Origin
from .._native.layouts import LAYOUTS, manifest_at
from .._native.manifest import Manifest, parse, parsing
from .._native.stored_array import StoredArray
from .._places.local import LocalPlace
from .._places.protocol import Place


@dataclass(frozen=True)
class Contents:
    """What was read on opening. `decode` is told whether it may import JAX or PyTorch."""

    place: Place
    format: str
    decode: Callable[[bool], Any]
    metadata: Callable[[], Any]
    manifest: Manifest | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Checkpoint(Opened, Mapping[str, Any]):
    """What `open` gives: a mapping from each leaf's path to a lazy array, or to its value.

    The path of a node gives the part of the checkpoint below it. No file stays open, so there is
    nothing to close.
    """

    __module__ = "pytree_nb"

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def path(self) -> str:
        """Its absolute path or URL."""
        return self._contents.place.path

    @property
    def format(self) -> str:
        """ "hdf5" or "zarr" for a checkpoint of ours; else the name of the other tool's format."""
        return self._contents.format

    @cached_property
    def metadata(self) -> Any:
        """What was given to `save` as `metadata`; else an empty dict."""
        return self._contents.metadata()

    @property
    def step(self) -> int | None:
        """Its number, if a store saved it."""
        return self._contents.step

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self._contents.metrics)

    @property
    def time(self) -> float | None:
        """When it was saved, in seconds since the epoch. None for another tool's file."""
        manifest = self._contents.manifest
        return manifest.about.time if manifest else None

    @cached_property
    def _tree(self) -> Any:
        return self._contents.decode(False)

    @cached_property
    def _flat(self) -> Flat:
        return Flat(self._tree)

    @property
    def _approximate(self) -> bool:
        return self._contents.manifest is None and self.format != "torch"

    def _root(self) -> Any:
        return self._tree

    def _validated(self) -> Checkpoint:
        self._root()
        return self

    def __getitem__(self, path: str) -> Any:
        text = path if isinstance(path, str) else key_text(path)
        if text in self._flat.by_path:
            return self._flat.by_path[text]
        nodes = self._flat.nodes
        found = [text] if text in nodes else [p for p in nodes if unquoted(p) == text]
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
        return text in self._flat.by_path or text in self._other_paths

    @cached_property
    def _other_paths(self) -> set[str]:
        return {*self._flat.nodes, *map(unquoted, self._flat.nodes)}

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


def read_contents(target: Place, *, foreign: bool = True) -> Contents:
    """Read the manifest of a checkpoint, or the index of another tool's file."""
    with explained("open", target):
        for _ in range(3):  # a swap by two renames may pass between any two calls
            place = target.readable()
            try:
                if (kind := place.kind()) is None:
                    continue
                stamp = _stamp(place, kind)
                name, text = manifest_at(place, kind)
            except FileNotFoundError:
                continue
            if text is not None:
                return _own(target, name, text, stamp)
            if place.path == target.path and _stamp(place, kind) == stamp and place.kind():
                if not foreign:
                    raise CorruptCheckpointError(
                        f"{target} has lost its manifest, or never had one."
                    )
                return _foreign(target)
    raise MissingError(f"There is no checkpoint at {target}.")


def _stamp(place: Place, kind: str) -> Any:
    try:
        return place.stamp(LAYOUTS["zarr" if kind == "folder" else "hdf5"].ROOT)
    except FileNotFoundError:
        return None


@collector_paused()
def _own(place: Place, name: str, text: str, stamp: Any) -> Contents:
    with parsing(place):
        manifest = parse(text, place)
        LAYOUTS[name].validate(manifest)
    origin = Origin(place, name, manifest.about.id, manifest.base)
    origin.stamp = stamp
    arrays = {i: StoredArray(origin, entry) for i, entry in enumerate(manifest.entries)}

    def decode(importing: bool) -> Any:
        with parsing(place):
            return Decoder(arrays.__getitem__, importing).tree(manifest.tree)

    def metadata() -> Any:
        with parsing(place):
            return Decoder().value(manifest.metadata)

    about = manifest.about
    return Contents(place, name, decode, metadata, manifest, about.step, about.metrics)


def _foreign(place: Place) -> Contents:
    if not isinstance(place, LocalPlace):
        raise CheckpointError(
            f"{place} is not a checkpoint of pytree-nb. Download another tool's file to read it."
        )
    from .._foreign import open_foreign

    found = open_foreign(place)
    return Contents(place, found.format, lambda _: expand(found.tree), lambda: found.metadata)
