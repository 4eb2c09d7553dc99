"""Whether we understand all that the document of a Zarr node requires a reader to understand."""

from __future__ import annotations

from typing import Any

from .plain_strings import Unsupported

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


def understood(file: str, record: Any) -> dict[str, Any]:
    """The document in a file of this name, less the extensions that a reader may pass over."""
    version = record.get("zarr_format") if isinstance(record, dict) else None
    if version != (3 if file == "zarr.json" else 2):
        raise Unsupported(f"its {file} gives the version {version!r}, and we read Zarr 2 and 3")
    if version == 2:
        return {**record}
    if (kind := record.get("node_type")) not in tuple(_FIELDS):
        raise Unsupported(f"it is a node of the unknown kind {kind!r}")
    for key, value in record.items():
        # A group holds no values, and tools add notes of their own to it. So it must say so itself.
        insists = isinstance(value, dict) and value.get("must_understand") is True
        needed = insists or (kind == "array" and not _is_optional(value) and value != [])
        if key not in _FIELDS[kind] and needed:
            raise Unsupported(f"it needs the unknown extension {key!r}")
    if kind == "array":
        unknown = [x for x in record.get("storage_transformers") or () if not _is_optional(x)]
        for key, known in (("chunk_grid", ["regular"]), ("chunk_key_encoding", ["default", "v2"])):
            unknown += [] if _name(record[key]) in known else [record[key]]
        if unknown:
            raise Unsupported(f"it needs the unknown extension {_name(unknown[0])!r}")
    return {k: v for k, v in record.items() if k in _FIELDS[kind] and k != "storage_transformers"}


def is_array(file: str, record: dict[str, Any]) -> bool:
    return record["node_type"] == "array" if file == "zarr.json" else file == ".zarray"
