"""Telling a fault of the installed libraries from a fault of the data that they were given."""

from __future__ import annotations

import traceback


def library_fault(error: BaseException) -> BaseException | None:
    """The exception in `error`'s chain of causes that a broken library raised, or None.

    A missing module or attribute counts as such, and so does anything raised during an import.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        frames = traceback.walk_tb(cause.__traceback__)
        importing = any(frame.f_code.co_name == "<module>" for frame, _ in frames)
        if importing or isinstance(cause, ImportError | AttributeError):
            return cause
        seen.append(cause)
        cause = cause.__cause__
    return None
