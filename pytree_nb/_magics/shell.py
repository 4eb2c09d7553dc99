"""The parts of IPython's objects that the magics use. IPython's own classes have few types."""

from __future__ import annotations

from typing import Protocol


class Shell(Protocol):
    """The shell that runs a magic."""

    user_ns: dict[str, object]
    user_global_ns: dict[str, object]
    user_ns_hidden: dict[str, object]


class CompletionEvent(Protocol):
    """A press of Tab. `symbol` is the end of the line that IPython will replace."""

    text_until_cursor: str
    symbol: str
