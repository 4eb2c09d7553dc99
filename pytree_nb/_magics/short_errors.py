"""Short messages in place of tracebacks, which would also keep arrays alive."""

from __future__ import annotations

import re
import traceback

import pytree_nb as pt

from .._namespace.cell_function import FILENAME
from .._namespace.mistake import Mistake
from ..core._runtime.text import printable, shorten

MOST_LINES = 200
MOST_CHARACTERS = 600

_EXPECTED = (OSError, ValueError, TypeError, RuntimeError, ImportError, MemoryError, Warning)
_IN_MAGIC_WORDS = {
    "keep_best= needs best=, as in best=('loss', 'min')": "--keep-best needs --best METRIC=min",
    "Open it once with pt.Store(..., best=('loss', 'min'))": "Save once with --best METRIC=min",
    "rewind(ref) to it first": "call pt.Store(...).rewind(step) first",
    "overwrite=True": "--overwrite",
    "strict=False": "--no-strict",
    "cast=True": "--cast",
    "verify=False": "--no-verify",
    "to='numpy'": "--to numpy",
    "like=": "--like",
    "where=": "--where",
}
_KEYWORD = re.compile(rf"\b(?:{'|'.join(map(re.escape, _IN_MAGIC_WORDS))})(?![\w\"'\[])")
_TEXT = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_RENAME = re.compile(rf"\brename=\{{((?:{_TEXT}: {_TEXT}(?:, )?)+)\}}")
_WHERE = re.compile(rf"\bwhere=(?:({_TEXT})|\[((?:{_TEXT}(?:, )?)+)\])")
_LISTED_IN = re.compile(r"(?<= more), in (?:error\.plan)?\.\w+$", re.MULTILINE)


def _texts(literals: str) -> list[str]:
    """The strings in a list of Python literals, each as one word of a magic's line."""
    found = re.findall(_TEXT, literals)
    return [x[1:-1] if re.fullmatch(r"[\w./!*-]*\w", x[1:-1]) else x for x in found]


def _renames(found: re.Match[str]) -> str:
    sides = _texts(found[1])
    rules = zip(sides[::2], sides[1::2], strict=True)
    return " ".join(f"--rename {old}={new}" for old, new in rules)


def in_magic_words(text: str) -> str:
    """The library's remedies, such as `overwrite=True`, as the options that do the same."""
    text = _LISTED_IN.sub("", text)
    text = _RENAME.sub(_renames, text)
    text = _WHERE.sub(lambda x: " ".join(f"--where {s}" for s in _texts(x[1] or x[2])), text)
    return _KEYWORD.sub(lambda found: _IN_MAGIC_WORDS[found[0]], text)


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
    elif isinstance(error, (pt.CheckpointError, *_EXPECTED)):
        text = in_magic_words(str(error) or type(error).__name__)
    else:
        return None
    lines = "\n".join([text, *notes]).split("\n")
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
