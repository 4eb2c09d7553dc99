"""Questions about a run's steps. Where statistics were recorded, no weights are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...core._analysis.nonfinite import troubling_paths
from ...core._analysis.stats import (
    FIGURE_COLUMNS,
    Stats,
    figures,
    stats,
)
from ...core._analysis.table import Column, Record, Table
from ...core._runtime.text import format_path, plural
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from ...core._warnings import warn
from .._errors import CheckpointError
from .protocol import Run
from .refs import open_listed

_HISTORY = (Column("path", format_path, left=True), Column("step"), *FIGURE_COLUMNS)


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


def _selected(run: Run, steps: list[int], selector: Selector) -> Iterator[tuple[int, Flat, Stats]]:
    """Each step's tree. A selector need match in only one step, as trees can grow."""
    seen: dict[str, None] = {}
    unread: dict[int, str] = {}
    for step, flat, found in measured(run, steps, selector, unread):
        seen |= dict.fromkeys([*flat.paths, *flat.empty])
        _warn_of(unread)
        yield step, flat, found
    _warn_of(unread)
    if seen:
        selector.require_matches(list(seen))


def _warn_of(unread: dict[int, str]) -> None:
    while unread:
        step, reason = unread.popitem()
        warn(f"Step {step} cannot be read, and is left out: {reason}")


def history(run: Run, where: Where = None) -> Table:
    """One record per leaf and step: each leaf's steps together, oldest first."""
    by_path: dict[str, list[Record]] = {}
    steps, selector = 0, Selector(where)
    for step, _, found in _selected(run, run.steps(), selector):
        steps += 1
        for path, leaf in found.items():
            by_path.setdefault(path, []).append({"path": path, "step": step, **figures(leaf)})
    title = f"{plural(len(by_path), 'array')} over {plural(steps, 'step')} of {run.path}"
    return Table(_HISTORY, (row for rows in by_path.values() for row in rows), title)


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
    selector = Selector(where)
    for step, flat, found in _selected(run, steps, selector):
        if paths := troubling_paths(flat, selector, found):
            return step, paths
    return None
