"""Adding a step to a store: claim its number, write it, tag it, and delete what is not kept."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from ...core._arrays.lazy import LazyArray
from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._warnings import warn
from .._errors import CheckpointError, ExistsError, UsageError, explained
from .._native.layouts import LAYOUTS
from .._native.lineage import CLOCK, Lineage, new_attempt
from .._native.manifest import About, dumps
from .._native.protocol import Layout
from .._native.store_files import require_tag_name
from .._open.contents import Contents, read_contents
from .._save import shard_assignment
from .._save.begin import ModelsText, PendingSave
from .._save.claims import claim
from .._save.prepare import snapshot
from .._save.receipt import Receipt, take_receipt
from .._save.write_checkpoint import SaveJob, write
from . import background
from .arguments import Retention, checked_metrics, whole_number
from .native import NativeRun
from .prune import prune_after_save, write_caches

_LOGGER = logging.getLogger("pytree_nb")


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The options of `Store.save` and of the store itself, as the user gave them."""

    step: int | None
    metrics: object
    tags: str | Iterable[str]
    metadata: object
    models: ModelsText
    overwrite: bool
    background: bool
    where: Where
    compress: bool
    timeout: float
    dedupe: bool
    retention: Retention


def save_step(run: NativeRun, tree: object, asked: StepOptions) -> Receipt:
    """Save `tree` as a step. The receipt has its number."""
    receipt = take_receipt()
    pending = PendingSave(tree, run.place, asked.timeout, asked.where)
    with background.lock(run.path), ExitStack() as stack:
        with pending.checking():
            pending.step = None if asked.step is None else whole_number(asked.step, "step")
            given = [asked.tags] if isinstance(asked.tags, str) else asked.tags
            tags, metrics = list(map(require_tag_name, given)), checked_metrics(asked.metrics)
            run.wait()
            draft = pending.draft(asked.metadata, asked.models)
            if pending.step is None and pending.is_collective:
                raise UsageError(
                    f"Nothing was saved to {run}: a save by several processes needs the step's "
                    "number, or it could not notice that one of them has skipped a save. "
                    "Pass it, as in store.save(state, step)."
                )
            flush_error = flush_monitors(run)
        team = stack.enter_context(pending.team(draft))
        job = SaveJob(draft, run.layout, asked.overwrite, asked.compress, team=team)
        job.metrics, job.dedupe, job.receipt = metrics, asked.dedupe, receipt
        leading = team is None or team.rank == 0
        if team is not None and not leading:
            numbers, format = team.receive("step")
        else:
            stack.enter_context(run.changing(creating=True))
            numbers = _claim_step(run, pending.step, asked.overwrite, alone=team is None)
            job.lineage, format = _lineage(run, numbers, asked, receipt), run.layout.name
        if team is not None and leading:
            team.send("step", [numbers, format])
        (number, previous, replaced), layout = numbers, LAYOUTS[format]
        job.step, job.layout, job.replaced = number, layout, try_open(run, replaced, layout)
        if job.replaced:
            _inherit(job, job.replaced, asked)
        shard_assignment.assign(team, draft, layout)
        receipt.step, receipt.untagged, receipt.unpruned = number, tags, bool(asked.retention)
        retention = asked.retention

        def finish(held: ExitStack) -> None:
            with held:
                job.previous = try_open(run, previous, layout)
                write(job, run.step_place(number, layout))
                if leading:
                    _tag_and_prune(run, number, retention, flush_error, receipt)

        run.use.note_save(job.lineage)
        if asked.background:
            snapshot(draft)
            held = stack.pop_all()
            background.start(run.path, f"{run}@{number}", lambda: finish(held), receipt)
        else:
            finish(stack.pop_all())
    return receipt


def flush_monitors(run: NativeRun) -> str | None:
    """Write the metrics that open monitors hold, since pruning goes by them. Gives any failure."""
    try:
        for monitor in list(run.use.monitors):
            monitor.flush()
    except CheckpointError as error:  # no reason not to save
        return str(error)
    return None


class _StepNumbers(NamedTuple):
    """The number to save as, the step before it, and the step that it replaces."""

    step: int
    previous: int | None
    replaced: int | None


