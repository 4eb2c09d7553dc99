"""The fields of the JSON records in which a tree is stored. docs/format.md specifies them."""

from __future__ import annotations

from typing import TypedDict

from .._runtime.json_type import Json

TreeRecord = TypedDict(
    "TreeRecord",
    {
        "type": str,
        "class": str,
        # Of nodes.
        "children": list[Json],
        "keys": list[Json],
        "fields": list[str],
        "static": dict[str, Json],
        "aux": Json,
        "holder": str,
        "mirrored": bool,
        "mapping": bool,
        "factory": Json,
        "maxlen": int | None,
        "parameters": list[str | None],
        # Of leaves.
        "name": str,
        "value": Json,
        "member": str,
        "bits": Json,
        "index": int,
        "dtype": Json,
        "shape": list[int],
        "data": str,
        "library": str,
        "traits": dict[str, Json],
    },
    total=False,
)
"""The record of one node or leaf. Its `type` says which other fields it has.

These are the types in a sound file. The decoder must still fail cleanly on any others.
"""
