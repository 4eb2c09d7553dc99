"""A tree from untrusted JSON. Nothing that the JSON names is imported, looked up or called.

A malformed record raises one of `MALFORMED`.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypedDict

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.dtypes import dtype_from_json
from .._arrays.spec import DType, Spec, checked_traits
from .._libraries.blame import library_fault
from .._runtime.json_type import Json
from .._runtime.text import printable
from .._tree import node_types
from .._tree import state_node_types as state
from .._tree.branch import LEAF, Branch, assemble
from .._tree.class_names import find_class
from .._tree.path_text import key_text
from .._tree.registry import View, jax_view, state_view
from .._tree.stand_ins import STAND_IN, MissingNames, Unknown, Unresolved, unknown_keys
from .._tree.treedef import PyTreeDef
from .._warnings import warn
from . import quantized_tensors as quantized
from .encode import MAX_NESTING, MAX_NODES, field_names, require_short_paths
from .leaf_types import DECODERS, FORMS_BY_NAME, from_base64, require_few_collisions, require_list

MALFORMED = (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)
_SCALARS = (str, int, float, bool)
_BUILT_BY_CLASS = ("namedtuple", "dataclass", "mapping", "custom")


TreeRecord = TypedDict(
    "TreeRecord",
    {
        "type": str,
        "class": str,
        # Of nodes.
        "children": list[Json],
        "keys": list[Json],
        "fields": list[str],
        "static": dict[str, Json],
        "aux": Json,
        "holder": str,
        "mirrored": bool,
        "mapping": bool,
        "factory": Json,
        "maxlen": int | None,
        "parameters": list[str | None],
        # Of leaves.
        "name": str,
        "value": Json,
        "member": str,
        "bits": Json,
        "index": int,
        "dtype": Json,
        "shape": list[int],
        "data": str,
        "library": str,
        "traits": dict[str, Json],
    },
    total=False,
)
"""The record of one node or leaf. Its `type` says which other fields it has.

