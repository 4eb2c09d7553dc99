"""The table of a sweep: a row for each run, with what tells it from the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core._analysis.table import Column, Record, Table
from ...core._remedies import Mention, Message
from ...core._runtime.text import format_bytes, listing, plural
from ...core._state.selector import Where
from .._errors import CheckpointError, MissingError, UsageError, explained
from .._logs.logged import losses_first, metric_named
from .._logs.settings import RunSettings
from .._places.protocol import Options
from .._runs.arguments import Best, ranked_by
from .._runs.log import metric_text, plot_runs
from .._runs.protocol import BaseRun
from .._runs.timeline import Timeline
from .discover import MOST_LEVELS, FoundRun, disk_bytes, runs_below
from .distances import Distances, distances

_FIXED = (
    Column("run", str, left=True),
    Column("steps"),
    Column("last_step", header="last step"),
    Column("disk_bytes", format_bytes, header="size"),
    Column("health", str, left=True),
    Column("best_step", header="best step"),
)
_SHOWN_METRICS, _SHOWN_SETTINGS = 4, 8
_METRICS_ONLY = "metrics finite"


@dataclass
class RunSummary:
    """What a sweep knows of one run.

    Attributes:
        best: The metric by which it is ranked, its best value, and the checkpoint that has that.
        problems: What could not be read.
    """

    found: FoundRun
    disk_bytes: int | None = None
    timeline: Timeline | None = None
    settings: RunSettings = field(default_factory=dict)
    best: tuple[str, float | None, int | None] | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def latest(self) -> dict[str, float]:
        curves = self.timeline.curves if self.timeline else {}
        return {name: curve.point(-1)[1] for name, curve in curves.items()}

    @property
    def is_troubled(self) -> bool:
        return self.health not in ("finite", _METRICS_ONLY, "unchecked")

    @property
    def health(self) -> str:
        """Its faults, first NaN or Inf, and damage, or else what is known to be finite."""
        if (timeline := self.timeline) is None:
            return "unreadable"
        onsets = [(n, f"NaN in {name} at step {n}") for name, n in timeline.first_nans().items()]
        steps = [x for x in timeline.steps if x.nonfinite]
        onsets += ((x.moment, f"NaN or Inf in arrays at step {x.step}") for x in steps)
        firsts = [min(onsets, key=lambda onset: onset[0])] if onsets else []
        faults = {
            x.kind: x.step or 0 for x in reversed(timeline.faults) if x.kind != "nan" or not onsets
        }
        firsts += ((step, f"{kind} at step {step}") for kind, step in faults.items())
        troubles = [text for _, text in sorted(firsts)]
        if troubles := troubles + (["partly unreadable"] if self.problems else []):
            return ", ".join(troubles)
        if timeline.steps and all(x.nonfinite == 0 for x in timeline.steps):
            return "finite"
        return _METRICS_ONLY if timeline.curves else "unchecked"


def _summary(found: FoundRun, folders: set[str], best: Best | None) -> RunSummary:
    summary = RunSummary(found, problems=[found.error] if found.error else [])
    try:
        with explained("read", found.folder):
            summary.disk_bytes = disk_bytes(found.folder, folders)
            if run := found.run:
                run.wait()
                timeline, summary.settings = Timeline(run), run.settings()
                summary.problems += [x.error for x in timeline.steps if x.error]
                summary.problems += [x.reason for x in timeline.logged.unread]
                summary.problems += map(str, run.unlisted())
                summary.timeline = timeline
    except CheckpointError as error:
        summary.problems.append(str(error))
    if found.run and summary.timeline:
        summary.best = _best_of(found.run, summary.timeline, best)
    return summary


def _best_of(
    run: BaseRun, timeline: Timeline, asked: Best | None
) -> tuple[str, float | None, int | None] | None:
    """The best of a run's checkpoints or, if none has the metric, of its logged values."""
    checkpoints = {x.step: x for x in timeline.steps if x.kind == "checkpoint"}
    own = next((step for step, x in checkpoints.items() if x.best), None)
    if (rule := asked or run.best) is None:
        return None if own is None else ("", None, own)
    if (name := metric_named(rule[0], timeline.curves, run)) is None:
        return None
    metrics = {step: x.metrics for step, x in checkpoints.items()}
    ranked = ranked_by(metrics, (name, rule[1])) if asked else [own] if own is not None else []
    if ranked:
        return name, metrics[ranked[0]].get(name), ranked[0]
    point = timeline.curves[name].best(rule[1])
    return point and (name, point[1], None)


def _differing(runs: Sequence[RunSummary]) -> list[str]:
    """The settings with several values, and then those that only some runs of one tool have."""
    tools: dict[str, list[RunSettings]] = {}
    for x in runs:
        if x.found.run and x.timeline and x.settings:
            tools.setdefault(x.found.run.title, []).append(x.settings)

    def differ(values: list[object]) -> bool:
        return any(x != values[0] and repr(x) != repr(values[0]) for x in values)

    def among_kin(name: str) -> list[object]:
        kin = [group for group in tools.values() if any(name in x for x in group)]
        return [x.get(name) for group in kin for x in group]

    names = dict.fromkeys(k for x in tools.values() for own in x for k in own)
    values = {name: found for name in names if differ(found := among_kin(name))}
    return sorted(values, key=lambda name: not differ([x for x in values[name] if x is not None]))


