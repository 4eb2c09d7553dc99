"""Orbax folders: a JSON list of leaves, and their arrays as Zarr, mostly within one database.

Orbax restores only whole arrays. TensorStore, through which it reads and writes, also slices.
"""

from __future__ import annotations

import copy
import functools
import math
import os
from contextlib import suppress
from types import ModuleType
from typing import Any, TypedDict

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.grid import BLOCK_BYTES, Box
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, Spec
from ....core._arrays.traits import checked_traits
from ..._errors import CorruptCheckpointError, Damage, Refusal
from ..._limits import require_count, require_depth, require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable, Version
from ..base import Foreign, ForeignArray, Unreadable, grouped
from ..files import file_in, files_below, read_json, stored_bytes, visible_names
from ..refusals import need

TREE, STEP = "_METADATA", "_CHECKPOINT_METADATA"
_EMPTY: dict[str, object] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}
_SEQUENCE = 1  # the key_type of a position in a list or tuple
_LIBRARIES = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "numpy"}


_Nodes = dict[int | str | None, Any]


class _Key(TypedDict):
    key: str
    key_type: int


def _tensorstore() -> ModuleType:
    return need("tensorstore", "orbax", "an Orbax checkpoint")


@functools.lru_cache(maxsize=4)
def _keys(path: str, database: bool, version: Version) -> Any:
    """The folder's store of keys. It is cached, or every array would read the whole index again."""
    ts, base = _tensorstore(), {"driver": "file", "path": path + "/"}
    context = ts.Context({"cache_pool": {"total_bytes_limit": 64 << 20}})
    spec = {"driver": "ocdbt", "base": base} if database else base
    return ts.KvStore.open(spec, context=context).result()


