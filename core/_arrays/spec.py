"""What is known of an array without its values, and the names of dtypes."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .grid import Shape

Array = npt.NDArray[Any]
DType = np.dtype[Any]

_TILE_BYTES = 128 << 10
NO_TRAITS: Mapping[str, Any] = {}
_PLAIN = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_CODE = re.compile(r"[<>|][iufcSUVMm][0-9]{1,9}(\[(?!0)[0-9]{0,9}[A-Za-z]{1,2}\])?")


def is_ml(dtype: DType) -> bool:
    """Whether it is one of ml_dtypes', such as bfloat16."""
    return dtype.type.__module__ == "ml_dtypes"


def ml_dtype(name: str) -> DType | None:
    """The type of ml_dtypes that has this name. Its slow import is spared for NumPy's names."""
    if _PLAIN.fullmatch(name) or _CODE.fullmatch(name):
        return None
    import ml_dtypes

    cls = vars(ml_dtypes).get(name)
    return np.dtype(cls) if isinstance(cls, type) and issubclass(cls, np.generic) else None


class Spec(NamedTuple):
    """An array's description. `shape` and `dtype` are those of its bytes as NumPy holds them.

    `traits` is what its library needs besides, as JSON: see "Traits" in docs/format.md.
    """

    shape: Shape
    dtype: DType
    library: str = "numpy"
    traits: Mapping[str, Any] = NO_TRAITS

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_key(self) -> bool:
        """Whether the values are the data of typed JAX random keys."""
        return "key_impl" in self.traits

    @property
    def shown_shape(self) -> Shape:
        """The shape that the array's own library reports."""
        return self.shape[: self.traits["key_rank"]] if self.is_key else self.shape

    @property
    def shown_dtype(self) -> str:
        """The dtype as people know it. Two specs agree on it only if their dtypes are the same."""
        if self.is_key:
            return f"key<{self.traits['key_impl']}>"
        return str(self.traits.get("torch_dtype") or _dtype_text(self.dtype))


_dtype_text = functools.lru_cache(maxsize=256)(str)


@functools.lru_cache(maxsize=256)
def _simple_name(dtype: DType) -> str:
    if is_ml(dtype):
        return dtype.name if dtype.isnative else f">{dtype.name}"
    return dtype.name if dtype.isnative and _PLAIN.fullmatch(dtype.name) else dtype.str


def dtype_to_json(dtype: DType) -> Any:
    if dtype.hasobject or dtype.kind == "T" or dtype.metadata:
        raise TypeError(f"the dtype {dtype} holds or carries Python objects")
    if dtype.subdtype is not None:
        return {"base": dtype_to_json(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
    if dtype.names is None:
        name = _simple_name(dtype)
        if _named_dtype(name) != dtype:
            raise TypeError(f"the dtype {dtype} is neither NumPy's nor ml_dtypes'")
        return name
    fields: list[Any] = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
    _compact(dtype)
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
    """The dtype for untrusted JSON. It never holds objects."""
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
    return _compact(np.dtype(layout, align=bool(record["aligned"])))


def _list_of(values: Any, *types: type) -> list[Any]:
    if type(values) is not list or any(type(value) not in types for value in values):
        raise TypeError("a part of a dtype is malformed")
    return values


def _compact(dtype: DType) -> DType:
    """Fields that overlap or are empty can make a few bytes stand for any number of values."""

    def weight(part: DType) -> int:
        if part.subdtype is not None:
            return math.prod(max(n, 1) for n in part.shape) * weight(part.base)
        return sum(weight(part[name]) for name in part.names) if part.names else part.itemsize or 1

    if weight(dtype) > 16 * dtype.itemsize + 256:
        raise TypeError("the fields of a dtype are far larger than its items")
    return dtype


def allocate(shape: Shape, dtype: DType, *, aligned: bool = False) -> Array:
    """A new array. `aligned` puts it on 64 bytes, from where JAX adopts memory without a copy."""
    if not aligned:
        return np.ndarray(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def contiguous(array: Array) -> Array:
    """`array` in C order, itself if it is already. Padding between fields is kept too."""
    if array.flags.c_contiguous:
        return array
    source = as_opaque(array)
    steps = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    if array.nbytes <= _TILE_BYTES or array.shape[-1] < 16 or steps[-1] == min(steps):
        return source.copy().view(array.dtype)
    # Copied at once, a transposed array misses the cache at each element. A tile fits in it.
    out = np.empty(array.shape, source.dtype)
    width = max(1, _TILE_BYTES * array.shape[-1] // array.nbytes)
    for start in range(0, array.shape[-1], width):
        out[..., start : start + width] = source[..., start : start + width].copy("K")
    return out.view(array.dtype)


def as_opaque(array: Array) -> Array:
    """A view whose elements are copied bit for bit."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


def as_bytes(array: Array) -> npt.NDArray[np.uint8]:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def same_bytes(a: npt.NDArray[np.uint8], b: npt.NDArray[np.uint8]) -> bool:
    words = len(a) // 8 * 8  # compared eight at a time, which is several times quicker
    return (
        len(a) == len(b)
        and np.array_equal(a[:words].view(np.uint64), b[:words].view(np.uint64))
        and np.array_equal(a[words:], b[words:])
    )
