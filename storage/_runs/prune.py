"""Deleting steps: pruning after a save, and rewinding. docs/store.md gives the rules."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ...core._remedies import Mention, Message
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._warnings import warn
from .._native.manifest import About
from .._native.store_files import Cut, Rewind, visible
from .arguments import Retention, ranked_by
from .log import with_counts
from .native import NativeRun
from .protocol import StepSummary
from .records import RecordedMetrics
from .refs import open_listed, resolve_with_records
from .step_index import StepIndex, forget_index


@dataclass
class _PrunePlan:
    """What one pass over the index would delete.

    Attributes:
        to_delete: The steps to delete.
        relied_on: The steps that the decision rests on. Their cached facts must be confirmed.
        warning: What to tell the user.
    """

    to_delete: list[int]
    relied_on: set[int]
    warning: str = ""


def prune(run: NativeRun, new: int, retention: Retention) -> list[int]:
    """Delete and give the steps of `new`'s attempt that are not kept. The caller holds the lock."""
    index = StepIndex(run, run.files.steps(run.layout))
    pruner = _Pruner(run, index, new, retention)
    index.confirm([new])
    while index.confirm((plan := pruner.plan()).relied_on):
        pass
    run.files.delete(plan.to_delete, run.layout)
    index.write(plan.to_delete)
    if plan.warning:
        warn(plan.warning)
    return plan.to_delete


class _Pruner:
    """Applies the rule of retention. An unreadable step belongs to no attempt, and so stays."""

    def __init__(self, run: NativeRun, index: StepIndex, new: int, retention: Retention) -> None:
        self._run, self._facts, self._new, self._retention = run, index.facts, new, retention
        self._tagged = set(run.files.tags().values())
        self._counts: dict[int, int] = {}

    def plan(self) -> _PrunePlan:
        if (new := self._facts.get(self._new)) is None:
            return _PrunePlan([], set())
        own = sorted(n for n, x in self._facts.items() if x.lineage.attempt == new.lineage.attempt)
        kept = {self._new, *self._tagged, *self._retention.kept(own)}
        to_delete = [step for step in own if step not in kept]
        plan = _PrunePlan(to_delete, set(to_delete))
        if plan.to_delete:
            self._keep_last_finite(plan, own)
        if plan.to_delete and self._run.best:
            self._keep_best(plan, own)
        return plan

    def _nonfinite(self, step: int) -> int:
        if (count := self._facts[step].nonfinite) is not None:
            return count
        if step not in self._counts:
            flat = Flat.of(open_listed(self._run, step))
            self._counts[step] = with_counts(StepSummary(step), flat).nonfinite or 0
        return self._counts[step]

    def _keep_last_finite(self, plan: _PrunePlan, own: list[int]) -> None:
        """Keep the last step without NaN or Inf, or else the last with the fewest such leaves."""
        healthiest = own[-1]
        for step in reversed(own):
            if not self._nonfinite(healthiest):
                break
            if self._nonfinite(step) < self._nonfinite(healthiest):
                healthiest = step
        plan.relied_on.add(healthiest)
        plan.to_delete = [step for step in plan.to_delete if step != healthiest]

    @functools.cached_property
    def _recorded(self) -> RecordedMetrics:
        return self._run.recorded_metrics()

    def _keep_best(self, plan: _PrunePlan, own: list[int]) -> None:
        best, *former = self._run.best_rules
        wanted = {name for name, _ in self._run.best_rules}
        metrics = {step: self._facts[step].metrics for step in own}
        kept = set[int]()
        if lacking := {x: self._facts[x].lineage for x in own if wanted - metrics[x].keys()}:
            for step, values in self._recorded.of(lacking).items():
                metrics[step] = values | metrics[step]
            kept.update(n for n, x in lacking.items() if self._recorded.read_error(n, x))
        leaders = ranked_by(metrics, best)[: self._retention.keep_best or 1]
        leaders += [step for rule in former for step in ranked_by(metrics, rule)[:1]]
        if not any(best[0] in values for values in metrics.values()):
            recorded = self._recorded.names
            held = [step for step in plan.to_delete if metrics[step] or recorded]
            kept.update(held)
            if held:
                plan.warning = self._no_metric_warning(best[0], recorded.union(*metrics.values()))
        plan.relied_on.update(leaders)
        kept.update(leaders)
        plan.to_delete = [step for step in plan.to_delete if step not in kept]

    def _no_metric_warning(self, name: str, others: set[str]) -> str:
        found = listing([*map(repr, sorted(others - {name}))])
        return Message(
            f"No step of {self._run.place} has the metric {name!r} that ",
            Mention("best"),
            f" names, only {found}. " if found else " names. ",
            "Until one has it, steps with metrics are kept.",
        )


def rewind(run: NativeRun, ref: object) -> None:
    """Delete what is both numbered above `ref` and written after it. The caller holds the lock."""
    step, steps = resolve_with_records(run, ref), run.steps()
    if step in steps:
        about = run.abouts([step]).get(step)
        if not isinstance(about, About):
            run.contents(step)  # raises, and says why it cannot be read
        assert isinstance(about, About)
        last, cut = step, Cut(about.lineage.monitor_step or step, about.lineage.stamp)
    else:
        stamp = min(x.stamp for x in visible(run.files.record_entries()) if x.step == step)
        higher = run.abouts([x for x in steps if x > step])
        earlier = [n for n, x in higher.items() if isinstance(x, str) or x.lineage.stamp < stamp]
        last, cut = max(earlier, default=step), Cut(step, stamp)
    forget_index(run)
    run.files.rewind(Rewind(last, cut), run.layout)
    run.use.monitor_step = None
