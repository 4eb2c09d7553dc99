"""Slimming steps: each keeps only some of its leaves, and all else about it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ...core._remedies import Mention, Message
from ...core._runtime.text import listing
from ...core._state.selector import Selector, Where
from ...core._tree.path_text import heads
from .._errors import CheckpointError, UsageError, explained
from .._look_again import look_again
from .._native.stored_array import StoredArray
from .._open.checkpoint import Checkpoint
from .._open.each_process import process_trees
from .._runs.native import NativeRun
from .._runs.prune import write_caches
from .._runs.refs import open_listed
from .affected import AffectedSteps, files_of, room_freed
from .rewrite import job_for, kept_paths, write_step


class _Slimming(NamedTuple):
    """What one step would lose.

    Attributes:
        saved: The id of the save that this is about.
        drops: The highest paths below which nothing stays.
        files: The bytes that each of its files loses.
    """

    saved: str
    drops: list[str]
    files: dict[str, int]


def slim(run: NativeRun, steps: list[int], where: Where, *, dry_run: bool) -> AffectedSteps:
    """Keep only the selected leaves of these steps. Each is replaced all or nothing."""
    if Selector(where).everything:
        raise UsageError(Message("Say which leaves to keep, with ", Mention("where"), "."))
    with explained("slim", run.place):
        found = {step: _plan(run, step, where) for step in steps}
        plans = {step: x for step, x in found.items() if x and x.drops}
        freed = room_freed((run.step_place(step), x.files) for step, x in plans.items())
    rows = [
        {"step": step, "freed_bytes": room, "drops": plan.drops}
        for (step, plan), room in zip(plans.items(), freed, strict=True)
    ]

    def carry_out() -> AffectedSteps:
        done = _carry_out(run, plans, where)
        left = listing([str(n) for n, x in found.items() if not x or (x.drops and n not in done)])
        notes = [f"Left alone, since another writer has changed them: {left}."] if left else []
        return AffectedSteps("slim", f"of {run}", [x for x in rows if x["step"] in done], notes)

    if not dry_run:
        return carry_out()
    is_latest = (latest := max(run.steps(), default=None)) in plans
    notes = [f"Step {latest} is the latest, from which training would go on."] if is_latest else []
    return AffectedSteps("slim", f"of {run}", rows, notes, carry_out)


def _plan(run: NativeRun, step: int, where: Where) -> _Slimming | None:
    """None if a writer has pruned the step since it was listed."""
    try:
        return look_again(lambda: _slimming(run, open_listed(run, step), where))
    except CheckpointError:
        if step in run.steps():
            raise
        return None


def _slimming(run: NativeRun, checkpoint: Checkpoint, where: Where) -> _Slimming:
    manifest, flat = checkpoint._contents.manifest, checkpoint._flat
    assert manifest is not None
    kept = kept_paths(checkpoint, where, run)
    staying = {head for path in kept for head in heads(path)} | kept
    tops = (next((x for x in heads(k) if x not in staying), k) for k in flat.paths if k not in kept)
    leaves = (tree.by_path.get(k) for tree in (flat, *process_trees(checkpoint)) for k in kept)
    names = {leaf._entry.name for leaf in leaves if isinstance(leaf, StoredArray)}
    dropped = {entry.name: entry for entry in manifest.entries if entry.name not in names}
    if run.layout.is_folder:
        files = files_of(checkpoint._contents.place)
        files = {key: n for key, n in files.items() if key.rpartition("/")[0] in dropped}
    else:
        sizes = (
            [n for _, n in x.extents] if x.extents else [x.spec.nbytes] for x in dropped.values()
        )
        files = {"": sum(map(sum, sizes))}
    return _Slimming(manifest.about.id, list(dict.fromkeys(tops)), files)


def _carry_out(run: NativeRun, plans: Mapping[int, _Slimming], where: Where) -> set[int]:
    if (latest := max(run.steps(), default=None)) in plans:
        _require_no_loop(run, latest)
    done = set()
    for step, plan in plans.items():
        with run.changing():  # for one step at a time, so that a live writer never waits long
            steps = run.files.steps(run.layout)
            checkpoint = open_listed(run, step) if step in steps else None
            manifest = checkpoint._contents.manifest if checkpoint is not None else None
            if checkpoint is not None and manifest and manifest.about.id == plan.saved:
                write_step(job_for(checkpoint, where, run, None), run, steps)
                write_caches(run, [step])
                done.add(step)
    return done


def _require_no_loop(run: NativeRun, latest: int | None) -> None:
    with explained("write to", run.place):
        try:
            with run.place.reserve():
                pass
        except BlockingIOError:
            raise CheckpointError(
                f"Nothing was changed: a loop is training in {run}, and after a restart it would "
                f"need all of step {latest}. Leave that step out."
            ) from None
