"""Reading an array in boxes that cut across the cells in which it is cheap to read.

Each row of a transposed matrix needs a little of every stored chunk. Reading them all again for
each block of rows would be quadratic. So a cell is read once, and waits until all its values were
taken: in memory if few are waiting, or else in a temporary file.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from dataclasses import dataclass, field

import numpy as np

from . import grid
from .grid import Box, Shape, box_shape, cells, grouped, overlap, part_in, within
from .lazy import Reader
from .memory import allocate, contiguous, copy_into
from .scratch import ScratchFile
from .spec import Array, DType

_MEMORY_BLOCKS = 16
_MOST_CELLS_IN_TILE = 8
_TILES_IN_BOX = 32
"""Each tile costs a box one read of the file, so cells are joined if a box touches many more."""


@dataclass(slots=True)
class _Tile:
    """One or more cells that wait together. `unread` counts the values that no box has taken."""

    box: Box
    unread: int
    read: Reader | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class TiledReader:
    """A reader that reads each cell of another once, if each value is asked for once.

    It is quickest for whole cells, and for boxes that are contiguous in C order.
    """

    def __init__(self, read: Reader, shape: Shape, dtype: DType, cell: Shape) -> None:
        self._read, self._shape, self._dtype, self._cell = read, shape, dtype, cell
        self._tile_shape: Shape | None = None
        self._tiles: dict[int, _Tile] = {}
        self._file: weakref.ref[ScratchFile] | None = None
        self._lock = threading.Lock()

    def __call__(self, box: Box) -> Array:
        with self._lock:
            is_first = self._tile_shape is None
            tile_shape = self._tile_shape = self._tile_shape or self._tile_shape_for(box)
        touched = list(cells(self._shape, tile_shape, box))
        if len(touched) == 1 and touched[0][1] == box:
            return self._read_cells(box)
        out = allocate(box_shape(box), self._dtype)
        room = max(_MEMORY_BLOCKS * grid.BLOCK_BYTES // self._nbytes(tile_shape), 2)
        # The file is not worth writing for a look at a few values, or for a part of one tile.
        is_look = is_first and out.nbytes < grid.BLOCK_BYTES // 4
        may_spill = len(touched) > 1 and not is_look
        for number, tile_box in touched:
            part = overlap(tile_box, box) or ()
            tile = self._claim(number, tile_box, part)
            fits = max(len(self._tiles), len(touched)) <= room
            copy_into(part_in(out, within(part, box)), self._take(tile, part, fits, may_spill))
        return out

    def _nbytes(self, shape: Shape) -> int:
        return max(math.prod(shape) * self._dtype.itemsize, 1)

    def _tile_shape_for(self, box: Box) -> Shape:
        """The tiles that suit a pass over the array in boxes like this one."""
        count = sum(1 for _ in cells(self._shape, self._cell, box)) // _TILES_IN_BOX
        most = min(count * self._nbytes(self._cell), _MOST_CELLS_IN_TILE * grid.BLOCK_BYTES)
        return grouped(self._shape, self._cell, self._dtype.itemsize or 1, most)

    def _claim(self, number: int, box: Box, part: Box) -> _Tile:
        """The tile at `box`, which is forgotten here if `part` is the last of it."""
        with self._lock:
            if (tile := self._tiles.get(number)) is None:
                tile = self._tiles[number] = _Tile(box, math.prod(box_shape(box)))
            tile.unread -= math.prod(box_shape(part))
            if tile.unread <= 0:
                del self._tiles[number]
        return tile

    def _take(self, tile: _Tile, part: Box, fits: bool, may_spill: bool) -> Array:
        """A part of a tile. The rest waits in memory if it `fits`, or else perhaps in the file."""
        with tile.lock:
            if tile.read is None:
                values = self._read_cells(tile.box)
                if part == tile.box or not (fits or may_spill):
                    return part_in(values, within(part, tile.box))
                tile.read = functools.partial(part_in, values) if fits else self._spilled(values)
        return tile.read(within(part, tile.box))

    def _read_cells(self, box: Box) -> Array:
        parts = [part for _, part in cells(self._shape, self._cell, box)]
        if len(parts) == 1:
            return self._read(box)
        out = allocate(box_shape(box), self._dtype)
        for part in parts:
            copy_into(part_in(out, within(part, box)), self._read(part))
        return out

    def _spilled(self, values: Array) -> Reader:
        """Write a tile to the file, which lasts as long as a reader of one of its tiles does."""
        with self._lock:
            file = self._file() if self._file else None
            if file is None:
                self._file = weakref.ref(file := ScratchFile("The rearranged values of an array"))
        values = contiguous(values)
        start, strides, dtype = file.append(values), values.strides, values.dtype

        def read(box: Box) -> Array:
            first = sum(s.start * stride for s, stride in zip(box, strides, strict=True))
            last = sum((s.stop - 1) * stride for s, stride in zip(box, strides, strict=True))
            data = file.read(start + first, last - first + dtype.itemsize)
            return np.ndarray(box_shape(box), dtype, data, 0, strides)

        return read
