"""Pruning a store on request, by the rule that a save uses."""

from __future__ import annotations

from collections.abc import Container
from contextlib import nullcontext

from ...core._remedies import Mention, Message
from ...core._runtime.text import listing, plural
from .._errors import CheckpointError, MissingError, UsageError, explained
from .._runs.arguments import Retention
from .._runs.native import NativeRun
from .._runs.prune import Pruner
from .._runs.save_step import flush_monitors
from .affected import AffectedSteps, files_of, room_freed


def prune_store(
    run: NativeRun, retention: Retention, *, dry_run: bool, only: Container[int] | None = None
) -> AffectedSteps:
    """Delete the steps that nothing keeps, attempt by attempt, or `only` those of them."""
    if not retention:
        options = Mention("keep_last"), ", ", Mention("keep_every"), " or ", Mention("keep_best")
        raise UsageError(Message("Say which steps to keep, with ", *options, "."))
    if not run.steps():
        raise MissingError(run.why_empty())
    if retention.keep_best:
        run.require_best()
    if (error := flush_monitors(run)) and run.best:
        raise CheckpointError(f"A monitor's metrics may name the best step, but: {error}")
    with explained("prune", run.place), nullcontext() if dry_run else run.changing():
        pruner = Pruner(run, retention)
        pruner.index.confirm_changed()
        attempts = {x.lineage.attempt for x in pruner.index.facts.values()}
        unkept = (step for attempt in attempts for step in pruner.unkept(attempt))
        steps = sorted(step for step in unkept if only is None or step in only)
        freed = room_freed((place, files_of(place)) for place in map(run.step_place, steps))
        if not dry_run:
            pruner.delete(steps)
    kept = sorted({*pruner.index.facts, *pruner.index.unread} - set(steps))
    notes = [f"Kept: {listing([*map(str, kept)], 20)}.", *sorted(pruner.warnings)]
    if len(attempts) > 1:
        notes.append(f"The store has {plural(len(attempts), 'attempt')}, each pruned by itself.")
    rows = [{"step": step, "freed_bytes": n} for step, n in zip(steps, freed, strict=True)]

    def carry_out() -> AffectedSteps:
        return prune_store(run, retention, dry_run=False, only=set(steps))

    return AffectedSteps("delete", f"of {run}", rows, notes, carry_out if dry_run else None)
