"""An export's weights on their way to the disk, in the dtype that was chosen."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import dtype_from_json
from ...core._arrays.grid import cells, part_in, slab_shape
from ...core._arrays.memory import native
from ...core._arrays.spec import Array, DType
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import printable
from .._errors import UsageError

FLOATS = ("bfloat16", "float16", "float32", "float64")


def float_dtype(dtype: object) -> DType:
    """The dtype that the user named, as text or as that of any library."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FLOATS:
        choices = f" is one of {', '.join(FLOATS)}; got {printable(name)}."
        raise UsageError(Message(Mention("dtype"), choices))
    return dtype_from_json(name)


def blocks_as(name: str, leaf: object, dtype: DType) -> Iterator[Array]:
    """A leaf's values in C order, in `dtype`."""
    for block in arrays.blocks_of(leaf):
        if block.dtype == dtype:
            yield block
            continue
        for _, box in cells(block.shape, slab_shape(block.shape, 8)):
            yield _cast(name, native(part_in(block, box)), dtype)


def _cast(name: str, values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
        if (lost := np.isinf(result)).any() and (lost := lost & np.isfinite(values)).any():
            wider = "bfloat16" if dtype == np.float16 else None
            raise UsageError(
                Message(
                    f"Nothing was exported: {printable(name)} holds {float(values[lost][0]):g}, "
                    f"which would overflow to Inf in {dtype}. Export ",
                    "with " if wider else "",
                    Remedy("dtype", wider),
                    ".",
                )
            )
    return result
