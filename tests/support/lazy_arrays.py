"""A lazy array over memory that counts its reads."""

import numpy as np

from pytree_nb.core._arrays.lazy import LazyArray
from pytree_nb.core._arrays.spec import Spec


class Counted(LazyArray):
    def __init__(self, values, *, cell=None, digest=None, recorded=None, files=None):
        self.values = np.asarray(values)
        self.reads = []
        self.given = cell, digest, recorded, files

    _spec = property(lambda self: Spec(self.values.shape, self.values.dtype))
    _cell = property(lambda self: self.given[0])
    _digest = property(lambda self: self.given[1])
    _recorded_stats = property(lambda self: self.given[2])
    _files = property(lambda self: self.given[3])

    def _reader(self):
        def read(box):
            self.reads.append(box)
            return self.values[(*box, ...)]

        return read
