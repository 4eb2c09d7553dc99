"""Adding a record to a store."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from ...core._analysis.measures import FinalStats, final_stats
from ...core._runtime.text import printable
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._tree.path_text import unquoted
from .._errors import CheckpointError, UsageError, explained
from .._native.inspection import Inspection
from .._native.record_file import MOST_LEAVES, Metrics, encode
from .._save.claims import claim
from .native import NativeRun


def measured_tree(tree: object, where: Where) -> dict[str, FinalStats]:
    """The selected leaves' statistics, by path. Python floats count, so that a NaN is seen."""
    flat = Flat.of(tree)
    if len(chosen := flat.select(where)) > MOST_LEAVES:
        raise UsageError(f"A record may have {MOST_LEAVES:,} leaves; got {len(chosen):,}.")
    plain = [unquoted(flat.paths[i]) for i in chosen]
    paths = plain if len(set(plain)) == len(plain) else [flat.paths[i] for i in chosen]
    leaves = (flat.leaves[flat.ties[i]] for i in chosen)
    arrays = (np.float64(leaf) if type(leaf) is float else leaf for leaf in leaves)
    return final_stats(dict(zip(paths, arrays, strict=True)))


def create(run: NativeRun) -> None:
    """Create the store. Only that takes its lock, so that a background save delays no record."""
    with explained("write to", run.place):
        if not run.files.is_ready():
            with run.changing(creating=True):
                pass


def add_record(
    run: NativeRun,
    step: int,
    leaves: Mapping[str, FinalStats],
    metrics: Metrics,
    *,
    by_monitor: bool = False,
    inspection: Inspection | None = None,
) -> None:
    data = encode(leaves, metrics, by_monitor=by_monitor, inspection=inspection)
    create(run)
    names = {f"the metric {name}" for values in metrics.values() for name in values}
    with explained("write to", run.place):
        if conflict := claim(run.place, [*(f"the leaf {path}" for path in leaves), *names]):
            raise UsageError(
                f"Nothing was recorded by rank {conflict.rank}: rank {conflict.owner} records "
                f"{printable(conflict.name)} in {run} too, and one would replace the other. "
                'Record from one rank only, or put the rank in the names: {f"rank{rank}": tree}.'
            )
        run.files.records.add(step, data, has_statistics=bool(leaves))
    # An evaluation may add the metric for "best" to every checkpoint, long after the last save.
    if run.best and not by_monitor and run.best[0] in metrics.get(step, ()):
        with suppress(CheckpointError, OSError):
            if run.step_place(step).kind():
                run.late_metrics().recorded.write_cache()
