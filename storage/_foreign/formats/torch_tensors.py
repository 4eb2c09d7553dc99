"""The tensors that a pickle describes, as lazy arrays or, where they must be, as real ones."""

from __future__ import annotations

import math
import re
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np

from ....core._arrays import torch_adapter as adapter
from ....core._arrays.grid import Box, Shape
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, checked_traits
from ....core._libraries.torch_private import typed_storage
from ..._errors import Damage
from ..._limits import require_proportion
from ..._places.protocol import Readable
from ..byte_runs import Bytes
from ..strided_array import Strided
from .torch_pickle import Budget, Global, Instance, Persistent, fields_of

REBUILD = "torch._utils._rebuild_"
FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
PARAMETER = (
    f"{REBUILD}parameter",
    f"{REBUILD}parameter_with_state",
    "torch.nn.parameter.Parameter",
)
_STORAGE_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64", "Bool": "bool"},
    **{"QInt8": "qint8", "QInt32": "qint32", "QUInt8": "quint8", "QUInt4x2": "quint4x2"},
    **{"QUInt2x4": "quint2x4", "Untyped": "uint8", "_Untyped": "uint8"},
}
_warnings_lock = threading.RLock()
# Protocol 0 writes a reference as its repr.
_AS_TEXT = re.compile(
    r"\('storage', <class '([\w.]+)\.(\w+)'>, '(\w+)', '([\w:]+)', (\d{1,19})(?:, None)?\)"
)


@dataclass(frozen=True, slots=True)
class Storage:
    """A storage of `count` elements. Early PyTorch could refer to a part, from `start` on."""

    key: str
    dtype: Any
    device: str
    count: int
    start: int = 0

    @property
    def nbytes(self) -> int:
        return self.count * int(self.dtype.itemsize)


