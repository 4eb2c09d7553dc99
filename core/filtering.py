"""Filtering and merging parameters that are held as `{module_name: {name: value}}`.

Any Mapping goes in and plain dicts come out, without the modules that are left empty. For deeper
trees use `pytree_nb.select`, `pytree_nb.map` and `pytree_nb.partition`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np

from ._runtime.text import brief
from ._tree.fast_flatten import open_with_keys, paths_and_leaves
from ._tree.keys import keystr
from ._tree.node_types import NodeType, dict_keys, node_type_with_keys
from ._tree.registry import jax_view

__all__ = [
    "filter",
    "is_subset",
    "map",
    "merge",
    "partition",
    "partition_n",
    "traverse",
    "tree_bytes",
    "tree_size",
]

_T = TypeVar("_T")
_U = TypeVar("_U")
_Modules = Mapping[str, Mapping[str, _T]]
_Dicts = dict[str, dict[str, _T]]


def _sorted_keys(mapping: object, place: str) -> list[str]:
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"Expected a mapping {{module_name: {{name: value}}}}, but {place} is "
            f"{brief(mapping)}. For other trees use pytree_nb.select, map or partition."
        )
    return sorted(mapping)


def traverse(structure: _Modules[_T]) -> Iterator[tuple[str, str, _T]]:
    """Yield `(module_name, name, value)` for each value, in sorted order.

    >>> list(traverse({"linear": {"w": 1, "b": 2}}))
    [('linear', 'b', 2), ('linear', 'w', 1)]
    """
    for module_name in _sorted_keys(structure, "the structure"):
        module = structure[module_name]
        for name in _sorted_keys(module, f"the module {module_name!r}"):
            yield module_name, name, module[name]


def partition_n(
    fn: Callable[[str, str, _T], int], structure: _Modules[_T], n: int
) -> tuple[_Dicts[_T], ...]:
    """Split into `n` structures. `fn(module_name, name, value)` says which one a value goes to.

    >>> partition_n(lambda module, name, value: value, {"m": {"a": 0, "b": 2}}, 3)
    ({'m': {'a': 0}}, {}, {'m': {'b': 2}})
    """
    parts: tuple[_Dicts[_T], ...] = tuple({} for _ in range(n))
    for module_name, name, value in traverse(structure):
        part = fn(module_name, name, value)
        if not hasattr(part, "__index__") or not 0 <= operator.index(part) < n:
            raise ValueError(
                f"The part for {module_name!r}, {name!r} must be an integer in range [0, {n}), "
                f"got {brief(part)}."
            )
        parts[part].setdefault(module_name, {})[name] = value
    return parts


def partition(
    predicate: Callable[[str, str, _T], bool], structure: _Modules[_T]
) -> tuple[_Dicts[_T], _Dicts[_T]]:
    """The values for which `predicate(module_name, name, value)` is true, and the others.

    >>> partition(lambda module, name, value: name == "w", {"linear": {"w": 1, "b": 2}})
    ({'linear': {'w': 1}}, {'linear': {'b': 2}})
    """
    chosen, others = partition_n(lambda *entry: 0 if predicate(*entry) else 1, structure, 2)
    return chosen, others


def filter(predicate: Callable[[str, str, _T], bool], structure: _Modules[_T]) -> _Dicts[_T]:
    """The values for which `predicate(module_name, name, value)` is true.

    >>> filter(lambda module, name, value: module == "head", {"body": {"w": 1}, "head": {"w": 2}})
    {'head': {'w': 2}}
    """
    return partition(predicate, structure)[0]


def map(fn: Callable[[str, str, _T], _U], structure: _Modules[_T]) -> _Dicts[_U]:
    """Replace each value by `fn(module_name, name, value)`.

    >>> map(lambda module, name, value: 0 if name == "b" else value, {"linear": {"w": 1, "b": 2}})
    {'linear': {'b': 0, 'w': 1}}
    """
    result: _Dicts[_U] = {}
    for module_name, name, value in traverse(structure):
        result.setdefault(module_name, {})[name] = fn(module_name, name, value)
    return result


def _layout(value: object) -> tuple[object, object]:
    return getattr(value, "shape", None), getattr(value, "dtype", None)


def merge(*structures: _Modules[object], check_duplicates: bool = False) -> _Dicts[Any]:
    """Join structures. Where several have a value, the last one wins.

    With `check_duplicates`, replacing an array by one of another shape or dtype is a `ValueError`.

    >>> merge({"linear": {"w": 1, "b": 2}}, {"linear": {"b": 3}})
    {'linear': {'b': 3, 'w': 1}}
    """
    result: _Dicts[object] = {}
    for structure in structures:
        for module_name, name, value in traverse(structure):
            module = result.setdefault(module_name, {})
            if check_duplicates and name in module and _layout(module[name]) != _layout(value):
                raise ValueError(
                    f"Duplicate array found with different shape/dtype for {module_name}.{name}: "
                    f"{brief(module[name])} vs {brief(value)}."
                )
            module[name] = value
    return result


def is_subset(*, subset: _Modules[object], superset: _Modules[object]) -> bool:
    """Whether `superset` has every module and name that `subset` has. Values are not compared.

    >>> is_subset(subset={"linear": {"w": 1}}, superset={"linear": {"w": 5, "b": 2}})
    True
    """
    present = {entry[:2] for entry in traverse(superset)}
    return all(entry[:2] in present for entry in traverse(subset))


_ANY_MAPPING = node_type_with_keys(
    "mapping", lambda x: (list(x.values()), tuple(x)), dict_keys, lambda _, values: values
)


def _with_mappings(cls: type) -> NodeType | None:
    return jax_view(cls) or (_ANY_MAPPING if issubclass(cls, Mapping) else None)


class _Shaped(Protocol):
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]


def _arrays(tree: object) -> Iterator[_Shaped]:
    for path, leaf in paths_and_leaves(open_with_keys(tree, view=_with_mappings)):
        if isinstance(leaf, int | float | complex):
            leaf = np.asarray(leaf)
        if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
            raise TypeError(
                f"Expected an array or a number at tree{keystr(path)}, got {brief(leaf)}."
            )
        yield leaf


def tree_size(tree: object) -> int:
    """The number of elements in all the arrays of a tree.

    >>> tree_size({"linear": {"w": np.zeros((3, 4)), "b": np.zeros(4)}})
    16
    """
    return sum(math.prod(array.shape) for array in _arrays(tree))


def tree_bytes(tree: object) -> int:
    """The number of bytes in all the arrays of a tree.

    >>> tree_bytes({"linear": {"w": np.zeros((3, 4), "float16")}})
    24
    """
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in _arrays(tree))
