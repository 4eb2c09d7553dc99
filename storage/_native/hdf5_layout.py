"""The HDF5 layout: one file, with a dataset for each array."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from .._errors import Damage
from .._limits import MAX_MANIFEST
from .._places.local_files import File
from .._places.protocol import Readable, Writable
from . import chunk_codec
from .hdf5_offsets import LOCATOR, SIGNATURE
from .hdf5_read import Reader, open_library, read_bytes
from .manifest import Manifest, checked, checksum
from .protocol import ChunkSink, Layout, WriteHints

_HEAD = 4096 + len(SIGNATURE)


class Hdf5Layout(Layout):
    name, step_suffix, manifest_key = "hdf5", ".h5", ""
    is_folder = many_writers = False

    def reader(self, place: Readable, base: str) -> Reader:
        return Reader(place)

    @contextmanager
    def writer(self, place: Writable, hints: WriteHints) -> Iterator[ChunkSink]:
        from .hdf5_write import Writer  # it imports h5py, which reading seldom needs

        with File.create(place.path) as file, closing(Writer(file)) as writer:
            writer.start(hints.manifest_size(), hints.arrays)
            yield writer

    def is_marked(self, place: Readable) -> bool:
        with closing(place.open()) as blob:
            return LOCATOR.search(read_bytes(blob, 0, _HEAD)) is not None

    def read_manifest(self, place: Readable) -> str | None:
        with closing(place.open()) as blob:
            head = read_bytes(blob, 0, _HEAD)
            signed = any(head[at:].startswith(SIGNATURE) for at in (0, 512, 1024, 2048, 4096))
            # Another format may hold the text, as a zip does that holds one of our files.
            found = LOCATOR.search(head) if signed or head[4:8] == SIGNATURE[4:] else None
            found = found or (LOCATOR.search(head) if head[:4] == SIGNATURE[:4] else None)
            if found and int(found[2], 16) <= MAX_MANIFEST:
                text = read_bytes(blob, int(found[1], 16), int(found[2], 16))
                if checksum(text) == found[3].decode():
                    return checked(text, found[3].decode())
            if not signed and not found:
                return None
            with closing(open_library(blob)) as library:
                stored = library.manifest()
            if stored is None and found:
                raise Damage("it is missing")
            return None if stored is None else checked(*stored)

    def validate(self, manifest: Manifest) -> None:
        """No two chunks may overlap, or a small file could stand for any number of arrays."""
        spans: list[tuple[int | None, ...]] = []
        spec, nbytes = None, 0
        for entry in manifest.entries:
            if not entry.checksums:
                continue
            if entry.codec is None:
                if entry.spec is not spec:  # arrays that are alike share theirs, and their cell
                    spec, nbytes = entry.spec, entry.spec.nbytes
                    if not chunk_codec.is_prefix(spec.shape, entry.cell):
                        raise Damage(f"the chunks of {entry.name!r} are not runs of its bytes")
                spans.append((entry.offset, nbytes))
            elif entry.codec == "deflate" and len(entry.extents or ()) == len(entry.checksums):
                spans += map(tuple, entry.extents or ())
            else:
                raise Damage(f"the chunks of {entry.name!r} have no places")
        end = 0
        for offset, size in sorted(spans):
            if type(offset) is not int or type(size) is not int or offset < end or size < 1:
                raise Damage("two chunks overlap")
            end = offset + size

    def foreign_parts(self, place: Writable, manifest: Manifest | None) -> list[str]:
        """Only a file that can be read is searched for them."""
        if manifest is None:
            return []
        with closing(place.open()) as blob:
            try:
                with closing(open_library(blob)) as library:
                    return library.foreign_parts(manifest)
            except Damage:
                return []
