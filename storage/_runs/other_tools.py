"""Noticing that a folder is another tool's run, and no store of ours."""

from __future__ import annotations

import re
from contextlib import suppress

from .._native.store_files import holds_store
from .._places.protocol import Readable

_NUMBERED = re.compile(r"[^0-9]*([0-9]{1,30})")
_OTHERS = {"_CHECKPOINT_METADATA": "Orbax", "trainer_state.json": "Hugging Face's Trainer"}


def other_steps(place: Readable) -> str:
    """If a local folder that is no store holds another tool's steps, sentences that say so."""
    with suppress(OSError):
        if place.is_local and place.kind() == "folder" and not holds_store(place):
            numbered = [(int(x[1]), x[0]) for x in map(_NUMBERED.fullmatch, place.names()) if x]
            for _, name in sorted(numbered, reverse=True):
                for mark, tool in _OTHERS.items():
                    if place.version(f"{name}/{mark}"):
                        return (
                            f"{place} holds checkpoints of {tool}, which are not a store's steps. "
                            f"Read them with pt.open_run({str(place)!r})."
                        )
    return ""
