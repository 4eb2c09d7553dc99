"""Short messages for errors and interrupts, in place of tracebacks, which keep arrays alive."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .._display.messages import left_on_disk
from .._namespace import undo
from .._namespace.cell_function import FILENAME
from .._namespace.mistake import Mistake
from .._verbs.options import OPTIONS, with_flags
from ..core._remedies import Message, message_of
from ..core._runtime.text import printable, shorten
from ..core._url_secrets import redacted
from ..storage._errors import CheckpointError
from .call import Call
from .words import as_word

MOST_LINES = 200
MOST_CHARACTERS = 600

_EXPECTED = (OSError, ValueError, TypeError, RuntimeError, ImportError, MemoryError, Warning)


def in_magic_words(message: Message) -> str:
    """A message of the library, with its options as they are typed on a magic's line."""
    return with_flags(message, OPTIONS, as_word)


def _users_line(error: BaseException) -> int | None:
    """The line of a cell's body that raised `error`, 0 for other code of the user's, or None."""
    found = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == FILENAME:
            found = line
        elif found is None and frame.f_code.co_filename == "<%pytree>":
            found = 0
    return found


def short_message(error: BaseException) -> str | None:
    """What to tell the user, or None for an error that may be our own fault."""
    notes, line = getattr(error, "__notes__", []), _users_line(error)
    mapping = any(note.startswith("while mapping") for note in notes)
    if isinstance(error, Mistake):
        text = str(error)
    elif mapping or line is not None:
        text = f"{type(error).__name__}{f' on line {line} of the cell' if line else ''}: {error}"
    elif isinstance(error, (CheckpointError, *_EXPECTED)):
        text = in_magic_words(message_of(error)) or type(error).__name__
    else:
        return None
    lines = redacted("\n".join([text, *notes])).split("\n")
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 3 : -2] = [f"… {len(lines) - MOST_LINES + 1:,} more lines"]
    return "\n".join(shorten(printable(line), MOST_CHARACTERS) for line in lines)


def release(error: BaseException | None) -> None:
    """Empty the finished frames of `error` and of its causes, so that they hold no arrays."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


@contextmanager
def noting_what_is_left(call: Call) -> Iterator[None]:
    """Add to an interrupt in this block a note of what the verb has done by then."""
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
