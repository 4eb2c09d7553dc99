"""The parts of IPython's objects that the magics use. IPython's own classes have few types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from IPython.core.completer import Completion


class Completer(Protocol):
    """What a front end asks when Tab is pressed."""

    def completions(self, text: str, offset: int) -> Iterable[Completion]: ...

    def complete(
        self, text: str | None, line_buffer: str | None, cursor_pos: int | None
    ) -> tuple[str, Sequence[str]]: ...


class Shell(Protocol):
    """The shell that runs a magic."""

    user_ns: dict[str, object]
    user_global_ns: dict[str, object]
    user_ns_hidden: dict[str, object]
    Completer: Completer


def variables(shell: Shell) -> dict[str, object]:
    """The user's own variables, without IPython's history."""
    hidden = shell.user_ns_hidden
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if not name.startswith("_") and not (name in hidden and hidden[name] is value)
    }
