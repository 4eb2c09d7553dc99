"""Making a class a node."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any, TypeVar

from .jax_registration import mirror
from .keys import adopt_key
from .node_types import KeyedParts, NodeType, Parts, attr_keys, custom_node_type, flat_positions
from .registry import JAX_BUILTINS, REGISTERED

Class = TypeVar("Class", bound=type)
Flatten = Callable[[Any], tuple[Iterable[object], object]]
Unflatten = Callable[[Any, Any], object]


def _add(cls: type, kind: NodeType) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"Only a class can be registered as a node; got {reprlib.repr(cls)}.")
    if JAX_BUILTINS.get(cls) or REGISTERED.setdefault(cls, kind) is not kind:
        raise ValueError(f"Duplicate custom PyTreeDef type registration for {cls}.")
    mirror(cls, kind)


def _parts(cls: type, result: object) -> tuple[list[Any], object]:
    """Validate what a user's flatten function returned, and give `(children, aux)`."""
    if isinstance(result, tuple) and len(result) == 2:
        try:
            children = iter(result[0])
        except TypeError:
            pass
        else:
            return list(children), result[1]
    raise ValueError(
        f"The flatten function of {cls.__name__} should return a (children, aux_data) tuple "
        f"where 'children' is iterable, got {reprlib.repr(result)}."
    )


def _register(
    cls: type, flatten: Flatten | None, unflatten: Unflatten, with_keys: Flatten | None
) -> None:
    for function in (flatten or with_keys, unflatten, with_keys or flatten):
        if not callable(function):
            raise TypeError(f"To register {cls}, pass functions; got {reprlib.repr(function)}.")

    def split(node: object) -> Parts:
        return _parts(cls, flatten(node)) if flatten else keyed(node)[1:]

    def keyed(node: object) -> KeyedParts:
        if with_keys is None:
            children, aux = split(node)
            return flat_positions(aux, len(children)), children, aux
        pairs, aux = _parts(cls, with_keys(node))
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError(
                    f"The flatten_with_keys function of {cls.__name__} should give "
                    f"(key, child) pairs, got {reprlib.repr(pair)}."
                )
        return [adopt_key(key) for key, _ in pairs], [child for _, child in pairs], aux

    _add(cls, custom_node_type(cls, keyed, lambda aux, xs: unflatten(aux, tuple(xs)), split))


def register_pytree_node(
    nodetype: type,
    flatten_func: Flatten,
    unflatten_func: Unflatten,
    flatten_with_keys_func: Flatten | None = None,
) -> None:
    """Make the instances of a class nodes, so that the tree functions look inside them.

    The class is registered with JAX too. Its subclasses stay leaves.

    Args:
        nodetype: The class.
        flatten_func: Takes an instance and returns `(children, static data)`.
        unflatten_func: Takes `(static data, children)` and returns an instance.
        flatten_with_keys_func: Like `flatten_func`, with each child as a `(key, child)` pair.

    >>> from pytree_nb.core import tree_leaves
    >>> class Box:
    ...     def __init__(self, value):
    ...         self.value = value
    >>> register_pytree_node(Box, lambda box: ([box.value], None), lambda _, xs: Box(*xs))
    >>> tree_leaves(Box([1, 2]))
    [1, 2]
    """
    _register(nodetype, flatten_func, unflatten_func, flatten_with_keys_func)


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: Flatten,
    unflatten_func: Unflatten,
    flatten_func: Flatten | None = None,
) -> None:
    """Register a class as `register_pytree_node` does, with a key for each child.

    `flatten_with_keys` gives each child as a pair `(key, child)`, and the keys appear in key paths.

    >>> from pytree_nb.core import GetAttrKey, tree_leaves_with_path
    >>> class Box:
    ...     def __init__(self, value):
    ...         self.value = value
    >>> register_pytree_with_keys(
    ...     Box, lambda box: ([(GetAttrKey("value"), box.value)], None), lambda _, xs: Box(*xs)
    ... )
    >>> tree_leaves_with_path(Box(1))
    [((GetAttrKey(name='value'),), 1)]
    """
    _register(nodetype, flatten_func, unflatten_func, flatten_with_keys)


def _unflatten_method(cls: Any, flatten_method: str) -> Unflatten:
    for name in (flatten_method, "tree_unflatten"):
        if not hasattr(cls, name):
            raise AttributeError(f"To be registered as a node, {cls} needs a method {name}().")
    unflatten: Unflatten = cls.tree_unflatten
    return unflatten


