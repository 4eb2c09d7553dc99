"""What a save may replace. Each check says whether it would replace something, or raises."""

from __future__ import annotations

from collections.abc import Hashable

from ...core._remedies import Mention, Message
from ...core._runtime.text import listing, printable
from .._errors import CorruptCheckpointError, ExistsError, already_exists
from .._native.layouts import layout_of, manifest_at
from .._native.manifest import parse, parsing
from .._native.protocol import Layout
from .._native.store_files import holds_store
from .._places.protocol import Writable


def export_replaces(place: Writable, overwrite: bool) -> bool:
    """An export may replace any file."""
    kind = place.kind()
    if kind == "folder":
        raise ExistsError(f"{place} exists. It is a folder.")
    if kind and not overwrite:
        raise already_exists(place)
    return bool(kind)


def _replaces(place: Writable, layout: Layout, overwrite: bool) -> bool:
    kind = place.kind()
    if kind is None or (kind == "folder" and layout.is_folder and not place.names()):
        return False
    if holds_store(place):
        raise ExistsError(f"{place} is a store. Add a step to it with pt.Store(...).save().")
    if not overwrite:
        raise already_exists(place)
    found, manifest = layout_of(kind), None
    try:
        text = manifest_at(place, kind)
        if text is None:
            raise ExistsError(
                Message(
                    f"{place} is not a checkpoint of pytree-nb, so ",
                    Mention("overwrite", True),
                    " does not replace it. Delete it yourself, or choose another path.",
                )
            )
        with parsing(place):
            manifest = parse(text, place)
    except CorruptCheckpointError:
        if not found.is_marked(place):
            raise
    if others := found.foreign_parts(place, manifest):
        raise ExistsError(
            f"{place} also holds {printable(listing(others, 5))}, which overwriting would delete. "
            "Move that away, or choose another path."
        )
    return True


def checkpoint_replaces(place: Writable, layout: Layout, overwrite: bool) -> bool:
    """A checkpoint may replace only one of ours that holds nothing else.

    A failed check is retried if another writer committed during it.
    """
    for _ in range(20):
        before = _identity(place)
        try:
            return _replaces(place, layout, overwrite)
        except (ExistsError, CorruptCheckpointError, FileNotFoundError):
            if _identity(place) == before:
                raise
    return _replaces(place, layout, overwrite)


def _identity(place: Writable) -> Hashable:
    try:
        return place.stamp("")
    except (FileNotFoundError, NotADirectoryError):
        return None
