"""A JSON index that says in which shard of a model each array lies."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from ....core._runtime.text import listing, natural_key
from ..._errors import Damage, Refusal
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Foreign
from ..detect import open_file
from ..files import file_in, read_json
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
    homes = index["weight_map"]
    listed = (x for home in homes.values() for x in (home if type(home) is list else [home]))
    opened = join_shards(folder, list(dict.fromkeys(listed)), homes)
    return replace(opened, metadata=dict(index.get("metadata") or {}) | opened.metadata)


def join_shards(folder: Readable, shards: list[str], homes: dict[str, object]) -> Foreign:
    """One tree from several files. `homes` gives the shard of each key, as far as that is known."""
    if not shards:
        raise Damage("its index lists no shard")
    for name in shards:
        if os.path.isabs(name) or ".." in re.split(r"[\\/]", name):
            raise Refusal(f"points outside its folder at {name!r}, which is not read.")
    if missing := [x for x in shards if folder.version(x) is None]:
        raise Refusal(
            f"lacks {len(missing)} of its {len(shards)} shards: {listing(missing)}. "
            "The download or copy may be incomplete."
        )
    files = {name: file_in(folder, name) for name in shards}
    if len({file.place.path for file in files.values()}) < len(files):
        raise Damage("its index lists one shard under several names")
    tree: dict[str, object] = {}
    metadata: dict[str, object] = {}
    for name, file in files.items():
        shard = open_file(file, name, in_folder=True)
        if not isinstance(shard.tree, dict):
            raise Damage(f"its shard {name!r} holds no dict")
        # A key that is in two shards is taken from the one that the index names.
        _merge(tree, {key: x for key, x in shard.tree.items() if homes.get(key, name) == name})
        metadata |= shard.metadata
    flat = shard.format in ("safetensors", "torch")
    if flat and (absent := [key for key in homes if key not in tree]):
        raise Damage(f"its index lists {listing(absent)}, which the shards that it names lack")
    if shard.format == "safetensors":
        tree = {key: tree[key] for key in sorted(tree, key=natural_key)}
    return replace(shard, tree=tree, metadata=metadata)


def _merge(tree: dict[str, object], more: dict[str, object]) -> None:
    for key, value in more.items():
        if key not in tree:
            tree[key] = value
        elif type(value) is dict and type(held := tree[key]) is dict:
            _merge(held, value)
        else:
            raise Damage(f"two of its shards hold {key!r}")
