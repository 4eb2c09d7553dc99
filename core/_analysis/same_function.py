"""Whether two live functions of one name have the same code. A checkpoint keeps only the name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType

_COMPARING: ContextVar[frozenset[tuple[int, int]]] = ContextVar("comparing", default=frozenset())


def _code(code: CodeType) -> object:
    """The bytecode, names and constants of `code`, without its line numbers."""
    constants = [_code(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    return [code.co_code, code.co_names, constants]


def _parts(function: object) -> list[object] | None:
    if isinstance(function, functools.partial):
        return [function.func, function.args, function.keywords]
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, FunctionType):
        captured = inspect.getclosurevars(function).nonlocals
        return [_code(function.__code__), function.__defaults__, function.__kwdefaults__, captured]
    return [function.__wrapped__] if hasattr(function, "__wrapped__") else None


def same_function(a: object, b: object, differ: Callable[[object, object], object]) -> bool | None:
    """Compare two functions' code and captured values. None if either cannot be inspected."""
    first, second = _parts(a), _parts(b)
    if first is None or second is None:
        return None
    if (pair := (id(a), id(b))) in _COMPARING.get():  # a function may capture itself
        return True
    token = _COMPARING.set(_COMPARING.get() | {pair})
    try:
        return not differ(first, second)
    finally:
        _COMPARING.reset(token)
