"""Plain Zarr folders, of version 2 or 3."""

from __future__ import annotations

from ..._places.protocol import Readable
from ..base import Foreign

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")


def fits(folder: Readable) -> bool:
    return any(map(folder.has, _DOCUMENTS))


def read(folder: Readable) -> Foreign:
    from .plain_zarr_walk import open_zarr  # it imports zarr

    return open_zarr(folder, _DOCUMENTS)
