"""Habits from shells, Python and word processors, each answered with the line's own spelling."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from ..storage._run_names import has_checkpoint_suffix
from .words import is_quoted

BACKSLASH = 'A backslash does not shield a space. Put the path in quotes: "my runs/a.h5"'
VERB_SYNONYMS = {
    **dict.fromkeys(("load", "read", "open"), "restore"),
    **dict.fromkeys(("dump", "write", "convert"), "save"),
    **dict.fromkeys(("stats", "info", "print", "view", "summary"), "show"),
    "compare": "diff",
}
OPTION_SYNONYMS = {
    **dict.fromkeys(("-f", "--force"), "--overwrite"),
    **dict.fromkeys(("--out", "--output", "--into"), "-o"),
    **dict.fromkeys(("--filter", "--only"), "--where"),
    "--strict": "--no-strict",
}


def slip(word: str, options: Collection[str]) -> str:
    """What is wrong with a word that stands where a source or a destination does, if anything."""
    if is_quoted(word):
        return ""
    if word[0] in "“”‘’":
        return f"{word} has curly quotes. Type straight ones: \" or '."
    if re.match(r"[–—][a-z]", word):
        return f"{word} starts with a long dash. Type two hyphens: --{word[1:]}"
    if word.endswith(","):
        return f"Words are separated by spaces alone. Drop the comma in {word}"
    key, equals, value = word.partition("=")
    flag = f"--{key.replace('_', '-')}"
    # A folder may well be named step=3/, as some trainers do it.
    if equals and flag in options and not re.search(r"[/@]|\.\w*[a-z]", value):
        spelled = flag if value == "True" else f"{flag} {value}"
        return f"An option is written {spelled}. If {word} is a path, put it in quotes."
    return ""


def surplus(verb: str, words: Sequence[str], options: Collection[str]) -> str:
    """A likely reason why a line has more words than its verb takes."""
    if any(word.endswith("\\") for word in words):
        return BACKSLASH
    if verb == "restore" and words[-1].isidentifier():
        if "--like" in options:
            return 'Several templates go in a dict: --like {"model": model, "opt": opt}'
        return f"To load into {words[-1]}, write --like {words[-1]} -o {words[-1]}"
    if "--where" in options:
        return "--where takes one selector; repeat it for more."
    return ""


def spilled(option: str, value: str, following: str) -> str:
    """What is wrong with the word after an option's NAME=VALUE, if it was meant for the option."""
    if "=" not in value and _is_number(following):
        return f"Join the name and its value: {option} {value}={following}"
    if re.fullmatch(r"\w+=[^/@]+", following) and not has_checkpoint_suffix(following):
        return f"{option} takes one pair; repeat it for more: {option} {value} {option} {following}"
    return ""


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\.?\d[\d.]*(e[-+]?\d+)?", text))
