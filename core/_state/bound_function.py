"""Calling a function later, with the values that its outer variables have now.

A lazy map that is made in a loop runs after the loop, when the loop's variable has moved on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any

from .._runtime.text import listing
from .outer_values import OuterValue, stale
from .reachable import SCALARS, UNSET, content, globals_read, names_used, operands


def _function_in(call: object) -> FunctionType | None:
    while isinstance(call, functools.partial | MethodType):
        call = call.func if isinstance(call, functools.partial) else call.__func__
    return call if isinstance(call, FunctionType) else None


def _bound_values(call: Any) -> Iterator[tuple[str, object]]:
    """The arguments that come with a function, and the object that it belongs to."""
    while not isinstance(call, FunctionType):
        if isinstance(call, MethodType):
            yield "self", call.__self__
            call = call.__func__
        else:
            yield from (("an argument", x) for x in (*call.args, *call.keywords.values()))
            call = call.func
    defaults = *(call.__defaults__ or ()), *(call.__kwdefaults__ or {}).values()
    yield from (("a default argument", x) for x in defaults)


@dataclass
class _Module:
    """A module's variables, those of them that were read with their values, and those assigned."""

    variables: dict[str, object]
    read: dict[str, object] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)

    def kept(self) -> dict[str, object]:
        return {name: x for name, x in self.read.items() if name not in self.assigned}


class BoundFunction:
    """A function, and what the variables that it reads referred to when this was made.

    The functions that it wraps, and those of its own module that it calls, count as part of it.
    A variable that they assign themselves stays shared. All else that they can read is watched:
    if anything but such a function changes it, a call raises `StaleError`.
    """

    def __init__(self, call: Callable[..., object]) -> None:
        self._call = call
        self._functions: dict[FunctionType, _Module] = {}
        self._modules: dict[int, _Module] = {}
        self._cells: dict[int, tuple[str, CellType, object]] = {}
        waiting, shared = [_function_in(call)], set[int]()
        while waiting:
            if (function := waiting.pop()) and function not in self._functions:
                waiting += [*self._note_globals(function), *self._note_cells(function, shared)]
        self._cells = {key: x for key, x in self._cells.items() if key not in shared}
        watched = {(id(x), is_variable): (name, x) for name, x, is_variable in self._watched()}
        watched = {key: x for key, x in watched.items() if type(x[1]) not in SCALARS}
        names = names_used(self._functions, [x for _, x in watched.values()])
        self._outer = [
            OuterValue(*x, names, is_variable) for (_, is_variable), x in watched.items()
        ]

    def _note_globals(self, function: FunctionType) -> list[FunctionType]:
        variables, read = function.__globals__, globals_read(function)
        module = self._modules.setdefault(id(variables), _Module(variables))
        self._functions[function] = module
        module.read |= read
        module.assigned |= operands(function.__code__, "STORE_GLOBAL", "DELETE_GLOBAL")
        return [x for x in map(_function_in, read.values()) if x and x.__globals__ is variables]

    def _note_cells(self, function: FunctionType, shared: set[int]) -> list[FunctionType | None]:
        code, cells = function.__code__, function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in operands(code, "STORE_DEREF", "DELETE_DEREF") or content(cell) is UNSET:
                shared.add(id(cell))
            self._cells[id(cell)] = name, cell, content(cell)
        return [_function_in(content(cell)) for cell in cells]

    def _watched(self) -> Iterator[tuple[str, object, bool]]:
        """The name and value of all that it reads, and whether that is a variable's own value."""
        variables = [(name, x) for name, _, x in self._cells.values()]
        variables += [item for module in self._modules.values() for item in module.kept().items()]
        for name, value in [("what its function reads", self._call), *variables]:
            if _function_in(value) in self._functions:
                yield from ((*bound, False) for bound in _bound_values(value))
            else:
                yield name, value, True

    def __call__(self, path: str, *inputs: object) -> object:
        """Call the function on `inputs`, for the leaf at `path`."""
        with self._as_it_was(path) as call:
            return call(*inputs)

    def __reduce__(self) -> tuple[object, ...]:
        with self._as_it_was("") as call:
            return functools.partial, (_without_path, call)

    @contextmanager
    def _as_it_was(self, path: str) -> Iterator[Callable[..., object]]:
        with ExitStack() as stack:
            given = [(x.value, stack.enter_context(x.as_it_was(path))) for x in self._outer]
            yield self._rebound({id(value): x for value, x in given if x is not value})

    def _rebound(self, earlier: dict[int, object]) -> Callable[..., object]:
        """The function, or a copy if a variable has moved. `earlier` has old lists and dicts."""

        def has_moved(now: object, value: object) -> bool:
            return now is not value or id(value) in earlier

        moved = any(has_moved(content(cell), x) for _, cell, x in self._cells.values())
        for module in self._modules.values():
            now = module.variables.get
            names = sorted(k for k, x in module.kept().items() if has_moved(now(k, UNSET), x))
            if names and module.assigned:  # a copy would lose its assignments
                advice = "To keep the old value, make it a default argument of the function"
                raise stale(listing(names), advice)
            moved |= bool(names)
        if not moved:
            return self._call
        tables = {id(x): dict(x.variables) for x in self._modules.values() if not x.assigned}
        cells = {key: CellType() for key in self._cells}
        copies: dict[int, Any] = earlier | {
            id(function): _copy(function, tables.get(id(module), module.variables), cells)
            for function, module in self._functions.items()
        }
        for key, (_, _, value) in self._cells.items():
            cells[key].cell_contents = _with_copies(value, copies)
        for module in self._modules.values():
            values = {name: _with_copies(x, copies) for name, x in module.read.items()}
            tables.get(id(module), {}).update(values)
        call: Callable[..., object] = _with_copies(self._call, copies)
        return call


def _without_path(call: Callable[..., object], path: str, *inputs: object) -> object:
    return call(*inputs)


def _copy(old: FunctionType, module: dict[str, object], cells: dict[int, CellType]) -> FunctionType:
    closure = tuple(cells.get(id(cell), cell) for cell in old.__closure__ or ())
    new = FunctionType(old.__code__, module, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
    return new


def _with_copies(value: Any, copies: dict[int, Any]) -> Any:
    if id(_function_in(value)) not in copies or isinstance(value, FunctionType):
        return copies.get(id(value), value)
    if isinstance(value, functools.partial):
        return functools.partial(_with_copies(value.func, copies), *value.args, **value.keywords)
    return MethodType(_with_copies(value.__func__, copies), value.__self__)