def _claim_step(run: NativeRun, step: int | None, overwrite: bool, *, alone: bool) -> _StepNumbers:
    """Choose and check the step's number. The caller holds the store's lock."""
    steps = run.files.steps(run.layout)
    highest = max(steps, default=-1)
    wanted = "steps without a number" if step is None else f"step {step}"
    if alone and (conflict := claim(run.place, [wanted])):
        raise UsageError(
            f"Nothing was saved by rank {conflict.rank}: rank {conflict.owner} saves {wanted} to "
            f"{run} too. Save from one rank only, as under `if rank == 0:`, or give each rank "
            "a store of its own."
        )
    step = whole_number(highest + 1, "step") if step is None else step
    if step in steps and not overwrite:
        raise ExistsError(
            Message(
                f"{run.place} has a step {step}. Pass ",
                Remedy("overwrite", True),
                " to replace it, or rewind the store to an earlier step.",
            )
        )
    if step in steps:
        run.uncache([step])
    elif step < highest:
        raise UsageError(
            f"Step {step} is below {highest}, the highest in {run.place}. To go on from "
            "an earlier step, call pt.Store(...).rewind(step) first, which deletes the "
            "steps after it. To train afresh, use another store."
        )
    else:
        run.files.untag({step})  # left from a step of this number that is gone
    before = max((other for other in steps if other < step), default=None)
    return _StepNumbers(step, before, step if step in steps else None)


def _lineage(
    run: NativeRun, numbers: _StepNumbers, asked: StepOptions, receipt: Receipt
) -> Lineage:
    """The attempt that the save continues or begins, and its time. The caller holds the lock."""
    use, nearest = run.use, numbers.previous if numbers.replaced is None else numbers.replaced
    attempt, counted = use.attempt, use.monitor_step or 0
    continues = attempt is None and asked.step is not None
    if nearest is not None and (continues or numbers.replaced is not None):
        if isinstance(about := run.abouts([nearest]).get(nearest), About):
            attempt, moment = about.lineage.attempt, about.lineage.monitor_step or nearest
            if numbers.replaced is not None and counted != moment:  # else it was trained again
                return about.lineage
    elif attempt is None and nearest is not None:
        receipt.earlier = nearest
        if asked.retention and not receipt.is_watched:
            warn(
                f"This save begins a new attempt in {run}: it has no step number, and this "
                "process has restored nothing from there. The earlier steps will not be pruned. "
                f"To go on from them, call store.restore({nearest}) before saving."
            )
    attempt = new_attempt() if attempt is None else attempt
    return Lineage(attempt, CLOCK.after(), counted if counted > numbers.step else None)


def _inherit(job: SaveJob, replaced: Contents, asked: StepOptions) -> None:
    """A step that is overwritten keeps the metrics and the metadata that are not given anew."""
    assert replaced.manifest is not None
    if asked.metrics is None or job.metrics:
        job.metrics = replaced.metrics | job.metrics
    if asked.metadata is None:
        job.draft.metadata = dumps(replaced.manifest.metadata)
    processes = replaced.manifest.processes
    is_lazy = any(isinstance(x.leaf, LazyArray) for x in job.draft.items)
    if processes and is_lazy and not job.team and not job.draft.processes:
        nodes = Flat(job.draft.root).nodes
        if lost := [path for path in processes.paths if path in nodes]:
            raise UsageError(
                f"Nothing was saved: {replaced.place} has {listing(lost)} for each of "
                f"{len(processes.own)} processes, and a save by one would lose the others'. "
                "Leave that out with where=, or save the open step itself."
            )


def try_open(run: NativeRun, step: int | None, layout: Layout) -> Contents | None:
    with suppress(CheckpointError):  # a damaged step is no reason not to save the next
        if step is not None:
            return read_contents(run.step_place(step, layout), foreign=False)
    return None


def _tag_and_prune(
    run: NativeRun, step: int, retention: Retention, flush_error: str | None, receipt: Receipt
) -> None:
    """Tag a committed step, and delete what is not kept. The caller holds the lock."""
    with explained(f"tag step {step}, which is saved, in", run.place):
        while receipt.untagged:
            run.files.tag(receipt.untagged[0], step)
            del receipt.untagged[0]
    try:
        _remember_best(run)
        if retention and run.best and flush_error:
            raise CheckpointError(f"a monitor's metrics may name the best, but: {flush_error}")
        if retention:
            receipt.deleted, receipt.unpruned = prune_after_save(run, step, retention), False
    except (CheckpointError, OSError) as error:
        warn(f"Step {step} is saved, but older steps were not all deleted: {error}")
    if not retention:
        write_caches(run, [step])
    if receipt.deleted:
        _LOGGER.info("Saving step %s of %s deleted the steps %s.", step, run, receipt.deleted)


def _remember_best(run: NativeRun) -> None:
    """Store the user's `best` rule. This waits for a commit, since other writers prune by it."""
    settings = run.best_asked and run.files.settings()
    if settings and settings.best_rules and (old := settings.best_rules[0]) != run.best:
        run.files.write_settings(settings._replace(best_rules=run.best_rules))
        warn(f"The best step of {run.place} now goes by {run.best}. The best by {old} is kept too.")
