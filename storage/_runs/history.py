"""Questions about a run's steps. Where statistics were recorded, no weights are read."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter

from ...core._analysis.nonfinite import troubling_paths
from ...core._analysis.stats import (
    FIGURE_COLUMNS,
    Stats,
    figures,
    stats,
)
from ...core._analysis.table import Column, Record, Table
from ...core._runtime.text import format_path, plural
from ...core._runtime.threads import TRANSFERS, run_all
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from ...core._warnings import warn
from .._errors import CheckpointError
from .._native.record_file import as_figures
from .._places.schemes import is_url
from .glance import Glances
from .onset import first_in_records
from .protocol import Run
from .records import Records
from .refs import open_listed

_RATIO = Column("update_ratio", header="update/weight")
_HISTORY = (Column("path", format_path, left=True), Column("step"), *FIGURE_COLUMNS, _RATIO)


def measured(
    run: Run, steps: list[int], selector: Selector, unread: dict[int, str]
) -> Iterator[tuple[int, Flat, Stats]]:
    """Each readable step with its statistics. One that is deleted meanwhile is passed over."""
    for step in steps:
        try:
            flat = Flat.of(open_listed(run, step))
            found = stats(flat, selector.takes)
        except (CheckpointError, OSError) as error:
            if step in run.steps():
                unread[step] = str(error)
        else:
            yield step, flat, found


def _selected(
    run: Run,
    steps: list[int],
    selector: Selector,
    records: Records | None,
    whole: bool = True,
    also: Iterable[list[str]] = (),
) -> Iterator[tuple[int, Flat, Stats]]:
    """Each step's tree. A selector need match in only one step or record, as trees can grow.

    It may `also` match in the paths of steps that were read in another way.
    """
    seen = dict.fromkeys(itertools.chain(records.paths() if records else (), *also))
    unread: dict[int, str] = {}
    for step, reason in records.unread.items() if records else ():
        warn(f"A record of step {step} cannot be read, and is left out: {reason}")
    for step, flat, found in measured(run, steps, selector, unread):
        seen |= dict.fromkeys([*flat.paths, *flat.empty])
        _warn_of(unread)
        yield step, flat, found
    _warn_of(unread)
    if seen and whole:
        selector.require_matches(list(seen))


def _warn_of(unread: dict[int, str]) -> None:
    while unread:
        step, reason = unread.popitem()
        warn(f"Step {step} cannot be read, and is left out: {reason}")


def weight_of(path: str) -> str | None:
    return "weights/" + path.removeprefix("updates/") if path.startswith("updates/") else None


def _recorded(records: Records, selector: Selector) -> dict[str, dict[int, Record]]:
    """The selected leaves' rows, by path and step."""
    found: dict[str, dict[int, Record]] = {}
    for step, names, rows, table in records.sheets(selector, weight_of):
        for row, values in zip(rows, table.tolist(), strict=True):
            path = names.paths[row]
            own = {"path": path, "step": step, **as_figures(values, names.dtypes[row])}
            found.setdefault(path, {})[step] = own
    for path, by_step in found.items():
        weights = found.get(weight_of(path) or "", {})
        for step in by_step.keys() & weights.keys():
            update, weight = by_step[step], weights[step]
            if weight["l2"] and not any(x["nan"] or x["inf"] for x in (update, weight)):
                update[_RATIO.key] = update["l2"] / weight["l2"]
    return {path: rows for path, rows in found.items() if path in records.taken}


def history(run: Run, where: Where = None) -> Table:
    """One record per leaf and step: each leaf's steps together, oldest first."""
    selector, records = Selector(where), run.records()
    by_path = _recorded(records, selector) if records else {}
    steps = {step for rows in by_path.values() for step in rows}
    glances, saved = Glances(run, selector), run.steps()
    tasks = (functools.partial(glances.at, step) for step in saved)
    quick = dict(zip(saved, run_all(tasks, TRANSFERS if is_url(run.path) else 1), strict=True))
    seen = {id(x[0]): x[0] for x in quick.values() if x}.values()
    left = [step for step, x in quick.items() if x is None]
    opened = ((n, x) for n, _, x in _selected(run, left, selector, records, also=seen))
    for step, found in heapq.merge(
        ((n, x[1]) for n, x in quick.items() if x), opened, key=itemgetter(0)
    ):
        steps.add(step)
        for path, leaf in found.items():
            by_path.setdefault(path, {})[step] = {"path": path, "step": step, **figures(leaf)}
    rows = [own[step] for own in by_path.values() for step in sorted(own)]
    if any(_RATIO.key in row for row in rows):
        for row in rows:
            row.setdefault(_RATIO.key, None)
    title = f"{plural(len(by_path), 'array')} over {plural(len(steps), 'step')} of {run.path}"
    return Table(_HISTORY, rows, title)


def histories(runs: Mapping[str, Run], where: Where = None) -> Table:
    """The histories of several runs, one after another. Each record names its run."""
    rows = [{"run": name, **row} for name, run in runs.items() for row in history(run, where)]
    title = f"{plural(len({row['path'] for row in rows}), 'array')} of {plural(len(runs), 'run')}"
    return Table([Column("run", str, left=True), *_HISTORY], rows, title)


def first_nonfinite(run: Run, where: Where = None) -> tuple[int, list[str]] | None:
    """The first step in which `check` would find NaN or Inf, and the paths at which it would."""
    if where is None:
        steps = [x.step for x in run.summaries() if x.nonfinite != 0 or x.error]
    else:  # any step may be the one in which the selector matches
        steps = run.steps()
    selector, records = Selector(where), run.records()
    recorded = first_in_records(records, selector) if records else None
    steps = [step for step in steps if recorded is None or step <= recorded[0]]
    for step, flat, found in _selected(run, steps, selector, records, recorded is None):
        if paths := troubling_paths(flat, selector, found):
            earlier = recorded[1] if recorded and recorded[0] == step else []
            return step, list(dict.fromkeys([*earlier, *paths]))
    return recorded
