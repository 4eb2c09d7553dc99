"""Nested structures by the rules of `tf.nest`.

Sequences other than strings, mappings, views of mappings and attrs classes are nested. All else
is a leaf, None included. Mappings are flattened in sorted key order, and keep their own order.
"""

from __future__ import annotations

from collections import UserString
from collections.abc import Callable, Mapping, MappingView, Sequence
from typing import Any

from ._runtime.text import brief, listing
from ._tree import node_types
from ._tree import state_node_types as state
from ._tree.branch import Branch, assemble
from ._tree.fast_flatten import open_with_keys, paths_and_leaves
from ._tree.keys import keystr
from ._tree.node_types import NodeType, attr_keys, node_type_with_keys, positions

__all__ = ["flatten", "is_nested", "map_structure", "pack_sequence_as"]


def _split_mapping(node: object) -> tuple[Sequence[object], object]:
    children, keys = node_types.DICT.split(node)
    return children, (keys, node)


def _build_mapping(
    aux: tuple[list[object], Mapping[object, object]], children: list[object]
) -> object:
    keys, node = aux
    values = node_types.build_dict(keys, children)
    if type(node) is dict:
        return {key: values[key] for key in node}
    shape = state.split_mapping(node)[1]
    return state.MAPPING.build(shape, [values[key] for key in shape.keys])


def _attrs_names(cls: Any) -> list[str]:
    return [field.name for field in cls.__attrs_attrs__]


_MAPPING = node_type_with_keys(
    "mapping", _split_mapping, lambda aux, _: node_types.dict_keys(aux[0]), _build_mapping
)
_SEQUENCE = node_type_with_keys(
    "sequence", lambda x: (list(x), type(x)), positions, lambda cls, xs: cls(xs)
)
_READ_ONLY = node_type_with_keys("view", lambda x: (list(x), None), positions, lambda _, xs: xs)
_ATTRS = node_type_with_keys(
    "attrs",
    lambda x: ([getattr(x, name) for name in _attrs_names(type(x))], type(x)),
    lambda cls, _: attr_keys(_attrs_names(cls)),
    lambda cls, xs: state.set_attributes(
        object.__new__(cls), node_types.build_dict(_attrs_names(cls), xs)
    ),
)


def _view(cls: type) -> NodeType | None:
    if issubclass(cls, str | bytes | bytearray | memoryview | UserString):
        return None
    if issubclass(cls, Mapping):
        return _MAPPING
    if node_types.is_namedtuple(cls):
        return node_types.NAMEDTUPLE
    if hasattr(cls, "__attrs_attrs__"):
        return _ATTRS
    if issubclass(cls, range | MappingView):
        return _READ_ONLY
    if cls is state.DEQUE.cls:
        return state.DEQUE
    return _SEQUENCE if issubclass(cls, Sequence) else None


def _open(structure: object) -> object:
    return open_with_keys(structure, view=_view)


def _leaves(opened: object) -> list[object]:
    return [leaf for _, leaf in paths_and_leaves(opened)]


def _pack(opened: object, leaves: Sequence[object]) -> object:
    source = iter(leaves)
    return assemble(opened, lambda _: next(source))


def is_nested(seq: object) -> bool:
    """Whether `seq` is a nested structure rather than a leaf.

    >>> is_nested([]), is_nested("text"), is_nested(None)
    (True, False, False)
    """
    return _view(type(seq)) is not None


def flatten(structure: object) -> list[Any]:
    """The leaves of `structure`.

    >>> flatten({"b": 1, "a": (None, 2)})
    [None, 2, 1]
    """
    return _leaves(_open(structure))


def pack_sequence_as(structure: object, flat_sequence: Sequence[object]) -> Any:
    """Build a structure like `structure` from a sequence of leaves: the inverse of `flatten`.

    >>> pack_sequence_as({"b": 0, "a": (0, 0)}, [1, 2, 3])
    {'b': 3, 'a': (1, 2)}
    """
    if isinstance(flat_sequence, str | bytes | Mapping) or not hasattr(flat_sequence, "__len__"):
        raise TypeError(f"flat_sequence must be a sequence, got {brief(flat_sequence)}.")
    opened = _open(structure)
    if (needed := len(_leaves(opened))) != len(flat_sequence):
        raise ValueError(
            f"Could not pack sequence: the structure has {needed} leaves, "
            f"but flat_sequence has {len(flat_sequence)}."
        )
    return _pack(opened, flat_sequence)


def map_structure(func: Callable[..., object], *structure: object, check_types: bool = True) -> Any:
    """Call `func` on the corresponding leaves of the structures, and nest the results alike.

    The result has the containers of the first structure. Structures that are nested differently
    raise a `ValueError`. With `check_types`, a list where another has a tuple raises a
    `TypeError`, but mappings of different types are accepted.

    >>> map_structure(lambda x, y: (x, y), {"b": 1, "a": None}, {"a": 2, "b": 3})
    {'b': (1, 3), 'a': (None, 2)}
    """
    if not callable(func):
        raise TypeError(f"func must be callable, got {brief(func)}.")
    if not structure:
        raise ValueError("map_structure needs at least one structure.")
    opened = [_open(each) for each in structure]
    for other in opened[1:]:
        _compare(opened[0], other, (), check_types)
    return _pack(opened[0], [func(*xs) for xs in zip(*map(_leaves, opened), strict=True)])


def _same_type(a: Any, b: Any) -> bool:
    if node_types.is_namedtuple(type(a)) and node_types.is_namedtuple(type(b)):
        return (type(a).__name__, a._fields) == (type(b).__name__, b._fields)
    alike = (isinstance(a, base) and isinstance(b, base) for base in (Mapping, list))
    return type(a) is type(b) or any(alike)


def _compare(a: object, b: object, path: tuple[object, ...], check_types: bool) -> None:
    def failure(error: type[Exception], what: str) -> Exception:
        first, second = (brief(x.origin if type(x) is Branch else x) for x in (a, b))
        return error(
            f"The two structures don't have the same nested structure: {what} at "
            f"structure{keystr(path)}. The first has {first}, the other {second}."
        )

    if (type(a) is Branch) != (type(b) is Branch):
        raise failure(ValueError, "only one is nested")
    if type(a) is not Branch or type(b) is not Branch:
        return
    if check_types and not _same_type(a.origin, b.origin):
        raise failure(TypeError, "the types differ")
    if a.kind is b.kind is _MAPPING and a.keys != b.keys:
        odd = sorted(brief(key) for key in a.origin.keys() ^ b.origin.keys())
        raise failure(ValueError, f"only one has the keys {listing(odd)}")
    if len(a.children) != len(b.children):
        raise failure(ValueError, f"the lengths are {len(a.children)} and {len(b.children)}")
    for key, x, y in zip(a.keys, a.children, b.children, strict=True):
        _compare(x, y, (*path, key), check_types)
