"""What kind of number a dtype holds, and its name in a file."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, TypeVar

import numpy as np

from .._runtime.json_type import Json
from .spec import DType, Spec

_T = TypeVar("_T")
_PLAIN = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_CODE = re.compile(r"[<>|][iufcSUVMm][0-9]{1,9}(\[(?!0)[0-9]{0,9}[A-Za-z]{1,2}\])?")


def is_ml(dtype: DType) -> bool:
    """Whether the dtype comes from ml_dtypes, as bfloat16 does."""
    return dtype.type.__module__ == "ml_dtypes"


def ml_dtype(name: str) -> DType | None:
    """The dtype of this name in ml_dtypes, or None. NumPy's own names skip the slow import."""
    if _PLAIN.fullmatch(name) or _CODE.fullmatch(name):
        return None
    import ml_dtypes

    cls = vars(ml_dtypes).get(name)
    return np.dtype(cls) if isinstance(cls, type) and issubclass(cls, np.generic) else None


@functools.lru_cache(maxsize=256)
def number_kind(dtype: DType) -> str | None:
    """The kind of number: "i" (integers and bool), "f", "c" (complex), or None for no number."""
    if is_ml(dtype):
        return "i" if "int" in dtype.name else "c" if "complex" in dtype.name else "f"
    return {"b": "i", "i": "i", "u": "i", "f": "f", "c": "c"}.get(dtype.kind)


@functools.lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """The dtype's name, which NumPy takes microseconds to work out each time."""
    return dtype.name


def is_numeric(spec: Spec) -> bool:
    """Whether the elements are numbers, unlike random keys and PyTorch's opaque dtypes."""
    opaque = spec.is_key or "torch_dtype" in spec.traits
    return not opaque and number_kind(spec.dtype) is not None


def is_float(spec: Spec) -> bool:
    return is_numeric(spec) and number_kind(spec.dtype) == "f"


@functools.lru_cache(maxsize=256)
def _simple_name(dtype: DType) -> str:
    if is_ml(dtype):
        return dtype.name if dtype.isnative else f">{dtype.name}"
    return dtype.name if dtype.isnative and _PLAIN.fullmatch(dtype.name) else dtype.str


def dtype_to_json(dtype: DType) -> Json:
    """The record for a dtype in a file. One that cannot be stored is a `TypeError`."""
    if dtype.hasobject or dtype.kind == "T" or dtype.metadata:
        raise TypeError(f"the dtype {dtype} holds or carries Python objects")
    if dtype.subdtype is not None:
        return {"base": dtype_to_json(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
    if dtype.names is None:
        name = _simple_name(dtype)
        if _named_dtype(name) != dtype:
            raise TypeError(f"the dtype {dtype} is neither NumPy's nor ml_dtypes'")
        return name
    assert dtype.fields is not None
    fields = [dtype.fields[name] for name in dtype.names]
    _require_compact(dtype)
    return {
        "names": list(dtype.names),
        "formats": [dtype_to_json(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [str(field[2]) if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


@functools.lru_cache(maxsize=256)
def _named_dtype(name: str) -> DType:
    if _PLAIN.fullmatch(name) or _CODE.fullmatch(name):
        return np.dtype(name)
    if (found := ml_dtype(name.removeprefix(">"))) is not None:
        return found.newbyteorder(">") if name.startswith(">") else found
    raise TypeError(f"unknown dtype {name!r}; a newer ml_dtypes may have it")


def dtype_from_json(record: Any) -> DType:
    """The dtype that an untrusted record describes. It never holds Python objects."""
    if isinstance(record, str):
        return _named_dtype(record)
    if "base" in record:
        return np.dtype((dtype_from_json(record["base"]), tuple(_list_of(record["shape"], int))))
    layout: Any = {
        "names": _list_of(record["names"], str),
        "formats": [dtype_from_json(field) for field in _list_of(record["formats"], str, dict)],
        "offsets": _list_of(record["offsets"], int),
        "titles": _list_of(record["titles"], str, type(None)),
        "itemsize": record["itemsize"],
    }
    return _require_compact(np.dtype(layout, align=bool(record["aligned"])))


def _list_of(values: list[_T], *types: type) -> list[_T]:
    if type(values) is not list or any(type(value) not in types for value in values):
        raise TypeError("a part of a dtype is malformed")
    return values


def _require_compact(dtype: DType) -> DType:
    """Return `dtype`, or raise if its fields describe far more values than its bytes hold.

    Fields that overlap or are empty can make a few bytes stand for any number of values.
    """

    def weight(part: DType) -> int:
        if part.subdtype is not None:
            return math.prod(max(n, 1) for n in part.shape) * weight(part.base)
        return sum(weight(part[name]) for name in part.names) if part.names else part.itemsize or 1

    if weight(dtype) > 16 * dtype.itemsize + 256:
        raise TypeError("the fields of a dtype are far larger than its items")
    return dtype
