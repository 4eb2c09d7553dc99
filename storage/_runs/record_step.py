"""Adding a record to a store."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...core._analysis.measures import Figures, final_figures
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._tree.path_text import unquoted
from .._errors import UsageError, explained
from .._native.record_file import MOST_LEAVES, Metrics, encode
from .native import NativeRun


def measured_tree(tree: object, where: Where) -> dict[str, Figures]:
    """By path. Python's floats count as arrays, so that a NaN among them is seen."""
    flat = Flat.of(tree)
    if len(chosen := flat.select(where)) > MOST_LEAVES:
        raise UsageError(f"A record may have {MOST_LEAVES:,} leaves; got {len(chosen):,}.")
    plain = [unquoted(flat.paths[i]) for i in chosen]
    paths = plain if len(set(plain)) == len(plain) else [flat.paths[i] for i in chosen]
    leaves = (flat.leaves[flat.ties[i]] for i in chosen)
    arrays = (np.float64(leaf) if type(leaf) is float else leaf for leaf in leaves)
    return final_figures(dict(zip(paths, arrays, strict=True)))


def add_record(run: NativeRun, step: int, leaves: Mapping[str, Figures], metrics: Metrics) -> None:
    """The store's lock is taken only to create it, so a background save holds up no record."""
    data = encode(leaves, metrics)
    with explained("write to", run.place):
        if not run.files.is_ready():
            with run.changing(creating=True):
                pass
        run.files.records.add(step, data, has_statistics=bool(leaves))
