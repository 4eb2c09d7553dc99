"""Calling a function later, with the values that its outer variables had when it was bound.

A lazy map that is made in a loop runs after the loop, when the loop's variable has moved on.
`BoundFunction` restores the variables, and `OuterValue` detects a change inside one of them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .._arrays.dispatch import spec_of
from .._runtime.text import listing
from .live_inputs import StaleError, block_hashes, can_change
from .reachable import (
    SCALARS,
    UNSET,
    Route,
    cell_value,
    globals_read,
    is_opaque,
    names_used,
    operands,
    reachable,
)

_ITEM_BYTES, _ARRAY_BYTES = 1 << 10, 64 << 10
"""Comparing one item, and opening one array, take about as long as hashing this many bytes."""
_BYTES_PER_CALL = 1 << 20
"""The budget for checking in one call. A larger value is checked once in several calls."""


def _function_in(call: object) -> FunctionType | None:
    while isinstance(call, functools.partial | MethodType):
        call = call.func if isinstance(call, functools.partial) else call.__func__
    return call if isinstance(call, FunctionType) else None


def _bound_values(call: Any) -> Iterator[tuple[str, object]]:
    """The values that are bound to a function: partial arguments, defaults and `self`."""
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
class _ModuleGlobals:
    """A module's globals, with the ones that the functions read, and the names they assign."""

    variables: dict[str, object]
    read: dict[str, object] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)

    def kept(self) -> dict[str, object]:
        return {name: x for name, x in self.read.items() if name not in self.assigned}


class BoundFunction:
    """A function, with a snapshot of the globals and closure variables that it reads.

    The functions that it wraps, and the ones that it calls in its own module, count as part of it.
    A variable that these functions assign stays shared. Everything else that they can read is
    watched: if other code changes it, a call raises `StaleError`.
    """

    def __init__(self, call: Callable[..., object]) -> None:
        self._call = call
        self._functions: dict[FunctionType, _ModuleGlobals] = {}
        self._modules: dict[int, _ModuleGlobals] = {}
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
        module = self._modules.setdefault(id(variables), _ModuleGlobals(variables))
        self._functions[function] = module
        module.read |= read
        module.assigned |= operands(function.__code__, "STORE_GLOBAL", "DELETE_GLOBAL")
        return [x for x in map(_function_in, read.values()) if x and x.__globals__ is variables]

    def _note_cells(self, function: FunctionType, shared: set[int]) -> list[FunctionType | None]:
        code, cells = function.__code__, function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in operands(code, "STORE_DEREF", "DELETE_DEREF") or cell_value(cell) is UNSET:
                shared.add(id(cell))
            self._cells[id(cell)] = name, cell, cell_value(cell)
        return [_function_in(cell_value(cell)) for cell in cells]

    def _watched(self) -> Iterator[tuple[str, object, bool]]:
        """Each value to watch: its name, itself, and whether a variable refers to it directly."""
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
        """The function, or a copy that sees the old values if a variable has been reassigned.

        `earlier` maps the id of a list or dict that has changed to a copy of its old contents.
        """

        def has_moved(now: object, value: object) -> bool:
            return now is not value or id(value) in earlier

        moved = any(has_moved(cell_value(cell), x) for _, cell, x in self._cells.values())
        for module in self._modules.values():
            now = module.variables.get
            names = sorted(k for k, x in module.kept().items() if has_moved(now(k, UNSET), x))
            if names and module.assigned:  # a copy would lose its assignments
                advice = "To keep the old value, make it a default argument of the function"
                raise _stale_error(listing(names), advice)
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


@dataclass
class _SharedUse:
    """The state that all lazy maps share about one outer value.

    Attributes:
        written: The parts that a mapped function has changed itself, such as a log or a counter.
        running: A token for each call that is under way.
    """

    value: object
    written: set[Route] = field(default_factory=set)
    running: set[object] = field(default_factory=set)


_USES: weakref.WeakValueDictionary[int, _SharedUse] = weakref.WeakValueDictionary()


def _fingerprints(parts: dict[Route, Any]) -> dict[Route, object]:
    """A shallow fingerprint of each part. It ignores changes inside the part's children."""
    firsts: dict[int, Route] = {}

    def fingerprint(route: Route, part: Any) -> object:
        cls = type(part)
        if cls in SCALARS:
            return cls, repr(part) if cls in (float, complex) else part  # NaN equals nothing
        if cls in (dict, list, tuple) and not part:  # empty tuples are all one object
            return cls, 0
        if (first := firsts.setdefault(id(part), route)) != route:
            return first
        if can_change(part) or issubclass(cls, np.generic):
            return spec_of(part)[:2], block_hashes(part)
        if is_opaque(part) or issubclass(cls, type | ModuleType):
            return id(part)
        if cls is FunctionType:
            return part.__code__
        return cls, len(part) if cls in (dict, list, tuple) else None

    return {route: fingerprint(route, part) for route, part in parts.items()}


class OuterValue:
    """A value that a function reads from outside, with a deep fingerprint of its contents.

    Args:
        name: What an error calls it.
        names: The attributes that the function's code mentions.
        is_variable: Whether the function can be given another object in its place.
    """

    def __init__(self, name: str, value: Any, names: Set[str], is_variable: bool) -> None:
        self._name, self._names, self._use = (
            name,
            names,
            _USES.setdefault(id(value), _SharedUse(value)),
        )
        self.value = self._given = value
        self._copy = value.copy() if is_variable and type(value) in (dict, list) else value
        self._parts = reachable(value, names)  # held, so that no other object gets their ids
        self._before = _fingerprints(self._parts)
        arrays = {id(x): x for x in self._parts.values() if can_change(x)}.values()
        self._cost = _ITEM_BYTES * len(self._parts)
        self._cost += sum(_ARRAY_BYTES + spec_of(x).nbytes for x in arrays)
        self._unchecked: set[str] = set()

    def _changes(self, value: object) -> set[Route]:
        now = _fingerprints(reachable(value, self._names, self._use.written))
        changed = {route for route, x in now.items() if self._before.get(route, self) != x}
        return changed - self._use.written  # another thread may just have extended `written`

    def _is_due(self, path: str) -> bool:
        """Whether to check the value for this leaf. Checking for every leaf would be quadratic.

        A leaf that comes up again is always checked, so every pass over the tree has a check.
        """
        since = self._unchecked
        return not since or path in since or len(since) * _BYTES_PER_CALL >= self._cost

    @contextmanager
    def as_it_was(self, path: str) -> Iterator[object]:
        """The value for the call on one leaf. Changes during the call count as the function's."""
        use = self._use
        if is_due := self._is_due(path):
            self._unchecked = set()
            if not self._changes(self.value):
                self._given = self.value
            elif not self._changes(self._copy):
                self._given = self._copy
            elif not use.running:
                raise self._stale()
        self._unchecked.add(path)
        use.running.add(token := object())
        try:
            yield (given := self._given)
        finally:
            if is_due and (changes := self._changes(given)) and given is self.value:
                # Not every call is watched if the value is large, so other writes would be missed.
                use.written |= changes if self._cost <= _BYTES_PER_CALL else {()}
            use.running.discard(token)
        if is_due and changes and given is not self.value:  # the user would never see that write
            raise self._stale()

    def _stale(self) -> StaleError:
        self._unchecked = set()
        return _stale_error(
            f"the contents of {self._name}", "Make the map again, or give it a copy"
        )


def _stale_error(what: str, advice: str) -> StaleError:
    return StaleError(
        f"A lazy map runs when its result is read, and {what} changed after it was made. {advice}."
    )
