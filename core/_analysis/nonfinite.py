"""Which NaN and Inf are signs of trouble, and in which leaves they would go unseen.

`check` and a store's history share these rules. They also cover the leaves that have no
statistics, such as sparse tensors and opaque objects.
"""

from __future__ import annotations

import cmath
import gc
import logging
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.dtypes import is_numeric, number_kind
from .._arrays.lazy import has_values
from .._arrays.spec import Array, DType
from .._arrays.torch_adapter import is_tensor
from .._state.flat import Flat
from .._state.nameless import has_lost_type
from .._state.selector import Selector
from . import name_heuristics as roles
from .measures import has_numbers
from .quantized_codes import inner_tensors
from .stats import LeafStats, Stats, leaf_stats, stats

_PLAIN = (bool, int, float, complex, str, bytes)
_GLOBAL = (type, ModuleType, FunctionType, logging.Logger)
"""Types that the search does not follow, since they lead to the whole program."""
_MOST_OBJECTS = 100_000
_PLACEHOLDER = np.dtype("V1")


def troubling(path: str, nan: int, inf: int, *, scalar: bool) -> tuple[int, int]:
    """An array's counts of NaN and Inf, without the Inf that is expected.

    A mask holds Inf on purpose, and a best score so far starts out as Inf.
    """
    expected = inf and (roles.is_buffer(path) or (scalar and roles.is_best_score(path)))
    return nan, 0 if expected else inf


def troubling_in(path: str, leaf: LeafStats) -> tuple[int, int]:
    return troubling(path, leaf.nan, leaf.inf, scalar=not leaf.shape)


def troubling_outside_stats(path: str, leaf: object) -> tuple[int, int]:
    """Like `troubling_in`, for a Python number or a special array, which have no statistics.

    A Python float that is Inf does not count, since a best loss so far often starts there.
    """
    if type(leaf) is float or type(leaf) is complex:
        return int(cmath.isnan(leaf)), 0
    found = [x for x in map(leaf_stats, inner_arrays(leaf) or ()) if x]
    return troubling(path, sum(x.nan for x in found), sum(x.inf for x in found), scalar=False)


def is_troubling_value(path: str, leaf: object) -> bool:
    """Whether a leaf with no recorded statistics, such as a scalar, has unexpected NaN or Inf."""
    if not isinstance(leaf, np.generic) or leaf.dtype.names:
        return any(troubling_outside_stats(path, leaf))
    if leaf.dtype.kind not in "fcV":
        return False
    found = None if leaf.dtype.kind != "V" and np.isfinite(leaf) else leaf_stats(leaf)
    return found is not None and any(troubling_in(path, found))


def troubling_paths(flat: Flat, selector: Selector, arrays: Stats | None = None) -> list[str]:
    """The selected paths with unexpected NaN or Inf. `arrays` are their statistics, if known."""
    arrays = stats(flat, selector.takes) if arrays is None else arrays
    return [
        path
        for path, leaf in flat.by_path.items()
        if (
            any(troubling_in(path, arrays[path]))
            if path in arrays
            else selector.takes(path, leaf) and is_troubling_value(path, leaf)
        )
    ]


def inner_arrays(leaf: Any) -> Iterator[object] | None:
    """The plain arrays that hold the numbers of a special array. None for any other leaf.

    A structured array is read block by block, as the iterator advances.
    """
    if type(leaf) in _PLAIN or has_numbers(leaf) or arrays.is_abstract(leaf):
        return None
    if arrays.is_array(leaf):
        fields = has_values(leaf) and _has_floats(arrays.spec_of(leaf).dtype)
        return (x for block in arrays.blocks_of(leaf) for x in _floats(block)) if fields else None
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        shown = leaf.filled(0) if isinstance(leaf, np.ma.MaskedArray) else leaf
        return _floats(np.asarray(shown))
    parts = _tensors_in(leaf)
    return iter(parts) if parts is not None and all(map(has_numbers, parts)) else None


def _tensors_in(leaf: Any) -> list[object] | None:
    if found := inner_tensors(leaf):
        return [y for x in found[0].values() for y in _tensors_in(x) or [x]]
    return _special_parts(leaf) if is_tensor(leaf) and not arrays.is_array(leaf) else None


def _special_parts(leaf: Any) -> list[object] | None:
    """The dense tensors that hold the values of a nested, quantized or sparse tensor."""
    if leaf.is_meta:
        return None
    if leaf.is_nested:
        return list(leaf.detach().unbind())
    if leaf.is_quantized:
        return [leaf.dequantize()]
    if leaf.is_sparse:
        return [leaf.detach().coalesce().values()]
    return [leaf.detach().values()] if "sparse" in str(leaf.layout) else None


def _has_floats(dtype: DType) -> bool:
    if dtype.names:
        return any(_has_floats(dtype[name].base) for name in dtype.names)
    return number_kind(dtype) in ("f", "c")


def _floats(values: Array) -> Iterator[object]:
    for name in values.dtype.names or ():
        yield from _floats(values[name])
    if not values.dtype.names and _has_floats(values.dtype):
        yield values


def why_unchecked(leaf: Any) -> str | None:
    """Why NaN or Inf in a leaf would go unseen. None if it would be seen, or cannot be there."""
    if type(leaf) in _PLAIN or has_numbers(leaf) or inner_arrays(leaf) is not None:
        return None
    if arrays.is_abstract(leaf):
        return "it is abstract, and has no values" if is_numeric(arrays.spec_of(leaf)) else None
    if has_lost_type(leaf):
        return "it was saved as plain bytes, with no dtype"
    if arrays.is_array(leaf):
        spec = arrays.spec_of(leaf)
        hides = spec.dtype == _PLACEHOLDER or spec.traits.get("torch_dtype") == "complex32"
        return "it cannot be read as numbers" if hides else None
    if _may_hold_floats(leaf):
        return f"it is a {type(leaf).__name__}, whose arrays are no leaves of the tree"
    return None


def _may_hold_floats(leaf: object) -> bool:
    """Whether an object is or refers to an array of floats, of any library."""
    waiting, seen = [leaf], set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        found: Any = waiting.pop()
        if type(found) in _PLAIN or issubclass(type(found), _GLOBAL) or id(found) in seen:
            continue
        seen.add(id(found))
        if arrays.is_array(found):
            if _has_floats(arrays.spec_of(found).dtype) and not isinstance(found, np.generic):
                return True
        elif isinstance(found, np.ndarray) and found.dtype == object:
            if not all(type(x) in (str, bytes) for x in found.flat):
                return True
        elif any(hasattr(type(found), name) for name in ("__array__", "__dlpack__")):
            return True
        else:
            waiting += gc.get_referents(found)
    return bool(waiting)
