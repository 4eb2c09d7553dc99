"""Saving one checkpoint: what may be replaced, and the order of the steps."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...core._json.encode import Encoder
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.progress import progress
from ...core._runtime.text import listing, printable
from ...core._runtime.threads import run_all
from ...core._state.flat import Flat
from ...core._state.selector import Where
from .._errors import CheckpointError, CorruptCheckpointError, ExistsError, UsageError, explained
from .._native import zarr_layout
from .._native.layouts import EXPORT_SUFFIXES, LAYOUTS, OWN_SUFFIXES, manifest_at, suffix_of
from .._native.manifest import NONFINITE_RULE, Entry, parse, parsing, render
from .._native.store_files import holds_store
from .._open.checkpoint import Contents
from .._places import local_files
from .._places.protocol import Options, Place, Staging, place_of
from .._process.signals import signals_deferred
from . import shard_assignment
from .begin import Opening, selected
from .on_executor import write_remotely
from .prepare import Draft, prepare
from .process_group import Team
from .write_chunks import Engine


@dataclass
class SaveJob:
    """One checkpoint to write.

    Attributes:
        step: Its number in a store. Only steps record statistics.
        previous: The step before it, whose statistics and, if `dedupe`, chunks it may reuse.
        replaced: The step that it overwrites, which it may reuse in the same way.
        team: The processes that write it together, if its arrays span several.
    """

    draft: Draft
    format: str
    overwrite: bool = False
    compress: bool = False
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    previous: Contents | None = None
    replaced: Contents | None = None
    dedupe: bool = False
    executor: Executor | None = None
    team: Team | None = None


@signals_deferred()
def save(
    tree: Any,
    path: str | os.PathLike[str],
    *,
    where: Where,
    overwrite: bool,
    metadata: Any,
    compress: bool,
    executor: Executor | None,
    options: Options,
    timeout: float,
) -> None:
    place = place_of(path, options)
    suffix = suffix_of(os.fsdecode(path))
    if executor is not None and suffix != ".zarr":
        raise UsageError("executor= needs a .zarr path: only Zarr is written by several processes.")
    if suffix in EXPORT_SUFFIXES:
        if compress:
            raise UsageError(
                Message(
                    Mention("compress", True), " needs a path that ends in .h5, .hdf5 or .zarr."
                )
            )
        return _export(selected(Flat.of(tree), where, place), place, suffix, overwrite, metadata)
    if suffix not in OWN_SUFFIXES:
        raise UsageError(
            f"Cannot tell the format of {place}. End its name in .h5, .hdf5 or .zarr, or in "
            ".safetensors or .npz to export. For a folder of steps, use pt.Store."
        )
    format, opening = OWN_SUFFIXES[suffix], Opening(tree, place, timeout)
    with opening.checking():
        draft = prepare(opening.select(where), metadata)
    with opening.team(draft) as team:
        shard_assignment.assign(team, draft, format)
        write(SaveJob(draft, format, overwrite, compress, executor=executor, team=team), place)


def _export(flat: Flat, place: Place, suffix: str, overwrite: bool, metadata: Any) -> None:
    from .._foreign import export

    def check() -> bool:
        kind = place.kind()
        if kind == "folder":
            raise ExistsError(f"{place} exists. It is a folder.")
        if kind and not overwrite:
            raise _exists(place)
        return bool(kind)

    with explained("save", place), place.stage(folder=False, check=check) as staging:
        export(flat, staging.place.path, EXPORT_SUFFIXES[suffix], metadata)()
        local_files.sync_file(staging.place.path)
        staging.commit()


def _exists(place: Place) -> ExistsError:
    remedy = Remedy("overwrite", True)
    return ExistsError(Message(f"{place} exists. Pass ", remedy, " to replace it."))


def _replaces(place: Place, job: SaveJob) -> bool:
    """Whether a save would replace something. Raises if it may not."""
    kind = place.kind()
    if kind is None or (kind == "folder" and job.format == "zarr" and not place.names()):
        return False
    if holds_store(place):
        raise ExistsError(f"{place} is a store. Add a step to it with pt.Store(...).save().")
    if not job.overwrite:
        raise _exists(place)
    name, manifest = "zarr" if kind == "folder" else "hdf5", None
    try:
        name, text = manifest_at(place, kind)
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
        if not LAYOUTS[name].is_marked(place):
            raise
    if others := LAYOUTS[name].foreign_parts(place, manifest):
        raise ExistsError(
            f"{place} also holds {printable(listing(others, 5))}, which overwriting would delete. "
            "Move that away, or choose another path."
        )
    return True


def _steady_check(place: Place, job: SaveJob) -> bool:
    """As `_replaces`, looking again if another writer's commit passed through the look."""
    for _ in range(20):
        before = _identity(place)
        try:
            return _replaces(place, job)
        except (ExistsError, CorruptCheckpointError, FileNotFoundError):
            if _identity(place) == before:
                raise
    return _replaces(place, job)


