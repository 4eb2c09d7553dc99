"""Orbax folders: a step of several items, or one tree with a JSON list of its leaves.

Older releases keep the tree, and any leaves that were "aggregated", in a msgpack file.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, TypedDict

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.grid import BLOCK_BYTES, Box, grouped
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, Spec, checked_traits
from ..._errors import CorruptCheckpointError, Damage, Refusal
from ..._limits import require_count, require_depth, require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable, Version
from ..base import Foreign, ForeignArray, Unreadable
from ..files import file_in, files_below, read_json, stored_bytes, visible_names
from ..refusals import need
from . import model_folder, plain_zarr
from .flax_msgpack import parse_msgpack, starts_a_tree

TREE, STEP = "_METADATA", "_CHECKPOINT_METADATA"
_EMPTY: dict[str, object] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}
_SEQUENCE = 1  # the key_type of a position in a list or tuple
_LIBRARIES = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "numpy"}
_STEP_NAME = re.compile(r"(.*_)?[0-9]+")
TEMPORARY = ".orbax-checkpoint-tmp"

_Nodes = dict[int | str | None, Any]
_AGGREGATE = "checkpoint"
_ABSENT = object()
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")  # the second is the older name of the first


class _Key(TypedDict):
    key: str
    key_type: int


def _is_tree(folder: Readable) -> bool:
    return folder.has(TREE) or _has_aggregate(folder)


def _items(folder: Readable) -> list[str]:
    return [x for x in visible_names(folder) if os.path.isdir(os.path.join(folder.path, x))]


def _is_old_step(folder: Readable) -> bool:
    """Whether it is a step of an old CheckpointManager, which has no marker and is told by name."""
    names = _items(folder)
    if any(_STEP_NAME.fullmatch(name) for name in names):
        return False
    if not _STEP_NAME.fullmatch(os.path.basename(folder.path).partition(TEMPORARY)[0]):
        names = ["default"] if set(names) - {"metrics"} == {"default"} else []
    own = (x for x in names if not os.path.islink(os.path.join(folder.path, x)))
    return any(_is_tree(folder.child(x)) and not folder.has(f"{x}/{STEP}") for x in own)


def fits(folder: Readable) -> bool:
    if folder.has(TREE) or folder.has(STEP):
        return True
    is_old = folder.is_local and (_has_aggregate(folder) or _is_old_step(folder))
    return is_old and not plain_zarr.fits(folder) and not model_folder.fits(folder)


def read(folder: Readable) -> Foreign:
    _tensorstore()
    if TEMPORARY in os.path.basename(folder.path):
        raise Refusal("is an Orbax checkpoint that is still being written, or was never finished.")
    about = read_json(file_in(folder, STEP)) if folder.has(STEP) else {}
    metadata = about.get("custom_metadata") or about.get("custom")  # its name in older releases
    if _is_tree(folder):
        tree, own = _tree(folder)
        return Foreign(tree, "orbax", dict(own or metadata or {}))
    items = {
        name: _tree(item)[0] if _is_tree(item := folder.follow(name)) else _other_item(folder, name)
        for name in _items(folder)
    }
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
    return Unreadable(folder, "it is neither a tree nor JSON, and needs its own handler")


def _tree(folder: Readable) -> tuple[object, dict[str, object] | None]:
    """One item's tree, and its custom metadata."""
    files = files_below(folder)  # also refuses links that TensorStore would follow out
    strings = read_json(files["_strings.json"]) if "_strings.json" in files else {}
    if TREE not in files:
        return _tree_without_list(folder, files, strings), None
    tree_json = read_json(files[TREE])
    require_count(len(tree_json["tree_metadata"]))
    entries = [
        (x["key_metadata"], ".".join(str(k["key"]) for k in x["key_metadata"]), x["value_metadata"])
        for x in tree_json["tree_metadata"].values()
    ]
    skipped = any(about.get("skip_deserialize") for _, _, about in entries)
    libraries = {
        name: _LIBRARIES[about["value_type"]]
        for _, name, about in entries
        if about["value_type"] in _LIBRARIES and not about.get("skip_deserialize")
    }
    arrays = _open_arrays(_TreeStore(folder.path, files[TREE], tree_json), files, libraries)
    aggregate = _read_aggregate(files[_AGGREGATE]) if skipped and _AGGREGATE in files else _ABSENT
    top: _Nodes = {}
    for keys, name, about in entries:
        kind, is_skipped = about["value_type"], about.get("skip_deserialize")
        leaf = _value_at(aggregate, (str(key["key"]) for key in keys)) if is_skipped else _ABSENT
        if kind in _EMPTY and (leaf is _ABSENT or kind != "None"):  # "None" is also an unknown type
            leaf = copy.copy(_EMPTY[kind])
        elif is_skipped and leaf is _ABSENT and kind in (*_LIBRARIES, "string"):
            leaf = Unreadable(folder, f"its value belongs in a file {_AGGREGATE!r}, and is missing")
        elif kind in _LIBRARIES and not is_skipped:
            leaf = lazy = arrays[name]
            if kind == "scalar" and not lazy.shape:
                with suppress(CorruptCheckpointError):  # it stays lazy, and raises when it is read
                    leaf = lazy.item()
        elif kind == "string" and not is_skipped:
            leaf = strings[name]
        elif leaf is _ABSENT:
            leaf = Unreadable(folder, f"Orbax saved it as {kind!r}, which is not read")
        _insert(top, keys, leaf)
    return _with_lists(top.get(None, {})), tree_json.get("custom_metadata")


