"""Parsing a magic's line by the table of verbs, to which the notebook adds a few of its own."""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import dataclass, field, replace

from .._namespace.mistake import Mistake
from .._verbs.arguments import assigned
from .._verbs.options import OPTIONS
from .._verbs.verb import Verb, verbs
from ..core._runtime.text import did_you_mean, plural
from .words import split

STORE_OPTIONS = ("--format", "--best", "--keep-last", "--keep-every", "--keep-best", "--no-dedupe")
NOTEBOOK_VERBS = {
    "ls": Verb({}, "the variables that hold arrays, largest first", "", gives="view"),
    "undo": Verb({}, "take back the last -o or load in place", "", more=("--force", "--forget")),
    "watch": Verb(
        {"names": "[NAME...]", "store": "[STORE]"},
        "save variables after each cell that changes them",
        "state runs/auto --keep-last 20",
        more=("--metric", "--background", "--storage-option", *STORE_OPTIONS),
    ),
    "unwatch": Verb({"names": "[NAME...]"}, "stop watching these, or all", "state"),
    "help": Verb({"verb": "[VERB]"}, "the verbs, or one verb's options", "restore"),
}


@functools.cache
def magics() -> dict[str, Verb]:
    """The verbs of the line magic, by name."""
    found = verbs() | NOTEBOOK_VERBS
    found["save"] = replace(found["save"], words={"tree": "SOURCE...", "path": "DESTINATION"})
    return {
        name: replace(x, more=(*x.more, "-o")) if x.gives != "nothing" or name == "save" else x
        for name, x in found.items()
    }


@functools.cache
def cell_magics() -> dict[str, Verb]:
    """The verbs of the cell magic, whose body is the function or the rules."""
    mapping, remapping = magics()["map"], magics()["remap"]
    return {
        "map": replace(
            mapping,
            words={"source": "SOURCE..."},
            example="params -o scaled",
            without=("--with-path",),
        ),
        "remap": replace(remapping, example="model -o ported", without=("--rename", "--rules")),
    }


@dataclass(frozen=True, slots=True)
class Command:
    """A parsed line. Words and values are as typed; nothing has been evaluated.

    Attributes:
        implied: Whether the line named no verb.
        body: The rest of the cell, for `%%pytree`.
    """

    name: str
    words: list[str]
    options: dict[str, list[str]] = field(default_factory=dict)
    implied: bool = False
    body: str | None = None

    @property
    def verb(self) -> Verb:
        return (magics() if self.body is None else cell_magics())[self.name]

    def __contains__(self, option: str) -> bool:
        return option in self.options

    def one(self, option: str) -> str | None:
        return self.options[option][0] if option in self.options else None


def is_option(word: str) -> bool:
    return word.startswith("--") or (len(word) > 1 and word[0] == "-" and word[1].isalpha())


def parse(line: str, body: str | None = None, variables: Container[str] = ()) -> Command:
    """The command on a line. `variables` serve only to word its errors."""
    words = split(line)
    if body is not None and not (words and words[0] in cell_magics()):
        raise Mistake(
            "Only map and remap have a cell form, as %%pytree map SOURCE. Use one % here."
        )
    implied = bool(words) and words[0] not in magics()
    name = "show" if implied else words.pop(0) if words else "help"
    if "--help" in words or "-h" in words:
        return Command("help", [] if implied else [name])
    command, rest = Command(name, [], {}, implied, body), iter(words)
    flags = command.verb.options
    for word in rest:
        if not is_option(word):
            command.words.append(word)
            continue
        flag, equals, value = word.partition("=")
        if flag not in flags:
            raise Mistake(_misspelt_verb(command, variables) or _unknown_option(flag, command))
        option = OPTIONS[flag]
        if equals and not option.value:
            raise Mistake(f"{flag} takes no value.")
        if option.value and not equals:
            value = next(rest, "")
        if option.value and (not value or (not equals and is_option(value))):
            raise Mistake(f"{flag} needs a value: {flag} {option.value}")
        if flag in command and not option.repeats:
            raise Mistake(f"{flag} is given twice.")
        command.options.setdefault(flag, []).append(value)
    if name == "map" and any(word.rstrip(":") == "lambda" for word in command.words):
        raise Mistake("Put the function in parentheses: %pytree map (lambda x: x * 2) params")
    if assigned(command.verb, command.words) is None:
        raise Mistake(_misspelt_verb(command, variables) or _wrong_count(command, variables))
    return command


def _misspelt_verb(command: Command, variables: Container[str]) -> str:
    if not command.implied or len(command.words) < 2:
        return ""
    first = command.words[0]
    if not first.replace("-", "_").isidentifier() or first in variables:
        return ""
    return (
        f"{first} is no verb.{did_you_mean(first, magics()) or ' For the verbs, see %pytree help.'}"
    )


def _unknown_option(flag: str, command: Command) -> str:
    name, flags = command.name, command.verb.options
    if flag in ("--step", "--tag") and name != "watch":
        return f"{name} has no option {flag}. Name a step after its store, as in runs/exp@1200"
    known = f" Its options are {', '.join(flags)}." if flags else ""
    return f"{name} has no option {flag}.{did_you_mean(flag, flags) or known}"


def _wrong_count(command: Command, variables: Container[str]) -> str:
    start, verb = f"{'%' if command.body is None else '%%'}pytree {command.name}", command.verb
    count = len(command.words)
    message = f"Expected {f'{start} {verb.usage}'.strip()}, but got {plural(count, 'word')}."
    if count > len(verb.words) > 0:
        message += " Put an expression with spaces in (parentheses), and such a path in quotes."
    if command.implied:
        return f"{message} For the verbs, see %pytree help."
    if not count and command.name in variables:
        return f"{message} To show the variable: %pytree show {command.name}"
    return f"{message} For example: {start} {verb.example}".rstrip()