@dataclass(frozen=True, slots=True)
class View:
    """A dense tensor. `offset` and `strides` count elements."""

    storage: Storage
    dtype: Any
    offset: int
    shape: Shape
    strides: Shape
    requires_grad: bool = False
    parameter: bool = False
    conjugated: bool = False
    negated: bool = False

    def detached(self) -> View:
        return replace(self, requires_grad=False, parameter=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide PyTorch's warnings about calls that we make. Shards are opened on several threads."""
    with _warnings_lock, warnings.catch_warnings(action="ignore"):
        yield


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value <= sys.maxsize


def counts_of(node: object) -> Shape | None:
    """A shape or its like, from a tuple, a list or a `torch.Size`."""
    if type(node) is Instance and node.name == "torch.Size" and len(node.args) == 1:
        node = node.args[0]
    if isinstance(node, tuple | list) and len(node) <= 64 and all(map(is_count, node)):
        return tuple(node)
    return None


def dtype_of(node: object) -> Any:
    """The dtype that a name stands for, or None."""
    torch = sys.modules["torch"]
    found = vars(torch).get(node.name) if type(node) is Global and node.module == "torch" else None
    return found if type(found) is torch.dtype else None


def storage_of(node: object) -> Storage | None:
    found = node.id if type(node) is Persistent else None
    if type(found) is str and (parts := _AS_TEXT.fullmatch(found[:300])):
        found = "storage", Global(parts[1], parts[2]), parts[3], parts[4], int(parts[5])
    if type(found) is not tuple or len(found) not in (5, 6) or found[0] != "storage":
        return None
    _, kind, key, device, count, *rest = found
    part = rest[0] if rest and rest[0] is not None else (key, 0, count)
    sound = type(kind) is Global and type(key) in (str, int) and type(device) is str
    if not (sound and is_count(count) and type(part) is tuple and len(part) == 3):
        raise Damage("a reference to a storage is malformed")
    if not is_count(part[1]) or not (is_count(key) or len(key) < 256) or len(device) > 64:
        raise Damage("a reference to a storage is malformed")
    dtype = dtype_of(Global("torch", _STORAGE_DTYPES.get(kind.name.removesuffix("Storage"), "")))
    return dtype and Storage(str(key), dtype, device, count, part[1])


def strided_view(storage: object, offset: object, shape: object, strides: object) -> View | None:
    held, lengths, steps = storage_of(storage), counts_of(shape), counts_of(strides)
    if held is None or lengths is None or steps is None or not is_count(offset):
        return None
    if len(lengths) != len(steps):
        return None
    return View(held, held.dtype, held.start + offset, lengths, steps)


def view_of(node: object, budget: Budget, wrappers: int = 4) -> View | None:
    """The dense tensor that a node describes, if it does. A tensor's attributes are left out."""
    if type(node) is not Instance or not wrappers:
        return None
    name, args = node.name, node.args[:9]
    if name in (f"{REBUILD}tensor", f"{REBUILD}tensor_v2", f"{REBUILD}tensor_v3"):
        return _dense(args, budget, typed=name.endswith("3")) if len(args) >= 4 else None
    if name in PARAMETER and args and (data := view_of(args[0], budget, wrappers - 1)):
        return replace(data, parameter=True, requires_grad=args[1:2] != (False,))
    if name in FROM_TYPE and len(args) == 4 and type(args[2]) is tuple:
        plain = args[1] == Global("torch", "Tensor")
        return view_of(Instance(args[0], args[2]), budget, wrappers - 1) if plain else None
    if name == f"{REBUILD}device_tensor_from_cpu_tensor" and len(args) == 4:
        data = view_of(args[0], budget, wrappers - 1)
        if data and data.dtype == dtype_of(args[1]):
            return replace(data, requires_grad=args[3] is True)
    if re.fullmatch(r"torch\.(cuda\.)?\w*Tensor", name) and type(node.state) is tuple:
        return strided_view(*node.state) if len(node.state) == 4 else None
    return None


def _dense(args: tuple[Any, ...], budget: Budget, *, typed: bool) -> View | None:
    view, rest = strided_view(*args[:4]), list(args[6:])
    dtype = dtype_of(rest.pop(0) if rest else None) if typed else view and view.dtype
    flags = fields_of(rest[0] if rest else None, budget)
    if view is None or dtype is None or flags is None or flags.keys() - {"conj", "neg"}:
        return None
    if str(dtype).startswith("torch.q"):
        return None
    flagged = flags.get("conj") is True, flags.get("neg") is True
    where = view.offset, view.shape, view.strides
    return View(view.storage, dtype, *where, args[4:5] == (True,), False, *flagged)


class _FlaggedView(Strided):
    """A conjugated or negated view, which PyTorch saves as the original's bytes and a flag."""

    _conjugated = _negated = False

    def _open(self) -> Reader:
        plain = super()._open()

        def read(box: Box) -> Array:
            values = np.conj(plain(box)) if self._conjugated else plain(box)
            return np.asarray(-values if self._negated else values)

        return read


class TorchTensors:
    """The tensors of one file. Equal views of a storage are one array, so they stay tied."""

    def __init__(self, place: Readable, file_size: int, runs: Mapping[str, Bytes]) -> None:
        self._place, self._file_size, self._runs = place, file_size, runs
        self._lazy: dict[View, Strided] = {}
        self._loaded: dict[str, Any] = {}
        # Each entry keeps its tensor alive, so that the key is not reused.
        self._origins: dict[Hashable, tuple[View, object]] = {}
        self.declared = 0

    def declare(self, view: View, *, reach: bool = False) -> None:
        """Count a tensor's bytes against the limit; with `reach`, also those that it steps over."""
        steps = zip(view.shape, view.strides, strict=True)
        span = view.offset + sum(n * step for n, step in steps) if reach else 0
        self.declared += max(math.prod(view.shape), span) * view.dtype.itemsize
        require_proportion(self.declared, self._file_size)

    def lazy(self, view: View) -> Strided:
        place = view.detached()
        if place not in self._lazy:
            self.declare(view)
            self._lazy[place] = self._strided(view)
        return self._lazy[place]

    def _strided(self, view: View) -> Strided:
        traits: dict[str, object] = {"requires_grad": True} if view.requires_grad else {}
        if view.parameter:
            traits["parameter"] = True
        if view.storage.device != "cpu" and 0 not in view.shape:
            traits["device"] = view.storage.device
        spec = adapter.described(view.dtype, view.shape, checked_traits(traits, view.shape))
        width = view.dtype.itemsize
        strides = tuple(step * width for step in view.strides)
        where = self._runs[view.storage.key], view.offset * width, strides
        if not view.conjugated and not view.negated:
            return Strided(self._place, spec, *where)
        flagged = _FlaggedView(self._place, spec, *where)
        flagged._conjugated, flagged._negated = view.conjugated, view.negated
        return flagged

    def _untyped(self, storage: Storage) -> Any:
        if storage.key not in self._loaded:
            run, torch = self._runs[storage.key], sys.modules["torch"]
            data = run.fetcher()(0, run.size)
            # A copy, since PyTorch cannot resize memory that it has borrowed.
            self._loaded[storage.key] = torch.from_numpy(data).clone().untyped_storage()
        return self._loaded[storage.key]

    def real_storage(self, storage: Storage) -> object:
        with quietly():
            return typed_storage(self._untyped(storage), storage.dtype)

    def real(self, view: View) -> Any:
        """The tensor itself, on the CPU."""
        torch = sys.modules["torch"]
        self._strided(view)  # checks that it lies within its storage
        self.declare(view)
        tensor = torch.empty(0, dtype=view.dtype)
        offset = view.offset if math.prod(view.shape) else 0
        tensor.set_(self._untyped(view.storage), offset, view.shape, view.strides)
        tensor = tensor.conj() if view.conjugated else tensor
        tensor = -tensor if view.negated else tensor
        needs_grad = view.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
        tensor = torch.nn.Parameter(tensor, False) if view.parameter else tensor
        self._origins[adapter.tie_key(tensor)] = view, tensor
        return tensor.requires_grad_(needs_grad)

    def lazy_again(self, leaf: Any) -> object:
        """The lazy array for a tensor that `real` gave. Any other leaf stays as it is."""
        if not adapter.owns(leaf) or adapter.tie_key(leaf) not in self._origins:
            return leaf
        view, _ = self._origins[adapter.tie_key(leaf)]
        parameter = isinstance(leaf, sys.modules["torch"].nn.Parameter)
        return self.lazy(replace(view, requires_grad=leaf.requires_grad, parameter=parameter))
