"""Tables of operations: what each takes and gives, and how a request reaches its handler."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from .validation import conforms, faults
from .wire import RefusalError, text

Reply = Mapping[str, object]
"""The fields of one of the replies in `messages`."""

Model = TypeVar("Model")
Request = TypeVar("Request")
Result = TypeVar("Result", bound=Reply)


class Operation(Generic[Model]):
    """One kind of request to a model. Its handler sees only arguments of the type `request`."""

    def __init__(
        self,
        request: type[Request],
        reply: type[Result],
        handler: Callable[[Model, Request], Result],
    ) -> None:
        def run(model: Model, op: str, args: object) -> Reply:
            if not conforms(args, request):
                fault = next(faults(args, request, "args"))
                raise RefusalError(text(f"The request {op!r} is malformed: {fault}."))
            return handler(model, args)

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
