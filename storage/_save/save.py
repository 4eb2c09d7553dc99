"""Saving to a path, in the format that its suffix names."""

from __future__ import annotations

import functools
import os
from concurrent.futures import Executor
from typing import Any

from ...core._remedies import Mention, Message
from ...core._state.flat import Flat
from ...core._state.selector import Where
from .._errors import ExistsError, UsageError, already_exists, explained
from .._formats import Format, own_suffixes_text, suffix_of, written_format
from .._native.layouts import LAYOUTS, checkpoint_place
from .._places import local_files
from .._places.protocol import Options, Writable
from .._process.signals import signals_deferred
from . import shard_assignment
from .begin import ModelsText, PendingSave, selected
from .receipt import Receipt, take_receipt
from .write_checkpoint import SaveJob, write


@signals_deferred()
def save(
    tree: object,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    options: Options,
    where: Where = None,
    metadata: object = None,
    models: ModelsText | None = None,
    compress: bool = False,
    executor: Executor | None = None,
    timeout: float = 300,
    suffix: str | None = None,
) -> None:
    """Save one checkpoint, or export, as `pt.save` describes. `suffix` overrules the path's."""
    receipt = take_receipt()
    place = checkpoint_place(path, options)
    format = written_format(suffix or suffix_of(os.fsdecode(path)))
    assert format is not None  # `saves_to_store` has refused any other suffix
    layout = LAYOUTS[format.layout] if format.layout else None
    if executor is not None and not (layout and layout.many_writers):
        raise UsageError("executor= needs a .zarr path: only Zarr is written by several processes.")
    if layout is None:
        if compress:
            needs = f" needs a path that ends in {own_suffixes_text()}."
            raise UsageError(Message(Mention("compress", True), needs))
        flat = selected(Flat.of(tree), where, place)
        return _export(flat, place, format, overwrite, metadata, where, receipt)
    pending = PendingSave(tree, place, timeout, where)
    with pending.checking():
        draft = pending.draft(metadata, models)
    with pending.team(draft) as team:
        shard_assignment.assign(team, draft, layout)
        job = SaveJob(draft, layout, overwrite, compress, executor=executor, team=team)
        job.receipt = receipt
        write(job, place)


def _export_replaces(place: Writable, overwrite: bool) -> bool:
    """Whether an export would replace a file, which may be of any kind. Raises if it may not."""
    kind = place.kind()
    if kind == "folder":
        raise ExistsError(f"{place} exists. It is a folder.")
    if kind and not overwrite:
        raise already_exists(place)
    return bool(kind)


def _export(
    flat: Flat,
    place: Writable,
    format: Format,
    overwrite: bool,
    metadata: Any,
    where: Where,
    receipt: Receipt,
) -> None:
    from .export import export

    check = functools.partial(_export_replaces, place, overwrite)
    with explained("save", place), place.stage(folder=False, check=check) as staging:
        receipt.staging = staging
        export(flat, staging.place.path, format, metadata or {}, where)
        local_files.sync_file(staging.place.path)
        staging.commit()
