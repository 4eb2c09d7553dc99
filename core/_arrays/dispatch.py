"""One interface to the arrays of NumPy, JAX and PyTorch, and to lazy ones."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from . import jax_adapter, torch_adapter
from .adapter import ArrayAdapter
from .grid import SMALL_BYTES, Shape, cells, part_in, slab_shape, whole
from .lazy import LazyArray, Reader, is_lazy
from .memory import as_bytes, contiguous, same_bytes
from .narrow_sums import NarrowArray
from .spec import Array, Spec
from .tiles import TiledReader

LIBRARIES = ("numpy", "jax", "torch")
ADAPTERS: dict[str, ArrayAdapter[Any]] = {"jax": jax_adapter, "torch": torch_adapter}
"""The adapter of each library other than NumPy, by the name that `Spec.library` has for it."""
_BY_CLASS: dict[type, str | None] = dict.fromkeys([bool, int, float, str, np.str_, np.bytes_])
"""The classes whose library is known at once. Those of lazy arrays are added as they are met."""


def library_of(leaf: Any) -> str | None:
    """The library of an array: one of `LIBRARIES`, or "lazy". None for any other leaf.

    Arrays that are more than their elements (masked, sparse, quantized, of objects) count as
    no array: treating them as one would lose the rest.
    """
    cls = type(leaf)
    if cls is np.ndarray or cls is np.memmap or cls is NarrowArray:
        return None if leaf.dtype.hasobject else "numpy"
    if cls in _BY_CLASS:
        return _BY_CLASS[cls]
    if LazyArray in cls.__mro__:
        return _BY_CLASS.setdefault(cls, "lazy")
    if isinstance(leaf, np.generic):
        return "numpy"
    return "torch" if torch_adapter.owns(leaf) else "jax" if jax_adapter.owns(leaf) else None


def adapter_of(leaf: object) -> ArrayAdapter[Any] | None:
    """The adapter that owns `leaf`. None for NumPy's arrays, lazy arrays and other leaves."""
    return ADAPTERS.get(library_of(leaf) or "")


def is_array(leaf: object) -> bool:
    """Whether `leaf` has a spec. NumPy scalars, lazy arrays and abstract arrays do."""
    return library_of(leaf) is not None


def is_abstract(leaf: object) -> bool:
    """Whether `leaf` is a shape and a dtype with no values."""
    return (library := library_of(leaf)) in ADAPTERS and ADAPTERS[library].is_abstract(leaf)


def is_partly_elsewhere(leaf: object) -> bool:
    """Whether `leaf` is an array that is sharded across several processes."""
    if (library := library_of(leaf)) not in ADAPTERS:
        return False
    return any(box != whole(spec_of(leaf).shape) for box, _ in ADAPTERS[library].owners(leaf) or ())


def spec_of(leaf: Any) -> Spec:
    """The description of an array: its shape, dtype, library and traits."""
    library = library_of(leaf)
    if library == "numpy":
        return Spec(leaf.shape, leaf.dtype)
    spec: Spec = leaf._spec if library == "lazy" else ADAPTERS[str(library)].spec(leaf)
    return spec


def reader(leaf: Any) -> Reader:
    """A function from a box to its values. Nothing is copied that is already in host memory."""
    library = library_of(leaf)
    if library == "numpy":
        array = np.asarray(leaf)
        return lambda box: part_in(array, box)
    if is_abstract(leaf):
        raise ValueError("it is abstract: a shape and a dtype with no values")
    read: Reader = leaf._reader() if library == "lazy" else ADAPTERS[str(library)].reader(leaf)
    return read


def to_numpy(leaf: object) -> Array:
    """All of a leaf's values. The result may share its memory: do not write to it."""
    read = reader(leaf)
    return read(whole(spec_of(leaf).shape))


def small_values(leaves: Sequence[Any]) -> list[tuple[Spec, Array] | None]:
    """For each leaf, its spec and values if it is small and quick to read, or else None."""
    found: list[tuple[Spec, Array] | None] = [None] * len(leaves)
    families: dict[Hashable, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray:
            if 0 < leaf.nbytes <= SMALL_BYTES:
                found[i] = Spec(leaf.shape, leaf.dtype), leaf
        elif is_lazy(leaf):
            if (family := leaf._family) is not None:
                families.setdefault(family, []).append(i)
        elif 0 < (spec := spec_of(leaf)).nbytes <= SMALL_BYTES:
            with suppress(ValueError):  # the usual read will raise again, with the path
                found[i] = spec, reader(leaf)(whole(spec.shape))
    for places in families.values():
        members = [leaves[i] for i in places]
        for i, values in zip(places, members[0]._read_together(members), strict=True):
            found[i] = None if values is None else (leaves[i]._spec, values)
    return found


def cell_of(leaf: object) -> Shape:
    """The shape of the blocks in which to stream a leaf."""
    spec = spec_of(leaf)
    stored = leaf._cell if isinstance(leaf, LazyArray) else None
    return stored or slab_shape(spec.shape, spec.dtype.itemsize)


def stored_cell(leaves: Sequence[object]) -> Shape | None:
    """The cell of the first lazy array among these. None if all are in memory."""
    return next((cell_of(leaf) for leaf in leaves if is_lazy(leaf)), None)


def blocks_of(leaf: object) -> Iterator[Array]:
    """A leaf's values in C order, a few MiB at a time."""
    read = reader(leaf)  # first, or a mapped function would run once more for its shape
    spec = spec_of(leaf)
    cell = slab_shape(spec.shape, spec.dtype.itemsize)
    if cell != spec.shape and isinstance(leaf, LazyArray) and (stored := leaf._cell):
        read = TiledReader(read, spec.shape, spec.dtype, stored)
    for _, box in cells(spec.shape, cell):
        yield contiguous(read(box))


def same_values(a: object, b: object) -> bool:
    """Whether two arrays have the same shape, dtype and bits. Reading stops at a difference."""
    if (spec := spec_of(a))[:2] != spec_of(b)[:2]:
        return False
    readers = reader(a), reader(b)
    return all(
        same_bytes(*(as_bytes(contiguous(read(box))) for read in readers))
        for _, box in cells(spec.shape, cell_of(a))
    )


def from_numpy(array: Array, spec: Spec, like: object = None) -> Any:
    """`array` as an array of `spec.library`, placed as `like` is, or else as the traits say."""
    if spec.library == "numpy":
        return array
    return ADAPTERS[spec.library].from_numpy(array, spec.traits, like)


def is_installed(library: str) -> bool:
    if library in sys.modules:
        return sys.modules[library] is not None
    try:
        return importlib.util.find_spec(library) is not None
    except ImportError:
        return False


def tie_key(leaf: Any) -> Hashable | None:
    """A key that is equal for two leaves that are the same array. None if a leaf never ties."""
    if is_lazy(leaf):
        return id(leaf) if leaf._deferred or ((shape := leaf._spec.shape) and all(shape)) else None
    if (library := library_of(leaf)) is None or not (shape := leaf.shape) or 0 in shape:
        return None
    return ADAPTERS[library].tie_key(leaf) if library in ADAPTERS else id(leaf)


def are_surely_untied(leaves: Collection[object]) -> bool:
    """A quick test that no two leaves are the same array. False may be wrong."""
    by_identity = all(x is np.ndarray or LazyArray in x.__mro__ for x in {*map(type, leaves)})
    return by_identity and len({*map(id, leaves)}) == len(leaves)
