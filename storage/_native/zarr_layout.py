"""The Zarr v3 layout: a folder for each array, and a file for each chunk."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core._arrays.dtypes import dtype_to_json, is_ml
from ...core._arrays.grid import Box, box_shape, cells
from ...core._arrays.spec import Array, DType
from .._errors import Damage
from .._limits import MAX_BYTES, MAX_RATIO
from .._places.protocol import Place
from . import chunk_codec
from .manifest import Entry, Manifest, checked, checksum, dumps

ROOT = "zarr.json"
_MARK = b"pytree_nb_"  # it starts two keys, so that no one flipped bit makes the group look plain
_GROUP = {"zarr_format": 3, "node_type": "group"}
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_CHUNK = re.compile(r"c(\.\d+)*")
_SMALL = 1 << 20


@functools.lru_cache(maxsize=256)
def _data_type(dtype: DType) -> tuple[Any, Any, bool]:
    """Zarr's type and fill value, and whether they are the true ones. None is for raw bytes."""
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
    dtype = entry.spec.dtype
    data_type, fill, true = _data_type(dtype)
    width = [dtype.itemsize] if data_type is None else []
    endian = "big" if dtype.str[0] == ">" else "little"
    codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": endian}}]
    if entry.codec:
        settings = {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle"}
        sizes = {"typesize": chunk_codec.element_width(entry), "blocksize": chunk_codec.BLOSC_BLOCK}
        codecs.append({"name": "blosc", "configuration": settings | sizes})
    attributes = {} if true else {"dtype": dtype_to_json(dtype)}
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
        "attributes": attributes | ({"aliases": entry.aliases} if entry.aliases else {}),
    }


def chunk_key(entry: Entry, box: Box) -> str:
    at = "".join([f".{s.start // c}" for s, c in zip(box, entry.cell, strict=True)])
    raw = _data_type(entry.spec.dtype)[0] is None
    return f"{entry.name}/c{at}.0" if raw else f"{entry.name}/c{at}"


def _chunk_keys(entry: Entry, within: Box | None = None) -> list[str]:
    boxes = cells(entry.spec.shape, entry.cell, within) if entry.checksums else ()
    return [chunk_key(entry, box) for _, box in boxes]


def lacking_chunks(place: Place, entries: list[Entry]) -> list[str]:
    """The paths of the arrays of which a chunk is not in the folder that is being written."""
    present = set(place.staged_keys())
    return [
        entry.path or "(root)" for entry in entries if not present.issuperset(_chunk_keys(entry))
    ]


def _groups(entries: list[Entry]) -> set[str]:
    found: set[str] = set()
    for entry in entries:
        name = entry.name
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return found


def root_document(manifest: bytes) -> bytes:
    # The manifest is a string in here, so its bytes survive a tool that rewrites the attributes.
    held = {"pytree_nb_checksum": checksum(manifest), "pytree_nb_manifest": manifest.decode()}
    return dumps(_GROUP | {"attributes": held}).encode()


class Earlier:
    """The chunks of another checkpoint, which a new one may share."""

    def __init__(self, place: Place, manifest: Manifest) -> None:
        self.place = place.child(manifest.base)
        self._sums: dict[str, str] = {}
        for entry in manifest.entries:
            self._sums.update(zip(_chunk_keys(entry), entry.checksums, strict=True))
        self._keys = {digest: key for key, digest in self._sums.items()}

    def twin(self, key: str, digest: str) -> str | None:
        """The key of a chunk with this checksum: the same key, if that will do."""
        return key if self._sums.get(key) == digest else self._keys.get(digest)


