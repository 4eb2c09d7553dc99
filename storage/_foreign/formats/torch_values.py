"""The objects in a pickle that are rebuilt for real, when the file is opened.

Plain values are made from checked arguments: NumPy's own unpickling trusts its input with pointers,
and `bytearray(10**10)` is a valid call. So each function takes only the form that the type itself
writes, and raises for any other.

Sparse, quantized, nested and meta tensors are made by PyTorch. What the user has allowed with
`torch.serialization.add_safe_globals` is made by its own class.
"""

from __future__ import annotations

import collections
import datetime as dt
import math
import pathlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ....core._arrays.spec import Array, DType
from ....core._libraries.torch_private import rebuilder
from ....core._runtime.text import printable
from ....core._warnings import warn
from .torch_pickle import Budget, Global, Instance, as_items
from .torch_stand_ins import attributes, object_record, stand_in, with_names
from .torch_tensors import (
    FROM_TYPE,
    PARAMETER,
    REBUILD,
    TorchTensors,
    counts_of,
    quietly,
    strided_view,
)
from .torch_walk import Mode, Recipe, RecipeMismatch, same_as

_NONE = type(None)

_WRAPPER = f"{REBUILD}wrapper_subclass"


def _require(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise RecipeMismatch
    return value


def _checking(make: Callable[..., object], *types: type) -> Callable[..., object]:
    return lambda *args: make(*(_require(x, *types) for x in args))


def _encoded(text: object, codec: object) -> bytes:
    if _require(codec, str) not in ("latin1", "latin-1"):
        raise RecipeMismatch
    return str.encode(_require(text, str), "latin-1")


def _bytearray(data: object = b"", *codec: object) -> bytearray:
    return bytearray(_encoded(data, *codec) if codec else _require(data, bytes))


def _as_bytes(data: object) -> bytes:
    """Bytes from a pickle. Python 2's were decoded as text, and are encoded again."""
    if type(data) is str:
        return data.encode(errors="surrogateescape")
    return bytes(_require(data, bytes, bytearray))


def _datetime_maker(cls: Any) -> Callable[..., object]:
    def make(data: object, *zone: object) -> object:
        # The constructor does not validate packed fields, but `replace` does.
        return cls(_as_bytes(data), *(_require(x, dt.timezone) for x in zone)).replace()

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
    held = _as_bytes(data)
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
    "builtins.complex": _checking(complex, float, int),
    "builtins.range": _checking(range, int),
    "builtins.slice": _checking(slice, int, _NONE),
    **{f"datetime.{cls.__name__}": _datetime_maker(cls) for cls in (dt.date, dt.time, dt.datetime)},
    "datetime.timedelta": _checking(dt.timedelta, int),
    "datetime.timezone": _checking(dt.timezone, dt.timedelta, str),
    **{
        f"{module}.{name}": _checking(cls, str)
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
    "torch.device": _checking(lambda *args: sys.modules["torch"].device(*args), str, int),
    LAYOUT: _layout,
}
"""The function that replaces each name a pickle may call. An object's state comes as a keyword."""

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


def plain_value(name: str, parts: list[object]) -> object:
    """The value of a call in `CALLS`. `parts` are its arguments, and then the object's state."""
    *args, state = parts
    try:
        return CALLS[name](*args) if state is None else CALLS[name](*args, state=state)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        raise RecipeMismatch from None


def allowed_globals() -> dict[str, Any]:
    """What the user, or a library that they imported, has told PyTorch that a file may call."""
    listed = sys.modules["torch"].serialization.get_safe_globals()
    pairs = (x if isinstance(x, tuple) else (x, f"{x.__module__}.{x.__qualname__}") for x in listed)
    found = {name: thing for thing, name in pairs}
    # PyTorch allows its DTensor, but one cannot be used outside a job.
    distributed = sys.modules["torch"].distributed
    if distributed.is_available() and distributed.is_initialized():
        return found
    return {name: x for name, x in found.items() if not name.startswith("torch.distributed.")}


def _calling(name: str, make: Callable[..., object], *parts: object) -> Recipe:
    """A recipe that calls `make`. If that fails, it warns and the next recipe is tried."""

    def finish(values: list[Any]) -> object:
        try:
            with quietly():
                return make(*values)
        except MemoryError:
            raise
        except Exception as error:  # other people's code raises every type there is
            reason = str(error).partition("\n")[0][:200]
            what = f"Rebuilding {name} failed with {type(error).__name__}: {reason}"
            warn(printable(f"{what}; it is a stand-in."))
            raise RecipeMismatch from None

    return Recipe(parts, finish, Mode.REAL, needs_real=True)


def _sparse(layout: object, data: tuple[Any, ...]) -> object:
    """A sparse tensor with checked indices. PyTorch's own function leaves that to `torch.load`."""
    torch = sys.modules["torch"]
    if layout is not torch.sparse_coo:
        return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=True)
    coalesced = data[3] if len(data) > 3 else None
    return torch.sparse_coo_tensor(*data[:3], check_invariants=True, is_coalesced=coalesced)


