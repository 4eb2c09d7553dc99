"""Calling a mapped function on floats of one dtype, whatever their leaves have."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .._arrays.convert import require_in_range
from .._arrays.dispatch import is_array, library_of, spec_of
from .._arrays.dtypes import is_numeric, ml_dtype, number_kind
from .._arrays.spec import DType
from .._runtime.text import quoted_path


def float_dtype(asked: Any) -> DType:
    """The dtype that a name, or a float type of NumPy, JAX or PyTorch, stands for."""
    with suppress(TypeError):
        if isinstance(asked, str) or type(asked).__module__ == "torch":
            name = str(asked).removeprefix("torch.")
            asked = ml_dtype(name) or name
        dtype: DType = np.dtype(asked)
        if number_kind(dtype) == "f":
            return dtype
    raise ValueError(f'compute= takes a dtype of floats, such as "float32"; got {asked!r}.')


def _is_float(leaf: object) -> bool:
    return is_array(leaf) and is_numeric(spec := spec_of(leaf)) and number_kind(spec.dtype) == "f"


def call_in(dtype: DType, path: str, fn: Callable[..., object], *values: object) -> object:
    """A float result gets the dtype of the first value, if that is of floats too."""
    at = quoted_path(path)
    result = fn(*(_cast(x, dtype, f"The array at {at}") if _is_float(x) else x for x in values))
    if _is_float(values[0]) and _is_float(result):
        return _cast(result, spec_of(values[0]).dtype, f"The result for {at}")
    return result


def _cast(array: Any, dtype: DType, what: str) -> object:
    if (own := spec_of(array).dtype) == dtype:
        return array
    if dtype.itemsize < 4 or dtype.itemsize < own.itemsize:
        require_in_range(array, dtype, what)
    if library_of(array) == "torch":
        return array.to(getattr(sys.modules["torch"], dtype.name))
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if cast.dtype != dtype:
        raise TypeError(f"JAX has no {dtype} unless jax_enable_x64 is set.")
    return cast
