"""Stand-ins for the objects in a pickle: any object, a whole module, and an OmegaConf config."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ....core._arrays.dispatch import is_array
from ....core._arrays.lazy import is_lazy
from ....core._arrays.torch_adapter import is_tensor
from ....core._json.encode import Encoder
from ....core._json.leaf_types import require_few_collisions
from ....core._state.flat import Flat
from ....core._tree.branch import MAX_DEPTH
from ....core._tree.node_types import is_namedtuple
from ....core._tree.stand_ins import STAND_IN, StandIn, Unknown, Unresolved, as_key, left_out
from ..._errors import Refusal
from .torch_pickle import SET, Budget, Global, Instance, as_items, fields_of, pairs_of
from .torch_tensors import view_of
from .torch_walk import Mode, Recipe, same_as, too_deep

_TABLES = ("_parameters", "_buffers", "_modules")
_ARRAY = "numpy:ndarray", ("", "shape", "dtype", "fortran_order", "values")
_STATES = {
    "functools.partial": ("functools:partial", ("func", "args", "keywords", "attributes")),
    **{f"numpy.{core}.multiarray._reconstruct": _ARRAY for core in ("core", "_core")},
}
"""Common objects whose state is a tuple. Maps the callee to the class and the tuple's names."""


def hashable(keys: Sequence[object]) -> Sequence[object]:
    """Hashable keys for a dict or members for a set. Distinct ones stay distinct."""
    found = [key if type(key) is str else _key(key, i) for i, key in enumerate(keys)]
    try:
        return require_few_collisions(found)
    except ValueError as error:
        raise Refusal(f"holds a dict or a set in which {error}.") from None


def _key(key: Any, position: int) -> object:
    if type(key) is tuple:
        return tuple([_key(part, position) for part in key])
    if is_lazy(key):
        return as_key(left_out("torch:Tensor", ""), position)
    if isinstance(key, StandIn | Unresolved):
        return as_key(key, position)
    try:
        hash(key)
    except TypeError:
        return as_key(left_out(f"builtins:{type(key).__name__}", ""), position)
    return key


def class_of(node: Instance) -> str:
    return node.callee.id if type(node.callee) is Global else "builtins:object"


def stand_in(record: dict[str, Any], entries: Sequence[tuple[object, object]]) -> Recipe:
    """A stand-in node whose keys and children are built from `entries`."""

    def finish(parts: list[Any]) -> object:
        held = dict(zip(hashable(parts[: len(entries)]), parts[len(entries) :], strict=True))
        return STAND_IN.build(Unknown(record, tuple(held), {}), list(held.values()))

    parts = [key for key, _ in entries] + [value for _, value in entries]
    return Recipe(parts, finish, Mode.INSIDE, inert=True)


def object_record(name: str) -> dict[str, Any]:
    """A stand-in's JSON record. It lists no "fields", so it never matches a loaded class."""
    return {"type": "dataclass", "class": name}


def attributes(state: object, budget: Budget) -> dict[str, object]:
    found = fields_of(state, budget)
    return {"state": state} if found is None else found


def with_names(
    entries: list[tuple[object, object]], named: Iterable[tuple[str, object]]
) -> list[tuple[object, object]]:
    """`entries` and then `named`. A name that is taken gets a number."""
    taken = {key for key, _ in entries if type(key) is str}
    for name, value in named:
        while name in taken:
            name = f"{name}_{len(taken)}"
        taken.add(name)
        entries.append((name, value))
    return entries


def any_object(node: Instance, budget: Budget, loaded: Callable[[Global], type | None]) -> Recipe:
    """The stand-in for any object: its items or else its call's arguments, then its attributes."""
    if (known := _STATES.get(node.name)) and type(node.state) is tuple:
        name, names = known
        if len(names) == len(node.state) and not (node.items or node.pairs):
            described = zip(names, node.state, strict=True)
            return stand_in(object_record(name), [(key, x) for key, x in described if key])
    pairs = node.pairs or []
    entries = as_items(pairs)
    named = {} if node.state is node else attributes(node.state, budget)
    record = object_record(class_of(node))
    others: list[tuple[str, object]] = (
        [] if type(node.callee) is Global else [("call", node.callee)]
    )
    if node.keywords is not None:
        others += attributes(node.keywords, budget).items()
    if entries:
        # An "attribute dict" has each item twice.
        items = {key: value for key, value in entries if type(key) is str}
        own = {k: x for k, x in named.items() if k not in items or not _same(items[k], x)}
        plain = not (named or others or node.args or node.items or node.state is node)
        record |= {"type": "mapping"} if plain else {"mapping": True}
        others += [(k, x) for k, x in (("args", node.args), ("items", node.items)) if x]
        named = own
    elif node.items:
        entries = list(enumerate(node.items))
        if node.args:
            others.append(("args", node.args))
    else:
        entries = list(zip(_argument_names(node, loaded), node.args, strict=True))
    return stand_in(record, with_names(entries, [*named.items(), *others]))


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float) and a == b)


