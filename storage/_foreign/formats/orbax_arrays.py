"""The arrays of one Orbax tree: Zarr, mostly within one database.

Orbax restores only whole arrays. TensorStore, through which it reads and writes, also slices.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.grid import BLOCK_BYTES, Box
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, Spec, checked_traits
from ..._errors import Refusal
from ..._limits import require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Version
from ..base import ForeignArray, Unreadable, grouped
from ..files import read_json, stored_bytes
from ..refusals import need


def tensorstore() -> ModuleType:
    return need("tensorstore", "orbax", "an Orbax checkpoint")


@functools.lru_cache(maxsize=4)
def _keys(path: str, database: bool, version: Version) -> Any:
    """The folder's store of keys. It is cached, or every array would read the whole index again."""
    ts, base = tensorstore(), {"driver": "file", "path": path + "/"}
    context = ts.Context({"cache_pool": {"total_bytes_limit": 64 << 20}})
    spec = {"driver": "ocdbt", "base": base} if database else base
    return ts.KvStore.open(spec, context=context).result()


class Item:
    """One saved tree. `home` is its list of leaves, which every save writes anew."""

    def __init__(self, path: str, home: FileRange, record: dict[str, object]) -> None:
        self.path, self.home = path, home
        self._database = os.path.exists(os.path.join(path, "manifest.ocdbt"))
        self._spec = {
            "driver": "zarr3" if record.get("use_zarr3") else "zarr",
            # Newer versions write every chunk, so that a missing one is damage and not zeros.
            "fill_missing_data_reads": not record.get("store_array_data_equal_to_fill_value"),
        }

    def find_version(self, name: str) -> None:
        """Take the version of Zarr from one array, where no record gives it."""
        if self._store(name).read("zarr.json").result().state == "value":
            self._spec["driver"] = "zarr3"

    def _store(self, name: str) -> Any:
        if {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
            raise Refusal(f"points outside its folder at {name!r}.")
        return _keys(self.path, self._database, self.home.version) / f"{name}/"

    def start(self, name: str) -> Any:
        """A future of the array."""
        return tensorstore().open(self._spec, kvstore=self._store(name), open=True, read=True)


class _Array(ForeignArray):
    def __init__(self, item: Item, name: str, spec: Spec, chunk: tuple[int, ...]) -> None:
        cell = grouped(spec.shape, chunk, spec.dtype.itemsize, BLOCK_BYTES)
        super().__init__(item.home.place, spec, cell)
        self._item, self._name = item, name

    def _open(self) -> Reader:
        with self._item.home.opened():
            array = self._item.start(self._name).result()

        def read(box: Box) -> Array:
            with self._item.home.opened():
                values: Array = np.asarray(array[box].read().result())
            return values.view(self.dtype)

        return read


def _spec(array: Any, library: str, extras: dict[str, object]) -> Spec:
    shape, traits = tuple(array.shape), {}
    if "random_key_impl" in extras:
        traits = {"key_impl": extras["random_key_impl"], "key_rank": len(shape) - 1}
    return Spec(shape, dtype_from_json(array.dtype.name), library, checked_traits(traits, shape))


def open_arrays(
    item: Item, files: dict[str, FileRange], libraries: Mapping[str, str]
) -> dict[str, ForeignArray]:
    """The arrays with the names in `libraries`, given all the item's files."""
    extras = {
        entry["array_metadata"]["param_name"]: entry["array_metadata"].get("ext_metadata") or {}
        for key, source in files.items()
        if key.startswith("array_metadatas/process_")
        for entry in read_json(source)["array_metadatas"]
    }
    found: dict[str, ForeignArray] = {}
    declared, size = 0, stored_bytes(files)
    for name, opening in {name: item.start(name) for name in libraries}.items():
        if error := opening.exception():
            found[name] = Unreadable(item.home.place, str(error).partition(" [")[0], damage=True)
            continue
        array = opening.result()
        chunk = tuple(array.chunk_layout.read_chunk.shape or ())
        spec = _spec(array, libraries[name], extras.get(name, {}))
        whole = math.prod(array.chunk_layout.write_chunk.shape or ()) * spec.dtype.itemsize
        declared += max(spec.nbytes, whole, spec.size // math.prod(chunk) << 12)
        require_proportion(declared, size)
        found[name] = _Array(item, name, spec, chunk)
    return found
