"""What becomes of the files in a folder that an export replaces.

An export notes a hash of each small file that it writes. A file that still has that hash belongs
to the exported model, and may go with it. Any other is the user's: it stays, or the export is
refused.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing, printable
from .._errors import CheckpointError, ExistsError
from .._open.contents import read_contents
from .._places.protocol import Writable
from .._source.model_files import CONFIG, GENERATION, TEMPLATES, ModelFiles, is_carried
from .folder import is_weights

WRITTEN = "pytree_nb.hashes"
"""The key in a shard's metadata with the hashes of the other files of its export."""

_CONFIGS = (CONFIG, GENERATION)


class FilePlan(NamedTuple):
    """The small files of the new folder.

    Attributes:
        written: The contents of those that come from the model.
        kept: The names of those that come from the old folder.
        hashes: What to note under `WRITTEN`. For a user's file, it is what we wrote there before.
    """

    written: dict[str, bytes]
    kept: list[str]
    hashes: dict[str, str]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_preprocessing(name: str) -> bool:
    """Whether it is one of the tokenizer's or the processor's files, which work as a set."""
    return (is_carried(name) and name not in _CONFIGS) or name.startswith(f"{TEMPLATES}/")


def _hashes_in(place: Writable) -> dict[str, str] | None:
    """None if the folder's weights have no such note."""
    with suppress(CheckpointError, ValueError, TypeError, KeyError):
        if isinstance(metadata := read_contents(place).metadata(), dict):
            return dict(json.loads(metadata[WRITTEN]))
    return None


def _model_type(place: Writable) -> object:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return json.loads(Path(place.path, CONFIG).read_bytes()).get("model_type")
    return None


def plan_files(model: ModelFiles, found: dict[str, bytes], old: Writable | None) -> FilePlan:
    """Raises if a file of the user's would be lost, or would be left to spoil the new model.

    Args:
        found: The model's files before its configuration was made to agree with the weights.
        old: The folder that is replaced.
    """
    new = {name: _hash(data) for name, data in model.files.items()}
    if old is None:
        return FilePlan(model.files, [], new)
    names = sorted(key for key in old.keys() if not is_weights(key))  # noqa: SIM118 - a place
    earlier = _hashes_in(old)
    loaded = [
        x
        for x in names
        if x in new or is_carried(x) or _is_preprocessing(x) or x in (earlier or ())
    ]
    now = {name: _hash(Path(old.path, name).read_bytes()) for name in loaded}
    if earlier is None:  # as after save_pretrained, which also replaces these with the weights
        earlier = {name: now[name] for name in _CONFIGS if name in now}
    users = {name for name in now if now[name] != earlier.get(name)}

    # A file that the new model was itself read from holds the user's changes already.
    rivals = {x for x in users & new.keys() if now[x] not in (new[x], _hash(found[x]))}
    edits = {name for name in rivals if new[name] == earlier.get(name)}
    conflicts = rivals - edits

    brought = list(filter(_is_preprocessing, new))
    other_type = _model_type(old) not in (None, model.config.get("model_type"))
    other_tokenizer = any(new[x] not in (earlier.get(x), now.get(x)) for x in brought)
    left = now.keys() - new.keys()
    stale = left - users if brought or other_type else set()
    if other_type or other_tokenizer:
        conflicts |= set(filter(_is_preprocessing, edits | (left & users)))
    if conflicts:
        raise _refusal(old, sorted(conflicts), can_keep=not other_type and CONFIG in now)

    written = {name: data for name, data in model.files.items() if name not in edits}
    kept = [name for name in names if name not in written and name not in stale]
    hashes = {name: x for name, x in earlier.items() if name in now and name not in stale}
    return FilePlan(written, kept, hashes | {k: x for k, x in new.items() if k not in users})


def _refusal(old: Writable, names: list[str], *, can_keep: bool) -> ExistsError:
    cause = (
        f"{old} has its own {printable(listing(names, 8))}, which no export wrote as it is now, "
        "and which this model's files would replace or contradict. Move that away"
    )
    keep = Message(", or keep the folder's own files with ", Remedy("config_from", str(old)))
    return ExistsError(Message(cause, keep if can_keep else "", "."))


def carry_over(old: Writable, new: Writable, names: list[str]) -> None:
    """Give the new folder these files of the old one."""
    for name in names:
        source, target = Path(old.path, name), Path(new.path, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)  # a log that is open goes on being written
        except OSError:
            shutil.copy2(source, target)