def _argument_names(node: Instance, loaded: Callable[[Global], type | None]) -> Sequence[object]:
    """The field names of a namedtuple whose class is loaded. Otherwise the positions."""
    cls: Any = (
        loaded(node.callee) if type(node.callee) is Global and node.new and node.args else None
    )
    if cls is not None and is_namedtuple(cls) and len(cls._fields) == len(node.args):
        return list(cls._fields)
    return range(len(node.args))


def omegaconf(node: Instance, mode: Mode, budget: Budget) -> Recipe | None:
    """A config as its keys and values, without the nodes that wrap them and link to each other."""
    fields = fields_of(node.state, budget) if node.name.startswith("omegaconf.") else None
    if not fields or "_parent" not in fields or not fields.keys() & {"_val", "_content"}:
        return None
    content = fields.get("_content", fields.get("_val"))
    if "_content" in fields and (pairs := pairs_of(content, budget)) is not None:
        entries = as_items(pairs)
        return stand_in({"type": "mapping", "class": class_of(node)}, entries)
    if "_content" in fields and type(content) is list:
        return stand_in(object_record(class_of(node)), list(enumerate(content)))
    return same_as(content, mode)


def _module_fields(node: object, budget: Budget) -> dict[str, Any] | None:
    """The attributes of a `torch.nn.Module`, with its three tables opened. Else None."""
    if type(node) is not Instance:
        return None
    traced = node.name == "torch.fx.graph_module.reduce_graph_module" and node.args
    fields = fields_of(node.args[0] if traced else node.state, budget)
    if not fields or any(fields.get(name) is None for name in _TABLES):
        return None
    tables = {name: fields_of(fields[name], budget) for name in _TABLES}
    return None if None in tables.values() else fields | tables


def _unsaved_buffers(fields: dict[str, Any], budget: Budget) -> set[str]:
    node = fields.get("_non_persistent_buffers_set")
    if type(node) is not Instance or node.callee != SET:
        return set()
    names = node.args[0] if node.args and type(node.args[0]) is list else node.items or []
    budget.spend(len(names))
    return {name for name in names if type(name) is str}


def _state(
    fields: dict[str, Any], prefix: str, above: list[object], budget: Budget
) -> Iterator[tuple[str, object]]:
    """The entries that `Module.state_dict` would give, in its order."""
    if len(above) > MAX_DEPTH:
        raise too_deep()
    unsaved = _unsaved_buffers(fields, budget)
    buffers = {name: x for name, x in fields["_buffers"].items() if name not in unsaved}
    # A quantized layer keeps its weights in an object of C++, which is in none of the tables.
    packed = {k: x for k, x in fields.items() if type(x) is Instance and "ScriptObject" in x.name}
    for name, node in (fields["_parameters"] | buffers | packed).items():
        budget.spend(len(above) + (len(prefix) + len(name)) // 16)
        if node is not None:
            view = view_of(node, budget)
            yield prefix + name, view.detached() if view else node
    for name, node in fields["_modules"].items():
        budget.spend(len(above) + (len(prefix) + len(name)) // 16)
        if node is None or any(node is x for x in above):
            continue
        if inner := _module_fields(node, budget):
            yield from _state(inner, f"{prefix}{name}.", [*above, node], budget)
        else:  # it pickles itself in a way of its own
            yield prefix + name, node


def whole_module(node: Instance, budget: Budget) -> Recipe | None:
    """A mapping like the module's state dict. Its other public attributes are static data."""
    if (fields := _module_fields(node, budget)) is None:
        return None
    state = dict(with_names([], _state(fields, "", [node], budget)))
    public = {name: x for name, x in fields.items() if not name.startswith("_")}

    def finish(parts: list[Any]) -> object:
        static = dict(zip(public, map(_without_arrays, parts[len(state) :]), strict=False))
        record: dict[str, Any] = {"type": "mapping", "class": class_of(node)}
        if static:
            record["static"] = {k: Encoder().value(x, static=True) for k, x in static.items()}
        return STAND_IN.build(Unknown(record, tuple(state), static), parts[: len(state)])

    # The names are parts only so that their length counts against the limits.
    return Recipe([*state.values(), *public.values(), *state], finish, Mode.INSIDE, inert=True)


def _without_arrays(value: object) -> object:
    """Replace a value that holds arrays, since static data is saved inside the manifest."""
    leaves = (x for x in Flat(value).leaves if not isinstance(x, np.generic))
    if any(is_array(x) or is_tensor(x) for x in leaves):
        return left_out("torch:Tensor", "outside the state dict")
    return value
