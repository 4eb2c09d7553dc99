"""Opening another tool's file or folder, or saying what an unknown folder holds."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable

from ...core._arrays.lazy import StatsCache
from ...core._runtime.gc_pause import collector_paused
from ...core._runtime.text import listing, natural_key, naturally_sorted, printable
from ...core._state.flat import Flat
from .._errors import UnknownFolderError
from .._formats import we_read
from .._places.file_range import FileRange
from .._places.protocol import Readable
from . import unread_layouts
from .base import Foreign, ForeignArray, Unreadable
from .detect import open_file, open_folder
from .files import visible_names
from .formats import orbax
from .formats.model_folder import USUAL_NAMES, models_in
from .formats.shard_index import INDEX
from .refusals import blaming

CacheOf = Callable[[Readable, tuple[Readable, ...]], StatsCache]
"""Makes the cache for the statistics of a checkpoint, given its place and its `parts`."""


@collector_paused()
def open_foreign(place: Readable, cache_of: CacheOf | None = None) -> tuple[Foreign, Flat]:
    """Open an existing file or folder by its content. Where the format allows, no array is read."""
    with blaming(str(place)):
        tree = (opened := _open(place)).tree
        if isinstance(tree, dict) and not opened.is_ordered:
            tree = {key: tree[key] for key in naturally_sorted([*tree])}
        cache = cache_of(place, opened.parts) if cache_of else None
        flat = Flat(tree)
        unreadable = [path for path, leaf in flat.by_path.items() if type(leaf) is Unreadable]
        for path, leaf in reversed(flat.by_path.items()):  # so that a tie keeps its first path
            if ForeignArray in type(leaf).__mro__:  # `isinstance` is slow for abstract classes
                leaf._join(opened, path, cache)
            if type(leaf) is Unreadable:
                leaf._unreadable_paths, leaf._all_paths = unreadable, flat.paths
    return opened, flat


def _open(place: Readable) -> Foreign:
    if file := FileRange.whole(place):
        return open_file(file, file.shown, in_folder=False)
    if place.kind() != "folder":
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if (opened := open_folder(place)) is None:
        raise UnknownFolderError(f"{place} {printable(_describe_folder(place))}")
    return opened


def _describe_folder(folder: Readable) -> str:
    def example(name: str) -> str:
        return f"Open one of them, such as {os.path.join(str(folder), name)!r}."

    names = visible_names(folder)
    # In a bucket each lookup would be a request. The Hub lists a whole folder in one.
    searched = names if folder.is_local else names[:40] if folder.commit() else []
    marks = (orbax.STEP, orbax.TREE, f"default/{orbax.TREE}")
    saved = [name for name in searched if any(folder.has(f"{name}/{mark}") for mark in marks)]
    if steps := sorted((x for x in saved if "-tmp" not in x), key=natural_key):
        return f"is a folder of Orbax checkpoints: {listing(steps[::-1])}. {example(steps[-1])}"
    if any(name.endswith(".distcp") for name in names):
        return (
            "is a PyTorch distributed checkpoint without its .metadata, so it was never finished."
        )
    if layout := unread_layouts.describe_folder(names):
        return layout
    if "checkpoint" in names and any(folder.has(f"{name}/.zarray") for name in searched):
        return (
            "is an old Orbax checkpoint that we do not read. Restore it with Orbax, and pass the "
            "result."
        )
    choices = [
        next((x for x in xs if x.endswith(INDEX)), xs[0]) for xs in models_in(names).values()
    ]
    inner = [x + suffix for x in (*USUAL_NAMES, "model.onnx") for suffix in ("", INDEX)]
    choices += [name for name in searched if any(folder.has(f"{name}/{x}") for x in inner)]
    has_folders = any(folder.child(name).kind() == "folder" for name in searched)
    sweep = " If it is a folder of runs, `runs` lists them." if has_folders else ""
    if choices:
        advice = example(choices[0]) + (_run_advice(folder, choices) or sweep)
        return f"is a folder that holds {listing(choices)}. {advice}"
    if not names:
        return f"is an empty folder. {we_read()}"
    held = listing(names, 5)
    return f"is a folder of {held}, with no model under a usual name.{sweep} {we_read()}"


def _run_advice(folder: Readable, names: list[str]) -> str:
    """Advice to open the files as a run, if their names differ only in one number."""
    patterns = {re.sub(r"[0-9]+", "*", name) for name in names}
    if len(names) < 2 or len(patterns) > 1 or (pattern := patterns.pop()).count("*") != 1:
        return ""
    return f" If they are the steps of a run, open {os.path.join(str(folder), pattern)!r}."
