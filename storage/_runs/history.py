"""Questions about a run's steps. Where statistics were recorded, no weights are read."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from ...core._analysis.nonfinite import inner_arrays, troubling_paths, why_unchecked
from ...core._analysis.stats import FIGURE_COLUMNS, LeafStats, Stats, figures, recorded_stats, stats
from ...core._analysis.table import Column, Record, Table
from ...core._arrays.dispatch import is_abstract, is_array
from ...core._json.decode import MALFORMED, Decoder
from ...core._runtime.text import format_path, listing, plural, printable
from ...core._runtime.threads import TRANSFERS, run_all
from ...core._state.exact_selectors import with_advice
from ...core._state.flat import Flat
from ...core._state.selector import Selector, SelectorError, Where
from ...core._warnings import warn
from .._errors import CheckpointError
from .._native.manifest import ManifestParts
from .._native.record_file import as_figures
from .._open.checkpoint import Checkpoint
from .._open.each_process import process_trees
from .._places.schemes import is_url
from .onset import first_in_records
from .protocol import BaseRun
from .records import RecordedArray, Records
from .refs import open_listed

_RATIO = Column("update_ratio", header="update/weight")
_HISTORY = (Column("path", format_path, left=True), Column("step"), *FIGURE_COLUMNS, _RATIO)


def measured(
    run: BaseRun, steps: list[int], selector: Selector, unread: dict[int, str]
) -> Iterator[tuple[int, Checkpoint, Stats]]:
    """Each readable step with its statistics. Errors go into `unread`, unless it was deleted."""
    for step in steps:
        try:
            checkpoint = open_listed(run, step)
            found = stats(checkpoint._flat, selector.takes)
        except (CheckpointError, OSError) as error:
            if step in run.steps():
                unread[step] = str(error)
        else:
            yield step, checkpoint, found


def _selected_stats(
    run: BaseRun,
    steps: list[int],
    selector: Selector,
    records: Records,
    unread: dict[int, str],
    whole: bool = True,
    also: Iterable[list[str]] = (),
) -> Iterator[tuple[int, Checkpoint, Stats]]:
    """Like `measured`, and at the end raises if the selector has matched nowhere.

    One step or record is enough, since trees can grow. `also` has the paths of steps that were read
    in another way. Without `whole`, some steps were left out, and nothing is raised.
    """
    seen = dict.fromkeys(itertools.chain(records.paths(), *also))
    for step, checkpoint, found in measured(run, steps, selector, unread):
        seen |= dict.fromkeys([*checkpoint._flat.paths, *checkpoint._flat.empty])
        yield step, checkpoint, found
    if seen and whole and not unread:
        selector.require_matches(list(seen))


def _gaps(
    run: BaseRun, records: Records, unread: Mapping[int, str], until: float = math.inf
) -> list[tuple[str, str]]:
    """What cannot be read and may come before the step `until`, each with the reason."""
    parts = {"A record of step": records.unread, "Step": unread}
    return [
        (f"{what} {step} cannot be read", reason)
        for what, found in parts.items()
        for step, reason in sorted(found.items())
        if step <= until
    ] + [("A file that may be a step cannot be read", str(error)) for error in run.unlisted()]


def weight_of(path: str) -> str | None:
    """The path of the weight that a recorded update belongs to. None for other paths."""
    return "weights/" + path.removeprefix("updates/") if path.startswith("updates/") else None


def _recorded_rows(records: Records, selector: Selector) -> dict[str, dict[int, Record]]:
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


def history(run: BaseRun, where: Where = None) -> Table:
    """One row per leaf and step: each leaf's steps together, oldest first."""
    selector, records = Selector(where), run.records()
    by_path = _recorded_rows(records, selector)
    steps = {step for rows in by_path.values() for step in rows}
    manifests, saved = _ManifestStats(run, selector), run.steps()
    tasks = (functools.partial(manifests.at, step) for step in saved)
    quick = dict(zip(saved, run_all(tasks, TRANSFERS if is_url(run.path) else 1), strict=True))
    seen = {id(x[0]): x[0] for x in quick.values() if x}.values()
    left = [step for step, x in quick.items() if x is None]
    unread: dict[int, str] = {}
    in_full = _selected_stats(run, left, selector, records, unread, also=seen)
    opened = ((n, x) for n, _, x in in_full)
    peeked = ((n, x[1]) for n, x in quick.items() if x)
    for step, found in heapq.merge(peeked, opened, key=itemgetter(0)):
        steps.add(step)
        for path, leaf in found.items():
            by_path.setdefault(path, {})[step] = {"path": path, "step": step, **figures(leaf)}
    rows = [own[step] for own in by_path.values() for step in sorted(own)]
    if any(_RATIO.key in row for row in rows):
        for row in rows:
            row.setdefault(_RATIO.key, None)
    title = f"{plural(len(by_path), 'array')} over {plural(len(steps), 'step')} of {run.path}"
    notes = [f"{what}, and is left out: {why}" for what, why in _gaps(run, records, unread)]
    for note in notes:
        warn(note)
    return Table(_HISTORY, rows, title, notes)


def histories(runs: Mapping[str, BaseRun], where: Where = None) -> Table:
    """The histories of one or more runs, one after another. Each row names its run."""
    tables = {name: history(run, where) for name, run in runs.items()}
    rows = [{"run": name, **row} for name, table in tables.items() for row in table]
    if len(runs) == 1:
        (table,) = tables.values()
        return Table(_HISTORY, rows, table._title, table._notes)
    notes = [f"{name}: {note}" for name, table in tables.items() for note in table._notes]
    title = f"{plural(len({row['path'] for row in rows}), 'array')} of {plural(len(runs), 'run')}"
    return Table([Column("run", str, left=True), *_HISTORY], rows, title, notes)


