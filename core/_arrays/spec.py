"""What is known of an array without its values."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .grid import Shape

Array = npt.NDArray[Any]
DType = np.dtype[Any]

Traits = Mapping[str, object]
"""What an array's library needs besides its bytes, such as its device."""

NO_TRAITS: Mapping[str, Any] = {}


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
