"""Reading the manifest of a checkpoint of ours, or the index of another tool's file."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...core._json.decode import Decoder
from ...core._runtime.gc_pause import collector_paused
from .._errors import CorruptCheckpointError, MissingError, ReplacedError, explained, replaced
from .._look_again import SWAP_TRIES, look_again
from .._native.layouts import layout_of, manifest_at
from .._native.manifest import Manifest, parse, parsing
from .._native.protocol import Layout
from .._native.stored_array import CheckpointHandle, StoredArray
from .._places.protocol import PlaceKind, Readable
from .process_trees import ProcessTrees

if TYPE_CHECKING:
    from .._foreign.opening import CacheOf


@dataclass(frozen=True)
class Contents:
    """What was read on opening a checkpoint of any format.

    Attributes:
        decode: Gives the tree or its `Flat`. Its argument allows an import of JAX or PyTorch.
        checksummed: Whether every stored byte has a checksum, so that any damage is noticed.
        loose_keys: Whether the format has lost the types of keys, and empty nodes.
        manifest: Only a checkpoint of ours has one. A later step reuses its entries.
        logged: Gives the metrics that its run has logged at its step, beside its own.
        processes: The tree of each process, if several saved it and they differed.
        file: If a folder was named, the file in it that was read.
        parts: The files that were read, unless that is just `place`.
        below: The path of the node that `decode` gives, if that is not the root.
    """

    place: Readable
    format: str
    decode: Callable[[bool], object]
    metadata: Callable[[], object]
    checksummed: bool = False
    loose_keys: bool = False
    manifest: Manifest | None = None
    file: str | None = None
    parts: tuple[Readable, ...] = ()
    time: float | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    logged: Callable[[], dict[str, float]] = dict
    processes: ProcessTrees | None = None
    below: str = ""

    @property
    def paths(self) -> set[str]:
        """The path or URL of each file and folder that was read."""
        return {x.path for x in (self.place, *self.parts)}

    @property
    def has_models(self) -> bool:
        """Whether it is a checkpoint of ours that keeps the files of a model."""
        return bool(self.manifest and self.manifest.models)


def read_contents(
    target: Readable, *, foreign: bool = True, cache_of: CacheOf | None = None
) -> Contents:
    """Open what is at `target`. Without `foreign`, anything but a checkpoint of ours is damage."""
    with explained("open", target):
        try:
            kind, text, stamp = look_again(lambda: _find_manifest(target), SWAP_TRIES)
        except ReplacedError:
            raise MissingError(f"There is no checkpoint at {target}.") from None
        if text is not None:
            return _open_native(target, layout_of(kind), text, stamp, cache_of)
        if not foreign:
            raise CorruptCheckpointError(f"{target} has lost its manifest, or never had one.")
        return _open_foreign(target, cache_of)


def _find_manifest(target: Readable) -> tuple[PlaceKind, str | None, Hashable]:
    """The kind of `target`, its manifest if it is ours, and the manifest's stamp."""
    place = target.readable()
    try:
        if kind := place.kind():
            stamp, text = _stamp(place, kind), manifest_at(place, kind)
            if text is not None:
                return kind, text, stamp
            if place.path == target.path and _is_unchanged(place, kind, stamp):
                return kind, text, stamp
    except MissingError:  # the place has said why
        raise
    except FileNotFoundError:
        pass
    raise replaced(target)


def _is_unchanged(place: Readable, kind: PlaceKind, stamp: Hashable) -> bool:
    """Whether no save replaced the place while we looked for a manifest and found none.

    If one did, its checkpoint would be taken for plain HDF5 or Zarr, and lose its structure.
    """
    if _stamp(place, kind) != stamp or not place.kind():
        return False
    # A remote place has no stamps, so look for the manifest again.
    return place.is_local or manifest_at(place, kind) is None


def _stamp(place: Readable, kind: PlaceKind) -> Hashable:
    try:
        return place.stamp(layout_of(kind).manifest_key)
    except FileNotFoundError:
        return None


@collector_paused()
def _open_native(
    place: Readable, layout: Layout, text: str, stamp: Hashable, cache_of: CacheOf | None
) -> Contents:
    with parsing(place):
        manifest = parse(text, place)
        layout.validate(manifest)
    origin = CheckpointHandle(
        place, layout, manifest, stamp, cache_of(place, ()) if cache_of else None
    )
    arrays = {i: StoredArray(origin, entry) for i, entry in enumerate(manifest.entries)}

    def decode(importing: bool) -> object:
        with parsing(place):
            return Decoder(arrays.__getitem__, importing).tree(manifest.tree)

    def metadata() -> object:
        with parsing(place):
            return Decoder().value(manifest.metadata)

    def decode_process(rank: int, importing: bool) -> object:
        assert manifest.processes is not None
        own = manifest.processes.own[rank]
        with parsing(place):
            decoder = Decoder(lambda i: arrays[own.arrays.get(i, i)], importing)
            return decoder.tree(own.applied_to(manifest.tree))

    about, differing = manifest.about, manifest.processes
    trees = differing and ProcessTrees(len(differing.own), differing.paths, decode_process)
    return Contents(
        place,
        layout.name,
        trees.decode_own if trees else decode,
        metadata,
        checksummed=True,
        manifest=manifest,
        time=about.time,
        step=about.step,
        metrics=about.metrics,
        processes=trees or None,
    )


def _open_foreign(place: Readable, cache_of: CacheOf | None) -> Contents:
    from .._foreign.opening import open_foreign

    found, flat = open_foreign(place, cache_of)
    return Contents(
        place,
        found.format,
        lambda _: flat,
        lambda: found.metadata,
        loose_keys=found.loose_keys,
        file=found.file,
        parts=found.parts,
    )
