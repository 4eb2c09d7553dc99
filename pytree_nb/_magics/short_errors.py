"""Short messages in place of tracebacks, which would also keep arrays alive."""

from __future__ import annotations

import traceback

from .._namespace.cell_function import FILENAME
from .._namespace.mistake import Mistake
from .._verbs.options import OPTIONS, with_flags
from ..core._remedies import Message, message_of
from ..core._runtime.text import printable, shorten
from ..core._url_secrets import redacted
from ..storage._errors import CheckpointError
from .words import as_word

MOST_LINES = 200
MOST_CHARACTERS = 600

_EXPECTED = (OSError, ValueError, TypeError, RuntimeError, ImportError, MemoryError, Warning)


def in_magic_words(message: Message) -> str:
    """A message of the library, with its options as they are typed on a magic's line."""
    return with_flags(message, OPTIONS, as_word)


def _users_line(error: BaseException) -> int | None:
    """The line of the user's code that `error` came through: 0 unless it is in a cell's body."""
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
