"""Everything that a function can read through one value: items, attributes, state and variables.

An object is followed only into the attributes that the user's code names. Where a library's code
may read it, all the state that it would pickle is followed, which leaves out its caches.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .._arrays.dispatch import is_array
from .._tree.state_node_types import attributes

Route = tuple[object, ...]
"""The attributes and positions that lead from a value to one of its parts."""

SCALARS = (bool, int, float, complex, str, bytes, type(None))
UNSET = object()

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_OPERATORS = {
    f"__{name}__"
    for name in ("call", "getattr", "getitem", "iter", "len", "bool", "float", "array", "neg")
} | {f"__{r}{name}__" for r in ("", "r") for name in ("add", "sub", "mul", "truediv", "matmul")}
"""The methods that code calls without naming them."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def operands(code: CodeType, *operations: str) -> frozenset[str]:
    """The names that these opcodes act on in `code`, including its nested functions."""
    found = (x.argval for x in _instructions(code) if x.opname in operations)
    return frozenset(x for x in found if isinstance(x, str))


def globals_read(function: FunctionType) -> dict[str, object]:
    variables = function.__globals__
    return {x: variables[x] for x in operands(function.__code__, "LOAD_GLOBAL") if x in variables}


def cell_value(cell: CellType) -> object:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents
    return UNSET


def _is_library(module: object) -> bool:
    """Whether the module of this name is installed, and so is not the user's own code."""
    package = str(module).partition(".")[0]
    if package == "__main__":
        return False
    spec = getattr(sys.modules.get(package), "__spec__", None)
    home = str(spec and (spec.origin or spec.submodule_search_locations))
    is_installed = "site-packages" in home or "dist-packages" in home
    return is_installed or package == "pytree_nb" or package in sys.stdlib_module_names


def _is_users_function(value: object) -> bool:
    """Whether `value` is a function that the user wrote."""
    return type(value) is FunctionType and not _is_library(value.__globals__.get("__name__"))


def _named(table: Mapping[str, object], names: Set[str]) -> dict[object, object]:
    return {name: table[name] for name in sorted(names & table.keys())}


def _own_members(cls: type, names: Set[str]) -> dict[object, object]:
    own = (base for base in cls.__mro__ if not _is_library(base.__module__))
    return {(x.__name__, k): v for x in own for k, v in _named(vars(x), names).items()}


def _state(value: Any) -> object:
    """The state that pickle would save for `value`, or else its id and attributes."""
    try:
        recipe = value.__reduce_ex__(4)
        if not isinstance(recipe, str):
            return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
    except Exception:  # whatever cannot be pickled says so in a way of its own
        pass
    return [id(value), attributes(value)]


def _object_parts(value: object, names: Set[str]) -> dict[object, object]:
    cls, own, names = type(value), attributes(value), names | _OPERATORS
    parts = _named(own, names) | _own_members(cls, names)
    if any(type(x) in _LOCKS for x in own.values()):  # a pool or a client, which threads change
        return parts
    served = (x for x in cls.__mro__ if _is_library(x.__module__) and names & vars(x).keys())
    return parts | {"__getstate__": _state(value)} if not parts or any(served) else parts


def _parts(value: Any, names: Set[str]) -> dict[object, object]:
    cls = type(value)
    if cls is list or cls is tuple:
        return dict(enumerate(value))
    if cls is dict:
        return dict(enumerate(x for item in list(value.items()) for x in item))
    if cls is FunctionType:
        cells = zip(
            value.__code__.co_freevars, map(cell_value, value.__closure__ or ()), strict=True
        )
        variables = dict(cells) | (globals_read(value) if _is_users_function(value) else {})
        return {**variables, "__defaults__": (value.__defaults__, value.__kwdefaults__)}
    if cls in (MethodType, property, staticmethod, classmethod):
        return {x: getattr(value, x) for x in ("__func__", "__self__", "fget") if hasattr(value, x)}
    if issubclass(cls, type):
        return _own_members(value, names | _OPERATORS | {"__init__", "__post_init__"})
    if issubclass(cls, ModuleType):
        found = _named(vars(value), names)
        if not _is_library(value.__name__):
            return found
        return {k: x for k, x in found.items() if isinstance(x, (*SCALARS, ModuleType))}
    return {} if is_opaque(value) else _object_parts(value, names)


def is_opaque(value: object) -> bool:
    """Whether the search stops at `value`: a scalar, an array, or one of our own objects."""
    cls = type(value)
    is_ours = str(cls.__module__).startswith("pytree_nb") and not issubclass(cls, functools.partial)
    return cls in SCALARS or cls is CodeType or is_ours or is_array(value)


def reachable(value: object, names: Set[str], skipped: Collection[Route] = ()) -> dict[Route, Any]:
    """Each part of `value`, nearest first. Shared parts are followed only along their first route.

    Args:
        names: The attributes that the user's code mentions.
    """
    found: dict[Route, object] = {}
    seen = set[int]()
    waiting = deque[tuple[Route, object]]([((), value)])
    while waiting:
        route, part = waiting.popleft()
        if route not in skipped:
            found[route] = part
            if type(part) not in SCALARS and id(part) not in seen:
                seen.add(id(part))
                waiting += (((*route, key), x) for key, x in _parts(part, names).items())
    return found


def names_used(functions: Iterable[FunctionType], values: Collection[object]) -> set[str]:
    """The attribute names in these functions, and in the user's functions that they may call."""
    names = set[str]()
    while True:
        count = len(names)
        for function in functions:  # a constant may be the name for `getattr`
            names |= operands(function.__code__, "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
        if count and len(names) == count:
            return names
        names.add("__call__")
        functions = [
            x for value in values for x in reachable(value, names).values() if _is_users_function(x)
        ]
