"""Listeners for changes of variables outside any cell, as by an action of the widget."""

from __future__ import annotations

from collections.abc import Callable

listeners: list[Callable[[], list[str]]] = []
"""Each is called after such a change, and gives lines for the user to read. None may raise."""


def announce() -> list[str]:
    return [line for listener in list(listeners) for line in listener()]
