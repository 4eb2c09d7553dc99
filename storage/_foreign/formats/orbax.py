"""Orbax folders: a step of several items, or one tree with a JSON list of its leaves.

Older releases keep the tree, and any leaves that were "aggregated", in a msgpack file.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypedDict

from ..._errors import CorruptCheckpointError, Damage, Refusal
from ..._limits import require_count, require_depth
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Foreign, Unreadable
from ..files import file_in, files_below, read_json, visible_names
from ..refusals import need
from . import model_folder, plain_zarr
from .flax_msgpack import parsed, starts_a_tree
from .orbax_arrays import Item, open_arrays, tensorstore

TREE, STEP = "_METADATA", "_CHECKPOINT_METADATA"
_EMPTY: dict[str, object] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}
_SEQUENCE = 1  # the key_type of a position in a list or tuple
_LIBRARIES = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "numpy"}
_STEP_NAME = re.compile(r"(.*_)?[0-9]+")
TEMPORARY = ".orbax-checkpoint-tmp"

_Nodes = dict[int | str | None, Any]
AGGREGATE = "checkpoint"
ABSENT = object()
_MARKS = ("PLACEHOLDER://", "AGGREGATED://")  # the second is the older name of the first


class _Key(TypedDict):
    key: str
    key_type: int


def _is_tree(folder: Readable) -> bool:
    return folder.has(TREE) or has_aggregate(folder)


def _items(folder: Readable) -> list[str]:
    return [x for x in visible_names(folder) if os.path.isdir(os.path.join(folder.path, x))]


def _is_old_step(folder: Readable) -> bool:
    """An old manager marks no step. Only names tell one from a folder of several checkpoints."""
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
    is_old = folder.is_local and (has_aggregate(folder) or _is_old_step(folder))
    return is_old and not plain_zarr.fits(folder) and not model_folder.fits(folder)


def read(folder: Readable) -> Foreign:
    tensorstore()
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
        return _unlisted(folder, files, strings), None
    record = read_json(files[TREE])
    require_count(len(record["tree_metadata"]))
    entries = [
        (x["key_metadata"], ".".join(str(k["key"]) for k in x["key_metadata"]), x["value_metadata"])
        for x in record["tree_metadata"].values()
    ]
    skipped = any(about.get("skip_deserialize") for _, _, about in entries)
    libraries = {
        name: _LIBRARIES[about["value_type"]]
        for _, name, about in entries
        if about["value_type"] in _LIBRARIES and not about.get("skip_deserialize")
    }
    arrays = open_arrays(Item(folder.path, files[TREE], record), files, libraries)
    aggregate = read_aggregate(files[AGGREGATE]) if skipped and AGGREGATE in files else ABSENT
    top: _Nodes = {}
    for keys, name, about in entries:
        kind, is_skipped = about["value_type"], about.get("skip_deserialize")
        leaf = value_at(aggregate, (str(key["key"]) for key in keys)) if is_skipped else ABSENT
        if kind in _EMPTY and (leaf is ABSENT or kind != "None"):  # "None" is also an unknown type
            leaf = copy.copy(_EMPTY[kind])
        elif is_skipped and leaf is ABSENT and kind in (*_LIBRARIES, "string"):
            leaf = Unreadable(folder, f"its value belongs in a file {AGGREGATE!r}, and is missing")
        elif kind in _LIBRARIES and not is_skipped:
            leaf = lazy = arrays[name]
            if kind == "scalar" and not lazy.shape:
                with suppress(CorruptCheckpointError):  # it stays lazy, and raises when it is read
                    leaf = lazy.item()
        elif kind == "string" and not is_skipped:
            leaf = strings[name]
        elif leaf is ABSENT:
            leaf = Unreadable(folder, f"Orbax saved it as {kind!r}, which is not read")
        _place(top, keys, leaf)
    return _with_lists(top.get(None, {})), record.get("custom_metadata")


def _unlisted(folder: Readable, files: dict[str, FileRange], strings: dict[str, str]) -> object:
    """A tree with no list of leaves. Nothing says which were JAX's arrays, or Python's numbers."""
    tree, names = read_aggregate(files[AGGREGATE]), list[str]()
    with_stored(tree, names.append)
    require_count(len(names))
    libraries = {name: "numpy" for name in names if name not in strings}
    item = Item(folder.path, files[AGGREGATE], {})
    if libraries:
        item.find_version(next(iter(libraries)))
    return with_stored(tree, (strings | open_arrays(item, files, libraries)).__getitem__)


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


def has_aggregate(folder: Readable) -> bool:
    """TensorFlow has a file of the same name, which is text."""
    try:
        file = folder.has(AGGREGATE) and FileRange.whole(folder.follow(AGGREGATE))
    except Refusal:  # a link to elsewhere, such as to a run's latest step
        return False
    return isinstance(file, FileRange) and starts_a_tree(file.read(0, 512).tobytes())


def read_aggregate(file: FileRange) -> object:
    return parsed(file, need("msgpack", "orbax", "an older Orbax checkpoint"), tuples=True)


def stored_name(node: object) -> str | None:
    """The name of the leaf that `node` stands for, if it is such a mark."""
    if isinstance(node, str) and node.startswith(_MARKS):
        return node.partition("://")[2]
    # The first releases, like T5X, wrote TensorStore's spec. Only its path is heeded.
    if type(node) is dict and node.get("driver") == "zarr" and type(node.get("kvstore")) is dict:
        return str(node["kvstore"].get("path"))
    return None


def with_stored(node: object, leaf: Callable[[str], object]) -> object:
    """The tree with what `leaf` gives for the name of each mark."""
    if (name := stored_name(node)) is not None:
        return leaf(name)
    if type(node) is dict:
        return {key: with_stored(child, leaf) for key, child in node.items()}
    if type(node) is list or type(node) is tuple:
        return type(node)(with_stored(child, leaf) for child in node)
    return node


def value_at(node: object, keys: Iterable[str]) -> object:
    """What the tree holds at a path; `ABSENT` if that is nothing, or only a mark."""
    for key in keys:
        if type(node) is dict:
            number = int(key) if key.removeprefix("-").isdecimal() else None
            node = node.get(key, node.get(number, ABSENT))
        elif isinstance(node, list | tuple) and key.isdecimal() and int(key) < len(node):
            node = node[int(key)]
        else:
            return ABSENT
    return node if stored_name(node) is None else ABSENT
