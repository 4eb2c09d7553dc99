"""Any NumPy index on an array that is read in boxes. Only the pieces that it touches are read."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._runtime.threads import run_all
from .grid import Box, Shape, whole
from .spec import Array, Spec

_Places = range | Array
"""Places along one axis, each once, in ascending order."""


def picked(
    read: Callable[[Box], Array], spec: Spec, cell: Shape, index: object, threads: int
) -> Any:
    """`array[index]`, for an array that is cheapest to read in pieces of the shape `cell`."""
    parts = index if isinstance(index, tuple) else (index,)
    if spec.dtype.names and any(np.asarray(x).dtype.kind == "U" for x in parts):  # its fields
        return read(whole(spec.shape))[parts[0] if len(parts) == 1 else parts]
    np.broadcast_to(False, spec.shape)[parts]  # raises NumPy's own error for a bad index
    places, rest = _narrowed([x for part in parts for x in _plain(part)], spec.shape)
    if not all(map(len, places)):
        return np.empty(tuple(map(len, places)), spec.dtype)[rest]
    if all(x[-1] - x[0] + 1 == len(x) for x in places):
        return read(tuple(slice(int(x[0]), int(x[-1]) + 1) for x in places))[rest]
    out = np.empty(tuple(map(len, places)), spec.dtype)

    def copy(spans: Sequence[slice]) -> None:
        own = [x[span] for x, span in zip(places, spans, strict=True)]
        block = read(tuple(slice(int(x[0]), int(x[-1]) + 1) for x in own))
        block = block[tuple(slice(None, None, x.step if type(x) is range else 1) for x in own)]
        for axis, x in enumerate(own):
            block = block.take(x - x[0], axis) if isinstance(x, np.ndarray) else block
        out[tuple(spans)] = block

    pieces = itertools.product(*map(_by_cell, places, cell))
    run_all((functools.partial(copy, spans) for spans in pieces), threads)
    return out[rest]


def _plain(part: Any) -> Sequence[Any]:
    """One part of an index, with an array of integers for each axis of a mask."""
    if part is None or part is ... or isinstance(part, slice):
        return [part]
    if (array := np.asarray(part)).dtype == bool:
        return array.nonzero() if array.ndim else [bool(array)]
    return [array.astype(np.intp) if array.ndim else int(array)]


def _narrowed(parts: list[Any], shape: Shape) -> tuple[list[_Places], tuple[Any, ...]]:
    """The places that an index uses, and the index that picks the same from an array of those."""
    places: list[_Places] = list(map(range, shape))
    takes_axis = [not (x is None or x is ... or type(x) is bool) for x in parts]
    axis = 0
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
            # NumPy checks no bounds where the result is empty, so the axis may be.
            places[axis], order = np.unique(part % max(shape[axis], 1), return_inverse=True)
            parts[i] = order.reshape(part.shape)
        axis += takes_axis[i]
    return places, tuple(parts)


def _by_cell(places: _Places, length: int) -> Iterator[slice]:
    """The stretches of `places` that each lie in one cell of this length."""
    start = 0
    while start < len(places):
        stop = bisect.bisect_left(places, (places[start] // length + 1) * length, start)
        yield slice(start, stop)
        start = stop
