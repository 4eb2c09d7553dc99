"""The groups and arrays of a plain Zarr folder, as a tree of lazy arrays."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore, StorePath

from ....core._arrays.dtypes import is_ml, ml_dtype
from ....core._arrays.grid import BLOCK_BYTES, Box, grouped
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, DType, Spec
from ....core._libraries.blame import library_fault
from ....core._runtime.text import natural_key
from ..._errors import CheckpointError, Refusal, ReplacedError
from ..._limits import require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Foreign, ForeignArray, Unreadable
from ..files import files_below, read_json, stored_bytes
from .plain_strings import StringBudget, Unsupported, nested
from .plain_zarr_codecs import STRINGS, safe_v2, safe_v3

_STRING_TYPES = ("string", "bytes", "variable_length_bytes")
_CHUNK_COST = 4096  # a chunk that is not stored takes as long to fill as these bytes take to read
_OF_ANY_NODE = ("zarr_format", "node_type", "attributes")
_FIELDS = {
    "group": (*_OF_ANY_NODE, "consolidated_metadata"),
    "array": (
        *(*_OF_ANY_NODE, "shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value"),
        *("codecs", "storage_transformers", "dimension_names"),
    ),
}


def _name(extension: Any) -> object:
    return extension.get("name") if isinstance(extension, dict) else extension


def _is_optional(extension: object) -> bool:
    return isinstance(extension, dict) and extension.get("must_understand") is False


def _checked_document(file: str, record: Any) -> dict[str, Any]:
    """A node's document without its optional extensions. Raises if it needs an unknown one."""
    version = record.get("zarr_format") if isinstance(record, dict) else None
    if version != (3 if file == "zarr.json" else 2):
        raise Unsupported(f"its {file} gives the version {version!r}, and we read Zarr 2 and 3")
    if version == 2:
        return {**record}
    if (kind := record.get("node_type")) not in tuple(_FIELDS):
        raise Unsupported(f"it is a node of the unknown kind {kind!r}")
    for key, value in record.items():
        # Tools add their own keys to groups, so in a group only an explicit flag makes one needed.
        insists = isinstance(value, dict) and value.get("must_understand") is True
        needed = insists or (kind == "array" and not _is_optional(value) and value != [])
        if key not in _FIELDS[kind] and needed:
            raise Unsupported(f"it needs the unknown extension {key!r}")
    if kind == "array":
        unknown = [x for x in record.get("storage_transformers") or () if not _is_optional(x)]
        for key, known in (("chunk_grid", ["regular"]), ("chunk_key_encoding", ["default", "v2"])):
            if _name(record[key]) not in known:
                unknown.append(record[key])
        if unknown:
            raise Unsupported(f"it needs the unknown extension {_name(unknown[0])!r}")
    return {k: v for k, v in record.items() if k in _FIELDS[kind] and k != "storage_transformers"}


def _is_array(file: str, record: dict[str, Any]) -> bool:
    return record["node_type"] == "array" if file == "zarr.json" else file == ".zarray"


class _SnapshotStore(MemoryStore):  # type: ignore[misc]
    """Serves only the files that were there, and inside, when the folder was opened."""

    def __init__(self, files: dict[str, FileRange], folder: Readable, shown: str) -> None:
        super().__init__(read_only=True)
        self._files, self._folder, self._shown = files, folder, shown

    async def get(self, key: str, prototype: Any, byte_range: object = None) -> object:
        source = self._files.get(key)
        if source is None:
            if self._folder.has(key):
                raise ReplacedError(
                    f"{self._shown} was changed after it was opened. Open it again."
                )
            return None
        start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
        if hasattr(byte_range, "suffix"):
            start = max(source.size - byte_range.suffix, 0)
        size = getattr(byte_range, "end", source.size) - start
        return prototype.buffer.from_bytes(await asyncio.to_thread(source.read, start, size))


def _bits(dtype: DType, fill: str | float | None) -> int:
    if isinstance(fill, str) and fill.startswith("0x"):
        return int(fill, 16)
    return int(np.array(float(fill or 0)).astype(dtype).view(f"u{dtype.itemsize}"))


def _safe(
    metadata: dict[str, Any], itemsize: int, strings: StringBudget | None = None
) -> tuple[dict[str, Any], list[int], list[int]]:
    """The metadata to use, the shape of a stored chunk, and the smallest shape that can be read."""
    if metadata["zarr_format"] == 2:
        return safe_v2(metadata, itemsize, strings), metadata["chunks"], metadata["chunks"]
    outer = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    codecs, chunk = safe_v3(metadata["codecs"], outer, itemsize, strings)
    return metadata | {"codecs": codecs}, outer, chunk


def _has_strings(metadata: dict[str, Any]) -> bool:
    if metadata["zarr_format"] == 3:
        return metadata["data_type"] in _STRING_TYPES
    first = (metadata.get("filters") or [{}])[0]
    return metadata["dtype"] == "|O" and first.get("id") in STRINGS


