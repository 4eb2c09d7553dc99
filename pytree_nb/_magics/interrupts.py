"""What Ctrl-C and the stop button show in place of a traceback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._display.messages import left_on_disk
from .._namespace import undo
from ..core._runtime.text import printable
from .call import Call


@contextmanager
def noting_what_is_left(call: Call) -> Iterator[None]:
    """An interrupt in this block gets a note of what the verb has done by then."""
    last_change = undo.latest()
    try:
        yield
    except KeyboardInterrupt as error:
        notes = []
        if call.command.name in ("save", "watch", "export"):
            notes.append(left_on_disk(call.receipt))
        if call.command.name == "undo":
            notes.append("The undo may have taken effect, in part or whole.")
        elif undo.latest() != last_change:
            notes.append("The variables have already changed. %pytree undo takes that back.")
        elif call.command.name in ("map", "restore"):
            notes.append("No variable was assigned.")
        error.__notes__ = [*notes, *getattr(error, "__notes__", [])]
        raise


def without_traceback(error: KeyboardInterrupt) -> KeyboardInterrupt:
    """An interrupt that stops the cell as `error` would, and shows only its notes."""
    text = printable(" ".join(["Interrupted.", *getattr(error, "__notes__", [])]))
    brief = KeyboardInterrupt(text)
    vars(brief)["_render_traceback_"] = lambda: [text]  # IPython shows this if there is one
    return brief
