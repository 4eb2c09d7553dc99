"""Heatmaps: tiles of an array, pooled so that outliers stay in sight, and finding the outliers."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core._analysis.matrix_cells import pooled
from ..core._arrays.dispatch import cell_of, reader, spec_of, to_numpy
from ..core._arrays.dtypes import is_numeric, number_kind
from ..core._arrays.grid import Box, Shape, cells, overlap, whole
from ..core._arrays.lazy import is_lazy
from ..core._arrays.memory import native
from ..core._arrays.spec import Array
from ..core._runtime.threads import run_all
from .messages import LocateReply, SliceRequest, Tile, TileRequest
from .wire import RefusalError

MOST_BYTES = 900_000
_MOST_TEXTS = 2500
_BULK = 0.998
"""The colours span this share of the cells, if the rest lie so far out as to wash them out."""


class Drawable:
    """The real numbers to draw: an array's values or magnitudes, or the difference of two."""

    def __init__(self, leaves: Sequence[object]) -> None:
        self._readers = [reader(leaf) for leaf in leaves]
        dtypes = [spec_of(leaf).dtype for leaf in leaves]
        self.shape, self._cell = spec_of(leaves[0]).shape, cell_of(leaves[-1])
        self.is_difference = len(leaves) == 2
        kinds = [number_kind(dtype) for dtype in dtypes]
        self.is_complex, self._is_whole = "c" in kinds, set(kinds) == {"i"}
        narrow = not self.is_difference and dtypes[0].itemsize <= (4 if kinds == ["f"] else 2)
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    def pieces(self, box: Box) -> list[Box]:
        return [
            part for _, cell in cells(self.shape, self._cell, box) if (part := overlap(cell, box))
        ]

    def exact(self, box: Box) -> Array:
        blocks = [native(read(box)) for read in self._readers]
        if not self.is_difference:
            return blocks[0]
        wide: type[np.generic] = np.complex128 if self.is_complex else np.float64
        if self._is_whole and any(
            x.itemsize == 8 and np.abs(x, dtype=wide).max() > 2**52 for x in blocks
        ):
            wide = np.object_
        before, after = (block.astype(wide) for block in blocks)
        with np.errstate(all="ignore"):
            change: Array = after - before
        # As in a diff, a NaN or an infinity that stayed is no change.
        change[(before == after) | ((before != before) & (after != after))] = 0
        return change

    def values(self, box: Box) -> Array:
        exact = self.exact(box)
        with np.errstate(all="ignore"):
            real = np.abs(exact.astype(np.complex128)) if self.is_complex else exact
            return real.astype(self.dtype, copy=False)

    def texts(self, box: Box) -> list[str]:
        exact = self.exact(box)
        if self._is_whole and self.is_difference:
            return [str(int(x)) for x in exact.flat]
        if exact.itemsize < 4 and exact.dtype.kind not in "biu" and not self._is_whole:
            exact = exact.astype(np.float32)  # narrow floats print too few digits to be exact
        return [str(x).replace("nan", "NaN").replace("inf", "Inf") for x in exact.flat]


def values_text(leaf: object) -> str:
    """All values of a small array. A single number is written exactly."""
    spec = spec_of(leaf)
    if is_numeric(spec) and not spec.shape:
        return Drawable([leaf]).texts(())[0]
    # A random key says what it is only in its own library's words.
    if spec.traits and not is_numeric(spec):
        return str(leaf[...] if is_lazy(leaf) else leaf)
    return str(to_numpy(leaf))


def box_of(request: SliceRequest, start: Sequence[int], size: Sequence[int], shape: Shape) -> Box:
    """`size` values from `start` along the axes of a request, in an array of `shape`."""
    if request["axes"][0] == request["axes"][1] or min(size) < 1:
        raise RefusalError("A heatmap needs two different axes, and a value along each.")
    box = [slice(i, i + 1) for i in request["index"]]
    fits = len(box) == len(shape)
    for axis, first, length in zip(request["axes"], start, size, strict=True):
        if axis is not None and 0 <= axis < len(box):
            box[axis] = slice(first, first + length)
        elif (axis, first, length) != (None, 0, 1):
            fits = False
    if not fits or overlap(tuple(box), whole(shape)) != tuple(box):
        raise RefusalError("This leaf has another shape now.")
    return tuple(box)


