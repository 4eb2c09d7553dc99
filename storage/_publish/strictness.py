"""The refusal of a model that would load and compute the wrong thing."""

from __future__ import annotations

from ...core._remedies import Message, Remedy
from ...core._warnings import warn
from .._errors import UsageError


def refuse(cause: str, *, strict: bool) -> None:
    """Raise, or only warn if the user has passed `strict=False`."""
    if strict:
        raise UsageError(
            Message(cause, " To go on all the same, pass ", Remedy("strict", False), ".")
        )
    warn(cause)
