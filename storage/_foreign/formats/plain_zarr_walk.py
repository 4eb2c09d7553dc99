"""The groups and arrays of a plain Zarr folder, as a tree of lazy arrays."""

from __future__ import annotations

import asyncio
import math
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore, StorePath

from ....core._arrays.dtypes import is_ml, ml_dtype
from ....core._arrays.grid import BLOCK_BYTES, Box
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, DType, Spec
from ....core._runtime.text import natural_key
from ..._errors import ReplacedError
from ..._limits import require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Foreign, ForeignArray, Unreadable, grouped
from ..files import files_below, read_json, stored_bytes
from .plain_zarr_codecs import Unsupported, safe_v2, safe_v3


class _Files(MemoryStore):  # type: ignore[misc]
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


class _Array(ForeignArray):
    """An array in `folder`, whose document is the file `home`."""

    def __init__(
        self,
        folder: Readable,
        home: FileRange,
        metadata: dict[str, Any],
        files: dict[str, FileRange],
    ) -> None:
        self._folder, self._home, self._files = folder, home, files
        field = "dtype" if metadata["zarr_format"] == 2 else "data_type"
        named = ml_dtype(str(metadata[field]))
        if named is not None:  # TensorStore writes these types, and zarr-python has none of them
            bits = np.dtype(f"<u{named.itemsize}")
            fill = _bits(named, metadata["fill_value"])
            metadata |= {field: bits.str if field == "dtype" else bits.name, "fill_value": fill}
        try:
            dtype = _dtype(metadata[field], metadata)
        except (TypeError, ValueError):
            raise Unsupported(f"its dtype {metadata[field]!r} has no fixed size") from None
        if field == "dtype":
            self._metadata = safe_v2(metadata, dtype.itemsize)
            outer = chunk = metadata["chunks"]
        else:
            outer = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            codecs, chunk = safe_v3(metadata["codecs"], outer, dtype.itemsize)
            self._metadata = metadata | {"codecs": codecs}
        shape = tuple(metadata["shape"])
        if named is None and dtype.kind == "u":  # a group within one of our own checkpoints
            named = ml_dtype(str(metadata.get("attributes", {}).get("dtype")))
        spec = Spec(shape, named if named and named.itemsize == dtype.itemsize else dtype)
        super().__init__(home.shown, spec, grouped(shape, chunk, dtype.itemsize, BLOCK_BYTES))
        self._cost = max(spec.nbytes, math.prod(outer) * dtype.itemsize)
        self._chunks = max(spec.size, math.prod(outer)) // max(math.prod(chunk), 1)

    def _open(self) -> Reader:
        store = _Files(self._files, self._folder, self._shown)
        array = zarr.Array.from_dict(StorePath(store), {**self._metadata})

        def read(box: Box) -> Array:
            with self._home.opened():
                values: Array = np.asarray(array[(*box, ...)])
            return (
                values.view(self.dtype)
                if is_ml(self.dtype)
                else values.astype(self.dtype, copy=False)
            )

        return read


def _dtype(record: object, metadata: dict[str, object]) -> DType:
    from zarr.dtype import parse_dtype

    if metadata["zarr_format"] == 2:
        record = {"name": record, "object_codec_id": None}
    dtype: DType = parse_dtype(record, zarr_format=metadata["zarr_format"]).to_native_dtype()
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError
    return dtype


def open_zarr(folder: Readable, documents: tuple[str, ...]) -> Foreign:
    """Open a folder in which files with these names describe the nodes."""
    files = files_below(folder)
    marks = [key for key in files if key.rpartition("/")[2] in documents]
    homes = {key.rpartition("/")[0]: key for key in sorted(marks)}  # version 3 comes last, and wins
    records = {name: read_json(files[key]) for name, key in homes.items()}
    owned: dict[str, dict[str, FileRange]] = {
        name: {} for name, x in records.items() if "shape" in x
    }
    for key, source in files.items():
        name = key
        while name and name not in owned:
            name = name.rpartition("/")[0]
        if name in owned:
            owned[name][key.removeprefix(name).removeprefix("/")] = source
    top: dict[str, Any] = {}
    arrays: list[_Array] = []
    for name in sorted(records, key=lambda name: [natural_key(x) for x in name.split("/")]):
        *above, last = f"/{name}".split("/") if name else [""]
        parent = top
        for part in above:
            parent = parent.setdefault(part, {})
        try:
            if name in owned:
                arrays.append(
                    _Array(folder.child(name), files[homes[name]], records[name], owned[name])
                )
            parent[last] = arrays[-1] if name in owned else {}
        except Unsupported as reason:
            parent[last] = Unreadable(str(folder), str(reason))
    size = stored_bytes(files)
    require_proportion(sum(array._cost for array in arrays), size)
    # A chunk that is not stored takes as long to fill as 4 KiB take to read.
    require_proportion(sum(array._chunks for array in arrays) << 12, size)
    metadata = read_json(files[".zattrs"]) if ".zattrs" in files else records[""].get("attributes")
    return Foreign(top[""], "zarr", dict(metadata or {}))
