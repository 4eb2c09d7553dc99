"""A JSON index that says in which shard of a model each array lies."""

from __future__ import annotations

import re
from dataclasses import replace

from ....core._runtime.text import listing
from ..._errors import Damage, Refusal
from ..._places.file_range import FileRange
from ..._places.protocol import Readable, map_requests, require_inside
from ..base import Foreign
from ..detect import open_file
from ..files import files_named, read_json
from ..protocol import Candidate

INDEX = ".index.json"


def fits(candidate: Candidate) -> bool:
    """A shard is never an index, or indexes could lead to each other."""
    head = candidate.head
    is_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head) is not None
    return is_json and not candidate.in_folder and bool(re.search(rb'"weight_map"\s*:', head))


def read(candidate: Candidate) -> Foreign:
    return open_index(candidate.file.place.parent(), candidate.file)


def open_index(folder: Readable, file: FileRange) -> Foreign:
    index = read_json(file)
    weight_map = index["weight_map"]
    listed = (x for home in weight_map.values() for x in (home if type(home) is list else [home]))
    opened = join_shards(folder, list(dict.fromkeys(listed)), weight_map)
    return replace(opened, metadata=dict(index.get("metadata") or {}) | opened.metadata)


def join_shards(folder: Readable, shards: list[str], weight_map: dict[str, object]) -> Foreign:
    """One tree from several files. `weight_map` gives each key's shard, where that is known."""
    if not shards:
        raise Damage("its index lists no shard")
    for name in shards:
        require_inside(name)
    files = files_named(folder, shards)
    if missing := [name for name in shards if name not in files]:
        raise Refusal(
            f"lacks {len(missing)} of its {len(shards)} shards: {listing(missing)}. "
            "The download or copy may be incomplete."
        )
    if len({file.place.path for file in files.values()}) < len(files):
        raise Damage("its index lists one shard under several names")
    opened = map_requests(folder, lambda x: open_file(files[x], x, in_folder=True), files)
    tree: dict[str, object] = {}
    metadata: dict[str, object] = {}
    for name, shard in zip(files, opened, strict=True):
        if not isinstance(shard.tree, dict):
            raise Damage(f"its shard {name!r} holds no dict")
        # A key that is in two shards is taken from the one that the index names.
        _merge(tree, {key: x for key, x in shard.tree.items() if weight_map.get(key, name) == name})
        metadata |= shard.metadata
    flat = shard.format in ("safetensors", "torch")
    if flat and (absent := [key for key in weight_map if key not in tree]):
        homes = list(dict.fromkeys(str(weight_map[key]) for key in absent))
        raise Damage(f"its index lists {listing(absent, 2)}, not found in {listing(homes, 2)}")
    parts = tuple(file.place for file in files.values())
    return replace(shard, tree=tree, metadata=metadata, parts=parts)


def _merge(tree: dict[str, object], more: dict[str, object]) -> None:
    for key in filter(tree.__contains__, [*more]):
        if type(value := more.pop(key)) is not dict or type(held := tree[key]) is not dict:
            raise Damage(f"two of its shards hold {key!r}")
        _merge(held, value)
    tree |= more
