"""A tree as JSON. docs/format.md specifies the records."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.dtypes import dtype_to_json
from .._arrays.memory import as_bytes, contiguous
from .._runtime.json_type import Json
from .._runtime.text import quoted_path
from .._tree import node_types
from .._tree import state_node_types as state
from .._tree.branch import LEAF, MAX_DEPTH, Branch, expand
from .._tree.class_names import class_id, function_id, is_uncalled
from .._tree.keys import GetAttrKey, bare_key
from .._tree.path_text import join, key_text, path_key
from .._tree.registry import REGISTERED_LEAVES
from .._tree.stand_ins import STAND_IN, Unresolved
from .._tree.treedef import PyTreeDef
from . import quantized_tensors as quantized
from .leaf_types import form_of, require_few_collisions, to_base64

MAX_NESTING = MAX_DEPTH + 32
"""The most levels that a tree may have, counting those of the keys and static data inside it."""
MAX_NODES = 4_000_000

MAX_MEAN_PATH = 256
_FREE_PATH_TEXT = 16_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Encoder:
    """Encodes trees, noting each leaf that cannot be stored in `problems`.

    `store_array` gives the record for an array among the tree's leaves, or None to inline it.
    """

    def __init__(self, store_array: Callable[[object], Json] = lambda leaf: None) -> None:
        self.problems: list[str] = []
        self.refused: list[str] = []  # the paths that the problems are at
        self._store_array = store_array
        self._above: list[object] = []
        self._depth = self._count = 0

    def tree(self, node: object) -> Json:
        """Encode a Branch or a leaf."""
        try:
            if type(node) is not Branch:
                stored = self._store_array(node)
                return self._leaf(node, static=False) if stored is None else stored
            children = []
            self._depth += 1
            for i, child in enumerate(node.children):
                self._above.append(node.keys[i] if node.keys else i)
                children.append(self.tree(child))
                self._above.pop()
            self._depth -= 1
            if not self._above:
                require_short_paths(node)
            return self._node(node, children)
        except (TypeError, ValueError) as error:
            self.refused.append(join(self._above))
            self.problems.append(f"{quoted_path(self.refused[-1])}: {error}")
            return None

    def value(self, value: object, *, static: bool = False) -> Json:
        """Encode a value with its arrays inline.

        In `static` data, what cannot be stored is recorded by the name of its class and is no
        error.
        """
        if type(value) is str:
            return self._leaf(value, static)
        try:
            return self._inline(expand(value), static)
        except (TypeError, ValueError):
            if not static:
                raise
            return {"type": "opaque", "class": class_id(type(value))}

    def _inline(self, node: object, static: bool) -> Json:
        if type(node) is not Branch:
            return self._leaf(node, static)
        if static and node.stateful:
            return self._leaf(node.origin, static)
        self._depth += 1
        try:
            if self._depth > MAX_NESTING:
                raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
            return self._node(node, [self._inline(child, static) for child in node.children])
        finally:
            self._depth -= 1

    def _leaf(self, leaf: Any, static: bool) -> Json:
        cls = type(leaf)
        if (
            cls is bool
            or (cls is str and (leaf.isascii() or not _SURROGATE.search(leaf)))
            or (cls is int and abs(leaf) <= 2**53)
            or (cls is float and math.isfinite(leaf))
        ):
            scalar: Json = leaf
            return scalar
        if leaf is LEAF:
            return {"type": "leaf"}
        if type(leaf) is Unresolved:
            return leaf._record
        if cls in REGISTERED_LEAVES:
            name, encode = REGISTERED_LEAVES[cls]
            return {"type": "registered", "name": name, "value": self.value(encode(leaf))}
        if isinstance(leaf, enum.Enum):
            bits = {"bits": self.value(leaf.value)} if isinstance(leaf, enum.Flag) else {}
            return {"type": "enum", "class": class_id(cls), "member": str(leaf.name), **bits}
        if form := form_of(leaf):
            return {"type": "value", "name": form.name, "value": self.value(form.encode(leaf))}
        if arrays.is_array(leaf):
            return _inline_array(leaf)
        if isinstance(leaf, PyTreeDef):
            return {"type": "treedef", "value": self._inline(leaf._to_branch(), static)}
        if not static and is_uncalled(leaf):
            raise TypeError(f"it is the method {leaf.__name__}, without the () that calls it")
        if function := function_id(leaf):
            return {"type": "function", "name": function}
        if static:
            return {"type": "opaque", "class": class_id(cls)}
        what = f"an array of dtype {leaf.dtype}" if cls is np.ndarray else _described(leaf)
        raise TypeError(f"{what} cannot be stored exactly")

    def _keys(self, keys: Sequence[object]) -> list[Json]:
        if any(type(key) is not str and arrays.tie_key(key) is not None for key in keys):
            raise TypeError("it has an array as a key")
        return [self.value(key) for key in require_few_collisions(keys)]

    def _static(self, values: Mapping[str, object]) -> dict[str, Json]:
        encoded = {name: self.value(value, static=True) for name, value in values.items()}
        return {"static": encoded} if encoded else {}

    def _node(self, node: Branch, children: list[Json]) -> Json:
        if node.kind is node_types.NONE:
            return None
        self._count += len(children)
        if self._count > MAX_NODES >= self._count - len(children):
            raise ValueError(f"the tree passes the limit of {MAX_NODES:,} nodes and leaves")
        named = {"parameters": list(node.parameters)} if node.parameters else {}
        return {"type": node.kind.name, **self._details(node), **named, "children": children}

    def _details(self, node: Branch) -> dict[str, Json]:
        kind, aux = node.kind, node.aux
        match kind.name:
            case "tuple" | "list":
                return {}
            case "dict" | "OrderedDict" | "SimpleNamespace" | "Namespace":
                return {"keys": self._keys(aux)}
            case "defaultdict":
                return {"keys": self._keys(aux[1]), "factory": self.value(aux[0], static=True)}
            case "quantized":  # as a registered class, which older releases open as a stand-in
                return {"type": "custom", "class": quantized.CLASS, "aux": None, "keys": list(aux)}
            case "deque":
                return {"maxlen": aux}
            case "namedtuple" if kind is node_types.NAMEDTUPLE:
                return {"class": class_id(aux), "keys": list(aux._fields)}
            case "namedtuple" | "dataclass":
                return self._fields(aux)
            case "mapping":
                shape: dict[str, Json] = {"class": class_id(aux.cls), "keys": self._keys(aux.keys)}
                if not state.builds_without_init(aux):
                    return shape
                layout = {"holder": aux.holder, "mirrored": aux.mirrored}
                return shape | {k: v for k, v in layout.items() if v} | self._static(aux.static)
        if kind is STAND_IN:
            return {**aux.record, "keys": self._keys(aux.keys)}
        return self._custom(node)

    def _fields(self, aux: state.InstanceFields) -> dict[str, Json]:
        found: dict[str, Json] = {"class": class_id(aux.cls), "keys": list(aux.names)}
        return found | _field_names(aux.cls) | self._static(aux.static)

    def _custom(self, node: Branch) -> dict[str, Json]:
        cls = node.kind.cls
        assert cls is not None
        if record := _as_dataclass(node):
            return {"type": "dataclass", **self._fields(record)}
        keys = [path_key(key) for key in node.keys] or range(len(node.children))
        details: dict[str, Json] = {
            "class": class_id(cls),
            "aux": self.value(node.aux, static=True),
        }
        details["keys"] = [self.value(key, static=True) for key in keys]
        return details | _field_names(cls) | ({"mapping": True} if issubclass(cls, Mapping) else {})


def field_names(cls: type) -> list[str] | None:
    """The fields by which a class is matched with the one that was saved."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if node_types.is_namedtuple(cls) else None  # type: ignore[attr-defined]


