"""Lazy arrays that are cached in temporary files, so that a mapped function runs only once.

Such a function gives its shape only by running, and a file's header or a rule needs all the shapes
before any value.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.grid import Box, part_in
from .._arrays.lazy import DerivedArray, LazyArray, Reader, is_deferred
from .._arrays.scratch import ScratchFile
from .._arrays.spec import Array, Spec
from .flat import Flat
from .prune import replace_leaves

_FILE_BYTES = 1 << 30
"""Arrays share a file up to this size: few files are open, and disk space is soon freed."""


class Spill:
    """Makes `Spilled` arrays, in a folder or else in the system's temporary one."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder, self.lock = folder, threading.RLock()
        self._last: weakref.ref[ScratchFile] | None = None
        self._made = weakref.WeakValueDictionary[int, "Spilled"]()
        self._is_used = False  # a miss in a weak dictionary is slow

    def of(self, leaf: LazyArray) -> Spilled:
        """The `Spilled` array for `leaf`. The same leaf gives the same array, so ties stay tied."""
        if isinstance(leaf, Spilled):
            return leaf
        if (found := self._made.get(id(leaf))) is None:
            self._is_used = True
            found = self._made[id(leaf)] = Spilled(leaf, self)
        return found

    def settled(self, leaf: object) -> Any:
        """`leaf`, or its `Spilled` array if it has one or must be computed to learn its shape."""
        if is_deferred(leaf):
            return self.of(leaf)
        return self._made.get(id(leaf), leaf) if self._is_used else leaf

    def settled_tree(self, flat: Flat) -> Flat:
        if not any(map(is_deferred, flat.leaves)):
            return flat
        return Flat(replace_leaves(flat.root, self.settled))

    def append(self, leaf: LazyArray) -> tuple[ScratchFile, int] | None:
        """Write the leaf's values, and return their file and offset. None if it is empty."""
        file = self._last() if self._last else None
        if file is None or file.process != os.getpid() or file.size >= _FILE_BYTES:
            file = ScratchFile("The results of a mapped function", self.folder)
            self._last = weakref.ref(file)
        start = file.size
        for block in arrays.blocks_of(leaf):
            file.append(block)
        return (file, start) if leaf.nbytes else None


class Spilled(DerivedArray):
    """A lazy array that is computed once: at once if its shape is unknown, else on first read."""

    def __init__(self, leaf: LazyArray, spill: Spill) -> None:
        super().__init__([leaf])
        self._leaf, self._spill = leaf, spill
        self._place = spill.append(leaf) if is_deferred(leaf) else None

    @property
    def _spec(self) -> Spec:
        return self._leaf._spec

    @property
    def _download(self) -> int:
        return 0 if self._place else super()._download

    def _reader(self) -> Reader:
        with self._spill.lock:
            self._place = self._place or self._spill.append(self._leaf)
        if self._place is None:
            return self._leaf._reader()
        (file, start), spec = self._place, self._spec

        def read(box: Box) -> Array:
            # Mapped anew for each block, so that its pages do not count as our memory.
            mapped = mmap.mmap(file.stream.fileno(), 0, access=mmap.ACCESS_READ)
            return np.array(part_in(np.ndarray(spec.shape, spec.dtype, mapped, start), box))

        return read

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the original array, since an executor's workers cannot reach the file."""
        return _identity, (self._leaf,)


def _identity(leaf: LazyArray) -> LazyArray:
    return leaf
