"""The file `checkpoint` of older Orbax: a tree as msgpack, with marks for the leaves outside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..._errors import Refusal
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..refusals import need
from .flax_msgpack import parsed, starts_a_tree

AGGREGATE = "checkpoint"
ABSENT = object()
_MARKS = ("PLACEHOLDER://", "AGGREGATED://")  # the second is the older name of the first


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
