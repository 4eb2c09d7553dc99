"""The entries of a TensorDict that are no tensors. Its state dict hides them in `_metadata`."""

from __future__ import annotations

from collections.abc import Mapping

from .._state.flat import Flat
from .._tree.branch import Branch
from .._tree.path_text import child_path, key_text


def text_entries(flat: Flat) -> dict[str, object]:
    """The values of such entries, each under the path that it would have as a leaf."""
    found: dict[str, object] = {}
    waiting = [("", flat.root)] if type(flat.root) is Branch else []
    while waiting:
        path, node = waiting.pop()
        notes = node.aux.static.get("_metadata") if node.kind.name == "mapping" else None
        for key, note in notes.items() if isinstance(notes, Mapping) else ():
            if isinstance(note, Mapping) and isinstance(held := note.get("_non_tensor"), Mapping):
                found[child_path(path, key_text(key))] = held.get("data")
        if Branch in map(type, node.children):
            waiting += [(child_path(path, k), x) for k, x in node.named() if type(x) is Branch]
    return found
