"""Sums of narrow floats in NumPy, made as exact as those of PyTorch and JAX.

Those add bfloat16 and float16 in float32, and round once. NumPy rounds after each addition, so a
bfloat16 sum stops growing after about 256 terms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .dtypes import is_ml
from .spec import DType

_SUMMING = ("reduce", "accumulate", "reduceat")
_SUMMING_FUNCTIONS = {
    *("average", "mean", "std", "var", "nanmean", "nanstd", "nanvar", "trace", "einsum"),
    *("convolve", "correlate", "trapezoid", "norm", "vector_norm", "matrix_norm"),
}


def is_narrow(dtype: DType) -> bool:
    return dtype == np.float16 or (is_ml(dtype) and "float" in dtype.name)


def _map_nested(change: Callable[[object], object], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_nested(change, x) for x in value)
    if type(value) is dict:
        return {key: _map_nested(change, x) for key, x in value.items()}
    return change(value)


def _as_narrow(value: object) -> object:
    """View an array of narrow floats as a `NarrowArray`. Any other value is returned as it is."""
    if type(value) is np.ndarray and is_narrow(value.dtype):
        return value.view(NarrowArray)
    return value


def _as_plain(value: object) -> object:
    return value.view(np.ndarray) if type(value) is NarrowArray else value


def _call_in_float32(
    call: Callable[..., object],
    dtype: DType,
    inputs: Sequence[object],
    options: Mapping[str, object],
) -> object:
    """Make a call with its narrow inputs widened to float32.

    The result is rounded to `dtype`, unless the call itself chooses a dtype or an output.
    """

    def widened(value: object) -> object:
        narrow = type(value) is NarrowArray and is_narrow(value.dtype)
        return np.asarray(value, np.float32) if narrow else _as_plain(value)

    def rounded(value: Any) -> object:
        is_float32 = getattr(value, "dtype", None) == np.float32
        return _as_narrow(value.astype(dtype)) if is_float32 else value

    result = call(*_map_nested(widened, inputs), **_map_nested(_as_plain, options))
    chosen = options.get("dtype") is not None or options.get("out") is not None
    wider = any(getattr(x, "dtype", None) == np.float32 for x in (*inputs, *options.values()))
    chosen |= any(isinstance(x, type | np.dtype) for x in inputs)
    return result if chosen or wider else _map_nested(rounded, result)


class NarrowArray(np.ndarray[Any, Any]):
    """An array of narrow floats whose sums are accumulated in float32."""

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        call = getattr(ufunc, method)
        if method in _SUMMING and options.get("dtype") is None and is_narrow(self.dtype):
            return _call_in_float32(call, self.dtype, inputs, options)
        return _map_nested(
            _as_narrow, call(*_map_nested(_as_plain, inputs), **_map_nested(_as_plain, options))
        )

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        inputs: Any,
        options: Mapping[str, object],
    ) -> object:
        if function.__name__ in _SUMMING_FUNCTIONS and is_narrow(self.dtype):
            return _call_in_float32(function, self.dtype, inputs, options)
        return _map_nested(_as_narrow, super().__array_function__(function, types, inputs, options))

    # These methods round each step, or overflow on the way.
    def mean(self, *arguments: object, **options: object) -> Any:
        return _call_in_float32(np.mean, self.dtype, (self, *arguments), options)

    def std(self, *arguments: object, **options: object) -> Any:
        return _call_in_float32(np.std, self.dtype, (self, *arguments), options)

    def var(self, *arguments: object, **options: object) -> Any:
        return _call_in_float32(np.var, self.dtype, (self, *arguments), options)

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return _as_narrow(self.view(np.ndarray).astype(*arguments, **options))

    def view(self, *arguments: Any, **options: Any) -> Any:
        found = super().view(*arguments, **options)
        return found if is_narrow(found.dtype) else np.ndarray.view(found, np.ndarray)


def call_summing_widely(function: Callable[..., object], *inputs: object, **options: object) -> Any:
    """Call `function`, with NumPy's arrays of narrow floats adding in float32."""
    marked = [_as_narrow(x) for x in inputs]
    originals = {id(x): original for x, original in zip(marked, inputs, strict=True)}
    result = function(*marked, **options)
    if all(x is original for x, original in zip(marked, inputs, strict=True)):
        return result
    return _map_nested(lambda x: originals[id(x)] if id(x) in originals else _as_plain(x), result)
