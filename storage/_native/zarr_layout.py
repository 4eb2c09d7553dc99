"""The Zarr v3 layout: a folder for each array, and a file for each chunk."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...core._arrays.dtypes import dtype_to_json, is_ml
from ...core._arrays.grid import Box, box_shape, cells, whole
from ...core._arrays.spec import Array, DType
from ...core._runtime.threads import run_all
from .._errors import Damage
from .._limits import MAX_MANIFEST, MAX_RATIO
from .._places.protocol import CommitMarker, Readable, Writable
from . import chunk_codec
from .manifest import Entry, Manifest, checked, checksum, dumps
from .protocol import Layout, Render, WriteHints

ROOT = "zarr.json"
COMMIT_MARKER = CommitMarker(ROOT, re.compile(r"zarr\.json|c(\.\d+)*"), "Zarr group")
MARK = b"pytree_nb_"  # it starts two keys, so one flipped bit cannot make the group look plain
GROUP = {"zarr_format": 3, "node_type": "group"}

_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_SMALL = 1 << 20


@functools.lru_cache(maxsize=256)
def _data_type(dtype: DType) -> tuple[object, object, bool]:
    """Zarr's type and fill value, and whether that type is exact. None means raw bytes."""
    size = dtype.itemsize
    if is_ml(dtype):  # zarr-python cannot even list a group that names one of these
        return f"uint{8 * size}", 0, False
    if dtype.kind in "biu" or dtype.name in ("float16", "float32", "float64"):
        return dtype.name, False if dtype.kind == "b" else 0, True
    if dtype.name in ("complex64", "complex128"):
        return dtype.name, [0, 0], True
    if dtype.kind in "US" and size:
        name = "fixed_length_utf32" if dtype.kind == "U" else "null_terminated_bytes"
        return {"name": name, "configuration": {"length_bytes": size}}, "", True
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        settings = {"unit": unit, "scale_factor": scale}
        return {"name": f"numpy.{dtype.type.__name__}", "configuration": settings}, 0, True
    return None, 0, False


def _array_document(entry: Entry) -> dict[str, Any]:
    """The zarr.json of an array."""
    dtype = entry.spec.dtype
    data_type, fill, is_exact = _data_type(dtype)
    width = [dtype.itemsize] if data_type is None else []
    endian = "big" if dtype.str[0] == ">" else "little"
    codecs: list[object] = [{"name": "bytes", "configuration": {"endian": endian}}]
    if entry.codec:
        settings = {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle"}
        sizes = {"typesize": chunk_codec.element_width(entry), "blocksize": chunk_codec.BLOSC_BLOCK}
        codecs.append({"name": "blosc", "configuration": settings | sizes})
    attributes = {} if is_exact else {"dtype": dtype_to_json(dtype)}
    name = entry.name.replace("/", ":")
    cell = [*entry.cell, *(max(n, 1) for n in width)]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [*entry.spec.shape, *width],
        "data_type": data_type or "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cell}},
        # With dots, an array's chunks need no folders of their own.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill,
        "codecs": codecs,
        # xarray needs them. No two arrays share one, and no array's own name has a colon.
        "dimension_names": [f"{name}:{axis}" for axis in range(len(cell))],
        "attributes": attributes | ({"aliases": entry.aliases} if entry.aliases else {}),
    }


def _chunk_key(entry: Entry, box: Box) -> str:
    at = "".join([f".{s.start // c}" for s, c in zip(box, entry.cell, strict=True)])
    raw = _data_type(entry.spec.dtype)[0] is None
    return f"{entry.name}/c{at}.0" if raw else f"{entry.name}/c{at}"


def chunk_keys(entry: Entry, within: Box | None = None) -> list[str]:
    boxes = cells(entry.spec.shape, entry.cell, within) if entry.checksums else ()
    return [_chunk_key(entry, box) for _, box in boxes]


def _groups(entries: list[Entry]) -> set[str]:
    """The names of the groups above these arrays."""
    found: set[str] = set()
    for entry in entries:
        name = entry.name
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return found


def _root_document(manifest: bytes) -> bytes:
    # The manifest is a string in here, so its bytes survive a tool that rewrites the attributes.
    held = {"pytree_nb_checksum": checksum(manifest), "pytree_nb_manifest": manifest.decode()}
    return dumps(GROUP | {"attributes": held}).encode()


def _comparable(document: dict[str, Any], expected: Mapping[str, object]) -> dict[str, object]:
    """An array's document without the parts that are optional, or that zarr-python may rewrite."""
    one_byte = expected["data_type"] in ("bool", "int8", "uint8") or "null_term" in str(expected)
    found = {key: document[key] for key in expected if key not in ("fill_value", "dimension_names")}
    # The first codec gives the byte order, which single bytes do not have.
    codecs = document["codecs"][1:] if one_byte else document["codecs"]
    return found | {"codecs": codecs}


class _ShareableChunks:
    """The chunks of another checkpoint, which a new one may share."""

    def __init__(self, place: Readable, manifest: Manifest) -> None:
        self.place = place.child(manifest.base)
        self._sums: dict[str, str] = {}
        for entry in manifest.entries:
            self._sums.update(zip(chunk_keys(entry), entry.checksums, strict=True))
        self._keys = {digest: key for key, digest in self._sums.items()}

    def twin(self, key: str, digest: str) -> str | None:
        """The key of a chunk with this checksum, preferring `key` itself."""
        return key if self._sums.get(key) == digest else self._keys.get(digest)


