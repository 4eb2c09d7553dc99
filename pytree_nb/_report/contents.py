"""What a report holds: the explorer's replies to all that its page may ask."""

from __future__ import annotations

from collections.abc import Callable
from typing import get_args

import numpy as np

from .._explorer import messages as m
from .._explorer import replies
from .._explorer.explorer import Explorer
from .._explorer.subjects import run_behind
from .._explorer.wire import text
from ..core._analysis.check import Findings
from ..core._arrays.spec import Array
from ..core._runtime.text import plural
from ..core._tree.path_text import unquoted
from ..storage._errors import UsageError
from .leaves import leaves_in_full
from .messages import Contents, FindingRow
from .run_plots import run_plots

MOST_LEAVES = 200_000
_MOST_FINDINGS = 500


def contents(explorer: Explorer, check: Callable[[], Findings], whose: str) -> Contents:
    """`whose` follows the count of the arrays that were checked."""
    table = explorer.table
    if len(table.paths) > MOST_LEAVES:
        raise UsageError(f"A report may have {MOST_LEAVES:,} leaves; got {len(table.paths):,}.")
    while table.columns["pending"].any():
        table.work([], 60)
    findings, omitted = check(), list[str]()
    request = explorer.first_request()
    first = explorer.rows(request)
    first["overview"]["location"] = None  # only a notebook's forms use it
    listing: m.Listing = {**request["listing"], "flat": False, "sort": None}
    shown = explorer.listed(listing)
    unfolded = [row.id for row in shown.rows(0, len(shown)) if row.open]
    shown = explorer.listed({**listing, "base": "open"})
    rows = list(shown.rows(0, len(shown)))
    names, groups = [row.name for row in rows], [row.entries for row in rows]
    keys = {sort: shown.sort_keys(sort, names, groups) for sort in get_args(m.SortKey)}
    paths = ["" if row.leaf is None else table.paths[row.leaf] for row in rows]
    keys["path"] = shown.sort_keys("name", paths, groups)
    plots = run_plots(explorer, findings, omitted) if run_behind(explorer.main) else None
    leaves = leaves_in_full(explorer, findings, omitted)
    if (more := len(findings) - _MOST_FINDINGS) > 0:
        omitted.append(f"The last {plural(more, 'finding')}.")
    ticked = np.zeros(len(table.paths), bool)
    mapped = (path for x in (plots["maps"] if plots else ()) for path in x["slice"]["paths"])
    quoted = dict.fromkeys(path for path in (*table.paths, *mapped) if '"' in path)
    return {
        "first": first,
        "rows": replies.rows(table, rows, ticked, first["overview"]["total"]["bytes"]),
        "unfolded": unfolded,
        "unquoted": [(path, unquoted(path)) for path in quoted],
        "ranks": {sort: _ranks(values) for sort, values in keys.items()},
        "treemaps": {
            x: explorer.treemap({"listing": listing, "weight": x}) for x in get_args(m.Weight)
        },
        "about": explorer.about({}),
        "leaves": leaves,
        "run": plots,
        "verdict": text(" ".join([f"{findings._table()._title}{whose}.", *findings._notes])),
        "findings": [
            FindingRow(kind=x.kind, step=x.step, path=x.path, message=text(x.message))
            for x in findings[:_MOST_FINDINGS]
        ],
        "omitted": omitted,
    }


def _ranks(keys: Array) -> list[int | None]:
    ranks = np.unique(keys, return_inverse=True)[1].tolist()
    return [None if missing else rank for rank, missing in zip(ranks, np.isnan(keys), strict=True)]
