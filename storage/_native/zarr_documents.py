"""The zarr.json documents of a Zarr checkpoint, and the keys of its chunks."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core._arrays.dtypes import dtype_to_json, is_ml
from ...core._arrays.grid import Box, cells
from ...core._arrays.spec import DType
from .._places.protocol import CommitMarker
from . import chunk_codec
from .manifest import Entry, checksum, dumps

ROOT = "zarr.json"
COMMIT_MARKER = CommitMarker(ROOT, re.compile(r"zarr\.json|c(\.\d+)*"), "Zarr group")
MARK = b"pytree_nb_"  # it starts two keys, so that no one flipped bit makes the group look plain
GROUP = {"zarr_format": 3, "node_type": "group"}


@functools.lru_cache(maxsize=256)
def _data_type(dtype: DType) -> tuple[object, object, bool]:
    """Zarr's type and fill value, and whether they are the true ones. None is for raw bytes."""
    size = dtype.itemsize
    if is_ml(dtype):  # zarr-python cannot even list a group that names one of these
        return f"uint{8 * size}", 0, False
    if dtype.kind in "biu" or dtype.name in ("float16", "float32", "float64"):
        return dtype.name, False if dtype.kind == "b" else 0, True
    if dtype.name in ("complex64", "complex128"):
        return dtype.name, [0, 0], True
    if dtype.kind in "US" and size:
        name = "fixed_length_utf32" if dtype.kind == "U" else "null_terminated_bytes"
        return {"name": name, "configuration": {"length_bytes": size}}, "", True
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        settings = {"unit": unit, "scale_factor": scale}
        return {"name": f"numpy.{dtype.type.__name__}", "configuration": settings}, 0, True
    return None, 0, False


def array_document(entry: Entry) -> dict[str, Any]:
    """The zarr.json of an array."""
    dtype = entry.spec.dtype
    data_type, fill, true = _data_type(dtype)
    width = [dtype.itemsize] if data_type is None else []
    endian = "big" if dtype.str[0] == ">" else "little"
    codecs: list[object] = [{"name": "bytes", "configuration": {"endian": endian}}]
    if entry.codec:
        settings = {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle"}
        sizes = {"typesize": chunk_codec.element_width(entry), "blocksize": chunk_codec.BLOSC_BLOCK}
        codecs.append({"name": "blosc", "configuration": settings | sizes})
    attributes = {} if true else {"dtype": dtype_to_json(dtype)}
    name = entry.name.replace("/", ":")
    cell = [*entry.cell, *(max(n, 1) for n in width)]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [*entry.spec.shape, *width],
        "data_type": data_type or "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cell}},
        # With dots, an array's chunks need no folders of their own.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill,
        "codecs": codecs,
        # xarray needs them. No two arrays share one, and no array's own name has a colon.
        "dimension_names": [f"{name}:{axis}" for axis in range(len(cell))],
        "attributes": attributes | ({"aliases": entry.aliases} if entry.aliases else {}),
    }


def chunk_key(entry: Entry, box: Box) -> str:
    at = "".join([f".{s.start // c}" for s, c in zip(box, entry.cell, strict=True)])
    raw = _data_type(entry.spec.dtype)[0] is None
    return f"{entry.name}/c{at}.0" if raw else f"{entry.name}/c{at}"


def chunk_keys(entry: Entry, within: Box | None = None) -> list[str]:
    boxes = cells(entry.spec.shape, entry.cell, within) if entry.checksums else ()
    return [chunk_key(entry, box) for _, box in boxes]


def groups(entries: list[Entry]) -> set[str]:
    """The names of the groups above these arrays."""
    found: set[str] = set()
    for entry in entries:
        name = entry.name
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return found


def root_document(manifest: bytes) -> bytes:
    # The manifest is a string in here, so its bytes survive a tool that rewrites the attributes.
    held = {"pytree_nb_checksum": checksum(manifest), "pytree_nb_manifest": manifest.decode()}
    return dumps(GROUP | {"attributes": held}).encode()


def comparable(document: dict[str, Any], expected: Mapping[str, object]) -> dict[str, object]:
    """An array's document, less what is optional, or what zarr-python may respell."""
    one_byte = expected["data_type"] in ("bool", "int8", "uint8") or "null_term" in str(expected)
    found = {key: document[key] for key in expected if key not in ("fill_value", "dimension_names")}
    return found | {"codecs": document["codecs"][one_byte:]}