def _suspect_steps(run: BaseRun) -> list[int]:
    """The steps that may hold NaN or Inf, by the counts that were recorded with them."""
    summaries = run.summaries()
    clean = [x.step for x in summaries if x.nonfinite == 0 and not x.error]
    trusted = set(clean) if clean and _is_all_counted(run, clean[-1]) else set()
    return [x.step for x in summaries if x.step not in trusted]


def _is_all_counted(run: BaseRun, step: int) -> bool:
    """Whether a step's tree has no special arrays, objects or values of other processes."""
    try:
        checkpoint = open_listed(run, step)
        leaves = checkpoint._flat.leaves
    except (CheckpointError, OSError):
        return False
    if checkpoint._contents.processes:
        return False
    return not any(inner_arrays(x) is not None or why_unchecked(x) for x in leaves)


def _require_checked(run: BaseRun, step: int, flat: Flat, taken: list[str], where: Where) -> None:
    leaves = {path: flat.by_path[path] for path in taken}
    reasons = {
        k: why for k, x in leaves.items() if not is_abstract(x) and (why := why_unchecked(x))
    }
    if reasons:
        shown = listing([f"{path or '(root)'} ({why})" for path, why in reasons.items()], 5)
        text = f"Step {step} of {run} may hold NaN or Inf that cannot be seen, in {shown}."
        raise CheckpointError(with_advice(printable(text), reasons, flat.paths, where))


def first_nonfinite(run: BaseRun, where: Where = None) -> tuple[int, list[str]] | None:
    """The first step in which `check` would find NaN or Inf, and the paths at which it would.

    It is an error if something that could not be looked at may hold an earlier one.
    """
    # With a selector, any step may be the one in which it matches.
    steps = _suspect_steps(run) if where is None else run.steps()
    selector, records = Selector(where), run.records()
    first = first_in_records(records, selector)
    steps = [step for step in steps if first is None or step <= first[0]]
    unread: dict[int, str] = {}
    took_any = bool(records.taken)
    opened = _selected_stats(run, steps, selector, records, unread, whole=first is None)
    for step, checkpoint, found in opened:
        paths = troubling_paths(flat := checkpoint._flat, selector, found)
        paths += (x for tree in process_trees(checkpoint) for x in troubling_paths(tree, selector))
        if paths:
            earlier = first[1] if first and first[0] == step else []
            first = step, list(dict.fromkeys([*earlier, *paths]))
            break
        others = [k for k, x in flat.by_path.items() if k not in found and selector.takes(k, x)]
        _require_checked(run, step, flat, others, where)
        took_any |= bool(found or others)
    if gaps := _gaps(run, records, unread, first[0] - 1 if first else math.inf):
        rest = f"the first is in step {first[0]}" if first else "there is none"
        raise CheckpointError(
            f"The first NaN or Inf in {run} cannot be told. In what can be read, {rest}. "
            "pt.check lists all findings, and what cannot be read."
            + "".join(f"\n  {what}: {reason}" for what, reason in gaps[:10])
        )
    if where is not None and first is None and not took_any and (steps or records):
        raise SelectorError(f"The selector takes no leaf of any step of {run}.")
    return first


class _SelectedEntries(NamedTuple):
    """One tree's JSON text, its paths, and the index of each selected array's manifest entry."""

    tree: str
    paths: list[str]
    indices: dict[str, int]


class _EntryStub(RecordedArray):
    """A placeholder for an array whose manifest entry has not been parsed."""

    def __init__(self, index: int) -> None:
        self.index = index


class _ManifestStats:
    """Reads the statistics of a few leaves from many manifests, without opening each step.

    Only the selected entries are parsed. The selection is cached, since most steps have the same
    tree as the step before.
    """

    def __init__(self, run: BaseRun, selector: Selector) -> None:
        self._run, self._selector = run, selector
        self._selection: _SelectedEntries | None = None

    def at(self, step: int) -> tuple[list[str], dict[str, LeafStats]] | None:
        """A step's paths and selected statistics, or None if it must be opened. Thread-safe."""
        if self._selector.has_functions or self._selector.everything:
            return None
        with suppress(CheckpointError, OSError, *MALFORMED):  # opening it says what is wrong
            parts = self._run.manifest_parts(step)
            if parts and (selection := self._select(parts)):
                entries = {path: parts.entry(i) for path, i in selection.indices.items()}
                leaves = {k: RecordedArray(k, x.spec, x.stats) for k, x in entries.items()}
                found = {k: own for k, x in leaves.items() if (own := recorded_stats(x))}
                return (selection.paths, found) if len(found) == len(leaves) else None
        return None

    def _select(self, parts: ManifestParts) -> _SelectedEntries | None:
        if (selection := self._selection) is None or selection.tree != parts.tree_text:
            flat = Flat(Decoder(_EntryStub, False).tree(parts.tree))
            taken = {k: x for k, x in flat.by_path.items() if self._selector.takes(k, x)}
            if any(is_array(x) and type(x) is not _EntryStub for x in taken.values()):
                return None  # the tree holds it as a value, which may change from step to step
            indices = {k: x.index for k, x in taken.items() if type(x) is _EntryStub}
            paths = [*flat.paths, *flat.empty]
            if selection and selection.paths == paths:
                paths = selection.paths  # so that all steps share one list
            selection = self._selection = _SelectedEntries(parts.tree_text, paths, indices)
        return selection
