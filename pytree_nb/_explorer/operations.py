"""Tables of operations, and the validation of decoded JSON against the types of their messages."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from types import NoneType, UnionType
from typing import (
    Any,
    Generic,
    Literal,
    TypeGuard,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from .wire import RefusalError, text

Reply = Mapping[str, object]
"""The fields of one of the replies in `messages`."""

T = TypeVar("T")
Model = TypeVar("Model")
Request = TypeVar("Request")
Result = TypeVar("Result", bound=Reply)

_NOUNS: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    bytes: "bytes",
    NoneType: "null",
    list: "a list",
    tuple: "a list",
}
_ALSO_ACCEPTED: dict[object, type] = {float: int, tuple: list}


class Operation(Generic[Model]):
    """One kind of request to a model. Its handler sees only arguments of the type `request`."""

    def __init__(
        self,
        request: type[Request],
        reply: type[Result],
        handler: Callable[[Model, Request], Result],
    ) -> None:
        def run(model: Model, op: str, args: object) -> Reply:
            return handler(model, validated(args, request, "args", f"The request {op!r}"))

        self.request: type = request
        self.reply: type = reply
        self.run = run


def dispatch(
    operations: Mapping[str, Operation[Model]], model: Model, op: object, args: object
) -> Reply:
    """The reply of `model` to a request, which may be anything that JSON can hold."""
    if not isinstance(op, str) or op not in operations:
        raise RefusalError(f"There is no operation {reprlib.repr(op)} here.")
    return operations[op].run(model, op, args)


def validated(value: object, declared: type[T], name: str, what: str = "The request") -> T:
    """`value`, if it is of the type `declared`. The error calls it `name`, in `what`."""
    if conforms(value, declared):
        return value
    raise RefusalError(text(f"{what} is malformed: {next(faults(value, declared, name))}."))


def conforms(value: object, declared: type[T]) -> TypeGuard[T]:
    return next(faults(value, declared, ""), None) is None


def faults(value: object, declared: object, name: str) -> Iterator[str]:
    """The ways in which `value`, which is called `name`, is not of the type `declared`."""
    fitting = [x for x in choices(declared) if _is_of_kind(value, x)]
    if fitting:
        yield from min((list(_faults_inside(value, x, name)) for x in fitting), key=len)
    else:
        expected = " or ".join(dict.fromkeys(map(_noun, choices(declared))))
        yield f"{name} must be {expected}, not {reprlib.repr(value)}"


def choices(declared: object) -> tuple[object, ...]:
    """The members of a union, or else the type alone."""
    return get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,)


def fields_of(declared: object) -> tuple[Mapping[str, object], frozenset[str]]:
    """The types of a TypedDict's fields, and the names of those that must be there."""
    return _field_types(declared), vars(declared)["__required_keys__"]


_field_types = functools.cache(get_type_hints)


def _noun(declared: object) -> str:
    if get_origin(declared) is Literal:
        return " or ".join(map(repr, get_args(declared)))
    return _NOUNS.get(get_origin(declared) or declared, "an object")


def _is_of_kind(value: object, declared: object) -> bool:
    if declared in (object, Any):
        return True
    if get_origin(declared) is Literal:
        return value in get_args(declared)
    kind = dict if is_typeddict(declared) else get_origin(declared) or declared
    return type(value) in (kind, _ALSO_ACCEPTED.get(kind))


def _faults_inside(value: object, declared: object, name: str) -> Iterator[str]:
    parts = get_args(declared)
    if declared in (object, Any):
        return
    if isinstance(value, dict) and is_typeddict(declared):
        types, required = fields_of(declared)
        yield from (f"{name}.{key} is missing" for key in sorted(required - value.keys()))
        for key, item in value.items():
            if key in types:
                yield from faults(item, types[key], f"{name}.{key}")
            else:
                yield f"{name} takes no {reprlib.repr(key)}"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from faults(item, parts[1], f"{name}[{reprlib.repr(key)}]")
    elif isinstance(value, list | tuple):
        if get_origin(declared) is list:
            parts *= len(value)
        if len(parts) != len(value):
            yield f"{name} must have {len(parts)} items, not {len(value)}"
        for i, (item, part) in enumerate(zip(value, parts, strict=False)):
            yield from faults(item, part, f"{name}[{i}]")
