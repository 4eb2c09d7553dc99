"""Other tools' files: opening them as sources, and exporting to them."""

from __future__ import annotations

import os

from ...core._state.flat import Flat
from .._places.local import LocalPlace
from .._save.export import export
from .base import Foreign, ForeignArray, Source, Unreadable, blaming
from .detect import open_file
from .formats.model_folder import index_in, open_folder, open_index
from .local_folder import Folder

__all__ = ["Foreign", "export", "open_foreign"]


def open_foreign(place: LocalPlace) -> Foreign:
    """Open an existing file or folder by its content. Where the format allows, no array is read."""
    shown = str(place)
    with blaming(shown):
        if place.kind() == "folder":
            opened = open_folder(Folder(place.path, shown))
        else:
            source = Source.at(place.path, shown)
            index = index_in(source)
            opened = open_index(_beside(place), index) if index else open_file(source, shown)
        flat = Flat(opened.tree)
        unreadable = [path for path, leaf in flat.by_path.items() if type(leaf) is Unreadable]
        for path, leaf in reversed(flat.by_path.items()):  # so that a tie keeps its first path
            if isinstance(leaf, ForeignArray):
                leaf._path = path
            if type(leaf) is Unreadable:
                leaf._others, leaf._all = unreadable, flat.paths
    return opened


def _beside(place: LocalPlace) -> Folder:
    """The folder in which a file was named. In Hugging Face's cache it is a link to elsewhere."""
    typed = os.path.expanduser(place._typed)
    named = typed if os.path.realpath(typed) == place.path else place.path
    return Folder(os.path.realpath(os.path.dirname(named)), os.path.dirname(str(place)))
