"""Public functions that select from, change, split and join trees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core._state import operations
from ..core._state.compute_dtype import float_dtype
from ..core._state.flat import Flat
from ..core._state.selector import Where
from ..storage._restore.map_in_place import InPlaceMap
from ..storage._restore.restore import loaded
from ..storage._sources import as_tree, is_saved, reading


def select(source: object, where: Where) -> dict[str, Any]:
    """The selected leaves, by path. From an open checkpoint they are lazy; from a path, read.

    A selector is text that matches a path from its start up to a `/`, a `.` or its end, with `*`
    for anything; `re:` and a regular expression; `!` and what to leave out; a function of
    `(path, leaf)`; or a list of those.

    >>> import pytree_nb as pt
    >>> pt.select({"h": [{"w": 1, "b": 2}, {"w": 3, "b": 4}]}, ["*w", "!h/0"])
    {'h/1/w': 3}
    """
    if is_saved(source):
        found: dict[str, Any] = reading(
            source, lambda tree: loaded(operations.select(tree, where)), where=where
        )
        return found
    return operations.select(source, where)


def map(
    fn: Callable[..., object],
    source: object,
    *rest: object,
    where: Where = None,
    with_path: bool = False,
    in_place: bool = False,
    copy: bool = False,
    compute: object = None,
) -> Any:
    """A new tree with `fn(leaf, *others)` in the place of each selected array.

    Other leaves stay as they are, and ties stay tied. With `with_path`, `fn` gets the path first.
    Over an open checkpoint the result is lazy, and `save` streams it a leaf at a time; a path is
    restored first. A PyTorch module gives a state dict, and itself stays as it was. A parameter
    gives a new parameter, which an optimizer can train.

    Args:
        in_place: Load the results into the source's own modules and arrays, all or nothing, and
            give the source. Each result must have its array's shape and dtype.
        copy: Call `fn` on copies, so that it may write to them. `in_place` does so too.
        compute: A dtype such as "float32", in which `fn` gets all floats. A result of floats
            returns to its leaf's own dtype.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.map(lambda x: 2 * x, {"w": np.ones(2), "b": np.ones(2), "lr": 0.1}, where="w")
    {'w': array([2., 2.]), 'b': array([1., 1.]), 'lr': 0.1}
    >>> params = {"w": np.ones(2)}
    >>> pt.map(np.negative, params, in_place=True) is params, params
    (True, {'w': array([-1., -1.])})
    """
    if not callable(fn):
        raise TypeError(f"map() takes a function first, then trees; got {type(fn).__name__}.")
    others = [as_tree(other) for other in rest]
    dtype = None if compute is None else float_dtype(compute)
    if in_place:
        InPlaceMap(as_tree(source), where).apply(fn, others, with_path, dtype)
        return source
    tree = reading(source, loaded) if is_saved(source) else as_tree(source)
    return operations.map_leaves(fn, tree, others, where, with_path, copy=copy, compute=dtype)


def partition(tree: object, where: Where) -> tuple[Any, Any]:
    """The selected leaves and the others, as two trees of this structure with None in the holes.

    >>> import pytree_nb as pt
    >>> pt.partition({"head": 1, "body": 2}, "head")
    ({'head': 1, 'body': None}, {'head': None, 'body': 2})
    """
    return operations.partition(Flat.of(reading(tree, loaded) if is_saved(tree) else tree), where)


def combine(*parts: object) -> Any:
    """One tree from parts that have None wherever another has a value. It undoes `partition`.

    >>> import pytree_nb as pt
    >>> pt.combine({"head": 1, "body": None}, {"head": None, "body": 2})
    {'head': 1, 'body': 2}
    """
    return operations.combine([reading(x, loaded) if is_saved(x) else x for x in parts])
