"""The plain values that a pickle makes by calls, made here from checked arguments.

NumPy's own unpickling trusts its input with pointers, and `bytearray(10**10)` is a valid call.
So each function takes only the form that the type itself writes, and raises for any other.
"""

from __future__ import annotations

import collections
import datetime as dt
import math
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ....core._arrays.spec import Array, DType
from .torch_walk import RecipeMismatch

_NONE = type(None)


def _require(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise RecipeMismatch
    return value


def _taking(make: Callable[..., object], *types: type) -> Callable[..., object]:
    return lambda *args: make(*(_require(x, *types) for x in args))


def _encoded(text: object, codec: object) -> bytes:
    if _require(codec, str) not in ("latin1", "latin-1"):
        raise RecipeMismatch
    return str.encode(_require(text, str), "latin-1")


def _bytearray(data: object = b"", *codec: object) -> bytearray:
    return bytearray(_encoded(data, *codec) if codec else _require(data, bytes))


def _data(data: object) -> bytes:
    """Python 2's bytes were taken for text."""
    if type(data) is str:
        return data.encode(errors="surrogateescape")
    return bytes(_require(data, bytes, bytearray))


def _moment(cls: Any) -> Callable[..., object]:
    def make(data: object, *zone: object) -> object:
        # These classes take their packed fields on trust, and `replace` checks them.
        return cls(_data(data), *(_require(x, dt.timezone) for x in zone)).replace()

    return make


def _dtype(code: object, *flags: object, state: object) -> DType:
    if not re.fullmatch(r"[biufcUS]\d{1,6}", _require(code, str)):
        raise RecipeMismatch
    dtype: DType = np.dtype(str(code)).newbyteorder(_require(_require(state, tuple)[1], str))
    return dtype


def _from_buffer(data: object, dtype: object, shape: Any, order: Any) -> Array:
    if not isinstance(dtype, np.dtype) or dtype.hasobject or len(_require(shape, tuple)) > 64:
        raise RecipeMismatch
    if not all(0 <= _require(n, int) <= sys.maxsize for n in shape):
        raise RecipeMismatch
    held = _data(data)
    if math.prod(shape) * dtype.itemsize != len(held) or _require(order, str) not in ("C", "F"):
        raise RecipeMismatch
    if dtype.kind == "U":  # NumPy would make text of any numbers at all
        held.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le", "surrogatepass")
    if not dtype.itemsize and shape:
        raise RecipeMismatch
    array: Array = np.ndarray(shape, dtype, held, order=order)
    return array.copy() if dtype.itemsize else array


def _array(*empty: object, state: object) -> Array:
    _, shape, dtype, fortran, data = _require(state, tuple)
    return _from_buffer(data, dtype, shape, "F" if fortran is True else "C")


def _size(lengths: object) -> object:
    return sys.modules["torch"].Size([_require(n, int) for n in _require(lengths, tuple, list)])


def _layout(name: object) -> object:
    torch = sys.modules["torch"]
    return {str(x): x for x in vars(torch).values() if type(x) is torch.layout}[_require(name, str)]


_PATHS = {
    "PosixPath": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
LAYOUT = "torch.serialization._get_layout"
_CORES = ("numpy.core", "numpy._core")

CALLS: dict[str, Callable[..., object]] = {
    "_codecs.encode": _encoded,
    "builtins.bytes": lambda: b"",  # other bytes are written as text to encode
    "builtins.bytearray": _bytearray,
    "builtins.complex": _taking(complex, float, int),
    "builtins.range": _taking(range, int),
    "builtins.slice": _taking(slice, int, _NONE),
    **{f"datetime.{cls.__name__}": _moment(cls) for cls in (dt.date, dt.time, dt.datetime)},
    "datetime.timedelta": _taking(dt.timedelta, int),
    "datetime.timezone": _taking(dt.timezone, dt.timedelta, str),
    **{
        f"{module}.{name}": _taking(cls, str)
        for name, cls in _PATHS.items()
        for module in ("pathlib", "pathlib._local")
    },
    "numpy.dtype": _dtype,
    **{f"{core}.multiarray._reconstruct": _array for core in _CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
    **{
        f"{core}.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()]
        for core in _CORES
    },
    "torch.Size": _size,
    "torch.device": _taking(lambda *args: sys.modules["torch"].device(*args), str, int),
    LAYOUT: _layout,
}
"""By the name that a pickle calls. Those of objects that have a state take it as a keyword."""

CONSTANTS: dict[str, object] = {
    "builtins.Ellipsis": ...,
    **{
        f"{cls.__module__}.{cls.__name__}": cls
        for cls in (
            *(bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, set, frozenset),
            *(collections.Counter, collections.OrderedDict, collections.deque, np.ndarray),
        )
    },
}
"""The names that stand for the real thing when they are values. None of them is ever called."""


def plain_value(name: str, args: list[object], state: object) -> object:
    try:
        return CALLS[name](*args) if state is None else CALLS[name](*args, state=state)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        raise RecipeMismatch from None
