"""What a layout offers. A layout is a way to store a manifest and its chunks: HDF5 or Zarr."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ...core._arrays.grid import Box
from ...core._arrays.spec import Array
from .._places.protocol import Readable, Writable
from .manifest import Entry, Manifest

Render = Callable[[str], bytes]
"""Gives a document's bytes, from the folder that holds the arrays ("" for the top)."""


class ChunkFinder(Protocol):
    """One way to find a layout's chunks."""

    def require(self, entry: Entry, box: Box) -> None:
        """Raise unless about as many bytes are stored as reading `box` would allocate."""

    def read(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        """Fill `out` with the bytes of one chunk."""


class ChunkSource(Protocol):
    """Reads a checkpoint's chunks during one call, from any number of threads."""

    def finders(self) -> tuple[ChunkFinder, ...]:
        """The ways to find a chunk, the quickest first."""

    def read_small(self, entries: list[Entry]) -> Iterable[memoryview | None]:
        """The unverified bytes of each single-chunk array, or None to leave it to a finder."""

    def require_plain(self, entry: Entry) -> None:
        """Raise unless the format's own library would see the same array."""

    def close(self) -> None: ...


class ChunkSink(Protocol):
    """Writes the chunks of a new checkpoint, from any number of threads.

    Attributes:
        codec: The codec that it compresses with.
        gathers: The size up to which writes are buffered and joined.
    """

    codec: str
    gathers: int

    def declare(self, entries: list[Entry]) -> None:
        """Make room for these arrays, before any chunk of theirs is written."""

    def write(self, entry: Entry, number: int, box: Box, data: Array) -> int:
        """Store one chunk, whose checksum is in `entry`. Gives the bytes that it adds."""

    def finish(self, entries: list[Entry], manifest: Render, /) -> Render | None:
        """Write all but the chunks. A folder returns its commit marker, for `Staging.commit`."""


class Reusable(NamedTuple):
    """An earlier checkpoint in the same layout, whose chunks a new one may share."""

    place: Readable
    manifest: Manifest


class WriteHints(NamedTuple):
    """What is known of a checkpoint before it is written. A layout uses what helps it.

    Attributes:
        manifest_size: Gives a little more than the manifest's likely size.
        previous: The step before it.
        replaced: The step that it overwrites.
    """

    arrays: int = 0
    manifest_size: Callable[[], int] = lambda: 0
    previous: Reusable | None = None
    replaced: Reusable | None = None


class Layout(Protocol):
    """One way to store a checkpoint of ours. docs/format.md specifies each.

    Attributes:
        name: What `Checkpoint.format` and a store's settings call it.
        step_suffix: The end of a step's name in a store.
        manifest_key: The key of the file that holds the manifest.
        many_writers: Whether several processes can write one checkpoint together.
    """

    name: str
    step_suffix: str
    is_folder: bool
    manifest_key: str
    many_writers: bool

    def is_marked(self, place: Readable) -> bool:
        """Whether `place` is a checkpoint of ours, sound or not."""

    def read_manifest(self, place: Readable) -> str | None:
        """The checked text of the manifest, or None if `place` is not a checkpoint of ours."""

    def validate(self, manifest: Manifest) -> None:
        """Raise `Damage` if the manifest breaks a rule of this layout."""

    def reader(self, place: Readable, base: str) -> ChunkSource:
        """Start to read. `base` is the folder that holds the arrays, if there is one."""

    def writer(self, place: Writable, hints: WriteHints) -> AbstractContextManager[ChunkSink]:
        """Start to write into a staging place."""

    def missing_chunks(self, place: Writable, entries: list[Entry]) -> list[Entry]:
        """After a write by several processes, the arrays that lack a chunk."""
        return []

    def foreign_parts(self, place: Writable, manifest: Manifest | None) -> list[str]:
        """What a checkpoint holds that we did not write. `manifest` is None if it is damaged."""
