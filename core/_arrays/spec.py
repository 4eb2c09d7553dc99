"""What is known of an array without its values, and the check of the traits that a file gives."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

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
        """The dtype's name for display. Two specs have the same name only if their dtypes match."""
        if self.is_key:
            return f"key<{self.traits['key_impl']}>"
        return str(self.traits.get("torch_dtype") or _dtype_text(self.dtype))

    @property
    def label(self) -> str:
        """The dtype and shape for a message, such as `float32[2, 3]`."""
        return f"{self.shown_dtype}{list(self.shown_shape)}"


_dtype_text = functools.lru_cache(maxsize=256)(str)


class _MeshTrait(TypedDict):
    """The trait "mesh", as it is in a valid file."""

    platform: str
    ids: list[int]
    axes: list[tuple[str, int]]
    axis_types: list[str]
    spec: list[str | list[str] | None]


def _is_word(value: object) -> bool:
    return type(value) is str and re.fullmatch(r"\w{1,64}", value, re.ASCII) is not None


def _is_mesh(mesh: _MeshTrait) -> bool:
    return (
        _is_word(mesh["platform"])
        and all(type(i) is int for i in mesh["ids"])
        and all(type(name) is str and type(size) is int for name, size in mesh["axes"])
        and len(mesh["axes"]) <= 64
        and math.prod(size for _, size in mesh["axes"]) == len(mesh["ids"])
        and all(map(_is_word, mesh["axis_types"]))
        and type(mesh["spec"]) is list
    )


def _cuts_evenly(mesh: _MeshTrait, shape: Shape) -> bool:
    sizes = dict(mesh["axes"])
    cuts = [x if isinstance(x, list) else [] if x is None else [x] for x in mesh["spec"]]
    used = [name for names in cuts for name in names]
    return (
        all(type(name) is str and sizes.get(name, 0) > 0 for name in used)
        and len(set(used)) == len(used)
        and len(set(mesh["ids"])) == len(mesh["ids"])
        and len(sizes) == len(mesh["axes"]) == len(mesh["axis_types"])
        and len(cuts) <= len(shape)
        and all(shape[i] % math.prod(sizes[x] for x in cut) == 0 for i, cut in enumerate(cuts))
    )


_KEY_SHAPES = {"threefry2x32": (2,), "rbg": (4,), "unsafe_rbg": (4,)}
_CHECKS: dict[str, Callable[[Any], bool]] = {
    "device": lambda x: re.fullmatch(r"\w{1,32}(:\d{1,9})?", x, re.ASCII) is not None,
    "key_impl": _is_word,
    "key_rank": lambda x: type(x) is int and x >= 0,
    "memory_kind": _is_word,
    "mesh": _is_mesh,
    "torch_dtype": _is_word,
}


def checked_traits(traits: Any, shape: Shape) -> Mapping[str, Any]:
    """The traits that a file gives for an array of this shape. Malformed ones raise an error."""
    if not traits:
        return NO_TRAITS
    for name, value in dict.items(traits):
        if name in _CHECKS and not _CHECKS[name](value):
            raise ValueError(f"an array's {name} is malformed")
    if "key_impl" in traits:
        data = shape[traits["key_rank"] :]
        if not data or data != _KEY_SHAPES.get(traits["key_impl"], data):
            raise ValueError("a random key's data has the wrong shape")
    kept = dict(traits)
    if "mesh" in kept and not _cuts_evenly(kept["mesh"], shape):
        del kept["mesh"]  # the values can be restored without it
    return kept
