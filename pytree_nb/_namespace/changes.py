"""Telling others that variables have changed outside any cell, as by a widget's action."""

from __future__ import annotations

from collections.abc import Callable

listeners: list[Callable[[], list[str]]] = []
"""Each is called after such a change, and gives lines for the user to read. None may raise."""


def announce() -> list[str]:
    return [line for listener in list(listeners) for line in listener()]
