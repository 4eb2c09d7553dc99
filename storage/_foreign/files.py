"""The files in another tool's folder. No link that leads out of the folder is followed."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from .._errors import Refusal
from .._limits import MAX_BYTES, require_count
from .._places.file_range import FileRange
from .._places.protocol import Readable, map_requests


def visible_names(folder: Readable) -> list[str]:
    """The names in order, without hidden ones such as the `._model.bin` that macOS leaves."""
    return sorted(name for name in folder.names() if not name.startswith("."))


def file_in(folder: Readable, key: str) -> FileRange:
    if (file := FileRange.whole(folder.follow(key))) is None:
        raise Refusal(f"lacks the file {key!r}; the download or copy may be incomplete.")
    return file


def files_named(folder: Readable, keys: list[str]) -> dict[str, FileRange]:
    """The files with these keys, in order, without the missing ones."""
    found = map_requests(folder, lambda key: FileRange.whole(folder.follow(key)), keys)
    return {key: file for key, file in zip(keys, found, strict=True) if file}


def files_below(folder: Readable) -> dict[str, FileRange]:
    """Every file below, by its key. Messages about them name the folder."""
    found: dict[str, FileRange] = {}
    shown = str(folder)
    for key, version in folder.walk():
        if version is None:
            found[key] = replace(file_in(folder, key), shown=shown)
        else:
            found[key] = FileRange(folder, key, version, shown, 0, version.size)
        require_count(len(found) // 10)
    return found


def stored_bytes(files: dict[str, FileRange]) -> int:
    """The size of all these files. Links to one file count once."""
    distinct = {
        x.version if x.version.inode else f"{x.place.path}/{x.key}".rstrip("/"): x.size
        for x in files.values()
    }
    return sum(distinct.values())


def read_json(file: FileRange) -> Any:
    if file.size > MAX_BYTES:
        raise Refusal(f"has {file.size:,} bytes of JSON, past the limit of {MAX_BYTES:,}.")
    return json.loads(file.read(0, file.size).tobytes())
