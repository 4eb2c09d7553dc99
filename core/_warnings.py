"""Warnings that point at the user's own line."""

from __future__ import annotations

import sys
import warnings

_NOT_USERS = ("pytree_nb", "contextlib")


def warn(message: str) -> None:
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