class Writer:
    """Writes chunks and documents. Several processes may each have one on the same place."""

    codec, gathers = "blosc", 0

    def __init__(
        self, place: Place, previous: Earlier | None = None, replaced: Earlier | None = None
    ) -> None:
        self.place, self._previous, self._replaced = place, previous, replaced

    def declare(self, entries: list[Entry]) -> None:
        """Nothing needs a place beforehand."""

    def write(self, entry: Entry, number: int, box: Box, data: Array) -> int:
        key, shape = chunk_key(entry, box), box_shape(box)
        stored: Any = data
        if entry.codec or not chunk_codec.is_prefix(shape, entry.cell):
            stored = chunk_codec.padded(data, shape, entry)
        if entry.codec:
            stored = chunk_codec.compress(stored, entry)
        size = len(stored) if entry.codec else entry.cell_bytes
        # The step that is replaced goes, so what is shared with it is still this step's to count.
        for other, added in (self._previous, 0), (self._replaced, len(stored)):
            twin = other and other.twin(key, entry.checksums[number])
            if other and twin and self.place.share(key, stored, size, other.place, twin):
                return added
        self.place.write(key, stored, size)
        return len(stored)

    def document_tasks(self, entries: list[Entry]) -> Iterator[Callable[[], None]]:
        """Tasks that write each group's and array's zarr.json."""
        group = dumps(_GROUP).encode()
        for name in _groups(entries):
            yield functools.partial(self.place.write, f"{name}/{ROOT}", group)
        for entry in entries:
            document = dumps(_array_document(entry)).encode()
            yield functools.partial(self.place.write, f"{entry.name}/{ROOT}", document)


def is_marked(place: Place) -> bool:
    """Whether a folder is a checkpoint of ours, sound or not."""
    return _root(place) is not None


def _root(place: Place) -> bytes | bytearray | None:
    try:
        data = place.read(ROOT, 2 * MAX_BYTES + 1024)
    except FileNotFoundError:
        return None
    return data if _MARK in data else None


def read_manifest(place: Place) -> str | None:
    """The checked text of the manifest, or None if the folder is not one of ours."""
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


def validate(manifest: Manifest) -> None:
    if any(entry.codec not in (None, Writer.codec) for entry in manifest.entries):
        raise Damage("it names a codec of another format")


class Reader:
    """Reads chunks during one call."""

    def __init__(self, place: Place, base: str = "") -> None:
        self.place = place.child(base)
        self._sound_groups: set[str] = set()
        if base:
            place.total_size(base, [])  # raises for a link

    def ways(self) -> tuple[Reader]:
        return (self,)

    def close(self) -> None:
        """No file stays open."""

    def require(self, entry: Entry, box: Box) -> None:
        keys = _chunk_keys(entry, box)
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
            return self.place.read_into(key, out, entry.cell_bytes)
        else:
            full = np.empty(entry.cell_bytes, np.uint8)
            self.place.read_into(key, full, len(full))
        chunk_codec.unpad(full, shape, entry, out)

    def read_small(self, entries: list[Entry]) -> Iterator[None]:
        """Each has its own file, so there is no quicker way than `read`."""
        return (None for _ in entries)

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
                same = type(group) is dict and _GROUP.items() <= group.items()
            except (FileNotFoundError, ValueError, RecursionError):
                same = False
            if not same:
                raise Damage("a group above it has no sound zarr.json")
            self._sound_groups.add(name)


def _comparable(document: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """Less what zarr-python spells in its own way when it adds an attribute."""
    one_byte = expected["data_type"] in ("bool", "int8", "uint8") or "null_term" in str(expected)
    found = {key: document[key] for key in expected if key != "fill_value"}
    return found | {"codecs": document["codecs"][one_byte:]}


def foreign_parts(place: Place, manifest: Manifest | None) -> list[str]:
    """What a checkpoint of ours holds besides its own files. `manifest` is None if unreadable."""
    names = set()
    found = []
    if manifest is not None:
        own = {entry.name for entry in manifest.entries} | _groups(manifest.entries)
        names = {"", *(f"{manifest.base}/{name}".lstrip("/") for name in (*own, ""))}
        try:
            added = json.loads(place.read(ROOT, 2 * MAX_BYTES + 1024))["attributes"]
            found = [f"the attribute {k}" for k in added if not k.startswith(_MARK.decode())]
        except (LookupError, TypeError, ValueError, RecursionError):
            pass
    for key in place.keys():  # noqa: SIM118 - a place is no dict
        folder, _, name = key.rpartition("/")
        ours = (name == ROOT or _CHUNK.fullmatch(name)) and (
            manifest is None or folder in names or f"{folder}/" in names
        )
        if not ours and not _LITTER.fullmatch(name):
            found.append(key)
    return found
