"""`diff_forward`: where two models part."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from ..core._analysis.array_distance import Change
from ..core._analysis.change_summary import CHANGE_COLUMNS
from ..core._analysis.diff import Diff, diff
from ..core._analysis.table import Column, Record, Table
from ..core._arrays.spec import Array
from ..core._runtime.text import format_path, listing, plural, shorten
from ..storage._errors import UsageError
from .comparison import Comparison, Row
from .trace import OUTPUT, Example, first_traces, other_shapes, runner_of, tolerance

_COLUMNS = (
    Column("kind", str, left=True),
    Column("path", format_path, left=True, header="layer of b"),
    Column(
        "partner", lambda names: shorten(format_path(names), 60), left=True, header="layer of a"
    ),
    *(x for x in CHANGE_COLUMNS if x.key != "differing"),
)


def _compared(row: Row) -> tuple[Array, Array]:
    theirs, ours = row.found.values, row.values
    if row.found.in_order:
        return theirs.aligned(ours)
    size = max(theirs.size, ours.size)
    a, b = (np.sort(x.array, axis=None).repeat(size // x.size) for x in (theirs, ours))
    return a, b


class ForwardDiff(Diff):
    """A `Diff` of two models' layers. It has a row for each, in the order in which they finish."""

    def __init__(self, comparison: Comparison, rtol: float, notes: list[str]) -> None:
        super().__init__()
        pairs = {row.call.key: _compared(row) for row in comparison.rows}
        olds, news = ({key: pair[n] for key, pair in pairs.items()} for n in (0, 1))
        found = diff([*olds.values()], [*news.values()], with_total=True)._distances
        self._distances = {key: found[str(n)] for n, key in enumerate(pairs)}
        self._rows: list[Record] = []
        parting, has_parted = comparison.parting, False
        for row in comparison.rows:
            change: Change = self._distances[key := row.call.key].change()
            has_parted |= parting is not None and row is parting.row
            kind = "same" if row.found.in_order else "reordered"
            if has_parted and (not row.found.error <= rtol or not self.changed):
                kind, self.changed[key] = "changed", change
            self._rows.append({"kind": kind, "path": key, "partner": row.partner} | asdict(change))
        self.first = parting and parting.row.call.key
        self._title = f"The models agree within {rtol:.0e}, in {plural(len(pairs), 'output')}"
        if parting:
            self._title = f"The models part {parting}, by more than {rtol:.0e}"
        self._notes = ["Both ran in evaluation mode.", *notes]
        if parting and parting.given and not parting.given.in_order:
            self._notes += [f"The input of {self.first} has the same values in another order."]
        if any(x["kind"] == "reordered" for x in self._rows):
            self._notes += ["A reordered output was compared by its sorted values."]
        if lone := comparison.unpaired:
            self._notes += [
                f"Not compared, since no layer of a pairs with them: {listing(lone, 5)}."
            ]

    def records(self) -> list[Record]:
        """Every row as a plain dict, ready for `pandas.DataFrame`."""
        return [dict(row) for row in self._rows]

    def _table(self) -> Table:
        return Table(_COLUMNS, self._rows, self._title, self._notes)


def diff_forward(
    a: object, b: object, args: Example, b_args: Example | None = None, *, rtol: float | None = None
) -> Diff:
    """Run two models, and compare their layers' outputs, whatever their names and orders of axes.

    The result has a row for each layer of `b` in the order in which they finish, and its `first`
    is the layer at which the models part. Copies of both run in evaluation mode.

    Args:
        a: A module of PyTorch, Flax NNX or Equinox.
        b: Another, which should compute the same.
        args: A tuple of arguments for `a`, or a dict of keyword arguments.
        b_args: Those for `b`, if they are not the same arrays in its own library.
        rtol: The relative L2 error that counts as agreeing. By default it is 1e-4, or a few
            roundings where a model computes in 16 bits.

    >>> import torch, pytree_nb as pt
    >>> a = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    >>> b = torch.nn.Sequential(a[0], torch.nn.SiLU(), a[2])
    >>> pt.diff_forward(a, b, (torch.randn(5, 4),)).first
    '1'
    """
    ours = runner_of(b, args if b_args is None else b_args, "diff_forward", widen=False)
    theirs = runner_of(a, args, "diff_forward", widen=False)
    traces = first_traces(theirs, ours, ("model a", "model b"), "b_args")
    rtol = tolerance(rtol, *traces)
    comparison = Comparison(*traces, rtol)
    if OUTPUT in comparison.unpaired and comparison.parting is None:
        raise UsageError(f"Model a gives {traces[0].shapes}, but model b gives {traces[1].shapes}.")
    return ForwardDiff(comparison, rtol, other_shapes(traces[1].outputs, traces[0].outputs))
