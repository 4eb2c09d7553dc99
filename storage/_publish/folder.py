"""The files of an exported folder: how weights are cut into shards, and what may be replaced."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...core._arrays.spec import Spec
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import listing, printable
from .._errors import ExistsError, UsageError
from .._foreign.formats.model_folder import is_model_file
from .._places.protocol import Writable
from .._source.model_files import TEMPLATES

INDEX = "model.safetensors.index.json"

_SINGLE = "model.safetensors"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
_SIZE = re.compile(r"(?i)\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B\s*")


def is_weights(name: str) -> bool:
    """Whether it is a name that an export gives to its weights or their index."""
    return _WEIGHTS.fullmatch(name) is not None


def bytes_in(size: object) -> int:
    """A number of bytes from one, or from text such as "5GB" or "200MiB"."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        power = " KMGT".index((found[2] or " ").upper())
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    elif isinstance(size, str) and size.isdecimal():
        size = int(size)
    if type(size) is not int or size <= 0:
        usage = f' is a number of bytes above 0, or text such as "5GB"; got {size!r}.'
        raise UsageError(Message(Mention("max_shard_size"), usage))
    return size


def shards_of(specs: Mapping[str, Spec], limit: int) -> dict[str, list[str]]:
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
        return {_SINGLE: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": x for i, x in enumerate(shards, 1)}


def replaces(place: Writable, overwrite: bool) -> bool:
    """Whether an export would replace a model's folder. Raises if it may not."""
    if (kind := place.kind()) == "file":
        raise ExistsError(f"{place} exists. It is a file, and an export is a folder.")
    with suppress(FileNotFoundError):  # the working directory may be gone
        if Path.cwd().resolve().is_relative_to(place.path):
            raise UsageError(
                f"{place} holds the working directory, which an export would replace. "
                "Export to a new folder."
            )
    if kind is None or not (names := sorted(place.names())):
        return False
    if not any(map(is_weights, names)):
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
        remedy = Remedy("overwrite", True)
        raise ExistsError(Message(f"{place} exists. Pass ", remedy, " to replace it."))
    return True


def _is_in_the_way(place: Writable, name: str) -> bool:
    """Folders, links, and the weights or state of another save."""
    path = Path(place.path, name)
    if path.is_symlink() or not (path.is_file() or name == TEMPLATES):
        return True
    is_saved = is_model_file(name)
    is_state = name.endswith((".index.json", ".bin")) or name == "adapter_config.json"
    return (is_saved or is_state) and not is_weights(name)