These are the types in a valid file. The decoder must still fail cleanly on any others.
"""


class Decoder:
    """Turns records into Branches and leaves.

    Args:
        array: Gives the leaf for an array's number in the manifest.
        importing: Whether JAX or PyTorch may be imported for a value of theirs.
    """

    def __init__(
        self, array: Callable[[int], object] | None = None, importing: bool = False
    ) -> None:
        self._array = array
        self._importing = importing
        self._classes: dict[str, type | None] = {}
        self._unresolved: list[Unresolved] = []
        self._broken: set[str] = set()
        self._depth = self._count = 0

    def tree(self, record: Any, view: View = state_view) -> Any:
        """The Branch or the leaf that a record describes."""
        if type(record) in _SCALARS:
            return record
        if record is None:
            return Branch(node_types.NONE, None, (), [])
        if "children" not in record:
            if record["type"] == "array" and self._array is not None:
                return self._array(record["index"])
            return LEAF if record["type"] == "leaf" and view is jax_view else self._leaf(record)
        self._descend()
        self._count += len(require_list(record["children"]))
        if self._count > MAX_NODES:
            raise ValueError(f"the tree has more than the limit of {MAX_NODES:,} nodes and leaves")
        children = [self.tree(child, view) for child in record["children"]]
        self._depth -= 1
        before = len(self._unresolved)
        branch = self._node(record, children, view)
        if len(branch.keys) != len(children):
            raise ValueError("a node's keys and children differ in number")
        lacking = [repr(x) for x in self._unresolved[before:]]
        if branch.kind is STAND_IN:
            lacking = [f"<class {printable(record['class'])}>"]
        branch.origin = MissingNames(lacking) if lacking else None
        if "parameters" in record:
            branch.parameters = [x and str.__str__(x) for x in require_list(record["parameters"])]
        if not self._depth:
            require_short_paths(branch)
        return branch

    def value(self, record: object, view: View = state_view) -> Any:
        """The finished object for a record that refers to no stored array."""
        if type(record) in _SCALARS:
            return record
        array, self._array = self._array, None
        self._descend()
        node = self.tree(record, view)
        self._depth -= 1
        self._array = array
        return PyTreeDef._from_branch(node) if view is jax_view else assemble(node)

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING + 32:  # the encoder does not count the levels of values
            raise ValueError("the tree is nested deeper than the limit")

    def _stand_in(self, record: TreeRecord) -> Unresolved:
        self._unresolved.append(Unresolved(record))
        return self._unresolved[-1]

    def _class(self, record: TreeRecord) -> type | None:
        name = str.__str__(record["class"])
        if name not in self._classes:
            self._classes[name] = find_class(name)
        return self._classes[name]

    def _has(self, library: str) -> bool:
        """Whether a library is available for a value, importing it if that is allowed."""
        if library not in arrays.ADAPTERS:
            return True
        if self._importing and library not in self._broken and arrays.is_installed(library):
            try:
                importlib.import_module(library)
            except Exception as error:  # a broken install raises every type there is
                self._broken.add(library)
                _warn_of_failure(f"Importing {library} for a value", error)
        return sys.modules.get(library) is not None

    def _leaf(self, record: TreeRecord) -> object:
        match record["type"]:
            case "value":
                form = FORMS_BY_NAME.get(record["name"])
                if form is None or not self._has(form.name.partition(".")[0]):
                    return self._stand_in(record)
                before, inner = len(self._unresolved), self.value(record["value"])
                try:
                    return form.decode(inner)
                except Exception as error:  # each library has errors of its own
                    # Such as a time zone or a device that this machine does not have.
                    if type(error) is LookupError or len(self._unresolved) > before:
                        return self._stand_in(record)
                    if library_fault(error):
                        _warn_of_failure(f"Rebuilding a {form.name}", error)
                        return self._stand_in(record)
                    raise ValueError(f"a {form.name} is malformed: {error}") from error
            case "registered":
                return self._registered(record)
            case "enum":
                return self._member(record)
            case "scalar":
                return np.frombuffer(from_base64(record["data"]), _array_dtype(record)).copy()[0]
            case "inline":
                return self._inline_array(record)
            case "treedef":
                return self.value(record["value"], jax_view)
            case "function" | "opaque":
                return self._stand_in(record)
        raise ValueError(f"unknown record type {record['type']!r}")

    def _registered(self, record: TreeRecord) -> object:
        if record["name"] not in DECODERS:
            return self._stand_in(record)
        inner = self.value(record["value"])
        try:
            return DECODERS[record["name"]](inner)
        except Exception as error:
            _warn_of_failure(f"The decode function registered as {record['name']!r}", error)
            return Unresolved(record)

    def _member(self, record: TreeRecord) -> object:
        cls = self._class(record)
        if cls is None or not issubclass(cls, enum.Enum):
            return self._stand_in(record)
        if record["member"] in vars(cls)["_member_map_"]:
            return vars(cls)["_member_map_"][record["member"]]
        if issubclass(cls, enum.Flag) and "bits" in record:
            return vars(enum.Flag)["_missing_"].__func__(cls, self.value(record["bits"]))
        return self._stand_in(record)

    def _inline_array(self, record: TreeRecord) -> object:
        array = np.frombuffer(from_base64(record["data"]), _array_dtype(record)).reshape(
            record["shape"]
        )
        library = record["library"]
        spec = Spec(
            array.shape, array.dtype, library, checked_traits(record["traits"], array.shape)
        )
        if library == "numpy":
            return array.copy()
        if not self._has(library) or arrays.ADAPTERS[library].cannot_hold(spec.dtype, spec.traits):
            return self._stand_in(record)
        try:
            return arrays.from_numpy(array.copy(), spec)
        except Exception as error:  # the record is valid by now; the device may be full
            _warn_of_failure(f"Making an array of {library}", error)
            return self._stand_in(record)

    def _key(self, record: object) -> object:
        key = self.value(record)
        key_text(key)  # raises for one that cannot stand in a path
        return key

    def _node(self, record: TreeRecord, children: list[object], view: View) -> Branch:
        name, as_jax = record["type"], view is jax_view
        if name in ("tuple", "list", "deque"):
            kind = {"tuple": node_types.TUPLE, "list": node_types.LIST, "deque": state.DEQUE}[name]
            limit = record["maxlen"] if name == "deque" else None
            if limit is not None and not len(children) <= int.__index__(limit) <= sys.maxsize:
                raise ValueError("a deque is longer than its limit")
            return Branch(kind, limit, node_types.positions(None, len(children)), children)
        keys: tuple[Any, ...] = tuple(
            key if type(key) is str else self._key(key) for key in require_list(record["keys"])
        )
        if name != "custom" and len(set(require_few_collisions(keys))) < len(keys):
            raise ValueError("a node has the same key twice")
        if name in _BUILT_BY_CLASS:
            return self._instance(record, keys, children, view)
        entries: Sequence[object] = node_types.dict_keys(keys)
        aux: Any = keys
        match name:
            case "dict":
                kind, aux = (node_types.DICT, list(keys)) if as_jax else (state.DICT, keys)
            case "OrderedDict" if as_jax:
                kind = node_types.ORDERED_DICT
            case "defaultdict":
                kind = node_types.DEFAULT_DICT if as_jax else state.DEFAULT_DICT
                aux = self.value(record["factory"]), keys
                if aux[0] is not None and not callable(aux[0]):
                    raise TypeError("a defaultdict's factory is no function")
            case "SimpleNamespace" | "Namespace":
                kind = state.NAMESPACE if name == "SimpleNamespace" else state.ARGUMENTS
                entries = node_types.attr_keys(keys)
            case _:
                raise ValueError(f"unknown node type {name!r}")
        return Branch(kind, aux, entries, children)

    def _instance(
        self, record: TreeRecord, keys: tuple[Any, ...], children: list[object], view: View
    ) -> Branch:
        """A node of a named class: the real one if it is loaded and fits, else a stand-in."""
        before = len(self._unresolved)
        static = {name: self.value(x) for name, x in dict.items(record.get("static", {}))}
        rest = {k: v for k, v in record.items() if k not in ("keys", "children")}
        unknown = Unknown(rest, keys, static)
        cls, name = self._class(record), record["type"]
        fields = record.get("fields", list(keys) if name == "namedtuple" else None)
        kind: node_types.NodeType | None = None
        aux: Any = None
        if name == "custom" and record["class"] == quantized.CLASS:
            kind, aux = quantized.QUANTIZED, keys
        elif cls is None or (name != "mapping" and field_names(cls) != fields):
            pass
        elif name == "namedtuple" and node_types.is_namedtuple(cls) and list(keys) == fields:
            kind, aux = state.NAMEDTUPLE, state.InstanceFields(cls, keys, static)
            kind, aux = (node_types.NAMEDTUPLE, cls) if view is jax_view else (kind, aux)
        elif name == "dataclass" and dataclasses.is_dataclass(cls):
            kind, aux = state.DATACLASS, state.InstanceFields(cls, keys, static)
        elif name == "mapping" and issubclass(cls, Mapping | MappingProxyType):
            aux = state.MappingShape(cls, keys, record.get("holder"), "mirrored" in record, static)
            kind = state.MAPPING if state.builds_without_init(aux) else None
        elif name == "custom" and (found := view(cls)) and found.name == "custom":
            kind, aux = found, self.value(record["aux"])
        # A dataclass still works with an opaque field. Other classes become stand-ins.
        opaque = any(x._record["type"] == "opaque" for x in self._unresolved[before:])
        if kind is None or (opaque and name in ("mapping", "custom")):
            kind, aux = STAND_IN, unknown
        elif view is state_view:
            kind = _with_fallback(kind, unknown)
        return Branch(kind, aux, unknown_keys(unknown), children)


def _with_fallback(kind: node_types.NodeType, unknown: Unknown) -> node_types.NodeType:
    """`kind`, changed to build a stand-in if building the real node fails.

    The arrays below a node can then be restored even if its class has changed since the save.
    """

    def build(aux: Any, children: list[object]) -> object:
        try:
            return kind.build(aux, list(children))
        except Exception as error:
            _warn_of_failure(f"Rebuilding {unknown.record['class']}", error)
            if len(children) != len(unknown.keys):  # some were left out of a mapping
                keys = aux.keys if isinstance(aux, state.MappingShape) else aux
                return node_types.build_dict(keys, children)
            return STAND_IN.build(unknown, children)

    return dataclasses.replace(kind, build=build)


def _warn_of_failure(what: str, error: Exception) -> None:
    warn(printable(f"{what} failed with {error!r}; it is a stand-in."))


def _array_dtype(record: TreeRecord) -> DType:
    """The dtype in an array's record. A dtype with a shape of its own is refused."""
    dtype = dtype_from_json(record["dtype"])
    if dtype.subdtype is not None:
        raise TypeError("an array's dtype has a shape")
    return dtype
