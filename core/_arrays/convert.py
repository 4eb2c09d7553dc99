"""Converting values to another dtype. They may be rounded, and must be within its range."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from .dispatch import is_abstract, library_of
from .dtypes import is_ml, number_kind
from .spec import Array, DType


class OutOfRangeError(ValueError):
    """A dtype has no number near a value, so converting would give Inf, NaN or another number."""


def converted(values: Array, dtype: DType, what: str) -> Array:
    """`values` in `dtype`. It may be the same array.

    Args:
        what: What an error calls the array, such as "The mean at 'w'".

    Raises:
        OutOfRangeError: If a value would change by more than rounding.
    """
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        direct = np.can_cast(values.dtype, dtype, "unsafe")
        try:
            result = (values if direct else values.astype(np.float64)).astype(dtype)
        except OverflowError:  # newer releases of NumPy check times themselves
            raise OutOfRangeError(f"{what} holds a time which does not fit in {dtype}.") from None
        lost = _lost(values, result)
    if lost is not None and lost.any():
        raise OutOfRangeError(f"{what} holds {values[lost][0]}, which does not fit in {dtype}.")
    return result


def _lost(values: Array, result: Array) -> Array | None:
    """A mask of the values that changed by more than rounding. None if there can be none."""
    lost: Array
    kind = number_kind(result.dtype)
    if result.dtype.kind in "mM":
        lost = (result.astype(values.dtype) != values) & ~np.isnat(values)
    elif kind is None or result.dtype == bool:
        return None
    elif kind == "i":
        lost = ~(np.abs(values.astype(np.float64) - result.astype(np.float64)) < 1)
    elif limit := _saturation_limit(result.dtype):
        lost = ~(np.abs(values.astype(np.float64)) < limit)
    elif (finite := np.isfinite(result)).all():
        return None
    else:  # some float8 types have no Inf, and give NaN for it
        lost = (~finite & np.isfinite(values)) | (np.isnan(result) & ~np.isnan(values))
    return lost


@functools.cache
def _saturation_limit(dtype: DType) -> float | None:
    """The least magnitude that overflows a float type with no NaN or Inf, such as float4."""
    if not is_ml(dtype) or np.isnan(np.array(np.nan).astype(dtype)):
        return None
    info = sys.modules["ml_dtypes"].finfo(dtype)
    return float((float(info.max) + 2.0**info.maxexp) / 2)


def require_in_range(array: Any, dtype: DType, what: str) -> None:
    """Raise what `converted` would, for real numbers of any library. They stay on their device."""
    if library_of(array) == "numpy":
        converted(np.asarray(array), dtype, what)
    elif not is_abstract(array) and 0 not in array.shape:
        converted(np.array(_extremes(array)), dtype, what)


def _extremes(array: Any) -> list[float]:
    """The array's least and greatest finite values, and each of NaN, Inf and -Inf that occurs."""
    if library_of(array) == "torch":
        array = array.detach()
        array = array.to_local() if hasattr(array, "to_local") else array
        array = array.float() if array.dtype.itemsize == 1 else array  # float8 has no min()
    ends = [float(array.min()), float(array.max())] if 0 not in array.shape else []
    if np.isfinite(ends).all():
        return ends
    kinds = {np.nan: array != array, np.inf: array == np.inf, -np.inf: array == -np.inf}
    finite = array[abs(array) < np.inf]
    return [value for value, where in kinds.items() if where.any()] + _extremes(finite)