def tile(drawable: Drawable, request: TileRequest) -> Tile:
    """The cells of a heatmap: `size` values from `start` along two `axes`."""
    axes, start, size = request["axes"], request["start"], request["size"]
    box = box_of(request, start, size, drawable.shape)
    bins = [min(n, max(1, most)) for n, most in zip(size, request["bins"], strict=True)]
    while math.prod(bins) * drawable.dtype.itemsize > MOST_BYTES:
        bins = [max(1, n * 9 // 10) for n in bins]
    step = [-(-n // most) for n, most in zip(size, bins, strict=True)]
    shape = [-(-n // by) for n, by in zip(size, step, strict=True)]
    turned = axes[0] is not None and axes[1] is not None and axes[0] > axes[1]

    def flat(block: Array, piece: Box) -> Array:
        lengths = [1 if axis is None else piece[axis].stop - piece[axis].start for axis in axes]
        return block.reshape(lengths[::-1]).T if turned else block.reshape(lengths)

    if request["pooling"] == "mean":
        pools: dict[np.ufunc, Array] = {np.add: np.zeros(shape)}
    else:
        pools = {np.maximum: np.full(shape, -np.inf), np.minimum: np.full(shape, np.inf)}
    lock = threading.Lock()

    def pool_piece(piece: Box) -> None:
        block = flat(drawable.values(piece), piece)
        offsets = [0 if x is None else piece[x].start - n for x, n in zip(axes, start, strict=True)]
        skipped = offsets[0] % step[0], offsets[1] % step[1]
        with np.errstate(all="ignore"):
            parts = pooled(block, (step[0], step[1]), skipped, list(pools))
            corner = (n // by for n, by in zip(offsets, step, strict=True))
            target = tuple(slice(n, n + m) for n, m in zip(corner, parts[0].shape, strict=True))
            with lock:
                for (pool, found), part in zip(pools.items(), parts, strict=True):
                    pool(found[target], part, out=found[target])

    run_all(functools.partial(pool_piece, piece) for piece in drawable.pieces(box))
    if np.add in pools:
        counts = [np.minimum(by, n - np.arange(0, n, by)) for n, by in zip(size, step, strict=True)]
        values = pools[np.add] / np.outer(*counts)
    else:
        values = _extremes(pools[np.maximum], pools[np.minimum])
    values = values.astype(drawable.dtype.newbyteorder("<"))
    texts = None
    if step == [1, 1] and values.size <= _MOST_TEXTS:
        texts = flat(np.array(drawable.texts(box)), box).ravel().tolist()
    low, high = _scale(values, drawable.is_difference and not drawable.is_complex)
    return {
        "start": start,
        "size": size,
        "step": step,
        "shape": shape,
        "texts": texts,
        "low": low,
        "high": high,
        "magnitudes": drawable.is_complex,
        "itemsize": values.itemsize,
        "buffer": values.tobytes(),
    }


def _extremes(highest: Array, lowest: Array) -> Array:
    """Each bin's maximum or minimum, whichever is farther from the median. A NaN is both."""
    ends = [end[np.isfinite(end)] / 2 for end in (highest, lowest)]
    usual = sum(float(np.median(end)) for end in ends if len(end))
    with np.errstate(all="ignore"):
        return np.where(np.abs(highest - usual) >= np.abs(lowest - usual), highest, lowest)


def _scale(values: Array, signed: bool) -> tuple[float, float]:
    finite = values[np.isfinite(values)].astype(np.float64)
    if not len(finite):
        return 0.0, 0.0
    low, high = float(finite.min()), float(finite.max())
    if len(finite) >= 16:
        spare = math.ceil(len(finite) * (1 - _BULK))
        under, over = np.partition(finite, (spare, -spare - 1))[[spare, -spare - 1]].tolist()
        if span := over - under:
            low = under - span / 4 if under - low > span else low
            high = over + span / 4 if high - over > span else high
    if signed or low < 0 < high:
        return -max(high, -low), max(high, -low)
    return low, high


class _PieceSummary(NamedTuple):
    """The worst values in one piece of an array.

    `locate` visits the non-finite values in turn. A NaN's turn is its position in the flattened
    array. An infinity's is later by the size of the array, so that every NaN comes first.

    Attributes:
        nonfinite: The number of NaNs and infinities.
        passed: The number of them that have been visited.
        turns: The piece's first turn, and its first that is still to come, where it has them.
        largest: Its largest magnitude, negated, and the position of that.
    """

    nonfinite: int
    passed: int
    turns: list[int]
    largest: tuple[float, int]


def locate(drawable: Drawable, after: int | None) -> LocateReply:
    """The index of the next NaN or infinity or, if there is neither, of the largest magnitude.

    `after` is the turn of the value that was last found. The first value follows the last.
    """
    size, last = int(np.prod(drawable.shape)), -1 if after is None else after

    def search(piece: Box) -> _PieceSummary:
        sizes = np.abs(drawable.values(piece))
        odd = np.flatnonzero(~np.isfinite(sizes))
        inside = np.unravel_index(odd if len(odd) else [int(sizes.argmax())], sizes.shape)
        index = tuple(i + part.start for i, part in zip(inside, piece, strict=True))
        positions = np.atleast_1d(np.ravel_multi_index(index, drawable.shape))
        if not len(odd):
            return _PieceSummary(0, 0, [], (-float(sizes.max()), int(positions[0])))
        turns = positions + size * np.isinf(sizes[inside])
        coming = turns[turns > last]
        firsts = [int(x.min()) for x in (turns, coming) if len(x)]
        return _PieceSummary(len(odd), len(odd) - len(coming), firsts, (0, 0))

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
