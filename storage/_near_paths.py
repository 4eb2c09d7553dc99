"""The checkpoint or store that a misspelt path may have meant."""

from __future__ import annotations

import difflib
import itertools
import os
from collections.abc import Callable
from contextlib import suppress

from ._formats import read_suffixes

_MOST_NAMES = 5_000
"""A folder may hold a data set, and a hint is not worth a long wait."""


def near_path(path: str) -> str | None:
    """A local checkpoint or folder whose path is nearly `path`, which does not exist."""
    if "://" in path or "\0" in path or len(path) > 1000 or _exists(path):
        return None
    slips = [path.strip(), path.strip().strip("'\""), *(path + end for end in read_suffixes())]
    return next(filter(_exists, slips), None) or _mended(path.rstrip("/"), _may_be_source)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def _may_be_source(path: str) -> bool:
    return path.lower().endswith(read_suffixes()) or _is_folder(path)


def _mended(path: str, fits: Callable[[str], bool]) -> str | None:
    """`path` with each name that does not exist replaced by the nearest that does."""
    if _exists(path):
        return path if fits(path) else None
    typed, name = os.path.split(path)
    folder = typed and typed != path and _mended(typed, _is_folder)
    if typed and not folder:
        return None
    folder = folder or ""
    if _exists(same := os.path.join(folder, name)):
        return same if fits(same) else None
    names = {x.lower(): x for x in _names(folder)}
    near = difflib.get_close_matches(name.lower(), names, n=5, cutoff=0.65)
    return next(filter(fits, (os.path.join(folder, names[x]) for x in near)), None)


def _names(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(os.path.expanduser(folder or ".")) as entries:
        return [x.name for x in itertools.islice(entries, _MOST_NAMES) if x.name[0] != "."]
    return []