class Sweep(Table):
    """The rows of `pt.runs`. It prints only the first few metrics and settings.

    Attributes:
        metrics: The key in a row for each metric, the most usual ones first.
    """

    def __init__(self, runs: list[RunSummary], folder: str, best: Best | None) -> None:
        self.summaries, self._best = runs, best
        ranked = dict.fromkeys(x.best[0] for x in runs if x.best and x.best[0])
        taken = {column.key for column in _FIXED}
        self._bests = {name: _free(f"best_{name}", "metrics/", taken) for name in ranked}
        counts = Counter(name for x in runs for name in x.latest)
        metrics = losses_first(name for name, _ in counts.most_common())
        # A logged learning rate gives way to the one that was set, but a loss not to its function.
        texts = {k for x in runs for k, value in x.settings.items() if isinstance(value, str)}
        reserved = texts.intersection(metrics) - taken
        taken |= reserved
        self._settings = {name: _free(name, "settings/", taken) for name in _differing(runs)}
        taken -= reserved
        self.metrics = {name: _free(name, "metrics/", taken) for name in metrics}
        title = f"{plural(len(runs), 'run')} in {folder}"
        super().__init__(
            self._columns_for(None, None), map(self._row, runs), title, [*self._remarks()]
        )

    def _columns_for(self, settings: int | None, metrics: int | None) -> list[Column]:
        return [
            *_FIXED,
            *(Column(key, metric_text, header=f"best {name}") for name, key in self._bests.items()),
            *(Column(key, str, left=True) for key in [*self._settings.values()][:settings]),
            *(Column(key, metric_text) for key in [*self.metrics.values()][:metrics]),
        ]

    def _row(self, run: RunSummary) -> Record:
        timeline, latest, (ranked, value, step) = (
            run.timeline,
            run.latest,
            run.best or ("", 0, None),
        )
        ends = [x.point(-1)[0] for x in timeline.curves.values()] if timeline else []
        ends += (x.step for x in (timeline.steps if timeline else ()))
        return {
            "run": run.found.name,
            "steps": len(timeline.checkpoints) if timeline else None,
            "last_step": max(ends, default=None),
            "disk_bytes": run.disk_bytes,
            "health": run.health,
            "best_step": step,
            **{key: value if name == ranked else None for name, key in self._bests.items()},
            **{key: run.settings.get(name) for name, key in self._settings.items()},
            **{key: latest.get(name) for name, key in self.metrics.items()},
        }

    def _remarks(self) -> Iterator[str]:
        for run in self.summaries:
            yield from (f"{run.found.name}: {text}" for text in run.problems[:1])
            yield from run.timeline.logged.notes if run.timeline else ()
        if any(run.health in (_METRICS_ONLY, "unchecked") for run in self.summaries):
            yield "Only a store records whether its weights are finite. `check` reads the others'."
        if self._best and (lacking := [run.found.name for run in self.summaries if not run.best]):
            yield f"Not ranked, for lack of a number for {self._best[0]!r}: {listing(lacking)}."

    def _table(self) -> Table:
        columns, notes = self._columns_for(_SHOWN_SETTINGS, _SHOWN_METRICS), [*self._notes]
        if hidden := [x.key for x in self._columns if x.key not in {y.key for y in columns}]:
            notes.append(f"Not shown: {listing(hidden)}. .records() and --json have all.")
        return Table(columns, self, self._title, notes)

    def distances(self, ref: int | str = "latest", where: Where = None) -> Distances:
        """The Euclidean distance between the weights of each two runs. Each run is read once.

        The result has them as `.matrix` too, and `.plot()` draws that.

        Args:
            ref: The step of each run: "latest", "best", a tag or a number.
            where: A selector. By default it takes all floats but scalars and optimizers' state.
        """
        runs = {x.found.name: x.found.run for x in self.summaries}
        return distances({row["run"]: runs[row["run"]] for row in self}, ref, where)

    def plot(
        self, column: str | None = None, *, ax: Any = None, log: bool = False, **style: Any
    ) -> Any:
        """Lay the runs' curves of a metric over each other, and give the Matplotlib axes.

        Args:
            column: A metric, or a pattern such as "*val*loss" for one that has several names.
                By default it is the metric for `best`, or else the first loss.
            ax: The axes to draw on; by default new ones.
            log: Give the values a logarithmic scale.
            style: Passed on to Matplotlib's `plot`.
        """
        timelines = {x.found.name: x.timeline for x in self.summaries if x.timeline}
        shown = {name: timelines[name] for row in self if (name := row["run"]) in timelines}
        usual = self._best[0] if self._best else next(iter(self.metrics), "loss")
        return plot_runs(shown, column or usual, ax, log, style)


def _free(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = prefix + name
    taken.add(name)
    return name


def sweep_of(paths: Sequence[str], options: Options, best: Best | None = None) -> Sweep:
    """The runs below some folders, by name or, with `best`, the best first."""
    path = listing(paths, 3)
    if not (found := runs_below(paths, options)):
        raise MissingError(f"There is no run in {path}, down to {MOST_LEVELS} folders below it.")
    return table_of(found, path, best)


def table_of(found: list[FoundRun], path: str, best: Best | None = None) -> Sweep:
    folders = {x.folder.path for x in found}
    runs = [_summary(x, folders, best) for x in found]
    if best:
        scores = {
            i: {"": x.best[1]} for i, x in enumerate(runs) if x.best and x.best[1] is not None
        }
        if not (order := ranked_by(scores, ("", best[1]))):
            known = listing(losses_first(dict.fromkeys(k for x in runs for k in x.latest)), 20)
            text = f" names {best[0]!r}, for which no run has a number. There are {known}."
            raise UsageError(Message(Mention("best"), text if known else " needs a metric."))
        runs = [runs[i] for i in dict.fromkeys([*order, *range(len(runs))])]
    return Sweep(runs, path, best)
