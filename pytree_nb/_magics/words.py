"""Splitting a magic's line into words."""

from __future__ import annotations

import re

from .._namespace.mistake import Mistake

MAX_LINE = 100_000
"""Characters in one line."""

_OPENERS = {")": "(", "]": "[", "}": "{"}
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


def scan(line: str) -> tuple[list[str], str]:
    """The words of `line` as typed, and the quote or bracket that the last one leaves open.

    Words end at spaces outside brackets and quotes. A word that starts with `#` ends the line.
    """
    words: list[str] = []
    opened: list[str] = []
    counts = dict.fromkeys("([{", 0)
    start, quote, escaped = -1, "", False
    for at, char in enumerate(line):
        if start < 0:
            if char == "#":
                break
            if char.isspace():
                continue
            start = at
        if escaped:
            escaped = False
        elif char == "\\":
            # Within brackets this is Python or a regular expression. Outside them it may be a
            # Windows path, as in "C:\runs\", so there it shields only a bracket.
            escaped = bool(opened) or line[at + 1 : at + 2] in tuple("()[]{}")
        elif quote:
            quote = "" if char == quote else quote
        elif char in "\"'":
            quote = char
        elif char in counts:
            opened.append(char)
            counts[char] += 1
        elif char in _OPENERS and counts[_OPENERS[char]]:
            while True:  # brackets left open inside, as in the character class [(], close too
                counts[inner := opened.pop()] -= 1
                if inner == _OPENERS[char]:
                    break
        elif char.isspace() and not opened:
            words.append(line[start:at])
            start = -1
    if start >= 0:
        words.append(line[start:])
    return words, quote or "".join(opened[-1:])


def split(line: str) -> list[str]:
    """The words of a whole line, without its comment or a closing semicolon."""
    if len(line) > MAX_LINE:
        raise Mistake(f"The line has {len(line):,} characters; the limit is {MAX_LINE:,}.")
    words, left_open = scan(line)
    if left_open:
        other = "'" if left_open == '"' else '"'
        raise Mistake(
            f"The {left_open} in {words[-1]} is never closed. "
            f"If it is part of a path or selector, put the whole in {other}quotes{other}."
        )
    if words and words[-1].endswith(";"):
        words[-1] = words[-1][:-1]
    return [word for word in words if word]


def is_quoted(word: str) -> bool:
    return word.startswith(('"', "'"))


def is_parenthesized(word: str) -> bool:
    return word.startswith("(") and word.endswith(")")


def unquote(word: str) -> str:
    """`word` without its quotes, wherever they stand. Backslashes stay."""
    return _QUOTED.sub(lambda found: found[0][1:-1], word)


def unquote_selector(word: str) -> str:
    """`word` without quotes around the whole. Inner ones, as in `"a/b"/w`, are part of the path."""
    mark = re.match(r"!?(re:)?", word)
    assert mark is not None
    rest = word[mark.end() :]
    return mark[0] + rest[1:-1] if _QUOTED.fullmatch(rest) else word


def as_word(text: str, flag: str) -> str:
    """The word that a magic reads as this text, after this flag."""
    if re.fullmatch(r"[\w./!*-]*\w", text):
        return text
    if flag == "--where":
        return f"({text!r})" if "'" in text else f"'{text}'"
    return "'" + escape_fields(text).replace("'", "'\"'\"'") + "'"


def escape_fields(text: str) -> str:
    """`text` with `$`, `{` and `}` doubled, so that no field in it is filled in."""
    return re.sub(r"[${}]", r"\g<0>\g<0>", text)


def as_path(text: str) -> str:
    """The word that a magic reads as this path or step."""
    plain = re.fullmatch(r"[\w.~/][\w.~/@:+=-]*", text) and not re.match(r"[\w-]*=", text)
    return text if plain else as_word(text, "")