def _field_names(cls: type) -> dict[str, Json]:
    names = field_names(cls)
    return {} if names is None else {"fields": names}


def _as_dataclass(node: Branch) -> state.InstanceFields | None:
    """The fields of a registered dataclass that holds nothing else. None for other nodes.

    A node that is stored by its fields needs no private static data, such as Equinox's sentinel,
    and its stand-in can show the static fields by name.
    """
    obj = node.origin
    if type(obj) is not node.kind.cls or not dataclasses.is_dataclass(obj):
        return None
    held = state.attributes(obj)
    keys, children, _ = node.kind.keyed(obj)
    names = tuple(bare_key(key) for key in keys)
    plain = (
        not isinstance(obj, dict | tuple | list)
        and held.keys() <= set(field_names(type(obj)) or ())
        and all(type(key) is GetAttrKey for key in keys)
        and all(held.get(name, LEAF) is child for name, child in zip(names, children, strict=True))
    )
    static = {name: value for name, value in held.items() if name not in names}
    return state.InstanceFields(type(obj), names, static) if plain else None


def _inline_array(leaf: object) -> dict[str, Json]:
    spec = arrays.spec_of(leaf)
    dtype = dtype_to_json(spec.dtype)
    data = to_base64(as_bytes(contiguous(arrays.to_numpy(leaf))))
    if isinstance(leaf, np.generic):
        return {"type": "scalar", "dtype": dtype, "data": data}
    library: dict[str, Json] = {"library": spec.library, "traits": dict(spec.traits)}
    return {"type": "inline", "dtype": dtype, "shape": list(spec.shape), "data": data, **library}


def _described(leaf: object) -> str:
    cls = type(leaf)
    if cls.__module__ == "torch" and cls.__name__ in ("Tensor", "Parameter"):
        return "a sparse, quantized or nested tensor"
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def same_value(a: object, b: object) -> bool | None:
    """Whether two leaves would be stored alike. None if either cannot be stored."""
    try:
        return repr(Encoder().value(a)) == repr(Encoder().value(b))
    except (TypeError, ValueError):
        return None


def require_short_paths(root: Branch) -> None:
    """Refuse a tree whose paths are too long on average, when writing and when reading.

    A file stores a key once, but in memory it is repeated in the path of everything below it. So a
    small file could fill the memory.
    """
    spare, waiting = _FREE_PATH_TEXT, [(root, 0)]
    while waiting:
        branch, above = waiting.pop()
        spare += (MAX_MEAN_PATH - above) * len(branch.children)
        for key, child in zip(branch.keys, branch.children, strict=False):
            if type(child) is Branch and child.children:
                waiting.append((child, above + 1 + len(key_text(path_key(key)))))
    if spare < 0:
        raise ValueError(
            f"the tree's paths are longer than the limit of {MAX_MEAN_PATH} characters on average"
        )
