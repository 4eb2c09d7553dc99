"""The Zarr v3 layout: a folder for each array, and a file for each chunk."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np

from ...core._arrays.grid import Box, box_shape, whole
from ...core._arrays.spec import Array
from ...core._runtime.threads import run_all
from .._errors import Damage
from .._limits import MAX_MANIFEST, MAX_RATIO
from .._places.protocol import Readable, Writable
from . import chunk_codec
from .manifest import Entry, Manifest, checked, dumps
from .protocol import Layout, Render, WriteHints
from .zarr_documents import (
    COMMIT_MARKER,
    GROUP,
    MARK,
    ROOT,
    array_document,
    chunk_key,
    chunk_keys,
    comparable,
    groups,
    root_document,
)

_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_SMALL = 1 << 20


class _Earlier:
    """The chunks of another checkpoint, which a new one may share."""

    def __init__(self, place: Readable, manifest: Manifest) -> None:
        self.place = place.child(manifest.base)
        self._sums: dict[str, str] = {}
        for entry in manifest.entries:
            self._sums.update(zip(chunk_keys(entry), entry.checksums, strict=True))
        self._keys = {digest: key for key, digest in self._sums.items()}

    def twin(self, key: str, digest: str) -> str | None:
        """The key of a chunk with this checksum: the same key, if that will do."""
        return key if self._sums.get(key) == digest else self._keys.get(digest)


class Writer:
    """Writes chunks and documents. Several processes may each have one on the same place."""

    codec, gathers = "blosc", 0

    def __init__(self, place: Writable, hints: WriteHints) -> None:
        self.place = place
        self._previous = _Earlier(*hints.previous) if hints.previous else None
        self._replaced = _Earlier(*hints.replaced) if hints.replaced else None

    def declare(self, entries: list[Entry]) -> None:
        """Nothing needs a place beforehand."""

    def write(self, entry: Entry, number: int, box: Box, data: Array) -> int:
        key, shape = chunk_key(entry, box), box_shape(box)
        if entry.codec or not chunk_codec.is_prefix(shape, entry.cell):
            data = chunk_codec.padded(data, shape, entry)
        stored = chunk_codec.compress(data, entry) if entry.codec else data.data
        size = len(stored) if entry.codec else entry.cell_bytes
        # The step that is replaced goes, so what is shared with it is still this step's to count.
        for other, added in (self._previous, 0), (self._replaced, len(stored)):
            twin = other and other.twin(key, entry.checksums[number])
            if other and twin and self.place.share(key, stored, size, other.place, twin):
                return added
        self.place.write(key, stored, size)
        return len(stored)

    def finish(self, entries: list[Entry], manifest: Render, /) -> Render:
        run_all(self._document_tasks(entries), self.place.threads)
        return lambda base: root_document(manifest(base))

    def _document_tasks(self, entries: list[Entry]) -> Iterator[Callable[[], None]]:
        """Tasks that write each group's and array's zarr.json."""
        group = dumps(GROUP).encode()
        for name in groups(entries):
            yield functools.partial(self.place.write, f"{name}/{ROOT}", group)
        for entry in entries:
            document = dumps(array_document(entry)).encode()
            yield functools.partial(self.place.write, f"{entry.name}/{ROOT}", document)


class Reader:
    """Reads chunks during one call."""

    def __init__(self, place: Readable, base: str) -> None:
        self.place = place.child(base)
        self._sound_groups: set[str] = set()
        if base:
            place.total_size(base, [])  # raises for a link

    def finders(self) -> tuple[Reader]:
        return (self,)

    def close(self) -> None:
        """No file stays open."""

    def require(self, entry: Entry, box: Box) -> None:
        keys = chunk_keys(entry, box)
        size, wanted = self.place.total_size(entry.name, keys), entry.cell_bytes * len(keys)
        if size is not None and size * (MAX_RATIO if entry.codec else 1) < wanted:
            raise Damage(f"its chunks have {size:,} bytes, too few for {wanted:,}")

    def read(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        key, shape = chunk_key(entry, box), box_shape(box)
        if entry.codec:
            full = chunk_codec.decompress(
                self.place.read(key, chunk_codec.most_stored(entry)), entry
            )
        elif chunk_codec.is_prefix(shape, entry.cell):
            return self.place.read_into(key, out.data, entry.cell_bytes)
        else:
            full = np.empty(entry.cell_bytes, np.uint8)
            self.place.read_into(key, full.data, len(full))
        chunk_codec.unpad(full, shape, entry, out)

    def read_small(self, entries: list[Entry]) -> Iterator[memoryview | None]:
        for entry in entries:
            out = np.empty(entry.cell_bytes, np.uint8)
            try:
                self.read(entry, 0, whole(entry.cell), out)
            except (Damage, OSError):  # `read` will be asked again, and then it counts
                yield None
            else:
                yield out.data

    def require_plain(self, entry: Entry) -> None:
        """Raise unless other Zarr readers would see the same array."""
        expected = array_document(entry)
        try:
            found = json.loads(self.place.read(f"{entry.name}/{ROOT}", _SMALL))
            found["attributes"] = {k: found["attributes"][k] for k in expected["attributes"]}
            same = comparable(found, expected) == comparable(expected, expected)
        except (LookupError, TypeError, ValueError, RecursionError):
            same = False
        if not same:
            raise Damage("its zarr.json does not describe it")
        for name in groups([entry]) - self._sound_groups:
            try:
                group = json.loads(self.place.read(f"{name}/{ROOT}", _SMALL))
                same = type(group) is dict and GROUP.items() <= group.items()
            except (FileNotFoundError, ValueError, RecursionError):
                same = False
            if not same:
                raise Damage("a group above it has no sound zarr.json")
            self._sound_groups.add(name)


def _root(place: Readable) -> bytes | bytearray | None:
    try:
        data = place.read(ROOT, 2 * MAX_MANIFEST + 1024)
    except FileNotFoundError:
        return None
    return data if MARK in data else None


class ZarrLayout(Layout):
    name, step_suffix, manifest_key = "zarr", ".zarr", ROOT
    is_folder = many_writers = True

    def reader(self, place: Readable, base: str) -> Reader:
        return Reader(place, base)

    def writer(self, place: Writable, hints: WriteHints) -> nullcontext[Writer]:
        return nullcontext(Writer(place, hints))

    def missing_chunks(self, place: Writable, entries: list[Entry]) -> list[Entry]:
        present = set(place.staged_keys())
        return [entry for entry in entries if not present.issuperset(chunk_keys(entry))]

    def is_marked(self, place: Readable) -> bool:
        return _root(place) is not None

    def read_manifest(self, place: Readable) -> str | None:
        data = _root(place)
        if data is None:
            return None
        # Only the two strings are parsed, so that whatever else is in the file costs nothing.
        text = data.decode("latin-1")
        found = []
        for key in ("checksum", "manifest"):
            start = re.search(rf'"pytree_nb_{key}"\s*:\s*(?=")', text)
            if start is None:
                raise Damage(f"its {key} is missing")
            found.append(json.JSONDecoder().raw_decode(text, start.end())[0])
        if not text.rstrip().endswith("}"):
            raise Damage("it is cut short")
        return checked(found[1].encode("ascii"), found[0])

    def validate(self, manifest: Manifest) -> None:
        if any(entry.codec not in (None, Writer.codec) for entry in manifest.entries):
            raise Damage("it names a codec of another format")

    def foreign_parts(self, place: Writable, manifest: Manifest | None) -> list[str]:
        names = set()
        found = []
        if manifest is not None:
            own = {entry.name for entry in manifest.entries} | groups(manifest.entries)
            names = {"", *(f"{manifest.base}/{name}".lstrip("/") for name in (*own, ""))}
            try:
                added = json.loads(place.read(ROOT, 2 * MAX_MANIFEST + 1024))["attributes"]
                found = [f"the attribute {k}" for k in added if not k.startswith(MARK.decode())]
            except (LookupError, TypeError, ValueError, RecursionError):
                pass
        for key in place.keys():  # noqa: SIM118 - a place is no dict
            folder, _, name = key.rpartition("/")
            ours = COMMIT_MARKER.own_names.fullmatch(name) and (
                manifest is None or folder in names or f"{folder}/" in names
            )
            if not ours and not _LITTER.fullmatch(name):
                found.append(key)
        return found
