"""Calling a function later, with the values that its outer variables have now.

A lazy map that is made in a loop runs after the loop, when the loop's variable has moved on.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from .._runtime.text import listing
from .live_inputs import StaleError
from .outer_values import OuterValue, stale

_UNSET = object()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@functools.lru_cache(maxsize=256)
def _names(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(x.argval for x in _instructions(code) if x.opname in operations)


def _content(cell: CellType) -> object:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents
    return _UNSET


def _function_in(call: object) -> FunctionType | None:
    while isinstance(call, functools.partial | MethodType):
        call = call.func if isinstance(call, functools.partial) else call.__func__
    return call if isinstance(call, FunctionType) else None


def _out_of_reach(call: object) -> Iterator[FunctionType]:
    """The functions that a callable holds in places where no copy can be put, as `jax.jit` does."""
    held = [getattr(call, name, None) for name in ("__wrapped__", "pyfunc")]
    if isinstance(call, functools.partial):
        held = [*call.args, *call.keywords.values()]
        yield from _out_of_reach(call.func)
    elif isinstance(call, FunctionType):
        held = [*(call.__defaults__ or ()), *(call.__kwdefaults__ or {}).values()]
    else:
        held.append(type(call).__call__)
    yield from filter(None, map(_function_in, held))


def _rebound(what: str) -> StaleError:
    return stale(what, "To keep the old value, make it a default argument of the function")


def _bound_values(call: object) -> Iterator[tuple[str, object]]:
    """The arguments that come with a callable, and the object that it is or belongs to."""
    while isinstance(call, functools.partial):
        yield from (("an argument", x) for x in (*call.args, *call.keywords.values()))
        call = call.func
    if isinstance(call, FunctionType):
        defaults = *(call.__defaults__ or ()), *(call.__kwdefaults__ or {}).values()
        yield from (("a default argument", x) for x in defaults)
    elif isinstance(call, MethodType) or _function_in(type(call).__call__):
        yield "self", call.__self__ if isinstance(call, MethodType) else call


@dataclass
class _Module:
    """A module's variables, those of them that were read with their values, and those assigned."""

    variables: dict[str, object]
    read: dict[str, object] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)

    def moved(self) -> list[str]:
        now = self.variables.get
        return [
            k for k, x in self.read.items() if k not in self.assigned and now(k, _UNSET) is not x
        ]


