"""Arrays whose values are fetched or computed only when someone asks."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._runtime.threads import TRANSFERS
from .grid import Box, Shape, slab_shape, whole
from .indexing import read_index
from .narrow_sums import call_summing_widely
from .spec import Array, DType, Spec

Reader = Callable[[Box], Array]
"""A function that gives the values in a box, from any thread. Do not write to its result."""

_LOADING_METHODS = {
    *("all", "any", "astype", "copy", "item", "max", "min", "ravel"),
    *("reshape", "tobytes", "tolist", "view"),
}
_SUMMING_METHODS = {"mean", "std", "sum"}


class Packing(NamedTuple):
    """How a file stores an array that is decoded when it is read.

    Attributes:
        name: The stored type, such as "Q4_K".
        nbytes: The bytes that it takes there.
    """

    name: str
    nbytes: int


class StatsCache(Protocol):
    """A cache of the statistics of a checkpoint's arrays, for formats that record none."""

    def get(self, key: str, /) -> object: ...
    def keep(self, records: Mapping[str, object], /) -> None: ...


class LazyArray(NDArrayOperatorsMixin, ABC):
    """An array that is not in memory. Index it, or pass it to NumPy, to get its values."""

    _loose_keys = False
    """Whether it comes from a file whose format drops the types of keys, and empty nodes."""

    _remote = False
    """Whether reading it downloads it, from the web, the Hub or another tool's bucket."""

    _has_values = True
    """False if only its statistics were kept."""

    _stats_slot: tuple[StatsCache, str] | None = None
    """A cache for its statistics, and its key there."""

    @property
    @abstractmethod
    def _spec(self) -> Spec: ...

    @abstractmethod
    def _reader(self) -> Reader: ...

    @property
    def _cell(self) -> Shape | None:
        """The shape of the blocks in which the array is cheapest to read, if there is one."""
        return None

    @property
    def _family(self) -> Hashable | None:
        """A key shared by arrays of 1 to `SMALL_BYTES` bytes that can be read in one batch."""
        return None

    def _read_together(self, family: Sequence[Self]) -> Sequence[Array | None]:
        """A new array for each of a batch, or None for one that must be read by itself."""
        return [None] * len(family)

    @property
    def _digest(self) -> Hashable | None:
        """A hash of the contents, or None. Equal hashes mean the same dtype, shape and bytes."""
        return None

    @property
    def _files(self) -> Hashable | None:
        """A key shared by arrays that are read from the same files. None if that is not known."""
        return None

    @property
    def _recorded_stats(self) -> Any:
        """The JSON statistics that were saved or cached for it, or None. They are untrusted."""
        return self._stats_slot and self._stats_slot[0].get(self._stats_slot[1])

    @property
    def _packing(self) -> Packing | None:
        """How the array is stored, if it is decoded from another type."""
        return None

    @property
    def _download(self) -> int:
        """About how many bytes are downloaded to read all of it."""
        return (self._packing or self).nbytes if self._remote else 0

    @property
    def _deferred(self) -> bool:
        """Whether the whole array must be computed even to learn its shape and dtype."""
        return False

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the values."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._spec.size

    @property
    def nbytes(self) -> int:
        """The bytes that the values would take in memory."""
        return self._spec.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _LOADING_METHODS or name in _SUMMING_METHODS:
            return functools.partial(_call_on_values, self, name)
        if name == "T":
            return np.asarray(self).T
        raise AttributeError(f"A lazy array has no {name!r}; load it with x[...] first.")

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A lazy array is not in memory, so it cannot be had without a copy.")
        read = self._reader()
        return np.array(read(whole(self.shape)), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if any(isinstance(x, LazyArray) for x in options.get("out", ())):
            raise TypeError("A lazy array cannot be changed in place; load it with x[...] first.")
        loaded = [np.asarray(x) if isinstance(x, LazyArray) else x for x in inputs]
        return call_summing_widely(getattr(ufunc, method), *loaded, **options)

    def __getitem__(self, index: object) -> Any:
        read = self._reader()
        spec = self._spec
        cell = self._cell or slab_shape(spec.shape, spec.dtype.itemsize)
        return read_index(read, spec, cell, index, TRANSFERS if self._remote else 1)

    def __repr__(self) -> str:
        if self._deferred:
            return "<lazy array, not computed yet>"
        return f"<lazy array {self._spec.label}>"


class DerivedArray(LazyArray, ABC):
    """An array that is made from others, which may be live, saved or derived.

    Properties such as `_remote` are inherited from the inputs here, and not in each subclass.

    Args:
        main: The index of the input whose place in the tree the result takes.
    """

    def __init__(self, inputs: Sequence[object], main: int = 0) -> None:
        self._inputs = inputs
        self._remote = any(map(is_remote, inputs))
        self._has_values = all(map(has_values, inputs))
        self._loose_keys = has_loose_keys(inputs[main])

    @property
    def _download(self) -> int:
        return sum(map(download_of, self._inputs))


def is_lazy(leaf: object) -> TypeGuard[LazyArray]:
    return LazyArray in type(leaf).__mro__


def is_deferred(leaf: object) -> TypeGuard[LazyArray]:
    return is_lazy(leaf) and bool(leaf._deferred)


def has_values(leaf: object) -> bool:
    return not is_lazy(leaf) or leaf._has_values


def is_remote(leaf: object) -> bool:
    return is_lazy(leaf) and leaf._remote


def download_of(leaf: object) -> int:
    return leaf._download if is_lazy(leaf) else 0


def has_loose_keys(leaf: object) -> bool:
    return is_lazy(leaf) and leaf._loose_keys


def packing_of(leaf: object) -> Packing | None:
    return leaf._packing if is_lazy(leaf) else None


def digest_of(leaf: Any) -> Hashable | None:
    return leaf._digest if is_lazy(leaf) else None


def _call_on_values(array: LazyArray, name: str, /, *arguments: object, **options: object) -> Any:
    def call(values: object) -> object:
        return getattr(values, name)(*arguments, **options)

    values = np.asarray(array)
    return call_summing_widely(call, values) if name in _SUMMING_METHODS else call(values)
