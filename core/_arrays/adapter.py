"""What an array library must provide so that its arrays can be read, saved and restored."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar

from .grid import Box, Shape
from .lazy import Reader
from .spec import Array, DType, Spec, Traits

Leaf = TypeVar("Leaf")

ELSEWHERE = (
    'part of it is on other hosts. Call pt.save(tree, "name.zarr") in every process, and then '
    "pass that path in one of them"
)
"""Why a process cannot read all of a sharded array, and what to do about it."""


class ArrayAdapter(Protocol[Leaf]):
    """The functions of a module that adapts one library, whose arrays are of the type `Leaf`.

    The functions that make an array take the `traits` that were saved with it, and `like`: the
    template's leaf, or None. Where `like` is an array of the library, the new one is placed as
    `like` is.
    """

    def owns(self, leaf: object, /) -> bool:
        """Whether `leaf` is a dense array of the library. It never imports the library."""

    def is_abstract(self, leaf: Leaf, /) -> bool:
        """Whether `leaf` has a shape and a dtype but no values."""

    def spec(self, leaf: Leaf, /) -> Spec:
        """The description of `leaf`, found without reading its values."""

    def tie_key(self, leaf: Leaf, /) -> Hashable:
        """A key that is equal for two live leaves exactly if they are the same array."""

    def reader(self, leaf: Leaf, /) -> Reader:
        """A function that gives the values in a box of `leaf` as a NumPy array."""

    def spans_processes(self, leaf: object, /) -> bool:
        """Whether `leaf` is an array of the library that is spread over several processes."""

    def owners(self, leaf: Leaf, /) -> list[tuple[Box, int]] | None:
        """Each shard's box with a process that holds it. None unless `leaf` spans processes."""

    def cannot_hold(self, dtype: DType, traits: Traits, /) -> str | None:
        """The reason why the library cannot hold such an array exactly, or None if it can."""

    def is_sharded(self, traits: Traits, like: object, /) -> bool:
        """Whether the array to be made is cut into shards, so that `from_reader` can make it."""

    def from_numpy(self, array: Array, traits: Traits, like: object, /) -> Leaf:
        """An array of the library with these values. It may take over the memory of `array`."""

    def from_numpy_together(self, parts: Sequence[tuple[Array, Traits, object]], /) -> list[Leaf]:
        """`from_numpy` for each of several arrays that are not sharded."""

    def from_reader(self, read: Reader, shape: Shape, traits: Traits, like: object, /) -> Leaf:
        """A sharded array, for which only this process's shards are read."""
