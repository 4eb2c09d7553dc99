"""The files of an exported folder: its shards, and what becomes of a folder that it replaces.

An export records a hash of each small file that it writes. A file that still has that hash belongs
to the exported model, and may be deleted with it. Any other is the user's: it stays, or the export
is refused.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...core._arrays.spec import Spec
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import listing, printable
from .._errors import CheckpointError, ExistsError, UsageError, already_exists
from .._foreign.formats.model_folder import is_model_file
from .._open.contents import read_contents
from .._places.protocol import Writable
from .._source.carried_files import is_left_behind, is_preprocessing, is_weights, layer_folders
from .._source.model_files import CONFIG, GENERATION, ModelFiles
from .conventions import is_of_diffusers

_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_PROSE = re.compile(r"(?i)(.*/)?(licen[cs]e|notice|readme)[^/]*|.*\.(md|png|jpe?g|gif|svg|pdf)")
_SIZE = re.compile(r"(?i)\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B\s*")


def _is_weights(name: str) -> bool:
    """Whether an export gives this file name to its weights or their index."""
    return _WEIGHTS.fullmatch(name) is not None


def weights_name(config: Mapping[str, object]) -> str:
    """The file that the model's own library reads: diffusers, or else transformers."""
    return "diffusion_pytorch_model.safetensors" if is_of_diffusers(config) else "model.safetensors"


def bytes_in(size: object) -> int:
    """The number of bytes that `size` gives, as an integer or as text such as "5GB" or "200MiB"."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        power = " KMGT".index((found[2] or " ").upper())
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    elif isinstance(size, str) and size.isdecimal():
        size = int(size)
    if type(size) is not int or size <= 0:
        usage = f' is a number of bytes above 0, or text such as "5GB"; got {size!r}.'
        raise UsageError(Message(Mention("max_shard_size"), usage))
    return size


def shards_of(specs: Mapping[str, Spec], limit: int, single: str) -> dict[str, list[str]]:
    """The weights in each file. One that is larger than the limit has a file to itself."""
    shards: list[list[str]] = []
    room = -1
    for name, spec in specs.items():
        if spec.nbytes > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= spec.nbytes
    if len(shards) == 1:
        return {single: shards[0]}
    stem, count = single.removesuffix(".safetensors"), len(shards)
    return {f"{stem}-{i:05}-of-{count:05}.safetensors": x for i, x in enumerate(shards, 1)}


def refuse_working_directory(place: Writable) -> None:
    with suppress(FileNotFoundError):  # the working directory may be gone
        if Path.cwd().resolve().is_relative_to(place.path):
            raise UsageError(
                f"{place} holds the working directory, which an export would replace. "
                "Export to a new folder."
            )


def replaces(place: Writable, overwrite: bool) -> bool:
    """Whether an export would replace a model's folder. Raises if it may not."""
    if (kind := place.kind()) == "file":
        raise ExistsError(f"{place} exists. It is a file, and an export is a folder.")
    refuse_working_directory(place)
    if kind is None or not (names := sorted(place.names())):
        return False
    if not any(map(_is_weights, names)):
        raise ExistsError(
            f"{place} exists and is not an exported model, so it is not replaced. "
            "Choose another folder."
        )
    if others := [name for name in names if _is_in_the_way(place, name)]:
        raise ExistsError(
            f"{place} also holds {printable(listing(others, 5))}, which an export would delete or "
            "leave stale. Move that away, or choose another folder."
        )
    if not overwrite:
        raise already_exists(place)
    return True


def _is_in_the_way(place: Writable, name: str) -> bool:
    """Whether an entry prevents an overwrite: a link, or another save or its folder."""
    path = Path(place.path, name)
    if path.is_dir() and not path.is_symlink():
        if is_left_behind(name):
            return True
        inside, is_layer = [*path.rglob("*")], name in layer_folders(place)
        return any(x.is_symlink() or (is_weights(x.name) and not is_layer) for x in inside)
    if path.is_symlink() or not path.is_file():
        return True
    is_state = name.endswith((".index.json", ".bin")) or name == "adapter_config.json"
    is_saved = is_model_file(name) or is_state
    return is_saved and not _is_weights(name) and name != "training_args.bin"


HASHES_KEY = "pytree_nb.hashes"
"""The key in a shard's metadata with the hashes of the other files of its export."""

_CONFIGS = (CONFIG, GENERATION)


class FilePlan(NamedTuple):
    """The small files of the new folder.

    Attributes:
        written: The contents of the files that come from the model.
        kept: The names of the files that come from the old folder.
        hashes: What to record under `HASHES_KEY`. A file that the user edited keeps its old hash.
    """

    written: dict[str, bytes]
    kept: list[str]
    hashes: dict[str, str]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _hashes_in(place: Writable) -> dict[str, str] | None:
    """The hashes that an earlier export recorded in the folder's weights, if it did."""
    with suppress(CheckpointError, ValueError, TypeError, KeyError):
        if isinstance(metadata := read_contents(place).metadata(), dict):
            return dict(json.loads(metadata[HASHES_KEY]))
    return None


def _model_type(place: Writable) -> object:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return json.loads(Path(place.path, CONFIG).read_bytes()).get("model_type")
    return None


def plan_files(model: ModelFiles, found: dict[str, bytes], old: Writable | None) -> FilePlan:
    """Decide which small files the new folder gets from the model, and which from the old one.

    Raises if a file of the user's would be lost, or would stay and spoil the new model.

    Args:
        found: The model's files before its configuration was made to agree with the weights.
        old: The folder that is replaced.
    """
    new = {name: _hash(data) for name, data in model.files.items()}
    if old is None:
        return FilePlan(model.files, [], new)
    names = sorted(key for key in old.keys() if not _is_weights(key))  # noqa: SIM118 - a place
    earlier = _hashes_in(old)
    ours = {*new, *_CONFIGS, *(earlier or ())}
    loaded = [name for name in names if name in ours or is_preprocessing(name)]
    now = {name: _hash(Path(old.path, name).read_bytes()) for name in loaded}
    if earlier is None:  # as after save_pretrained, which also replaces these with the weights
        earlier = {name: now[name] for name in _CONFIGS if name in now}
    user_files = {name for name in now if now[name] != earlier.get(name)}

    # A file that the new model was itself read from holds the user's changes already.
    differing = {
        x for x in user_files & new.keys() if now[x] not in (new[x], _hash(found.get(x, b"")))
    }
    edits = {name for name in differing if new[name] == earlier.get(name) or _PROSE.fullmatch(name)}
    conflicts = differing - edits

    new_preprocessing = list(filter(is_preprocessing, new))
    other_type = _model_type(old) not in (None, model.config.get("model_type"))
    other_tokenizer = any(new[x] not in (earlier.get(x), now.get(x)) for x in new_preprocessing)
    left = now.keys() - new.keys()
    stale = left - user_files if new_preprocessing or other_type else set()
    if other_type or other_tokenizer:
        conflicts |= set(filter(is_preprocessing, edits | (left & user_files)))
    if conflicts:
        raise _refusal(old, sorted(conflicts), can_keep=not other_type and CONFIG in now)

    written = {name: data for name, data in model.files.items() if name not in edits}
    kept = [name for name in names if name not in written and name not in stale]
    hashes = {name: x for name, x in earlier.items() if name in now and name not in stale}
    return FilePlan(written, kept, hashes | {k: x for k, x in new.items() if k not in user_files})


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
            os.link(source, target)  # a link, so that an open log can still be written to
        except OSError:
            shutil.copy2(source, target)
