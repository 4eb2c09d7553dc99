"""Writing one checkpoint of ours, alone or with other processes: stage, fill and commit."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ...core._json.encode import Encoder
from ...core._remedies import Mention, Message
from ...core._runtime.progress import progress
from ...core._runtime.text import listing, printable
from ...core._warnings import warn
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    ExistsError,
    already_exists,
    explained,
)
from .._limits import MAX_ITEMS, MAX_MANIFEST
from .._native.layouts import layout_of, manifest_at
from .._native.lineage import Lineage
from .._native.manifest import NONFINITE_RULE, Entry, count_items, parse, parsing, render
from .._native.protocol import ChunkSink, Layout, Render, Reusable, WriteHints
from .._native.store_files import holds_store
from .._open.contents import Contents
from .._places.protocol import Staging, Writable
from . import shard_assignment
from .prepare import Draft
from .process_group import Team
from .receipt import Receipt
from .write_chunks import WriteEngine, write_remotely


@dataclass
class SaveJob:
    """One checkpoint to write.

    Attributes:
        step: Its number in a store. Only steps record statistics.
        lineage: Its place in the store's run.
        previous: The step before it, whose statistics and, if `dedupe`, chunks it may reuse.
        replaced: The step that it overwrites, which it may reuse in the same way.
        team: The processes that write it together, if its arrays span several.
        time: For a step that is copied or slimmed, when it was saved.
        copy_of: For a step that is copied, text that changes with its source.
    """

    draft: Draft
    layout: Layout
    overwrite: bool = False
    compress: bool = False
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    lineage: Lineage | None = None
    previous: Contents | None = None
    replaced: Contents | None = None
    dedupe: bool = False
    executor: Executor | None = None
    team: Team | None = None
    time: float | None = None
    copy_of: str = ""
    receipt: Receipt = field(default_factory=Receipt)

    @functools.cached_property
    def has_statistics(self) -> bool:
        """Whether statistics are recorded: only for a step whose manifest has room for them."""
        return self.step is not None and _surely_fits(self, with_statistics=True)


@contextmanager
def _engine(job: SaveJob, writer: ChunkSink, threads: int | None) -> Iterator[WriteEngine]:
    entries = [item.entry for item in job.draft.items]
    known = None if None in entries else sum(entry.spec.nbytes for entry in filter(None, entries))
    nearest = job.replaced or job.previous
    manifest = nearest.manifest if nearest else None
    # In reverse, since the arrays of other processes come last and have the same paths.
    earlier = {entry.path: entry for entry in reversed(manifest.entries)} if manifest else {}
    with progress("save", known) as advance:
        yield WriteEngine(
            writer, job.compress, earlier if job.has_statistics else None, threads, advance
        )


def write(job: SaveJob, place: Writable) -> None:
    with explained("save", place):
        if job.team is not None and job.team.rank != 0:
            return _assist(job, job.team, place)
        _require_room(job)
        check = functools.partial(_checkpoint_replaces, place, job.layout, job.overwrite)
        with place.stage(
            folder=job.layout.is_folder, check=check, shared=bool(job.team)
        ) as staging:
            job.receipt.staging = staging
            if job.team is not None:
                _lead(job, job.team, staging)
            else:
                _fill_and_commit(job, staging)


def _renderer(job: SaveJob, new_bytes: int) -> Render:
    entries = _entries(job)
    about: dict[str, object] = {
        "id": os.urandom(16).hex(),
        "time": time.time() if job.time is None else job.time,
        "step": job.step,
        "metrics": {name: Encoder().value(value) for name, value in job.metrics.items()},
        "nbytes": sum(entry.spec.nbytes for entry in entries),
        "new_bytes": new_bytes,
        "nonfinite": job.draft.count_nonfinite(),
        "nonfinite_rule": NONFINITE_RULE if job.has_statistics or job.step is None else None,
    }
    if job.lineage:
        about["lineage"] = job.lineage.to_json()
    if job.copy_of:
        about["copy_of"] = job.copy_of
    draft = job.draft
    optional: dict[str, Any] = {"processes": draft.processes, "models": draft.models}
    return functools.partial(render, about, draft.tree, draft.metadata, entries, **optional)


def _entries(job: SaveJob) -> list[Entry]:
    return [item.entry for item in job.draft.items if item.entry is not None]


def _surely_fits(job: SaveJob, *, with_statistics: bool) -> bool:
    """Whether a cheap upper bound on the manifest is within the limits."""
    draft = job.draft
    if len(draft.items) < 1000 and len(draft.tree) + len(draft.metadata) < MAX_ITEMS // 2:
        return True
    per_array = 80 if with_statistics else 24
    items = len(draft.items) * per_array + count_items(draft.tree + draft.metadata)
    return items <= MAX_ITEMS and _manifest_size(job, with_statistics) <= MAX_MANIFEST


def _require_room(job: SaveJob) -> None:
    """Refuse a tree whose manifest would be too large before any of its arrays is written."""
    if job.has_statistics:
        return
    if not _surely_fits(job, with_statistics=False):
        entries = [replace(x, checksums=["0" * 16] * x.chunk_count) for x in _entries(job)]
        render({}, job.draft.tree, job.draft.metadata, entries)
    if job.step is not None:
        warn(
            f"Step {job.step} has no room for the statistics of its {len(job.draft.items):,} "
            "arrays, so log, history and check will read its weights."
        )


def _manifest_size(job: SaveJob, with_statistics: bool) -> int:
    """The room to reserve for the manifest. One that turns out larger is written at the end."""
    room = 640 + len(job.draft.tree) + len(job.draft.metadata) + len(ascii(job.metrics))
    room += len(job.draft.models) + 2 * len(job.copy_of)
    per_array = 900 if with_statistics else 170
    per_chunk = 45 if job.compress else 19
    for item in job.draft.items:
        room += per_array + len(item.path) + len(item.name) + sum(map(len, item.aliases))
        if item.entry is not None:
            traits = item.entry.spec.traits
            room += per_chunk * len(item.entry.checksums) + (len(str(traits)) if traits else 0)
    return room


def _hints(job: SaveJob) -> WriteHints:
    def reusable(step: Contents | None) -> Reusable | None:
        if job.dedupe and step and step.manifest and step.format == job.layout.name:
            return Reusable(step.place, step.manifest)
        return None

    size = functools.partial(_manifest_size, job, job.has_statistics)
    return WriteHints(len(job.draft.items), size, reusable(job.previous), reusable(job.replaced))


def _fill_and_commit(job: SaveJob, staging: Staging) -> None:
    place, items, team = staging.place, job.draft.items, job.team
    with job.layout.writer(place, _hints(job)) as writer:
        with _engine(job, writer, place.threads) as engine:
            new_bytes = 0
            if job.executor is not None:
                items, new_bytes = write_remotely(job.executor, engine, job.layout, place, items)
            new_bytes += engine.write(items)
        if team is not None:
            new_bytes += shard_assignment.collect(team, job.draft, engine)
        if team is not None or job.executor is not None:
            _require_chunks(job, place)
        marker = writer.finish(_entries(job), _renderer(job, new_bytes))
    staging.commit(marker)


def _require_chunks(job: SaveJob, place: Writable) -> None:
    """Check that other processes' chunks arrived, since their path or URL may lead elsewhere."""
    if lacking := [x.path for x in job.layout.missing_chunks(place, _entries(job))]:
        raise CheckpointError(
            f"Nothing was saved to {place}: chunks of {printable(listing(lacking))} that another "
            "process wrote are not there. All must reach the same file system or bucket."
        )


