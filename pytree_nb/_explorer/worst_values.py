"""Going through an array's NaNs and then its infinities or, with neither, to its largest value."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..core._arrays.grid import Box, whole
from ..core._runtime.threads import run_all
from .heatmap_tiles import Drawable
from .messages import LocateReply
from .wire import RefusalError


class _Findings(NamedTuple):
    """What one piece holds.

    A non-finite value's turn is its position in the flattened array. An infinity's is later by
    the size of the array, so that every NaN comes first.

    Attributes:
        nonfinite: How many NaNs and infinities it has.
        passed: How many of those have had their turn.
        turns: Its first turn, and the first that is still to come, where it has them.
        largest: Its largest magnitude, negated, and the position of that.
    """

    nonfinite: int
    passed: int
    turns: list[int]
    largest: tuple[float, int]


def locate(drawable: Drawable, after: int | None) -> LocateReply:
    """The value whose turn follows `after`. The first one follows the last."""
    size, last = int(np.prod(drawable.shape)), -1 if after is None else after

    def search(piece: Box) -> _Findings:
        sizes = np.abs(drawable.values(piece))
        odd = np.flatnonzero(~np.isfinite(sizes))
        inside = np.unravel_index(odd if len(odd) else [int(sizes.argmax())], sizes.shape)
        index = tuple(i + part.start for i, part in zip(inside, piece, strict=True))
        positions = np.atleast_1d(np.ravel_multi_index(index, drawable.shape))
        if not len(odd):
            return _Findings(0, 0, [], (-float(sizes.max()), int(positions[0])))
        turns = positions + size * np.isinf(sizes[inside])
        coming = turns[turns > last]
        firsts = [int(x.min()) for x in (turns, coming) if len(x)]
        return _Findings(len(odd), len(odd) - len(coming), firsts, (0, 0))

    def index_of(position: int) -> list[int]:
        return list(map(int, np.unravel_index(position, drawable.shape)))

    if not drawable.shape or not size:
        raise RefusalError("This leaf has no heatmap.")
    found = run_all(functools.partial(search, x) for x in drawable.pieces(whole(drawable.shape)))
    if not (turns := [turn for x in found for turn in x.turns]):
        return {"index": index_of(min(x.largest for x in found)[1]), "nonfinite": None}
    coming = [turn for turn in turns if turn > last]
    turn = min(coming or turns)
    return {
        "index": index_of(turn % size),
        "nonfinite": {
            "kind": "NaN" if turn < size else "Inf",
            "turn": turn,
            "place": 1 + (sum(x.passed for x in found) if coming else 0),
            "among": sum(x.nonfinite for x in found),
        },
    }