def register_pytree_node_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten()` and a classmethod `tree_unflatten(aux, children)`.

    >>> from pytree_nb.core import tree_map
    >>> @register_pytree_node_class
    ... class Stack(list):
    ...     def tree_flatten(self):
    ...         return list(self), None
    ...     @classmethod
    ...     def tree_unflatten(cls, aux, children):
    ...         return cls(children)
    >>> tree_map(abs, Stack([-1, 2]))
    [1, 2]
    """
    _register(cls, methodcaller("tree_flatten"), _unflatten_method(cls, "tree_flatten"), None)
    return cls


def register_pytree_with_keys_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten_with_keys()` and a classmethod `tree_unflatten`.

    >>> from pytree_nb.core import tree_leaves_with_path
    >>> @register_pytree_with_keys_class
    ... class Table(dict):
    ...     def tree_flatten_with_keys(self):
    ...         return self.items(), tuple(self)
    ...     @classmethod
    ...     def tree_unflatten(cls, keys, children):
    ...         return cls(zip(keys, children))
    >>> tree_leaves_with_path(Table(w=1))
    [(('w',), 1)]
    """
    unflatten = _unflatten_method(cls, "tree_flatten_with_keys")
    flatten = methodcaller("tree_flatten") if hasattr(cls, "tree_flatten") else None
    _register(cls, flatten, unflatten, methodcaller("tree_flatten_with_keys"))
    return cls


def register_static(cls: Class) -> Class:
    """Make each instance of `cls` a node with no leaves: all of it is static data.

    >>> from pytree_nb.core import tree_leaves
    >>> @register_static
    ... class Name(str): ...
    >>> tree_leaves([Name("relu"), 1])
    [1]
    """
    _register(cls, lambda node: ((), node), lambda node, _: node, None)
    return cls


def register_dataclass(
    nodetype: Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> Class:
    """Register a class that can be rebuilt by passing its fields to it as keywords.

    Args:
        nodetype: The class. It must be a dataclass unless both lists of fields are given.
        data_fields: The attributes that are children. By default, all that are not static.
        meta_fields: The attributes that are static data. By default, the fields declared with
            `metadata={"static": True}`.
        drop_fields: Fields that are neither, and so go back to their defaults.

    >>> from dataclasses import dataclass, field
    >>> from pytree_nb.core import tree_map
    >>> @register_dataclass
    ... @dataclass
    ... class Layer:
    ...     w: float
    ...     name: str = field(metadata={"static": True})
    >>> tree_map(lambda x: 2 * x, Layer(1.5, "dense"))
    Layer(w=3.0, name='dense')
    """
    data, meta = _fields(nodetype, data_fields, meta_fields, set(drop_fields))
    keys, names = tuple(attr_keys(data)), meta + data

    def split(node: object) -> Parts:
        return [getattr(node, x) for x in data], tuple([getattr(node, x) for x in meta])

    def build(aux: tuple[object, ...], children: list[object]) -> object:
        return nodetype(**dict(zip(names, (*aux, *children), strict=True)))

    _add(nodetype, custom_node_type(nodetype, lambda node: (keys, *split(node)), build, split))
    return nodetype


def _fields(
    cls: type, data: Sequence[str] | None, meta: Sequence[str] | None, dropped: set[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    declared = None
    if dataclasses.is_dataclass(cls):
        declared = [f for f in dataclasses.fields(cls) if f.name not in dropped]
    if data is None and meta is None:
        if declared is None:
            raise TypeError(
                f"register_dataclass: data_fields and meta_fields are required, "
                f"since {cls} is not a dataclass."
            )
        data = [f.name for f in declared if not f.metadata.get("static")]
        meta = [f.name for f in declared if f.metadata.get("static")]
    if data is None or meta is None:
        raise TypeError("register_dataclass: give both data_fields and meta_fields, or neither.")
    data, meta = tuple(data), tuple(meta)
    if both := set(data) & set(meta):
        raise ValueError(f"data_fields and meta_fields must not overlap; both have {sorted(both)}.")
    given = {*data, *meta}
    if declared is not None and given != (needed := {f.name for f in declared if f.init}):
        faults = {"Missing": needed - given, "Unexpected": given - needed}
        raise ValueError(
            f"data_fields and meta_fields must hold exactly the fields that {cls.__name__}() "
            "takes. List any other field in drop_fields."
            + "".join(f" {fault} fields: {names}." for fault, names in faults.items() if names)
        )
    return data, meta
