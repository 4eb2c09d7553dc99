"""Telling the two layouts apart: by suffix for writing, and by content for reading."""

from __future__ import annotations

import os
from typing import Any

from .._places.protocol import Place
from . import hdf5_read, zarr_layout
from .manifest import parsing

LAYOUTS: dict[str, Any] = {"hdf5": hdf5_read, "zarr": zarr_layout}
OWN_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".zarr": "zarr"}
EXPORT_SUFFIXES = {".safetensors": "safetensors", ".npz": "npz"}
READ_SUFFIXES = (*OWN_SUFFIXES, *EXPORT_SUFFIXES, ".pt", ".pth", ".bin", ".msgpack", ".index.json")


def suffix_of(text: str) -> str:
    return os.path.splitext(text.rstrip("/" + os.sep))[1].lower()


def manifest_at(place: Place, kind: str) -> tuple[str, str | None]:
    """The format that a "file" or "folder" of ours would have, and its manifest if it is one."""
    name = "zarr" if kind == "folder" else "hdf5"
    with parsing(place):
        return name, LAYOUTS[name].read_manifest(place)
