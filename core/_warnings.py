"""Our warnings, which point at the user's own line."""

from __future__ import annotations

import sys
import warnings

from ._remedies import Remedy, message_of

_NOT_USERS = ("pytree_nb", "contextlib", "heapq", "torch")


class PytreeWarning(UserWarning):
    """The class of every warning of pytree-nb, for Python's warning filters.

    >>> import warnings
    >>> import pytree_nb as pt
    >>> with warnings.catch_warnings(action="error", category=pt.PytreeWarning):
    ...     pt.save({"empty": {}}, "state.npz")
    Traceback (most recent call last):
    pytree_nb.PytreeWarning: ...
    """

    __module__ = "pytree_nb"

    @property
    def remedies(self) -> list[Remedy]:
        """The options that the message offers. Read it to learn which of them to use together."""
        return message_of(self).remedies


def warn(message: str, *, again: bool = False) -> None:
    """Python shows the same warning from the same line only once, unless `again` is set."""
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_USERS:
        frame, level = frame.f_back, level + 1
    warning, module = PytreeWarning(message_of(message)), frame.f_globals.get("__name__", "")
    if again:
        warnings.warn_explicit(warning, None, frame.f_code.co_filename, frame.f_lineno, module)
    else:
        warnings.warn(warning, stacklevel=level)
