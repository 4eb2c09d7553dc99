"""Our two layouts, and which of them a file or a folder would have."""

from __future__ import annotations

import os

from .._places.protocol import Options, PlaceKind, Readable, Writable
from .._places.schemes import place_of, readable_place
from .hdf5_layout import Hdf5Layout
from .manifest import parsing
from .protocol import Layout
from .zarr_layout import COMMIT_MARKER, ZarrLayout

LAYOUTS: dict[str, Layout] = {ZarrLayout.name: ZarrLayout(), Hdf5Layout.name: Hdf5Layout()}
STORE_DEFAULT = LAYOUTS[ZarrLayout.name]


def checkpoint_place(path: str | os.PathLike[str], options: Options = None) -> Writable:
    """The place that a user's path or URL names."""
    return place_of(path, COMMIT_MARKER, options)


def source_place(path: str | os.PathLike[str], options: Options = None) -> Readable:
    """As `checkpoint_place`, for a path or URL that is only read."""
    return readable_place(path, COMMIT_MARKER, options)


def layout_of(kind: PlaceKind) -> Layout:
    """The layout that a file or a folder has if it is a checkpoint of ours."""
    return next(x for x in LAYOUTS.values() if x.is_folder == (kind == "folder"))


def manifest_at(place: Readable, kind: PlaceKind) -> str | None:
    """The checked text of the manifest, or None if `place` is not a checkpoint of ours."""
    with parsing(place):
        return layout_of(kind).read_manifest(place)