def _lead(job: SaveJob, team: Team, staging: Staging) -> None:
    try:
        team.send("staging", staging.key)
        _fill_and_commit(job, staging)
    except BaseException as error:
        team.give_up(error)  # before the folder goes, so that the others can name the true cause
        raise


def _assist(job: SaveJob, team: Team, target: Writable) -> None:
    """The part of every rank but 0: write its own chunks, and report them."""
    try:
        place = shard_assignment.shared_staging(target, team.receive("staging"), team.timeout)
        with (
            job.layout.writer(place, _hints(job)) as writer,
            _engine(job, writer, place.threads) as engine,
        ):
            new_bytes = engine.write(job.draft.items)
        place.flush()
    except (CheckpointError, OSError):
        team.require_no_failure()
        raise
    shard_assignment.report(team, job.draft, engine, new_bytes)


def _check_overwrite(place: Writable, layout: Layout, overwrite: bool) -> bool:
    """Whether a save would replace something. Raises if it may not."""
    kind = place.kind()
    if kind is None or (kind == "folder" and layout.is_folder and not place.names()):
        return False
    if holds_store(place):
        raise ExistsError(f"{place} is a store. Add a step to it with pt.Store(...).save().")
    if not overwrite:
        raise already_exists(place)
    found, manifest = layout_of(kind), None
    try:
        text = manifest_at(place, kind)
        if text is None:
            raise ExistsError(
                Message(
                    f"{place} is not a checkpoint of pytree-nb, so ",
                    Mention("overwrite", True),
                    " does not replace it. Delete it yourself, or choose another path.",
                )
            )
        with parsing(place):
            manifest = parse(text, place)
    except CorruptCheckpointError:
        if not found.is_marked(place):
            raise
    if others := found.foreign_parts(place, manifest):
        raise ExistsError(
            f"{place} also holds {printable(listing(others, 5))}, which overwriting would delete. "
            "Move that away, or choose another path."
        )
    return True


def _checkpoint_replaces(place: Writable, layout: Layout, overwrite: bool) -> bool:
    """A checkpoint may replace only one of ours that holds nothing else.

    A failed check is retried if another writer committed during it.
    """
    for _ in range(20):
        before = _identity(place)
        try:
            return _check_overwrite(place, layout, overwrite)
        except (ExistsError, CorruptCheckpointError, FileNotFoundError):
            if _identity(place) == before:
                raise
    return _check_overwrite(place, layout, overwrite)


def _identity(place: Writable) -> Hashable:
    try:
        return place.stamp("")
    except (FileNotFoundError, NotADirectoryError):
        return None