def _strings(store: _SnapshotStore, metadata: dict[str, Any], budget: StringBudget) -> object:
    shape = tuple(metadata["shape"])
    budget.take_strings(shape)
    if not isinstance(metadata["fill_value"], str):  # Zarr 2 writes 0 or null for none
        metadata = metadata | {"fill_value": ""}
    safe, outer, chunk = _safe(metadata, 0, budget)
    padded = math.prod(-(-n // step) * step for n, step in zip(shape, outer, strict=True))
    budget.take_bytes(padded // math.prod(chunk) * _CHUNK_COST + 8 * padded)
    budget.take_bytes(len(metadata["fill_value"]) * math.prod(shape))
    values = np.asarray(zarr.Array.from_dict(StorePath(store), safe)[...], object)
    return nested(values.ravel().tolist(), shape)


class _ZarrArray(ForeignArray):
    """An array in `folder` below `top`. `document` is the file of its metadata."""

    def __init__(
        self,
        top: Readable,
        folder: Readable,
        document: FileRange,
        metadata: dict[str, Any],
        files: dict[str, FileRange],
    ) -> None:
        self._folder, self._document, self._listed = folder, document, files
        field = "dtype" if metadata["zarr_format"] == 2 else "data_type"
        named = ml_dtype(str(metadata[field]))
        if named is not None:  # TensorStore writes these types, and zarr-python has none of them
            bits = np.dtype(f"<u{named.itemsize}")
            fill = _bits(named, metadata["fill_value"])
            metadata |= {field: bits.str if field == "dtype" else bits.name, "fill_value": fill}
        try:
            dtype = _dtype(metadata[field], metadata)
        except (TypeError, ValueError):
            raise Unsupported(
                f"its dtype {metadata[field]!r} is unknown, or has no fixed size"
            ) from None
        self._metadata, outer, chunk = _safe(metadata, dtype.itemsize)
        shape = tuple(metadata["shape"])
        if named is None and dtype.kind == "u":  # a group within one of our own checkpoints
            named = ml_dtype(str(metadata.get("attributes", {}).get("dtype")))
        spec = Spec(shape, named if named and named.itemsize == dtype.itemsize else dtype)
        super().__init__(top, spec, grouped(shape, (*chunk,), dtype.itemsize, BLOCK_BYTES))
        self._cost = max(spec.nbytes, math.prod(outer) * dtype.itemsize)
        self._chunks = max(spec.size, math.prod(outer)) // max(math.prod(chunk), 1)

    def _open(self) -> Reader:
        store = _SnapshotStore(self._listed, self._folder, str(self._place))
        array = zarr.Array.from_dict(StorePath(store), {**self._metadata})

        def read(box: Box) -> Array:
            with self._document.opened():
                values: Array = np.asarray(array[(*box, ...)])
            if is_ml(self.dtype):
                return values.view(self.dtype)
            return values.astype(self.dtype, copy=False)

        return read


def _dtype(record: object, metadata: dict[str, object]) -> DType:
    from zarr.dtype import parse_dtype

    if metadata["zarr_format"] == 2:
        record = {"name": record, "object_codec_id": None}
    dtype: DType = parse_dtype(record, zarr_format=metadata["zarr_format"]).to_native_dtype()
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError
    return dtype


def _node_documents(files: dict[str, FileRange], document_keys: dict[str, str]) -> dict[str, Any]:
    """The document of each node, or why it is not read. Only a group has nodes below it."""
    nodes: dict[str, Any] = {}
    closed: set[str] = set()
    for name in sorted(document_keys, key=lambda name: [natural_key(x) for x in name.split("/")]):
        if name and _owner(name.rpartition("/")[0], closed) is not None:
            continue
        file = document_keys[name].rpartition("/")[2]
        try:
            nodes[name] = _checked_document(file, read_json(files[document_keys[name]]))
        except Unsupported as reason:
            if not name:
                raise Refusal(f"is a Zarr folder that is not read: {reason}.") from None
            nodes[name] = reason
        if type(nodes[name]) is Unsupported or _is_array(file, nodes[name]):
            closed.add(name)
    return nodes


def _owner(key: str, nodes: Collection[str]) -> str | None:
    """The nearest of `nodes` at or above `key`."""
    while key and key not in nodes:
        key = key.rpartition("/")[0]
    return key if key in nodes else None


def open_zarr(folder: Readable, documents: tuple[str, ...]) -> Foreign:
    """Open a folder in which files with these names describe the nodes."""
    files, shown = files_below(folder), str(folder)
    marks = [key for key in files if key.rpartition("/")[2] in documents]
    # Version 3's document sorts last, and wins.
    document_keys = {key.rpartition("/")[0]: key for key in sorted(marks)}
    nodes = _node_documents(files, document_keys)
    owned: dict[str, dict[str, FileRange]] = {
        name: {}
        for name, record in nodes.items()
        if type(record) is dict and _is_array(document_keys[name].rpartition("/")[2], record)
    }
    for key, source in files.items():
        if (name := _owner(key, owned)) is not None:
            owned[name][key.removeprefix(name).removeprefix("/")] = source
    arrays, budget = list[_ZarrArray](), StringBudget()

    def node(name: str) -> object:
        record, place = nodes[name], folder.child(name)
        if type(record) is Unsupported:
            raise record
        if name not in owned:
            return {}
        if not _has_strings(record):
            document = files[document_keys[name]]
            arrays.append(_ZarrArray(folder, place, document, record, owned[name]))
            return arrays[-1]
        try:
            return _strings(_SnapshotStore(owned[name], place, shown), record, budget)
        except (CheckpointError, MemoryError, Unsupported):
            raise
        except Exception as error:  # each compressor has its own type; only this entry is lost
            if getattr(error, "errno", None) or library_fault(error):
                raise
            return Unreadable(folder, str(error), damage=True)

    top: dict[str, Any] = {}
    for name in nodes:
        *above, last = f"/{name}".split("/") if name else [""]
        parent = top
        for part in above:
            parent = parent.setdefault(part, {})
        try:
            parent[last] = node(name)
        except Unsupported as reason:
            parent[last] = Unreadable(folder, str(reason))
    size = stored_bytes(files)
    require_proportion(sum(array._cost for array in arrays), size)
    require_proportion(sum(array._chunks for array in arrays) * _CHUNK_COST, size)
    metadata = read_json(files[".zattrs"]) if ".zattrs" in files else nodes[""].get("attributes")
    return Foreign(top[""], "zarr", dict(metadata or {}))
