"""`check` for a whole run: what is wrong with its last step, and what takes several to see."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Finding, Findings, check, is_vector, is_weight
from ...core._analysis.nonfinite import troubling_paths
from ...core._analysis.stats import (
    LeafStats,
)
from ...core._arrays.lazy import digest_of, is_lazy
from ...core._runtime.text import format_number, plural
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from .._open.checkpoint import Checkpoint
from .history import measured
from .protocol import Run

_JUMP = 5
"""The factor by which a norm must grow or shrink from one saved step to the next."""

_STILL_STEPS = 3
"""The number of last steps in which a leaf must be the same to have stopped changing."""


@dataclass
class _Course:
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


def _jump(path: str, course: _Course, step: int, now: LeafStats) -> Finding | None:
    before = course.stats
    if now.shape != before.shape or not is_weight(now) or now.nan or now.inf or not before.l2:
        return None
    if max(now.l2, before.l2) < _JUMP * min(now.l2, before.l2) or now.l2 == before.l2:
        return None
    # A leaf that starts at zero grows by any factor while it is near there.
    from_zero = course.started_at_zero or roles.is_bias(path)
    from_zero |= roles.is_nameless(path) and is_vector(now)
    if from_zero and max(now.l2, before.l2) < math.sqrt(now.size):
        return None
    ends = f"{format_number(before.l2)} at step {course.step} to {format_number(now.l2)}"
    return Finding(path, "norm_jump", f"its norm went from {ends} at step {step}", step)


def check_run(run: Run, where: Where = None) -> Findings:
    """The findings of the last step that can be read, and those that take several steps to see."""
    selector = Selector(where)
    courses: dict[str, _Course] = {}
    unread: dict[int, str] = {}
    bad: dict[str, int] = {}  # the step since which a leaf has held NaN or Inf
    steps, last = run.steps(), None
    for step, last, found in measured(run, steps, selector, unread):
        earlier, courses = courses, {}
        for path, now in found.items():
            if path in found._tied:
                continue
            leaf = last.by_path[path]
            digest = digest_of(leaf) or (now if is_lazy(leaf) else None)  # others' files have none
            if course := earlier.get(path):
                course.jump = course.jump or _jump(path, course, step, now)
                course.advance(step, now, digest)
            courses[path] = course = course or _Course(step, now, digest, step, not now.l2)
        bad = {path: bad.get(path, step) for path in troubling_paths(last, selector, found)}
    findings = [Finding("", "unreadable", reason, step) for step, reason in unread.items()]
    if last is not None:
        for finding in check(last, where):
            dated = finding.kind in ("nan", "inf")
            findings.append(replace(finding, step=bad.get(finding.path)) if dated else finding)
        findings += _over_time(last, courses)
    findings += _of_final_model(run, where, findings)
    checked = f"{plural(len(courses), 'array')} over {plural(len(steps), 'step')}"
    return Findings(findings, checked)


def _of_final_model(run: Run, where: Where, known: list[Finding]) -> list[Finding]:
    """What is wrong with the model beside the steps, and not with the last of them."""
    if (final := run.final_model()) is None:
        return []
    seen = {(x.path, x.kind) for x in known}
    found = check(Checkpoint(final), Selector(where).takes)
    return [
        replace(x, message=f"{x.message}, in {final.file} beside the steps")
        for x in found
        if (x.path, x.kind) not in seen
    ]


def _over_time(last: Flat, courses: dict[str, _Course]) -> Iterator[Finding]:
    for path, course in courses.items():
        now = course.stats
        if roles.is_buffer(path):
            continue
        # Moments follow the gradients, which swing by large factors in a healthy run.
        if course.jump and roles.optimizer_slot(path, last.by_path) is None:
            yield course.jump
        still = course.has_changed and course.repeats >= _STILL_STEPS
        if still and is_weight(now) and not now.nan and not now.inf:
            subject = "its statistics have" if course.digest is now else "it has"
            message = (
                f"{subject} been the same in the {course.repeats:,} steps from step {course.since}"
            )
            yield Finding(path, "stopped_changing", message, course.since)
