"""The plain data in research checkpoints that PyTorch's `weights_only` loader refuses.

NumPy's own unpickling trusts its input with pointers. So its names lead here to builders that
take only a type's code, a shape and bytes.
"""

from __future__ import annotations

import argparse
import math
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ....core._arrays.spec import Array, DType
from ..._errors import Damage, Refusal

_ODD = "a NumPy value is not as NumPy writes it"
_changing = threading.Lock()


class _Dtype:
    __slots__ = ("dtype",)

    def __init__(self, code: object, *flags: object) -> None:
        if type(code) is not str or not re.fullmatch(r"[biufcUS]\d{1,6}", code):
            raise Refusal(
                "holds NumPy data other than numbers or text. If you trust the file, "
                "pass torch.load(path, weights_only=False) instead of the path."
            )
        self.dtype: DType = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _checked(dtype: object, shape: object, data: object) -> DType:
    if type(dtype) is not _Dtype or type(data) is not bytes or type(shape) is not tuple:
        raise Damage(_ODD)
    if not all(type(n) is int for n in shape):
        raise Damage(_ODD)
    if math.prod(shape) * dtype.dtype.itemsize != len(data):
        raise Damage("a NumPy value has another size than it declares")
    return dtype.dtype


def _scalar(dtype: object, data: bytes) -> object:
    return np.ndarray((), _checked(dtype, (), data), data)[()]


class _Array:
    """A placeholder for a NumPy array, which a pickle makes first and fills later."""

    __slots__ = ("values",)

    def __init__(self, *empty: object) -> None:
        self.values: Array | None = None

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran, data = state
        flat = np.frombuffer(data, _checked(dtype, shape, data))
        self.values = flat.reshape(shape, order="F" if fortran is True else "C").copy()


def _path(*parts: str) -> Path:
    return Path(*parts)


BUILDERS: dict[str, object] = {
    "argparse.Namespace": argparse.Namespace,
    "builtins.bytes": lambda: b"",  # other bytes are written as text to encode
    **{f"pathlib{module}.PosixPath": _path for module in ("", "._local")},
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
}


def finished(leaf: object) -> object:
    """The NumPy value for which `leaf` stands, or else `leaf`."""
    if type(leaf) is _Array:
        if leaf.values is None:
            raise Damage(_ODD)
        return leaf.values
    return leaf.dtype if type(leaf) is _Dtype else leaf


@contextmanager
def allowing(torch: ModuleType, names: Collection[str]) -> Iterator[None]:
    """Let PyTorch use our builders for those of a pickle's `names` that have one."""
    with _changing:  # its list is global, and must end as the user left it
        theirs = {
            x[1] if isinstance(x, tuple) else f"{x.__module__}.{x.__qualname__}"
            for x in torch.serialization.get_safe_globals()
        }
        ours = [name for name in names if name in BUILDERS and name not in theirs]
        # Their classes could hide a stand-in from `finished`.
        if any(x not in BUILDERS or x.startswith("numpy.") for x in theirs.intersection(names)):
            ours = [name for name in ours if not name.startswith("numpy.")]
        with torch.serialization.safe_globals([(BUILDERS[name], name) for name in ours]):
            yield
