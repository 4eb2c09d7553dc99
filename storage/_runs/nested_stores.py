"""Noticing that a folder which is about to become a store is the parent of other stores."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

from ...core._runtime.text import listing
from .._errors import CheckpointError
from .._formats import read_suffixes
from .._native.store_files import SETTINGS, holds_store
from .._places.protocol import Readable

_DEPTH = 3
"""Enough for the stores of a sweep, as in runs/sweep/lr0.1/seed0."""

_LOOKS_ON_DISK, _LOOKS_IN_BUCKET = 300, 20
"""The folder may be a home or a data set, and a remark is not worth a long wait."""


def nested_stores(place: Readable) -> str:
    """If there are stores below `place`, sentences that say so."""
    if not (found := _stores_below(place)):
        return ""
    return (
        f"{place} holds other stores, such as {listing([*map(str, found[:3])])}, and now becomes "
        "a store itself. They are not changed. If you meant one of them, save there. To make "
        f"{place} a plain folder again, delete the steps saved to it and {place.child(SETTINGS)}."
    )


def _stores_below(place: Readable) -> list[Readable]:
    looks = _LOOKS_ON_DISK if place.is_local else _LOOKS_IN_BUCKET
    found: list[Readable] = []
    folders = deque([(place, 1)])
    while folders and looks and not found:
        folder, depth = folders.popleft()
        for name in _names(folder)[:looks]:
            looks -= 1
            with suppress(OSError, CheckpointError):
                if holds_store(child := folder.child(name)):
                    found.append(child)
                elif depth < _DEPTH:
                    folders.append((child, depth + 1))
    return found


def _names(folder: Readable) -> list[str]:
    with suppress(OSError, CheckpointError):
        names, suffixes = folder.names(), read_suffixes()
        return sorted(x for x in names if not x.startswith(".") and not x.endswith(suffixes))
    return []
