"""The compiled module, if it was built and is not switched off."""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from .._arrays.spec import DType

SWITCH = "PYTREE_NB_PURE"
_TYPES = {"float32": 0, "bfloat16": 1, "float16": 2}

vectors: str | None = None
"""The name of the instructions in use. None if NumPy does all the work, and `passes` is absent."""

if TYPE_CHECKING or not os.environ.get(SWITCH):
    with suppress(ImportError):
        from . import _passes

        passes = _passes

        vectors = passes.choose(True)


@functools.lru_cache(64)
def type_of(dtype: DType) -> int | None:
    """The code in passes.h for a float of up to four bytes. None for any other dtype."""
    return _TYPES.get(dtype.name) if dtype.isnative else None


def description() -> str:
    if vectors:
        return f"compiled, with {vectors} instructions"
    return f"NumPy, since {f'{SWITCH} is set' if os.environ.get(SWITCH) else 'none was compiled'}"