class BoundFunction:
    """A function, and what the variables that it reads referred to when this was made.

    The functions that it wraps, and those of its own module that it calls, count as part of it.
    A variable that they assign themselves stays shared. What a variable refers to is not copied:
    if anything but such a function changes it, a call raises `StaleError`.
    """

    def __init__(self, call: Callable[..., object], *, outermost: bool = True) -> None:
        self._call = call
        self._hidden = (
            [BoundFunction(x, outermost=False) for x in _out_of_reach(call)] if outermost else []
        )
        self._functions: dict[FunctionType, _Module] = {}
        self._modules: dict[int, _Module] = {}
        self._cells: dict[int, tuple[CellType, object]] = {}
        self._cell_names: dict[int, str] = {}
        waiting, shared = [_function_in(call)], set[int]()
        while waiting:
            if (function := waiting.pop()) and function not in self._functions:
                waiting += [*self._note_globals(function), *self._note_cells(function, shared)]
        self._cells = {key: x for key, x in self._cells.items() if key not in shared}
        self._outer = self._outer_values() if outermost else []

    def _outer_values(self) -> list[OuterValue]:
        parts = [self, *self._hidden]
        values = {id(x): (name, x) for part in parts for name, x in part._read_values()}
        functions = {function for part in parts for function in part._functions}
        names = _attribute_names(functions, {type(x) for _, x in values.values()})
        return [OuterValue(name, x, names) for name, x in values.values()]

    def _read_values(self) -> Iterator[tuple[str, object]]:
        for call in (self._call, *self._functions):
            yield from _bound_values(call)
        yield from ((self._cell_names[key], x) for key, (_, x) in self._cells.items())
        for module in self._modules.values():
            yield from ((k, x) for k, x in module.read.items() if k not in module.assigned)

    def _note_globals(self, function: FunctionType) -> list[FunctionType]:
        code, variables = function.__code__, function.__globals__
        module = self._modules.setdefault(id(variables), _Module(variables))
        self._functions[function] = module
        read = {name: variables[name] for name in _names(code, "LOAD_GLOBAL") if name in variables}
        module.read |= read
        module.assigned |= _names(code, "STORE_GLOBAL", "DELETE_GLOBAL")
        return [x for x in map(_function_in, read.values()) if x and x.__globals__ is variables]

    def _note_cells(self, function: FunctionType, shared: set[int]) -> list[FunctionType | None]:
        code, cells = function.__code__, function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in _names(code, "STORE_DEREF", "DELETE_DEREF") or _content(cell) is _UNSET:
                shared.add(id(cell))
            self._cells[id(cell)], self._cell_names[id(cell)] = (cell, _content(cell)), name
        return [_function_in(_content(cell)) for cell in cells]

    def __call__(self, path: str, *inputs: object) -> object:
        """Call the function on `inputs`, for the leaf at `path`."""
        with ExitStack() as stack:
            for value in self._outer:
                stack.enter_context(value.unchanged(path))
            return self._as_it_was()(*inputs)

    def __reduce__(self) -> tuple[object, ...]:
        for value in self._outer:
            with value.unchanged(""):
                pass
        return functools.partial, (_without_path, self._as_it_was())

    def _has_changed(self) -> bool:
        cells = (_content(cell) is not value for cell, value in self._cells.values())
        return any(cells) or any(module.moved() for module in self._modules.values())

    def _as_it_was(self) -> Callable[..., object]:
        if any(inner._has_changed() for inner in self._hidden):
            raise _rebound("a variable that its function reads")
        if not self._has_changed():
            return self._call
        for module in self._modules.values():
            if module.assigned and module.moved():  # a copy would lose its assignments
                raise _rebound(listing(sorted(module.moved())))
        tables = {id(x): dict(x.variables) for x in self._modules.values() if not x.assigned}
        cells = {key: CellType() for key in self._cells}
        copies = {
            function: _copy(function, tables.get(id(module), module.variables), cells)
            for function, module in self._functions.items()
        }
        for key, (_, value) in self._cells.items():
            cells[key].cell_contents = _with_copies(value, copies)
        for module in self._modules.values():
            earlier = {name: _with_copies(x, copies) for name, x in module.read.items()}
            tables.get(id(module), {}).update(earlier)
        call: Callable[..., object] = _with_copies(self._call, copies)
        return call


def _without_path(call: Callable[..., object], path: str, *inputs: object) -> object:
    return call(*inputs)


def _attribute_names(functions: set[FunctionType], classes: set[type]) -> set[str]:
    """The attributes that these functions mention, and the methods of their modules that they call.

    Args:
        classes: Where to look for those methods, and for properties.
    """
    homes = {id(function.__globals__) for function in functions}
    members = [item for cls in classes for base in cls.__mro__ for item in vars(base).items()]
    names, waiting = set[str](), list(functions)
    while waiting:
        new = _names(waiting.pop().__code__, "LOAD_ATTR", "LOAD_METHOD") - names
        names |= new
        called = (x.fget if isinstance(x, property) else x for name, x in members if name in new)
        waiting += [x for x in map(_function_in, called) if x and id(x.__globals__) in homes]
    return names


def _copy(old: FunctionType, module: dict[str, object], cells: dict[int, CellType]) -> FunctionType:
    closure = tuple(cells.get(id(cell), cell) for cell in old.__closure__ or ())
    new = FunctionType(old.__code__, module, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
    return new


def _with_copies(value: Any, copies: dict[FunctionType, FunctionType]) -> Any:
    if _function_in(value) not in copies:
        return value
    if isinstance(value, functools.partial):
        return functools.partial(_with_copies(value.func, copies), *value.args, **value.keywords)
    if isinstance(value, MethodType):
        return MethodType(_with_copies(value.__func__, copies), value.__self__)
    return copies[value]
