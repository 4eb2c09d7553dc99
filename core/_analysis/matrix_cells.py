"""A matrix reduced over the cells of a grid, for a heatmap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._arrays.spec import Array
from .._kernels import compiled

Pair = tuple[int, int]
_COMPILED = (np.minimum, np.maximum, np.add)


def pooled(block: Array, by: Pair, skipped: Pair, pools: Sequence[np.ufunc]) -> list[Array]:
    """Reduce `block` over cells of the shape `by`, once with each ufunc in `pools`.

    The grid starts `skipped` rows and columns before the block, so its first cells may be partial.
    """
    sides = zip(block.shape, by, skipped, strict=True)
    starts = [np.maximum(np.arange(-lacking, length, each), 0) for length, each, lacking in sides]
    if not compiled.vectors or block.dtype != np.float32:
        return [_reduced(pool, block, starts) for pool in pools]
    if block.flags.f_contiguous and not block.flags.c_contiguous:
        return [x.T for x in pooled(block.T, (by[1], by[0]), (skipped[1], skipped[0]), pools)]
    found = compiled.passes.pooled(block.ravel(), block.shape[1], by, skipped)
    tables = np.frombuffer(found).reshape(3, *map(len, starts))
    return [tables[_COMPILED.index(pool)] for pool in pools]


def _reduced(pool: np.ufunc, block: Array, starts: list[Array]) -> Array:
    dtype = np.float64 if pool is np.add else None
    if len(starts[0]) < len(block):  # reduceat is slow across rows
        block = np.stack([pool.reduce(x, 0, dtype) for x in np.split(block, starts[0][1:])])
    found: Array = pool.reduceat(block, starts[1], 1, dtype)
    return found