class ZarrWriter:
    """Writes chunks and documents. Several processes may each have one on the same place."""

    codec, gathers = "blosc", 0

    def __init__(self, place: Writable, hints: WriteHints) -> None:
        self.place = place
        self._previous = _ShareableChunks(*hints.previous) if hints.previous else None
        self._replaced = _ShareableChunks(*hints.replaced) if hints.replaced else None

    def declare(self, entries: list[Entry]) -> None:
        """Zarr allocates nothing in advance."""

    def write(self, entry: Entry, number: int, box: Box, data: Array) -> int:
        key, shape = _chunk_key(entry, box), box_shape(box)
        if entry.codec or not chunk_codec.is_prefix(shape, entry.cell):
            data = chunk_codec.padded(data, shape, entry)
        stored = chunk_codec.compress(data, entry) if entry.codec else data.data
        size = len(stored) if entry.codec else entry.cell_bytes
        # The replaced step will be deleted, so a chunk shared with it still counts as new.
        for other, added in (self._previous, 0), (self._replaced, len(stored)):
            twin = other and other.twin(key, entry.checksums[number])
            if other and twin and self.place.share(key, stored, size, other.place, twin):
                return added
        self.place.write(key, stored, size)
        return len(stored)

    def finish(self, entries: list[Entry], manifest: Render, /) -> Render:
        run_all(self._document_tasks(entries), self.place.threads)
        return lambda base: _root_document(manifest(base))

    def _document_tasks(self, entries: list[Entry]) -> Iterator[Callable[[], None]]:
        """Tasks that write each group's and array's zarr.json."""
        group = dumps(GROUP).encode()
        for name in _groups(entries):
            yield functools.partial(self.place.write, f"{name}/{ROOT}", group)
        for entry in entries:
            document = dumps(_array_document(entry)).encode()
            yield functools.partial(self.place.write, f"{entry.name}/{ROOT}", document)


class _ZarrReader:
    """Reads chunks during one call."""

    def __init__(self, place: Readable, base: str) -> None:
        self.place = place.child(base)
        self._sound_groups: set[str] = set()
        if base:
            place.total_size(base, [])  # raises for a link

    def finders(self) -> tuple[_ZarrReader]:
        return (self,)

    def close(self) -> None:
        """No file stays open."""

    def require(self, entry: Entry, box: Box) -> None:
        keys = chunk_keys(entry, box)
        size, wanted = self.place.total_size(entry.name, keys), entry.cell_bytes * len(keys)
        if size is not None and size * (MAX_RATIO if entry.codec else 1) < wanted:
            raise Damage(f"its chunks have {size:,} bytes, too few for {wanted:,}")

    def read(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        key, shape = _chunk_key(entry, box), box_shape(box)
        if entry.codec:
            packed = self.place.read(key, chunk_codec.max_compressed_size(entry))
            return chunk_codec.decompress(packed, shape, entry, out)
        if chunk_codec.is_prefix(shape, entry.cell):
            return self.place.read_into(key, out.data, entry.cell_bytes)
        full = np.empty(entry.cell_bytes, np.uint8)
        self.place.read_into(key, full.data, len(full))
        chunk_codec.unpad(full, shape, entry, out)

    def read_small(self, entries: list[Entry]) -> Iterator[memoryview | None]:
        for entry in entries:
            out = np.empty(entry.cell_bytes, np.uint8)
            try:
                self.read(entry, 0, whole(entry.cell), out)
            except (Damage, OSError):  # the caller reads it again, and reports the error
                yield None
            else:
                yield out.data

    def require_plain(self, entry: Entry) -> None:
        """Raise unless other Zarr readers would see the same array."""
        expected = _array_document(entry)
        try:
            found = json.loads(self.place.read(f"{entry.name}/{ROOT}", _SMALL))
            found["attributes"] = {k: found["attributes"][k] for k in expected["attributes"]}
            same = _comparable(found, expected) == _comparable(expected, expected)
        except (LookupError, TypeError, ValueError, RecursionError):
            same = False
        if not same:
            raise Damage("its zarr.json does not describe it")
        for name in _groups([entry]) - self._sound_groups:
            try:
                group = json.loads(self.place.read(f"{name}/{ROOT}", _SMALL))
                same = type(group) is dict and GROUP.items() <= group.items()
            except (FileNotFoundError, ValueError, RecursionError):
                same = False
            if not same:
                raise Damage("a group above it has no sound zarr.json")
            self._sound_groups.add(name)


def _read_root(place: Readable) -> bytes | bytearray | None:
    try:
        data = place.read(ROOT, 2 * MAX_MANIFEST + 1024)
    except FileNotFoundError:
        return None
    return data if MARK in data else None


class ZarrLayout(Layout):
    name, step_suffix, manifest_key = "zarr", ".zarr", ROOT
    is_folder = many_writers = True

    def reader(self, place: Readable, base: str) -> _ZarrReader:
        return _ZarrReader(place, base)

    def writer(self, place: Writable, hints: WriteHints) -> nullcontext[ZarrWriter]:
        return nullcontext(ZarrWriter(place, hints))

    def missing_chunks(self, place: Writable, entries: list[Entry]) -> list[Entry]:
        present = set(place.staged_keys())
        return [entry for entry in entries if not present.issuperset(chunk_keys(entry))]

    def is_marked(self, place: Readable) -> bool:
        return _read_root(place) is not None

    def read_manifest(self, place: Readable) -> str | None:
        data = _read_root(place)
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
        if any(entry.codec not in (None, ZarrWriter.codec) for entry in manifest.entries):
            raise Damage("it names a codec of another format")

    def foreign_parts(self, place: Writable, manifest: Manifest | None) -> list[str]:
        names = set()
        found = []
        if manifest is not None:
            own = {entry.name for entry in manifest.entries} | _groups(manifest.entries)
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
