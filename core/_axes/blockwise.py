"""Telling a list of blocks from one array that is written as nested lists."""

from __future__ import annotations

from collections.abc import Sequence

from .. import nest
from .array_ops import shape_of


def _written_shape(entry: object, path: str) -> tuple[int, ...]:
    """The shape that nested lists would have as an array. No array is converted or copied."""
    if not nest.is_nested(entry):
        return shape_of(entry)
    if not isinstance(entry, Sequence):
        raise TypeError(f"{path} is a {type(entry).__name__}, which is no array or list.")
    shapes = {_written_shape(row, f"{path}[{i}]") for i, row in enumerate(entry)}
    if len(shapes) > 1:
        raise ValueError(f"{path} is no array: its rows have the shapes {sorted(shapes)}.")
    return (len(entry), *next(iter(shapes), ()))


def _size(entry: object, axis: int, path: str) -> int:
    shape = _written_shape(entry, path)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{path} has no axis {axis}: its shape is {shape}.")
    return shape[axis]


def arg_is_blockwise(
    block_dimensions: Sequence[int | None], arg: object, arg_split_dim: int
) -> bool:
    """Whether `arg` is a list of blocks, rather than one array written as nested lists.

    Args:
        block_dimensions: The size of each block, or None where it is unknown.
        arg: The argument in question.
        arg_split_dim: The axis of an entry along which the blocks would be joined.

    Raises:
        ValueError: If both readings fit, or neither does.

    >>> arg_is_blockwise([2, 1], [[1.0, 2.0], [3.0]], -1)
    True
    >>> arg_is_blockwise([2, 1], [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], -1)
    False
    """
    dimensions = list(block_dimensions)
    if not isinstance(arg, list | tuple) or len(arg) != len(dimensions):
        return False
    if not any(nest.is_nested(entry) for entry in arg):
        return True
    nest.flatten(arg)  # refuses a cycle, or too deep a nesting
    sizes = [_size(entry, arg_split_dim, f"arg[{i}]") for i, entry in enumerate(arg)]
    known = [dimension for dimension in dimensions if dimension is not None]
    all_equal = len(set(sizes)) == 1
    if not known:
        if len(sizes) == 1 or not all_equal:
            return not all_equal
        raise ValueError(
            f"The structure of arg is ambiguous: it may be {len(sizes)} blocks of size {sizes[0]}, "
            "or one array. Pass an array, or a list of arrays."
        )
    if all(d is None or d == size for d, size in zip(dimensions, sizes, strict=True)):
        return True
    if all_equal and sizes[0] >= sum(known):
        return False
    raise ValueError(
        f"The dimensions do not match: the blocks have {dimensions}, "
        f"but the entries of arg have sizes {sizes} along axis {arg_split_dim}."
    )
