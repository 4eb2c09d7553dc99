"""Any NumPy index on an array that is read in boxes. Only the pieces that it touches are read."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._runtime.threads import run_all
from .grid import Box, Shape, whole
from .spec import Array, Spec

_Places = range | Array
"""Places along one axis, each once, in ascending order."""


def read_index(
    read: Callable[[Box], Array], spec: Spec, cell: Shape, index: object, threads: int
) -> Any:
    """`array[index]`, for an array that is cheapest to read in pieces of the shape `cell`."""
    parts = index if isinstance(index, tuple) else (index,)
    if spec.dtype.names and any(np.asarray(x).dtype.kind == "U" for x in parts):  # its fields
        return read(whole(spec.shape))[parts[0] if len(parts) == 1 else parts]
    np.broadcast_to(False, spec.shape)[parts]  # raises NumPy's own error for a bad index
    places, rest, paired = _narrowed([x for part in parts for x in _normalized(part)], spec.shape)
    if not all(map(len, places)):
        return np.empty(tuple(map(len, places)), spec.dtype)[rest]
    count = math.prod(np.broadcast_shapes(*(rest[i].shape for i in paired.values())))
    if 0 < count < math.prod(len(places[axis]) for axis in paired):
        return _read_points(read, spec, cell, places, list(rest), paired, threads)
    if all(x[-1] - x[0] + 1 == len(x) for x in places):
        return _read_bounding_box(read, places)[rest]
    out = np.empty(tuple(map(len, places)), spec.dtype)

    def copy(spans: Sequence[slice]) -> None:
        own = [x[span] for x, span in zip(places, spans, strict=True)]
        block = _read_bounding_box(read, own)
        for axis, x in enumerate(own):
            block = block.take(x - x[0], axis) if isinstance(x, np.ndarray) else block
        out[tuple(spans)] = block

    pieces = itertools.product(*map(_by_cell, places, cell))
    run_all((functools.partial(copy, spans) for spans in pieces), threads)
    return out[rest]


def _read_bounding_box(read: Callable[[Box], Array], places: Sequence[_Places]) -> Array:
    """Read the bounding box of `places`. An axis whose places are a range keeps its step."""
    block = read(tuple(slice(int(x[0]), int(x[-1]) + 1) for x in places))
    steps: list[Any] = [slice(None, None, x.step if type(x) is range else 1) for x in places]
    return block[(*steps, ...)]


def _read_points(
    read: Callable[[Box], Array],
    spec: Spec,
    cell: Shape,
    places: list[_Places],
    rest: list[Any],
    paired: dict[int, int],
    threads: int,
) -> Any:
    """Read the points of an index like `x[rows, columns]`, without the whole outer product."""
    axes, front = list(paired), range(len(paired))
    orders = np.broadcast_arrays(*(rest[i] for i in paired.values()))
    points = np.stack([np.take(places[x], y.ravel()) for x, y in zip(axes, orders, strict=True)])
    # The points lie along the first of their axes.
    lengths = dict.fromkeys(axes, 1) | {axes[0]: points.shape[1]}
    out = np.empty([lengths.get(axis, len(x)) for axis, x in enumerate(places)], spec.dtype)
    target: Any = np.moveaxis(out, axes, front).squeeze(tuple(front[1:]))
    others = [axis for axis in range(len(places)) if axis not in paired]

    def copy(members: Array, spans: Sequence[slice]) -> None:
        own = {axis: places[axis][span] for axis, span in zip(others, spans, strict=True)}
        low, high = points[:, members].min(1), points[:, members].max(1)
        own |= dict(zip(axes, map(range, low, high + 1), strict=True))
        block = np.moveaxis(
            _read_bounding_box(read, [own[axis] for axis in sorted(own)]), axes, front
        )
        target[(members, *spans)] = block[tuple(points[:, members] - low[:, None])]

    cells = points // np.take(cell, axes)[:, None]
    order = np.lexsort(cells)
    groups = np.split(order, np.flatnonzero(np.diff(cells[:, order]).any(0)) + 1)
    spans = itertools.product(*(_by_cell(places[axis], cell[axis]) for axis in others))
    run_all((functools.partial(copy, *x) for x in itertools.product(groups, spans)), threads)
    for i in paired.values():
        rest[i] = 0
    rest[paired[axes[0]]] = np.arange(points.shape[1]).reshape(orders[0].shape)
    return out[tuple(rest)]


def _normalized(part: Any) -> Sequence[Any]:
    """One part of an index in normal form. A mask becomes an integer array for each of its axes."""
    if part is None or part is ... or isinstance(part, slice):
        return [part]
    if not isinstance(part, np.ndarray | np.generic | bool):
        with suppress(TypeError):  # as in NumPy, a tensor of one element counts as a number
            return [operator.index(part)]
    if (array := np.asarray(part)).dtype == bool:
        return array.nonzero() if array.ndim else [bool(array)]
    return [array.astype(np.intp) if array.ndim else int(array)]


def _narrowed(
    parts: list[Any], shape: Shape
) -> tuple[list[_Places], tuple[Any, ...], dict[int, int]]:
    """Split an index into the places that it uses on each axis, and an index into just those.

    The third result maps each axis that is indexed by an array to that array's position in the
    index.
    """
    places: list[_Places] = list(map(range, shape))
    takes_axis = [not (x is None or x is ... or type(x) is bool) for x in parts]
    axis, paired = 0, {}
    for i, part in enumerate(parts):
        if part is ...:
            axis += len(shape) - sum(takes_axis)
        elif isinstance(part, slice):
            used = range(shape[axis])[part]
            parts[i] = slice(None, None, 1 if used.step > 0 else -1)
            places[axis] = used[parts[i]]
        elif type(part) is int:
            places[axis], parts[i] = range(at := part % shape[axis], at + 1), 0
        elif takes_axis[i]:
            # The axis may be empty, since NumPy checks no bounds if the result is empty.
            places[axis], order = np.unique(part % max(shape[axis], 1), return_inverse=True)
            parts[i], paired[axis] = order.reshape(part.shape), i
        axis += takes_axis[i]
    return places, tuple(parts), paired


def _by_cell(places: _Places, length: int) -> Iterator[slice]:
    """Slices that split `places` into runs, each within one cell of this length."""
    start = 0
    while start < len(places):
        stop = bisect.bisect_left(places, (places[start] // length + 1) * length, start)
        yield slice(start, stop)
        start = stop