class _Item:
    """One saved tree. `home` is its list of leaves, which every save writes anew."""

    def __init__(self, path: str, home: FileRange, record: dict[str, object]) -> None:
        self.path, self.home = path, home
        self._database = os.path.exists(os.path.join(path, "manifest.ocdbt"))
        self._spec = {
            "driver": "zarr3" if record.get("use_zarr3") else "zarr",
            # Newer versions write every chunk, so that a missing one is damage and not zeros.
            "fill_missing_data_reads": not record.get("store_array_data_equal_to_fill_value"),
        }

    def start(self, name: str) -> Any:
        """A future of the array."""
        if {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
            raise Refusal(f"points outside its folder at {name!r}.")
        keys = _keys(self.path, self._database, self.home.version) / f"{name}/"
        return _tensorstore().open(self._spec, kvstore=keys, open=True, read=True)


class _Array(ForeignArray):
    def __init__(self, item: _Item, name: str, spec: Spec, chunk: tuple[int, ...]) -> None:
        cell = grouped(spec.shape, chunk, spec.dtype.itemsize, BLOCK_BYTES)
        super().__init__(item.home.shown, spec, cell)
        self._item, self._name = item, name

    def _open(self) -> Reader:
        with self._item.home.opened():
            array = self._item.start(self._name).result()

        def read(box: Box) -> Array:
            with self._item.home.opened():
                values: Array = np.asarray(array[box].read().result())
            return values.view(self.dtype)

        return read


def fits(folder: Readable) -> bool:
    return folder.has(TREE) or folder.has(STEP)


def read(folder: Readable) -> Foreign:
    _tensorstore()
    if ".orbax-checkpoint-tmp" in os.path.basename(folder.path):
        raise Refusal("is an Orbax checkpoint that is still being written, or was never finished.")
    about = read_json(file_in(folder, STEP)) if folder.has(STEP) else {}
    metadata = about.get("custom_metadata") or about.get("custom")  # its name in older releases
    if folder.has(TREE):
        tree, own = _tree(folder)
        return Foreign(tree, "orbax", dict(own or metadata or {}))
    items: dict[str, object] = {}
    for name in visible_names(folder):
        if folder.has(f"{name}/{TREE}"):
            items[name], _ = _tree(folder.follow(name))
        elif os.path.isdir(os.path.join(folder.path, name)):
            items[name] = _other_item(folder, name)
    if not items:
        raise Damage("it is an Orbax step that holds no item")
    trees = [name for name in items if name != "metrics"]
    # The names that Orbax gives to a lone tree, which its own loaders leave out too.
    unnamed = ("state", "pytree") if folder.has("orbax.checkpoint") else ("default",)
    if len(trees) == 1 and trees[0] in unnamed:
        extra = {"metrics": items["metrics"]} if "metrics" in items else {}
        return Foreign(items[trees[0]], "orbax", extra | dict(metadata or {}))
    return Foreign(items, "orbax", dict(metadata or {}))


def _other_item(folder: Readable, name: str) -> object:
    for file in ("metadata", "metrics", "data.json"):  # where its JSON handlers write
        if folder.has(f"{name}/{file}"):
            return read_json(file_in(folder, f"{name}/{file}"))
    return Unreadable(str(folder), "it is neither a tree nor JSON, and needs its own handler")


def _tree(folder: Readable) -> tuple[object, dict[str, object] | None]:
    """One item's tree, and its custom metadata."""
    files = files_below(folder)  # also refuses links that TensorStore would follow out
    record = read_json(files[TREE])
    require_count(len(record["tree_metadata"]))
    item = _Item(folder.path, files[TREE], record)
    strings = read_json(files["_strings.json"]) if "_strings.json" in files else {}
    extras = {
        entry["array_metadata"]["param_name"]: entry["array_metadata"].get("ext_metadata") or {}
        for key, source in files.items()
        if key.startswith("array_metadatas/process_")
        for entry in read_json(source)["array_metadatas"]
    }
    entries = [
        (x["key_metadata"], ".".join(str(k["key"]) for k in x["key_metadata"]), x["value_metadata"])
        for x in record["tree_metadata"].values()
    ]
    opening = {
        name: item.start(name)
        for _, name, about in entries
        if about["value_type"] in _LIBRARIES and not about.get("skip_deserialize")
    }
    top: _Nodes = {}
    declared, size = 0, stored_bytes(files)
    for keys, name, about in entries:
        kind = about["value_type"]
        leaf: object = Unreadable(str(folder), f"Orbax saved it as {kind!r}, which is not read")
        if name in opening and (error := opening[name].exception()):
            leaf = Unreadable(str(folder), str(error).partition(" [")[0], damage=True)
        elif name in opening:
            array = opening[name].result()
            chunk = tuple(array.chunk_layout.read_chunk.shape or ())
            spec = _spec(array, _LIBRARIES[kind], extras.get(name, {}))
            whole = math.prod(array.chunk_layout.write_chunk.shape or ()) * spec.dtype.itemsize
            declared += max(spec.nbytes, whole, spec.size // math.prod(chunk) << 12)
            require_proportion(declared, size)
            leaf = lazy = _Array(item, name, spec, chunk)
            if kind == "scalar" and not spec.shape:
                with suppress(CorruptCheckpointError):  # it stays lazy, and raises when it is read
                    leaf = lazy.item()
        elif kind in _EMPTY:
            leaf = copy.copy(_EMPTY[kind])
        elif kind == "string":
            leaf = strings[name]
        _place(top, keys, leaf)
    return _with_lists(top.get(None, {})), record.get("custom_metadata")


def _spec(array: Any, library: str, extras: dict[str, object]) -> Spec:
    shape, traits = tuple(array.shape), {}
    if "random_key_impl" in extras:
        traits = {"key_impl": extras["random_key_impl"], "key_rank": len(shape) - 1}
    return Spec(shape, dtype_from_json(array.dtype.name), library, checked_traits(traits, shape))


def _place(top: _Nodes, keys: list[_Key], leaf: object) -> None:
    """Put a leaf in the tree. Positions become int keys; all other keys are strings."""
    require_depth(len(keys))
    last: int | str | None = None
    for key in keys:
        top = top.setdefault(last, {})
        last = int(key["key"]) if key["key_type"] == _SEQUENCE else str(key["key"])
    if last in top:
        raise Damage("it lists one leaf twice")
    top[last] = leaf


def _with_lists(node: object) -> object:
    if type(node) is not dict:
        return node
    built = {key: _with_lists(child) for key, child in node.items()}
    positions = range(len(built))
    return [built[i] for i in positions] if built and set(built) == set(positions) else built
