"""`check` for a whole run: what is wrong with its last step, and what takes several to see."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Fault, Finding, Findings, check, is_weight, nothing_checked
from ...core._analysis.nonfinite import troubling_in, troubling_paths
from ...core._analysis.oddities import is_matrix
from ...core._analysis.stats import LeafStats, Stats
from ...core._arrays.grid import Shape
from ...core._arrays.lazy import digest_of, is_lazy
from ...core._runtime.text import format_number, plural
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from .._errors import CheckpointError
from .._open.checkpoint import Checkpoint
from .._open.each_process import check_each
from .check_beside import check_beside, moments_beside
from .faults_among_findings import is_about, not_explained
from .faults_in_checkpoints import SavedLeaf, faults_in_checkpoints, optimizer_count, resets
from .faults_in_records import faults_in_records
from .history import measured
from .onset import findings_in_records
from .protocol import BaseRun
from .timeline import Timeline

JUMP = 5
"""The factor by which a norm must grow or shrink from one saved step to the next."""

_SPREADING = ("norm_jump", "nan", "inf")
"""The kinds that spread from leaf to leaf, so that their order in time tells cause from effect."""

_ONLY_INSPECTED = "its monitor found no fault, but has not reached a multiple of `every` to record"

_STILL_STEPS = 3
"""The number of last steps in which a leaf must be the same to have stopped changing."""


@dataclass
class _LeafHistory:
    """What one leaf did over the steps so far."""

    step: int
    stats: LeafStats
    digest: Hashable
    since: int
    started_at_zero: bool
    repeats: int = 1
    has_changed: bool = False
    jump: Finding | None = None

    def advance(self, step: int, now: LeafStats, digest: Hashable) -> None:
        if digest is not None and digest == self.digest:
            self.repeats += 1
        else:
            self.since, self.repeats, self.has_changed = step, 1, True
        self.step, self.stats, self.digest = step, now, digest


def _jump(path: str, past: _LeafHistory, step: int, now: LeafStats) -> Finding | None:
    before = past.stats
    if now.shape != before.shape or not is_weight(now) or now.nan or now.inf:
        return None
    return jump(path, now.shape, (past.step, step), (before.l2, now.l2), past.started_at_zero)


def jump(
    path: str, shape: Shape, steps: Sequence[int], norms: Sequence[float], started_at_zero: bool
) -> Finding | None:
    """The finding for a weight's norms at two saved steps, if they are too far apart."""
    before, now = norms
    if not before or max(norms) < JUMP * min(norms) or now == before:
        return None
    # A leaf that starts at zero grows by any factor while it is near there.
    from_zero = started_at_zero or roles.is_bias(path)
    from_zero |= roles.is_nameless(path) and not is_matrix(shape)
    if from_zero and max(norms) < math.sqrt(math.prod(shape)):
        return None
    ends = f"{format_number(before)} at step {steps[0]} to {format_number(now)} at step {steps[1]}"
    return Finding(path, "norm_jump", f"its norm went from {ends}", steps[1])


def check_run(run: BaseRun, where: Where = None) -> Findings:
    """The findings of the last readable step, of the records, and of the steps together.

    The last step's arrays are read. Of the earlier steps, recorded statistics are enough.
    """
    selector, records = Selector(where), run.records()
    recorded, paths = findings_in_records(records, selector)
    timeline = Timeline(run, records=records)
    recorded += _check_metrics(timeline) if selector.everything else []
    recorded += (Finding("", "unreadable", why, step) for step, why in records.unread.items())
    histories: dict[str, _LeafHistory] = {}
    unread: dict[int, str] = {}
    bad: dict[str, Finding] = {}  # the NaN or Inf that each leaf has held since some step
    healed: dict[str, Finding] = {}  # each leaf's first NaN or Inf that later went away
    steps, last = run.steps(), None
    counts: dict[int, float | None] = {}
    for step, checkpoint, found in measured(run, steps, selector, unread):
        last, counts[step] = checkpoint._flat, optimizer_count(found)
        earlier, histories = histories, {}
        for path, now in found.items():
            if path in found._tied:
                continue
            leaf = last.by_path[path]
            digest = digest_of(leaf) or (now if is_lazy(leaf) else None)  # other formats have none
            if past := earlier.get(path):
                past.jump = past.jump or _jump(path, past, step, now)
                past.advance(step, now, digest)
            histories[path] = past = past or _LeafHistory(step, now, digest, step, not now.l2)
        held = troubling_paths(last, selector, found)
        for path in bad.keys() - set(held) - healed.keys():
            healed[path] = replace(bad[path], message=f"{bad[path].message} until step {step}")
        bad = {path: bad.get(path) or _nonfinite(path, found, step) for path in held}
    findings = [Finding("", "unreadable", reason, n) for n, reason in unread.items()]
    findings += (Finding("", "unreadable", str(error)) for error in run.unlisted())
    findings += sorted(healed.values(), key=lambda finding: finding.path)
    if last is not None:
        findings += _check_last_step(checkpoint, selector.takes if records else where, bad)
        findings += _over_time(last, histories)
    findings += _check_final_model(run, where, findings)
    findings += check_beside(run, [x for x in steps if x not in unread], selector)
    faults = [x for x in timeline.faults if selector.everything or is_about(x, selector)]
    if not records.is_inspected:  # a monitor has seen more, and may have been told to ignore some
        saved = {
            path: SavedLeaf(x.stats, x.has_changed)
            for path, x in histories.items()
            if x.has_changed or x.repeats == len(counts)
        }
        derived = itertools.chain(
            faults_in_records(records, selector),
            faults_in_checkpoints(saved, [*counts], lambda: moments_beside(run, max(counts))),
            resets(counts),
        )
        faults += {x.kind: x for x in reversed([*derived])}.values()
    if records:
        selector.require_matches([*records.paths(), *(last.paths if last else ())])
        steps = sorted({*steps, *records.with_statistics})
    known = {(x.path or x.message, x.kind) for x in recorded}
    findings = recorded + [x for x in findings if (x.path or x.message, x.kind) not in known]
    findings = not_explained(findings, faults, records.ignored)
    moments = {x.step: x.monitor_step for x in timeline.checkpoints}

    def in_time(x: Finding) -> tuple[float, bool]:
        step = math.inf if x.step is None else x.step
        own = None if x in recorded or x.step is None else moments.get(x.step)
        return own or step, x.kind != "norm_jump"

    onsets = sorted((x for x in findings if x.kind in _SPREADING), key=in_time)
    checked = f"{plural(len({*histories, *paths}), 'array')} over {plural(len(steps), 'step')}"
    others = [x for x in findings if x.kind not in _SPREADING]
    if not findings and not faults and not histories and not paths:
        why = _ONLY_INSPECTED if records.is_inspected else run.why_empty()
        others.append(nothing_checked(where) if steps else Finding("", "unchecked", why))
    if selector.everything and timeline.curves:
        checked += f", and {plural(len(timeline.curves), 'metric')}"
    onsets = sorted([*faults, *onsets], key=lambda x: (in_time(x)[0], not isinstance(x, Fault)))
    return Findings(onsets + others, checked, [*_onset_note(onsets), *timeline.logged.notes])


