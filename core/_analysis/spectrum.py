"""The singular values of each matrix of a tree, or of its change from another tree."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._arrays.dispatch import is_abstract, is_array, spec_of, tie_key
from .._arrays.dtypes import is_float
from .._arrays.lazy import has_values
from .._runtime.progress import progress
from .._runtime.text import format_number, format_path, format_shape, listing, plural, printable
from .._state.selector import Where
from .._state.spill import Spill
from .by_index import slices_along
from .curves import Curve
from .paired import paired
from .plot import Line, draw
from .singular_values import EXACT_SIDE, Matrix, effective_rank
from .table import Column, Record, Table

LEADING = 64
"""The number of singular values that a large matrix gets."""

_COLUMNS = (
    Column("path", format_path, left=True),
    Column("shape", format_shape, left=True),
    Column("effective_rank", header="effective rank"),
    Column("stable_rank", header="stable rank"),
    Column(
        "singular_values",
        lambda x: " ".join(map(format_number, x[:5])) + " …" * (len(x) > 5),
        True,
        "singular values",
    ),
)


class Spectrum(Table):
    """The rows of `pt.spectrum`."""

    def plot(
        self, column: str = "singular_values", *, ax: Any = None, log: bool = True, **style: Any
    ) -> Any:
        """Draw each matrix's singular values, and give the Matplotlib axes.

        Args:
            column: Only "singular_values" can be drawn.
            ax: The axes to draw on; by default new ones.
            log: Give the values a logarithmic scale.
            style: Passed on to Matplotlib's `plot`.
        """
        if column != "singular_values":
            raise ValueError(f"A spectrum's plot is of singular_values; got {column!r}.")
        values = {row["path"]: [x for x in row[column] or () if x] for row in self}
        lines = {k: Line(Curve.of(range(1, len(x) + 1), x)) for k, x in values.items() if x}
        ax = draw(lines, "singular value", self._title, ax, log, style)
        ax.set_xlabel("index")
        return ax


def _row(path: str, leaf: object, base: object) -> Record:
    shape = spec_of(leaf).shape
    matrix = Matrix(leaf, base, tuple(n for n in shape if n > 1) if len(shape) > 2 else shape)
    row = dict.fromkeys(x.key for x in _COLUMNS) | {"path": path, "shape": shape}
    if math.isnan(matrix.square):
        return row
    values, is_whole = matrix.values(LEADING)
    return row | {
        "singular_values": values.tolist(),
        "effective_rank": effective_rank(values) if is_whole else None,
        "stable_rank": matrix.stable_rank(float(values[0])),
    }


def _has_floats(leaf: object) -> bool:
    return (
        is_array(leaf)
        and not is_abstract(leaf)
        and is_float(spec := spec_of(leaf))
        and spec.size > 0
    )


def _sides(tree: object, base: object, where: Where) -> tuple[dict[str, list[Any]], list[str]]:
    """Each array of floats, with that of any base. Also the paths for which the base has none."""
    olds, news, _, quantized = paired(tree if base is None else base, tree, where)
    if codes := [path for path in news if any(path in side.codes for side in quantized)]:
        raise ValueError(
            f"{printable(listing(codes, 3))} holds quantized codes, and no weights. "
            "Pass pt.dequantize of the source."
        )
    spill, found, unpaired, seen = Spill(), {}, [], set[object]()
    for path, leaf in news.items():
        own = [spill.settled(x) for x in ([leaf] if base is None else [leaf, olds.get(path)])]
        if not _has_floats(own[0]) or len(shape := spec_of(own[0]).shape) < 2:
            continue
        if not has_values(own[0]):
            raise ValueError("A record has only statistics, and so no singular values.")
        if not _has_floats(own[-1]) or spec_of(own[-1]).shape != shape:
            unpaired.append(path)
        elif (key := tuple(tie_key(x) or path for x in own)) not in seen:
            seen.add(key)
            found[path] = own
    return found, unpaired


def spectrum(tree: object, where: Where, base: object, axis: int | None) -> Spectrum:
    """`pt.spectrum` describes the result."""
    found, unpaired = _sides(tree, base, where)
    if axis is not None:
        for path in [path for path, own in found.items() if len(spec_of(own[0]).shape) > 2]:
            parts = slices_along(found.pop(path), axis)
            found |= {path + suffix: [x[suffix] for x in parts] for suffix in parts[0]}
    shapes = {path: spec_of(own[0]).shape for path, own in found.items()}
    ranks = {k: 2 if len(x) == 2 else np.count_nonzero(np.greater(x, 1)) for k, x in shapes.items()}
    rows, matrices = [], [path for path, rank in ranks.items() if rank == 2]
    with progress("singular values", sum(spec_of(found[x][0]).nbytes for x in matrices)) as advance:
        for path in matrices:
            leaf, old, *_ = *found[path], None
            rows.append(_row(path, leaf, old))
            advance(spec_of(leaf).nbytes)
    remarks = {
        "Left out for having more than two axes, of which axis= can cut one": [
            path for path, rank in ranks.items() if rank > 2
        ],
        "Left out, since the base has no such array of floats": unpaired,
        "These hold NaN or Inf": [x["path"] for x in rows if x["singular_values"] is None],
        f"With both sides above {EXACT_SIDE:,}, these have only their first {LEADING} values": [
            x["path"] for x in rows if x["singular_values"] and x["effective_rank"] is None
        ],
    }
    notes = [f"{text}: {listing(paths, 3)}." for text, paths in remarks.items() if paths]
    if not rows:
        raise ValueError(" ".join(["There is no matrix of floats to look at.", *notes]))
    count = plural(len(rows), "matrix", "matrices")
    return Spectrum(_COLUMNS, rows, count if base is None else f"The change of {count}", notes)
