"""Adding a step to a store: claim its number, write it, tag it, and delete what is not kept."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import listing
from ...core._state.leaving_out import within
from ...core._state.selector import Where
from ...core._warnings import warn
from .._errors import CheckpointError, ExistsError, UsageError, explained
from .._native.layouts import LAYOUTS
from .._native.manifest import About
from .._native.protocol import Layout
from .._native.store_files import require_tag_name
from .._open.contents import Contents, read_contents
from .._save import shard_assignment
from .._save.begin import Opening
from .._save.prepare import prepare, snapshot
from .._save.receipt import Receipt, take_receipt
from .._save.write_checkpoint import SaveJob, write
from . import background
from .arguments import checked_metrics, whole_number
from .leaders import contenders, note_new_step
from .native import NativeRun
from .retention import OwnSteps, Retention, ranked


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The options of `Store.save` and of the store itself, as the user gave them."""

    step: int | None
    metrics: object
    tags: str | Iterable[str]
    metadata: object
    overwrite: bool
    background: bool
    where: Where
    compress: bool
    timeout: float
    dedupe: bool
    retention: Retention
    own: OwnSteps | None


def save_step(run: NativeRun, tree: object, asked: StepOptions) -> int:
    """Save `tree` as a step, and give its number."""
    receipt = take_receipt()
    opening = Opening(tree, run.place, asked.timeout)
    with within(asked.where), background.turn(run.path), ExitStack() as stack:
        with opening.checking():
            opening.step = None if asked.step is None else whole_number(asked.step, "step")
            flat = opening.select(asked.where, is_step=True)
            given = [asked.tags] if isinstance(asked.tags, str) else asked.tags
            tags, metrics = list(map(require_tag_name, given)), checked_metrics(asked.metrics)
            run.wait()
            draft = prepare(flat, asked.metadata)
        team = stack.enter_context(opening.team(draft))
        leading = team is None or team.rank == 0
        if team is not None and not leading:
            claim, format = team.hear("step")
        else:
            stack.enter_context(run.changing(creating=True))
            claim, format = _claim(run, opening.step, asked.overwrite), run.layout.name
        if team is not None and leading:
            team.announce("step", [claim, format])
        (number, *others), layout = claim, LAYOUTS[format]
        shard_assignment.assign(team, draft, layout)
        job = SaveJob(draft, layout, asked.overwrite, asked.compress, number, metrics, team=team)
        job.dedupe, job.receipt = asked.dedupe, receipt
        receipt.step, receipt.untagged, receipt.unpruned = number, tags, bool(asked.retention)
        retention, own = asked.retention, asked.own

        def finish(held: ExitStack) -> None:
            with held:
                job.previous, job.replaced = (_earlier(run, x, layout) for x in others)
                write(job, run.step_place(number, layout))
                if leading:
                    _conclude(run, number, retention, own, receipt)

        if asked.background:
            snapshot(draft)
            held = stack.pop_all()
            background.start(run.path, f"{run}@{number}", lambda: finish(held), receipt)
        else:
            finish(stack.pop_all())
    return int(number)


def _claim(run: NativeRun, step: int | None, overwrite: bool) -> tuple[int, int | None, int | None]:
    """Under the lock: the number to save as, the step before it, and the step it replaces."""
    steps = run.files.steps(run.layout)
    highest = max(steps, default=-1)
    step = whole_number(highest + 1, "step") if step is None else step
    if step in steps and not overwrite:
        raise ExistsError(
            Message(
                f"{run.place} has a step {step}. Pass ",
                Remedy("overwrite", True),
                " to replace it, or rewind the store to an earlier step.",
            )
        )
    if step not in steps:
        if step < highest:
            raise UsageError(
                f"Step {step} is below {highest}, the highest in {run.place}. To go on from "
                "an earlier step, call pt.Store(...).rewind(step) first, which deletes the "
                "steps after it."
            )
        run.files.untag({step})  # left from a step of this number that is gone
    before = max((other for other in steps if other < step), default=None)
    return step, before, step if step in steps else None


def _earlier(run: NativeRun, step: int | None, layout: Layout) -> Contents | None:
    with suppress(CheckpointError):  # a damaged step is no reason not to save the next
        if step is not None:
            return read_contents(run.step_place(step, layout), foreign=False)
    return None


def _conclude(
    run: NativeRun, step: int, retention: Retention, own: OwnSteps | None, receipt: Receipt
) -> None:
    """Under the lock, once `step` is committed: tag it, and delete what is not kept."""
    with explained(f"tag step {step}, which is saved, in", run.place):
        while receipt.untagged:
            run.files.tag(receipt.untagged[0], step)
            del receipt.untagged[0]
    try:
        note_new_step(run, step)
        _remember_best(run)
        if retention:
            receipt.deleted, receipt.unpruned = _prune(run, step, retention, own), False
    except (CheckpointError, OSError) as error:
        warn(f"Step {step} is saved, but older steps were not all deleted: {error}")


def _remember_best(run: NativeRun) -> None:
    """Only a committed step replaces the store's `best`, by which other writers prune."""
    settings = run.best_asked and run.files.settings()
    if settings and (old := settings[1]) != run.best:
        run.files.write_settings(run.layout, run.best)
        warn(f"The best step of {run.place} now goes by {run.best}, not by {old}.")


def _prune(run: NativeRun, new: int, retention: Retention, own: OwnSteps | None) -> list[int]:
    """Delete the steps that are not kept, and give them. With `own`, only those count."""
    steps, abouts = run.files.steps(run.layout), dict[int, About | str]()
    tagged = {new, *run.files.tags().values()}
    if own is not None:
        own.add(run.abouts([new]))
        abouts = own.confirmed(run.abouts, steps, retention, run.best, tagged)
        steps = list(abouts)
    elif run.best and (doubtful := set(steps) - retention.kept(steps, []) - tagged):
        abouts = contenders(run, steps, {new, *doubtful}, retention.keep_best or 1)
    kept = retention.kept(steps, ranked(abouts, run.best)) | tagged
    spare = [step for step in steps if step not in kept]
    abouts = abouts or run.abouts(spare)
    # One that cannot be read may be the best, or someone else's.
    metrics = {step: x.metrics for step, x in abouts.items() if isinstance(x, About)}
    names = sorted({name for each in metrics.values() for name in each})
    unranked = run.best is not None and run.best[0] not in names
    held = {step for step in spare if unranked and metrics.get(step)}
    gone = [x for x in spare if x in metrics and x not in held]
    run.files.delete(gone, run.layout)
    if held and run.best:
        warn(
            Message(
                f"No {'new ' * (own is not None)}step of {run.place} "
                f"has the metric {run.best[0]!r} that ",
                Mention("best"),
                f" names, only {listing([*map(repr, names)])}. "
                "Until one has it, steps with metrics are kept.",
            )
        )
    return gone
