"""The rows of a leaf that have changed most, such as the tokens of an embedding."""

from __future__ import annotations

from collections.abc import Sequence

from ..core._analysis.index_distance import compare_slices, slice_changes
from ..core._arrays.dispatch import spec_of
from ..storage._source.labels import Labels
from ..storage._source.source import resolve
from . import messages as m
from .subjects import Subject
from .wire import RefusalError, number, text

_MOST = 10


def top_rows(
    path: str, leaves: Sequence[object], axis: int, subjects: Sequence[Subject]
) -> m.TopRowsReply:
    labels = Labels([resolve(x.tree()) for x in subjects])
    if len(leaves) != 2 or not (slicing := labels.along(axis, path, spec_of(leaves[0]).shape)):
        raise RefusalError("This leaf has another shape now.")
    found = compare_slices({path: tuple(leaves)}, {path: slicing})[path]
    changes = {} if found.rows is None else slice_changes(found.rows, 1, _MOST)
    return {
        "rows": [
            {
                "index": index,
                "label": None if (label := slicing.label(index)) is None else text(label, 40),
                "share": None if change.nonfinite else number(share),
            }
            for index, (change, share) in changes.items()
        ]
    }
