"""A tensor of a distributed checkpoint, whose chunks are each a file of `torch.save` in a file."""

from __future__ import annotations

import itertools
import math
import threading
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ....core._arrays.grid import Box, Shape, box_shape, overlap, within
from ....core._arrays.lazy import Reader
from ....core._arrays.memory import as_opaque
from ....core._arrays.spec import Array, Spec
from ..._errors import Damage, Refusal
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import ForeignArray
from ..strided_array import Strided
from ..zip_members import members_of
from .torch_dcp_metadata import Chunk
from .torch_pickle import Budget
from .torch_save import Saved, from_zip, pytorch
from .torch_tensors import view_of

WHAT = "a PyTorch distributed checkpoint"


def require_tiling(name: str, shape: Shape, chunks: Sequence[Chunk], budget: Budget) -> None:
    """Refuse chunks that do not cover each element exactly once.

    A box is a signed sum of the orthants that start at its corners. So boxes tile an array just if
    all corners within it cancel, but for the origin. That takes no comparison of pairs.
    """
    corners: Counter[str] = Counter()
    for chunk in chunks:
        ends = [start + n for start, n in zip(chunk.corner, chunk.shape, strict=True)]
        if any(end > n for end, n in zip(ends, shape, strict=True)):
            raise Damage(f"a chunk of {name!r} lies outside its shape {list(shape)}")
        axes = [
            [(start, 1), (end, -1)][: 1 + (end < n)]
            for start, end, n in zip(chunk.corner, ends, shape, strict=True)
        ]
        budget.spend(math.prod(map(len, axes)) * (1 + len(shape) // 4))
        for corner in itertools.product(*axes):
            corners[str([at for at, _ in corner])] += math.prod(sign for _, sign in corner)
    corners[str([0] * len(shape))] -= 0 not in shape
    if any(corners.values()):
        held, size = sum(math.prod(chunk.shape) for chunk in chunks), math.prod(shape)
        fault = f"hold only {held:,} of its {size:,} elements" if held < size else "overlap"
        raise Damage(f"the chunks of {name!r} {fault}")


def saved_in(piece: FileRange, budget: Budget) -> Saved:
    pytorch(WHAT)  # a lazy array may have been sent to a new process
    if piece.read(0, 4).tobytes() != b"PK\3\4":
        raise Damage("a piece is not where its .metadata says, or was not written by torch.save")
    return from_zip(piece, members_of(piece), budget)


class Chunked(ForeignArray):
    """No chunk is looked at until a read touches it."""

    def __init__(
        self, place: Readable, spec: Spec, chunks: Sequence[tuple[Chunk, FileRange]]
    ) -> None:
        super().__init__(place, spec)
        table = len(chunks), len(spec.shape)
        self._starts = np.array([x.corner for x, _ in chunks], np.int64).reshape(table)
        self._stops = self._starts + np.array([x.shape for x, _ in chunks], np.int64).reshape(table)
        self._pieces = [piece for _, piece in chunks]
        self._located: dict[int, Strided] = {}

    def _box(self, number: int) -> Box:
        return tuple(map(slice, self._starts[number].tolist(), self._stops[number].tolist()))

    def _chunk(self, number: int) -> Strided:
        if number not in self._located:
            budget = Budget(self._pieces[number].size)
            saved = saved_in(self._pieces[number], budget)
            if (view := view_of(saved.graph, budget)) is None:
                raise Refusal(
                    f"stores {self._path!r} as something other than dense tensors, such as a "
                    "tensor subclass. Load that entry with torch.distributed.checkpoint.load."
                )
            found = saved.tensors.lazy(view)
            expected = box_shape(self._box(number)), self._spec.shown_dtype
            if (found.shape, found._spec.shown_dtype) != expected:
                raise Damage("a chunk has another shape or dtype than its .metadata says")
            self._located[number] = found
        return self._located[number]

    def _open(self) -> Reader:
        # One reader for each chunk, since it checks the CRC once it has given all the bytes.
        readers: dict[int, Reader] = {}
        lock = threading.Lock()

        def part(number: int, box: Box) -> Array:
            chunk = self._chunk(number)
            with lock:
                read = readers.get(number) or readers.setdefault(number, chunk._open())
            return read(within(box, self._box(number)))

        def read(box: Box) -> Array:
            low, high = [s.start for s in box], [s.stop for s in box]
            touched = np.flatnonzero(((self._starts < high) & (self._stops > low)).all(axis=1))
            if len(touched) == 1:
                return part(int(touched[0]), box)
            out = np.empty(box_shape(box), self.dtype)
            for number in touched.tolist():
                shared = overlap(box, self._box(number))
                assert shared is not None
                as_opaque(out)[within(shared, box)] = as_opaque(part(number, shared))
            return out

        return read
