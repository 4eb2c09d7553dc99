"""Where a copy may go."""

from __future__ import annotations

import os

from .._errors import ExistsError, UsageError, explained
from .._native.layouts import checkpoint_place
from .._native.store_files import holds_store
from .._other_runs.finding import has_other_steps
from .._places.protocol import Options, Readable
from .._runs.native import NativeRun
from .._runs.protocol import BaseRun, HasRun
from .._source.locations import saves_to_store
from .._source.source import is_path
from .._sweep.discover import is_below, runs_in


def store_for_copy(
    source: BaseRun, destination: object, format: str | None, options: Options
) -> NativeRun:
    """The store that the user names. Nothing is written yet, so that a refusal leaves no trace."""
    if isinstance(destination, HasRun) and isinstance(destination._run, NativeRun):
        place = destination._run.place
    elif is_path(destination) and saves_to_store(os.fsdecode(destination), options):
        place = checkpoint_place(destination, options)
    else:
        raise UsageError(
            "A run is copied into a store, whose name has no suffix: backup/exp. "
            "To write one step as a file, use `save`."
        )
    own = source.path.rstrip("/")
    if place.path == own or is_below(place.path, own):
        raise UsageError(f"{place} is in the run that is to be copied. Choose another folder.")
    with explained("open", place):
        if not holds_store(place):
            _require_no_runs(place)
        store = NativeRun(place)
        store.wait()
        is_new = store.files.settings() is None and not store.files.layout_of_steps()
    usual = source.layout.name if is_new and isinstance(source, NativeRun) else None
    store.ask_for_format(format or usual)
    return store


def _require_no_runs(place: Readable) -> None:
    if has_other_steps(place):
        raise ExistsError(f"{place} holds another tool's run. Choose another folder.")
    if inner := [x.name for x in runs_in([place]) if x.folder.path != place.path]:
        raise ExistsError(
            f"{place} is a folder of runs, such as {inner[0]}, and the copy would make it a store. "
            f"Name the copy itself, as in {place.child('NAME')}."
        )