def _tree_without_list(
    folder: Readable, files: dict[str, FileRange], strings: dict[str, str]
) -> object:
    """A tree with no list of leaves. Nothing says which were JAX's arrays, or Python's numbers."""
    tree, names = _read_aggregate(files[_AGGREGATE]), list[str]()
    _map_placeholders(tree, names.append)
    require_count(len(names))
    libraries = {name: "numpy" for name in names if name not in strings}
    item = _TreeStore(folder.path, files[_AGGREGATE], {})
    if libraries:
        item.find_version(next(iter(libraries)))
    return _map_placeholders(tree, (strings | _open_arrays(item, files, libraries)).__getitem__)


def _insert(top: _Nodes, keys: list[_Key], leaf: object) -> None:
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


def _has_aggregate(folder: Readable) -> bool:
    """Whether it has Orbax's msgpack file. TensorFlow's file of the same name is text."""
    try:
        file = folder.has(_AGGREGATE) and FileRange.whole(folder.follow(_AGGREGATE))
    except Refusal:  # a link to elsewhere, such as to a run's latest step
        return False
    return isinstance(file, FileRange) and starts_a_tree(file.read(0, 512).tobytes())


def _read_aggregate(file: FileRange) -> object:
    return parse_msgpack(file, need("msgpack", "orbax", "an older Orbax checkpoint"), tuples=True)


def _placeholder_name(node: object) -> str | None:
    """The name of the array that a placeholder stands for. None if `node` is no placeholder."""
    if isinstance(node, str) and node.startswith(_PLACEHOLDERS):
        return node.partition("://")[2]
    # The first releases, like T5X, wrote TensorStore's spec. Only its path is heeded.
    if type(node) is dict and node.get("driver") == "zarr" and type(node.get("kvstore")) is dict:
        return str(node["kvstore"].get("path"))
    return None


def _map_placeholders(node: object, leaf: Callable[[str], object]) -> object:
    """The tree with each placeholder replaced by `leaf` of its name."""
    if (name := _placeholder_name(node)) is not None:
        return leaf(name)
    if type(node) is dict:
        return {key: _map_placeholders(child, leaf) for key, child in node.items()}
    if type(node) is list or type(node) is tuple:
        return type(node)(_map_placeholders(child, leaf) for child in node)
    return node