def _check_metrics(timeline: Timeline) -> Iterator[Finding]:
    """The first NaN of each metric, and the logs that cannot be read."""
    for name, step in timeline.first_nans().items():
        curve = timeline.curves[name]
        later = curve.steps[(curve.steps > step) & ~np.isnan(curve.values)]
        until = f" until step {later[0]}" if len(later) else ""
        yield Finding(f"metrics/{name}", "nan", f"it is NaN{until}", step)
    yield from (Finding("", "unreadable", x.reason, x.step) for x in timeline.logged.unread)


def _nonfinite(path: str, found: Stats, step: int) -> Finding:
    if path in found and not troubling_in(path, found[path])[0]:
        return Finding(path, "inf", "it holds Inf", step)
    return Finding(path, "nan", "it holds NaN", step)


def _check_last_step(last: Checkpoint, where: Where, bad: dict[str, Finding]) -> list[Finding]:
    """The findings of the last step, each NaN and Inf with the step since which it is there."""
    try:
        found = check_each(last, where, alone=False)
    except CheckpointError as error:
        return [Finding("", "unreadable", str(error), last.step), *bad.values()]
    return [
        replace(x, step=bad[x.path].step) if x.kind in ("nan", "inf") and x.path in bad else x
        for x in found
    ]


def _onset_note(onsets: list[Finding]) -> list[str]:
    if len(onsets) < 2 or isinstance(onsets[0], Fault) or (first := onsets[0]).step is None:
        return []
    text = f"The trouble first shows at step {first.step}, in {first.path}"
    if alike := sum(x.step == first.step for x in onsets) - 1:
        others = plural(alike, "other leaf", "other leaves")
        return [f"{text} and {others}. Any of them may be its source."]
    return [f"{text}."]


def _check_final_model(run: BaseRun, where: Where, known: list[Finding]) -> list[Finding]:
    """What is wrong with the model beside the steps, and not with the last of them."""
    if (final := run.final_model()) is None:
        return []
    seen = {(x.path, x.kind) for x in known}
    found = check(Checkpoint(final), Selector(where).takes, alone=False)
    return [
        replace(x, message=f"{x.message}, in {final.file} beside the steps")
        for x in found
        if (x.path, x.kind) not in seen
    ]


def _over_time(last: Flat, histories: dict[str, _LeafHistory]) -> Iterator[Finding]:
    """The findings across steps: jumps in norm, and weights that stopped changing."""
    for path, past in histories.items():
        now = past.stats
        if roles.is_buffer(path):
            continue
        # Moments follow the gradients, which swing by large factors in a healthy run.
        if past.jump and roles.optimizer_slot(path, last.by_path) is None:
            yield past.jump
        still = past.has_changed and past.repeats >= _STILL_STEPS
        if still and is_weight(now) and not now.nan and not now.inf:
            subject = "its statistics have" if past.digest is now else "it has"
            message = (
                f"{subject} been the same in the {past.repeats:,} steps from step {past.since}"
            )
            yield Finding(path, "stopped_changing", message, past.since)