def _quantized(*args: Any) -> object:
    """A quantized tensor. PyTorch would grow a short storage with uninitialized bytes."""
    storage = args[0].untyped()
    size = storage.nbytes()
    tensor = rebuilder("qtensor")(*args)
    if storage.nbytes() != size:
        raise ValueError("it needs more bytes than its storage has")
    return tensor


def _from_host(data: Any, dtype: object, device: object, requires_grad: bool) -> object:
    torch = sys.modules["torch"]
    tensor = data if torch.is_tensor(data) else torch.from_numpy(data)
    return tensor.to(dtype=dtype).requires_grad_(requires_grad)


_MAKERS: dict[str, Callable[..., object]] = {
    "sparse_tensor": _sparse,
    "nested_tensor": lambda *args: rebuilder("nested_tensor")(*args),
    "meta_tensor_no_storage": lambda *args: rebuilder("meta_tensor_no_storage")(*args),
    "device_tensor_from_numpy": _from_host,
    "device_tensor_from_cpu_tensor": _from_host,
}


def special_tensor(node: Instance, mode: Mode, tensors: TorchTensors) -> Iterator[Recipe]:
    kind = node.name.removeprefix(REBUILD) if node.name.startswith(REBUILD) else ""
    if kind == "meta_tensor_no_storage" and mode is Mode.INSIDE:  # it could not be saved
        described = zip(("dtype", "shape"), node.args, strict=False)
        yield stand_in(object_record("torch:Tensor"), [("device", "meta"), *described])
    elif kind in _MAKERS:
        yield _calling("a tensor", _MAKERS[kind], *node.args)
    elif kind == "qtensor" and len(node.args) > 4 and (view := strided_view(*node.args[:4])):
        tensors.declare(view, reach=True)
        yield _calling("a quantized tensor", _quantized, *node.args)
    elif node.name in PARAMETER and len(node.args) > 1:
        needs_grad = node.args[1] is True

        def parameter(parts: list[Any]) -> object:
            try:
                return sys.modules["torch"].nn.Parameter(parts[0], needs_grad)
            except (AttributeError, RuntimeError, TypeError):
                raise RecipeMismatch from None

        if mode is not Mode.INSIDE:
            yield Recipe(node.args[:1], parameter, Mode.REAL, needs_real=True)
        yield same_as(node.args[0], Mode.INSIDE)


def tensor_subclass(node: Instance, allowed: Mapping[str, Any], budget: Budget) -> Iterator[Recipe]:
    """The real tensor if its class is allowed. Else a stand-in that holds its attributes."""
    args = node.args
    if node.name == _WRAPPER and args:
        args = node.callee, args[0], args, None
    elif node.name not in FROM_TYPE:
        return
    if len(args) != 4 or type(args[1]) is not Global or type(args[2]) is not tuple:
        return
    name, base, state = args[1], Instance(args[0], args[2]), args[3]
    wraps = base.name == _WRAPPER
    if wraps and (len(base.args) != 8 or counts_of(base.args[2]) is None):
        return
    if name == Global("torch", "Tensor") and not wraps:  # such as a sparse tensor with attributes
        yield same_as(base, Mode.INSIDE)
    if (cls := allowed.get(name.dotted)) is not None:

        def make(held: Any, state: object) -> object:
            if wraps:
                held = rebuilder("wrapper_subclass")(cls, *held[:5], "cpu", held[5])
            return rebuilder("from_type_v2")(lambda: held, cls, (), state)

        yield _calling(name.dotted, make, (*base.args[1:6], base.args[7]) if wraps else base, state)
    own = attributes(state, budget)
    if wraps:
        about = {"dtype": base.args[1], "shape": Instance(Global("torch", "Size"), base.args[2:3])}
        entries = with_names([], (own | {k: x for k, x in about.items() if k not in own}).items())
    else:
        entries = with_names([("data", base)], own.items())
    yield stand_in(object_record(name.id), entries)


def allowed_object(node: Instance, callee: Any) -> Recipe:
    """Follows the pickle as Python would, for a class or function that the user allowed."""

    def make(args: Any, keywords: Any, items: list[object], pairs: list[Any], state: Any) -> object:
        keywords = keywords or {}
        made = callee.__new__(callee, *args, **keywords) if node.new else callee(*args)
        for item in items:
            made.append(item)
        for key, value in as_items(pairs):
            made[key] = value
        if state is not None and hasattr(made, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            table, slots = state if type(state) is tuple else (state, None)
            if table:
                vars(made).update(table)
            for slot, value in (slots or {}).items():
                setattr(made, slot, value)
        return made

    parts = node.args, node.keywords, node.items or [], node.pairs or [], node.state
    return _calling(node.name, make, *parts)
