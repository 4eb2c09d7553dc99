"""Writing a saved step into a store, with all that is known about it."""

from __future__ import annotations

import bisect
from dataclasses import replace

from ...core._state.flat import Flat
from ...core._state.selector import Where
from .._native.lineage import Lineage
from .._native.manifest import dumps
from .._open.checkpoint import Checkpoint
from .._runs.native import NativeRun
from .._runs.save_step import try_open
from .._save.begin import PendingSave, selected
from .._save.write_checkpoint import SaveJob, write
from .._source.source import resolve


def kept_paths(checkpoint: Checkpoint, where: Where, store: NativeRun) -> set[str]:
    """The paths of the leaves that `where` takes. Raises if there are none."""
    return set(selected(Flat.of(checkpoint), where, store.place).paths)


def job_for(checkpoint: Checkpoint, where: Where, store: NativeRun, metadata: object) -> SaveJob:
    """The save of a step's selected leaves. `metadata` is for another tool's step."""
    contents, pending = (
        checkpoint._contents,
        PendingSave(checkpoint, store.place, timeout=1, where=where),
    )
    assert contents.step is not None
    if (manifest := contents.manifest) is None:
        draft = pending.draft(metadata, resolve(checkpoint).models_text)
    else:
        draft = pending.draft(None, None)
        draft.metadata = dumps(manifest.metadata)
        draft.models = dumps(manifest.models) if manifest.models else ""
    compress = any(entry.codec for entry in manifest.entries) if manifest else False
    job = SaveJob(draft, store.layout, True, compress, contents.step, contents.metrics, dedupe=True)
    about = manifest and manifest.about
    # With its number as its stamp, it comes after the lower steps, in whatever order they arrive.
    lineage = about.lineage if about else Lineage("", contents.step)
    return replace(job, time=contents.time, lineage=lineage, copy_of=about.copy_of if about else "")


def write_step(job: SaveJob, store: NativeRun, steps: list[int]) -> None:
    """Add or replace a step, beside the store's `steps`. The caller holds the lock."""
    assert job.step is not None
    if job.step in steps:
        store.uncache([job.step])
        job.replaced = try_open(store, job.step, store.layout)
    else:
        store.files.untag({job.step})  # left from a step of this number that is gone
    # It shares chunks with the step before it or, if there is none, with the one after.
    others = [step for step in steps if step != job.step]
    nearest = others[max(bisect.bisect(others, job.step) - 1, 0)] if others else None
    if job.replaced is None:
        job.previous = try_open(store, nearest, store.layout)
    write(job, store.step_place(job.step))
