"""Deleting steps: pruning, and rewinding. docs/store.md gives the rules."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from ...core._remedies import Mention, Message
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._warnings import warn
from .._errors import CheckpointError
from .._native.lineage import CLOCK
from .._native.manifest import About
from .._native.record_file import encode
from .._native.record_folder import Cut, pruned_key, visible
from .._native.store_files import Rewind
from .arguments import Retention, ranked_by
from .native import NativeRun
from .protocol import StepSummary
from .refs import open_listed, resolve_with_records
from .timeline import with_counts


@dataclass
class _PrunePlan:
    """What one pass over the index would delete of an attempt.

    Attributes:
        to_delete: The steps to delete.
        relied_on: The steps that the decision rests on. Their cached facts must be confirmed.
        warning: What to tell the user.
    """

    to_delete: list[int]
    relied_on: set[int]
    warning: str = ""


def prune_after_save(run: NativeRun, new: int, retention: Retention) -> list[int]:
    """Delete and give the steps of `new`'s attempt that are not kept. The caller holds the lock."""
    pruner = Pruner(run, retention)
    pruner.index.confirm([new])
    facts = pruner.index.facts.get(new)
    steps = pruner.unkept(facts.lineage.attempt, new) if facts else []
    pruner.delete(steps)
    for warning in pruner.warnings:
        warn(warning)
    return steps


def write_caches(run: NativeRun, written: Iterable[int]) -> None:
    """Update the caches after steps were written and none pruned. The caller holds the lock."""
    with suppress(CheckpointError, OSError):
        run.files.cache_tags()
        if run.best:
            (index := run.index(run.files.steps(run.layout))).confirm(written)
            index.write()
            run.late_metrics().write_cache(index.facts)


class Pruner:
    """Applies the rule of retention. An unreadable step belongs to no attempt, and so stays."""

    def __init__(self, run: NativeRun, retention: Retention) -> None:
        self._run, self._retention = run, retention
        self.index = run.index(run.files.steps(run.layout))
        self.warnings: set[str] = set()
        self._facts, self._late = self.index.facts, run.late_metrics()
        self._tagged = set(run.files.tags().values())
        self._counts: dict[int, int] = {}

    def unkept(self, attempt: str, *spared: int) -> list[int]:
        """The steps of an attempt that nothing keeps, in rising order."""
        while self.index.confirm((plan := self._plan(attempt, spared)).relied_on):
            pass
        self.warnings.update(filter(None, [plan.warning]))
        return plan.to_delete

    def delete(self, steps: list[int]) -> None:
        """Delete steps that `unkept` gave, but not their metrics. The caller holds the lock."""
        files = self._run.files
        for step in steps:
            lineage, _, own, _ = self._facts[step]
            if own:
                metrics = {(moment := lineage.monitor_step or step): own}
                files.place.publish(pruned_key(moment, lineage.stamp, metrics), encode({}, metrics))
        files.delete(steps, self._run.layout)
        self.index.write(steps)
        self._late.write_cache(self._facts)
        files.cache_tags()

    def _plan(self, attempt: str, spared: Iterable[int]) -> _PrunePlan:
        own = sorted(step for step, x in self._facts.items() if x.lineage.attempt == attempt)
        kept = {*spared, *self._tagged, *self._retention.kept(own)}
        to_delete = [step for step in own if step not in kept]
        plan = _PrunePlan(to_delete, {*to_delete, *own[-1:]})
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

    def _keep_best(self, plan: _PrunePlan, own: list[int]) -> None:
        late, (best, *former) = self._late, self._run.best_rules
        metrics = late.complete({step: self._facts[step] for step in own})
        kept = {*late.unknown, *late.awaited}
        leaders = ranked_by(metrics, best)[: self._retention.keep_best or 1]
        leaders += [step for rule in former for step in ranked_by(metrics, rule)[:1]]
        if not any(best[0] in values for values in metrics.values()):
            recorded = late.recorded.names | late.logged.curves.keys()
            may_come = recorded or self._run.logs_version()
            held = [step for step in plan.to_delete if metrics[step] or may_come]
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
    run.uncache([x for x in steps if x > last])
    if max(steps, default=0) > last and (settings := run.files.settings()):
        rewinds = (*settings.rewinds, (last, CLOCK.after(cut.stamp)))
        run.files.write_settings(settings._replace(rewinds=rewinds))
    run.files.rewind(Rewind(last, cut), run.layout)
    run.use.monitor_step = None
