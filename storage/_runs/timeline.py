"""A run as one timeline: a step may have a checkpoint, statistics and metrics, from any writer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from ...core._analysis.curves import Curve
from ...core._analysis.nonfinite import troubling_paths
from ...core._analysis.plot import Line
from ...core._analysis.stats import MOST_DOWNLOAD, download_for_stats, stats
from ...core._runtime.gc_pause import collector_paused
from ...core._state.flat import Flat
from ...core._state.selector import Selector
from .._errors import CheckpointError
from .._logs.logged import Logged, losses_first
from .._native.record_folder import RecordEntry
from .protocol import BaseRun, StepSummary
from .records import Records
from .refs import open_listed


class Timeline:
    """All that a run has now, without its weights.

    Args:
        checkpoints: Their summaries, if the caller has them. The same goes for `records`.

    Attributes:
        steps: The steps that have a checkpoint or statistics, each with all its metrics.
        faults: What its monitors have found, earliest first.
        logged: The values that belong to no checkpoint, and what could not be read of the logs.
    """

    @collector_paused()
    def __init__(
        self,
        run: BaseRun,
        checkpoints: list[StepSummary] | None = None,
        records: Records | None = None,
    ) -> None:
        self.checkpoints = run.summaries() if checkpoints is None else checkpoints
        records = run.records() if records is None else records
        heads, recorded = records.heads()
        self.faults = sorted(records.faults.values(), key=lambda x: x.step or 0)
        pruned = records.pruned_metrics(_not_abandoned(records.pruned, self.checkpoints))
        self.logged = run.logged() | recorded | pruned
        found = {
            step: StepSummary(step, head.time, nonfinite=head.nonfinite, kind="record")
            for step, head in heads.items()
        }
        # A checkpoint that is numbered by epoch, say, stands apart from the monitor's step.
        apart = [x for x in self.checkpoints if x.monitor_step]
        for x in (x for x in self.checkpoints if not x.monitor_step):
            more = heads[x.step].nonfinite if x.step in heads else 0
            found[x.step] = replace(x, nonfinite=(x.nonfinite or 0) + more) if more else x
        for step, reason in records.unread.items():
            found[step] = replace(found.get(step) or StepSummary(step, kind="record"), error=reason)
        whole = (replace(x, metrics=self.logged.at(n) | x.metrics) for n, x in found.items())
        self.steps = sorted([*whole, *apart], key=lambda x: x.step)

    @functools.cached_property
    def curves(self) -> Mapping[str, Curve]:
        """Every value of each metric."""
        own = Logged.of((x.moment, x.metrics) for x in self.checkpoints)
        curves = (self.logged | own).curves
        return {name: curves[name] for name in losses_first({**own.curves, **curves})}

    def line(self, metric: str) -> Line:
        return Line(self.curves[metric], [x.moment for x in self.steps if x.nonfinite])

    def first_nans(self) -> dict[str, int]:
        """The step at which each metric is first NaN, earliest first."""
        found = {name: n for name, x in self.curves.items() if (n := x.first_nan()) is not None}
        return dict(sorted(found.items(), key=lambda item: item[1]))


def _not_abandoned(pruned: list[RecordEntry], checkpoints: list[StepSummary]) -> list[RecordEntry]:
    """Those pruned checkpoints that training did not go back over, to save a step below them."""
    saves = [(x.step, -x.stamp, x.key) for x in pruned]
    saves += ((x.moment, -x.stamp, "") for x in checkpoints if x.stamp is not None)
    latest, kept = -1, set()
    for _, negated, key in sorted(saves):
        if -negated > latest:
            latest = -negated
            kept.add(key)
    return [x for x in pruned if x.key in kept]


def with_counts(summary: StepSummary, flat: Flat) -> StepSummary:
    """A step's summary, with its size and its count of leaves with NaN or Inf."""
    found = stats(flat)
    nonfinite = len(troubling_paths(flat, Selector(None), found))
    return replace(summary, nonfinite=nonfinite, nbytes=summary.nbytes or found.nbytes)


def counted_summaries(run: BaseRun) -> list[StepSummary]:
    """The run's summaries, with a count of the leaves that hold NaN or Inf where that is missing.

    Counting stops if the remaining steps seem to need a large download.
    """
    found = {x.step: x for x in run.summaries()}
    steps = [x.step for x in found.values() if x.nonfinite is None and not x.error]
    for done, step in enumerate(steps):
        try:
            flat = Flat.of(open_listed(run, step))
            if download_for_stats(flat.leaves) * (len(steps) - done) > MOST_DOWNLOAD:
                break
            found[step] = with_counts(found[step], flat)
        except (CheckpointError, OSError) as error:
            found[step] = replace(found[step], error=str(error))
            if step not in run.steps():
                del found[step]
    return list(found.values())