def _identity(place: Place) -> Any:
    try:
        return place.stamp("")
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextmanager
def _engine(job: SaveJob, writer: Any, threads: int | None) -> Iterator[Engine]:
    entries = [item.entry for item in job.draft.items]
    known = None if None in entries else sum(entry.spec.nbytes for entry in filter(None, entries))
    nearest = job.replaced or job.previous
    manifest = nearest.manifest if nearest else None
    earlier = {entry.path: entry for entry in manifest.entries} if manifest else {}
    with progress("save", known) as advance:
        yield Engine(writer, job.compress, None if job.step is None else earlier, threads, advance)


def write(job: SaveJob, place: Place) -> None:
    with explained("save", place):
        if job.team is not None and job.team.rank != 0:
            return _assist(job, job.team, place)
        check = functools.partial(_steady_check, place, job)
        with place.stage(
            folder=job.format == "zarr", check=check, shared=bool(job.team)
        ) as staging:
            if job.team is not None:
                _lead(job, job.team, staging)
            else:
                (_write_zarr if job.format == "zarr" else _write_hdf5)(job, staging)


def _renderer(job: SaveJob, new_bytes: int) -> Callable[[str], bytes]:
    entries = _entries(job)
    about = {
        "id": os.urandom(16).hex(),
        "time": time.time(),
        "step": job.step,
        "metrics": {name: Encoder().value(value) for name, value in job.metrics.items()},
        "nbytes": sum(entry.spec.nbytes for entry in entries),
        "new_bytes": new_bytes,
        "nonfinite": job.draft.count_nonfinite(),
        "nonfinite_rule": NONFINITE_RULE,
    }
    return functools.partial(render, about, job.draft.tree, job.draft.metadata, entries)


def _entries(job: SaveJob) -> list[Entry]:
    return [item.entry for item in job.draft.items if item.entry is not None]


def _write_hdf5(job: SaveJob, staging: Staging) -> None:
    from .._native.hdf5_write import Writer

    with local_files.File.create(staging.place.path) as file, closing(Writer(file)) as writer:
        writer.start(_manifest_room(job), len(job.draft.items))
        with _engine(job, writer, None) as engine:
            new_bytes = engine.write(job.draft.items)
        writer.finish(_renderer(job, new_bytes)(""))
    staging.commit()


def _manifest_room(job: SaveJob) -> int:
    """A little more than the manifest's likely size. One that outgrows it goes last."""
    room = 512 + len(job.draft.tree) + len(job.draft.metadata) + len(ascii(job.metrics))
    per_array, per_chunk = 170 if job.step is None else 900, 45 if job.compress else 19
    for item in job.draft.items:
        room += per_array + len(item.path) + len(item.name) + sum(map(len, item.aliases))
        if item.entry is not None:
            traits = item.entry.spec.traits
            room += per_chunk * len(item.entry.checksums) + (len(str(traits)) if traits else 0)
    return room


def _zarr_writer(job: SaveJob, place: Place) -> zarr_layout.Writer:
    def chunks_of(step: Contents | None) -> zarr_layout.Earlier | None:
        if job.dedupe and step and step.manifest and step.format == "zarr":
            return zarr_layout.Earlier(step.place, step.manifest)
        return None

    return zarr_layout.Writer(place, chunks_of(job.previous), chunks_of(job.replaced))


def _write_zarr(job: SaveJob, staging: Staging) -> None:
    place, items, team = staging.place, job.draft.items, job.team
    writer = _zarr_writer(job, place)
    with _engine(job, writer, place.threads) as engine:
        new_bytes = 0
        if job.executor is not None:
            items, new_bytes = write_remotely(job.executor, engine, place, items)
        new_bytes += engine.write(items)
    if team is not None:
        new_bytes += shard_assignment.collect(team, job.draft, engine)
    if team is not None or job.executor is not None:
        _require_chunks(job, place)
    run_all(writer.document_tasks(_entries(job)), place.threads)
    manifest = _renderer(job, new_bytes)
    staging.commit(lambda base: zarr_layout.root_document(manifest(base)))


def _require_chunks(job: SaveJob, place: Place) -> None:
    """Others' word is not enough: their path or URL may lead somewhere else."""
    if lacking := zarr_layout.lacking_chunks(place, _entries(job)):
        raise CheckpointError(
            f"Nothing was saved to {place}: chunks of {printable(listing(lacking))} that another "
            "process wrote are not there. All must reach the same file system or bucket."
        )


def _lead(job: SaveJob, team: Team, staging: Staging) -> None:
    try:
        team.announce("staging", staging.key)
        _write_zarr(job, staging)
    except BaseException as error:
        team.give_up(error)  # before the folder goes, so that the others can name the true cause
        raise


def _assist(job: SaveJob, team: Team, target: Place) -> None:
    """The part of every process but the first: write its own chunks, and report them."""
    try:
        place = shard_assignment.shared_staging(target, team.hear("staging"))
        with _engine(job, _zarr_writer(job, place), place.threads) as engine:
            new_bytes = engine.write(job.draft.items)
        place.flush()
    except (CheckpointError, OSError):
        team.require_no_failure()
        raise
    shard_assignment.report(team, job.draft, engine, new_bytes)