def _value_at(node: object, keys: Iterable[str]) -> object:
    """What the tree holds at a path; `_ABSENT` if that is nothing, or a placeholder."""
    for key in keys:
        if type(node) is dict:
            number = int(key) if key.removeprefix("-").isdecimal() else None
            node = node.get(key, node.get(number, _ABSENT))
        elif isinstance(node, list | tuple) and key.isdecimal() and int(key) < len(node):
            node = node[int(key)]
        else:
            return _ABSENT
    return node if _placeholder_name(node) is None else _ABSENT


def _tensorstore() -> ModuleType:
    return need("tensorstore", "orbax", "an Orbax checkpoint")


@functools.lru_cache(maxsize=4)
def _kv_store(path: str, database: bool, version: Version) -> Any:
    """The folder's key-value store. It is cached, or each array would reread the database."""
    ts, base = _tensorstore(), {"driver": "file", "path": path + "/"}
    context = ts.Context({"cache_pool": {"total_bytes_limit": 64 << 20}})
    spec = {"driver": "ocdbt", "base": base} if database else base
    return ts.KvStore.open(spec, context=context).result()


class _TreeStore:
    """One tree's arrays in TensorStore, which can read slices where Orbax reads whole arrays.

    They are Zarr, mostly within one OCDBT database. `index` is the tree's list of leaves, which
    every save rewrites, so it shows whether the tree was replaced.
    """

    def __init__(self, path: str, index: FileRange, record: dict[str, object]) -> None:
        self.path, self.index = path, index
        self._database = os.path.exists(os.path.join(path, "manifest.ocdbt"))
        self._spec = {
            "driver": "zarr3" if record.get("use_zarr3") else "zarr",
            # Newer versions write every chunk, so that a missing one is damage and not zeros.
            "fill_missing_data_reads": not record.get("store_array_data_equal_to_fill_value"),
        }

    def find_version(self, name: str) -> None:
        """Detect the Zarr version from one array, for a tree with no metadata."""
        if self._store(name).read("zarr.json").result().state == "value":
            self._spec["driver"] = "zarr3"

    def _store(self, name: str) -> Any:
        if {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
            raise Refusal(f"points outside its folder at {name!r}.")
        return _kv_store(self.path, self._database, self.index.version) / f"{name}/"

    def start(self, name: str) -> Any:
        """Start to open an array. Returns a future."""
        return _tensorstore().open(self._spec, kvstore=self._store(name), open=True, read=True)


class _OrbaxArray(ForeignArray):
    def __init__(self, item: _TreeStore, name: str, spec: Spec, chunk: tuple[int, ...]) -> None:
        cell = grouped(spec.shape, chunk, spec.dtype.itemsize, BLOCK_BYTES)
        super().__init__(item.index.place, spec, cell)
        self._item, self._name = item, name

    def _open(self) -> Reader:
        with self._item.index.opened():
            array = self._item.start(self._name).result()

        def read(box: Box) -> Array:
            with self._item.index.opened():
                values: Array = np.asarray(array[box].read().result())
            return values.view(self.dtype)

        return read


def _spec(array: Any, library: str, extras: dict[str, object]) -> Spec:
    shape, traits = tuple(array.shape), {}
    if "random_key_impl" in extras:
        traits = {"key_impl": extras["random_key_impl"], "key_rank": len(shape) - 1}
    return Spec(shape, dtype_from_json(array.dtype.name), library, checked_traits(traits, shape))


def _open_arrays(
    item: _TreeStore, files: dict[str, FileRange], libraries: Mapping[str, str]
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
            found[name] = Unreadable(item.index.place, str(error).partition(" [")[0], damage=True)
            continue
        array = opening.result()
        chunk = tuple(array.chunk_layout.read_chunk.shape or ())
        spec = _spec(array, libraries[name], extras.get(name, {}))
        whole = math.prod(array.chunk_layout.write_chunk.shape or ()) * spec.dtype.itemsize
        declared += max(spec.nbytes, whole, spec.size // math.prod(chunk) << 12)
        require_proportion(declared, size)
        found[name] = _OrbaxArray(item, name, spec, chunk)
    return found
