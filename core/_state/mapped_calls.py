"""Calling a mapped function on the values of one leaf: as they are, as copies, or in one dtype."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._arrays.convert import require_in_range
from .._arrays.dispatch import is_abstract, is_array, library_of, same_values, spec_of
from .._arrays.dtypes import is_float, ml_dtype, number_kind
from .._arrays.narrow_sums import call_summing_widely
from .._arrays.spec import DType
from .._runtime.text import quoted_path


def call_on(path: str, fn: Callable[..., object], values: Sequence[object]) -> object:
    """Call a mapped function on the values at `path`."""
    try:
        return call_summing_widely(fn, *values)
    except Exception as error:
        error.add_note(f"while mapping the leaf at {quoted_path(path)}")
        raise


def own_copy(leaf: Any) -> object:
    """A writable copy of a mutable array. Any other leaf is returned as it is."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.clone() if library_of(leaf) == "torch" else leaf


def call_on_copies(fn: Callable[..., object], *values: object) -> object:
    """Call `fn` on copies, so that `x *= 2` or `x[0] = 0` leaves the source as it was."""
    copies = list(map(own_copy, values))
    result = fn(*copies)
    # If the function left the array unchanged, return the original: it saves memory and stays tied.
    is_the_copy = result is copies[0] is not values[0] and not is_abstract(result)
    return values[0] if is_the_copy and same_values(result, values[0]) else result


def compute_dtype(asked: Any) -> DType:
    """The dtype that a name, or a float type of NumPy, JAX or PyTorch, stands for."""
    with suppress(TypeError):
        if isinstance(asked, str) or type(asked).__module__ == "torch":
            name = str(asked).removeprefix("torch.")
            asked = ml_dtype(name) or name
        dtype: DType = np.dtype(asked)
        if number_kind(dtype) == "f":
            return dtype
    raise ValueError(f'compute= takes a dtype of floats, such as "float32"; got {asked!r}.')


def _holds_floats(leaf: object) -> bool:
    return is_array(leaf) and is_float(spec_of(leaf))


def call_in(dtype: DType, path: str, fn: Callable[..., object], *values: object) -> object:
    """Call `fn` with its float arguments cast to `dtype`.

    If the first argument and the result are both of floats, the result is cast back to that
    argument's dtype.
    """
    at = quoted_path(path)
    result = fn(*(_cast(x, dtype, f"The array at {at}") if _holds_floats(x) else x for x in values))
    if _holds_floats(values[0]) and _holds_floats(result):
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
