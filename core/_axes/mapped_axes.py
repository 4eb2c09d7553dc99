"""Which axis of each leaf is mapped, and stacking trees along one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._runtime.text import brief
from .._tree.functions import tree_flatten, tree_leaves_with_path
from .._tree.keys import keystr
from .._tree.transpose import spread
from .._tree.treedef import PyTreeDef, as_treedef, leaves_like
from .array_ops import NativeArray, as_arrays, backend_of, common_backend, shape_of

LeafNamer = Callable[[int], str]
"""A function that names the leaf at a position by its path. It is slow, and meant for errors."""


def leaf_name(name: str, tree: object, position: int) -> str:
    return name + keystr(tree_leaves_with_path(tree)[position][0])


def namer(name: str, tree: object) -> LeafNamer:
    return lambda position: leaf_name(name, tree, position)


def axes_over(name: str, tree: object, axes: object) -> list[object]:
    try:
        return spread(axes, tree, lambda axis: axis is None, name)
    except ValueError as error:
        raise ValueError(
            f"{name} specification must be a tree prefix of the corresponding value.\n{error}"
        ) from None


class _Star:
    def __repr__(self) -> str:
        return "*"


def flatten_axes(name: str, treedef: PyTreeDef, axes: object) -> list[Any]:
    """Expand a specification of axes, like `in_axes` of `jax.vmap`, to one axis for each leaf.

    `axes` is a prefix of `treedef`: an integer in it applies to every leaf below it, and None
    means "not mapped". `name` is what an error message calls `axes`.

    >>> from pytree_nb.core import tree_structure
    >>> flatten_axes("in_axes", tree_structure(({"w": 1, "b": 2}, 3)), (None, 0))
    [None, None, 0]
    """
    treedef = as_treedef(treedef)
    return axes_over(name, treedef.unflatten([_Star()] * treedef.num_leaves), axes)


def checked_axis(axis: Any, leaf: object, name: LeafNamer, position: int, added: int = 0) -> int:
    """`axis` counted from the front, for `leaf` once it has `added` more axes."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"The axis for {name(position)} must be an integer, got {brief(axis)}.")
    rank = len(shape_of(leaf)) + added
    if not -rank <= axis < rank:
        once = " even with the mapped axis added" if added else ""
        raise ValueError(f"{name(position)} has no axis {axis}{once}: it is {brief(leaf)}.")
    return operator.index(axis) % rank


@dataclass(frozen=True, slots=True)
class MappedTree:
    """A tree whose mapped leaves, `arrays`, are all `size` long on their `axes`."""

    treedef: PyTreeDef
    leaves: list[Any]
    positions: list[int]
    axes: list[int]
    size: int

    @classmethod
    def of(
        cls,
        leaves: list[object],
        treedef: PyTreeDef,
        axes: Sequence[object],
        name: LeafNamer,
        what: str,
    ) -> MappedTree:
        positions = [i for i, axis in enumerate(axes) if axis is not None]
        if not positions:
            raise ValueError(f"There is no array to map over in {what}.")
        found = [checked_axis(axes[i], leaves[i], name, i) for i in positions]
        sizes = [shape_of(leaves[i])[axis] for i, axis in zip(positions, found, strict=True)]
        for i, size in zip(positions, sizes, strict=True):
            if size != sizes[0]:
                first = positions[0]
                raise ValueError(
                    f"Mapped sizes disagree: {name(first)} has size {sizes[0]} along axis "
                    f"{axes[first]}, but {name(i)} has size {size} along axis {axes[i]}."
                )
        return cls(treedef, leaves, positions, found, sizes[0])

    @classmethod
    def along(cls, tree: object, axis: int, name: str) -> MappedTree:
        leaves, treedef = tree_flatten(tree)
        return cls.of(leaves, treedef, [axis] * len(leaves), namer(name, tree), name)

    @property
    def arrays(self) -> list[NativeArray]:
        return [self.leaves[i] for i in self.positions]

    def holding(self, arrays: Sequence[object]) -> Any:
        """The tree, with these in place of its mapped leaves."""
        leaves = list(self.leaves)
        for position, array in zip(self.positions, arrays, strict=True):
            leaves[position] = array
        return self.treedef.unflatten(leaves)

    def shards(self, size: int) -> Iterator[Sequence[NativeArray]]:
        pairs = zip(self.arrays, self.axes, strict=True)
        return zip(*(backend_of(x).shards(x, axis, size) for x, axis in pairs), strict=True)

    def elements(self, reverse: bool = False) -> Iterator[Sequence[NativeArray]]:
        pairs = zip(self.arrays, self.axes, strict=True)
        return zip(*(backend_of(x).elements(x, axis, reverse) for x, axis in pairs), strict=True)


def tree_stack(trees: Iterable[object], axis: int = 0) -> Any:
    """Stack the leaves of trees that have one structure along a new axis, giving one tree.

    >>> tree_stack([{"loss": 3.0}, {"loss": 2.0}])
    {'loss': array([3., 2.])}
    """
    if isinstance(trees, Mapping):
        raise TypeError("tree_stack takes a list of trees, not one mapping.")
    trees = list(trees)
    if not trees:
        raise ValueError("tree_stack needs at least one tree, to know the structure and shapes.")
    first, treedef = tree_flatten(trees[0])
    rows = [first, *(leaves_like(treedef, x, f"trees[{n}]") for n, x in enumerate(trees[1:], 1))]
    name, stacked = namer("trees[0]", trees[0]), []
    for i, column in enumerate(zip(*rows, strict=True)):
        for n, leaf in enumerate(column):
            if shape_of(leaf) != shape_of(first[i]):
                raise ValueError(
                    f"Cannot stack: {name(i)} has shape {shape_of(first[i])}, but "
                    f"{leaf_name(f'trees[{n}]', trees[n], i)} has shape {shape_of(leaf)}."
                )
        backend = common_backend(column, "the trees")
        at = checked_axis(axis, first[i], name, i, added=1)
        stacked.append(backend.xp.stack(as_arrays(column, backend), at))
    return treedef.unflatten(stacked)


def tree_unstack(tree: object, axis: int = 0) -> list[Any]:
    """Split a tree into one tree for each index along `axis`: the inverse of `tree_stack`.

    >>> import numpy as np
    >>> tree_unstack({"w": np.eye(2)})
    [{'w': array([1., 0.])}, {'w': array([0., 1.])}]
    """
    mapped = MappedTree.along(tree, axis, "tree")
    return [mapped.holding(arrays) for arrays in mapped.elements()]
