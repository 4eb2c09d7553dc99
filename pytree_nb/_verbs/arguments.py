"""Turning the words and options that were typed after a verb into its function's arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ..core._rules.rules import Rules
from ..storage._errors import UsageError
from ..storage._source.source import resolve
from .options import OPTIONS, Kind
from .verb import TEXTS, Verb

N = TypeVar("N", int, float)
Typed = Mapping[str, Sequence[str]]
"""For each flag that was given, the word after each use of it."""


class WordReader(Protocol):
    """Gives the value of a typed word: its text in the command, maybe a variable in a notebook."""

    def text(self, word: str) -> str: ...
    def value(self, word: str) -> object: ...
    def number(self, word: str, what: str, kind: type[N]) -> N: ...
    def selectors(self, word: str) -> list[Any]: ...
    def source(self, word: str) -> object: ...
    def rules(self, word: str) -> Rules: ...

    def pair(self, word: str) -> tuple[str, str] | None:
        """The two words in `key=value`."""


def keywords(typed: Typed, reader: WordReader) -> dict[str, Any]:
    """The keyword arguments that the typed options give."""
    if "--inverse" in typed and "--rules" not in typed:
        raise UsageError("--inverse turns rules round, so it needs --rules.")
    if "--rules" in typed and "--rename" in typed:
        raise UsageError("Give --rules or --rename, and not both.")
    found = {
        parameter: value_of(flag, words, reader)
        for flag, words in typed.items()
        if (parameter := OPTIONS[flag].parameter)
    }
    if "--inverse" in typed:
        found["rename"] = found["rename"].inverse()
    return found


def value_of(flag: str, words: Sequence[str], reader: WordReader) -> Any:
    option, first = OPTIONS[flag], words[0]
    if len(words) > 1 and not option.repeats:
        raise UsageError(f"{flag} is given twice.")
    match option.kind:
        case Kind.ON | Kind.OFF:
            return option.kind is Kind.ON
        case Kind.WHOLE_NUMBER:
            return reader.number(first, flag, int)
        case Kind.NUMBER:
            return reader.number(first, flag, float)
        case Kind.INT_OR_FLOAT:
            number = reader.number(first, flag, float)
            return int(number) if number.is_integer() and "." not in first else number
        case Kind.TEXT:
            if (text := str(reader.value(first))) not in (option.choices or [text]):
                raise UsageError(f"{flag} takes one of {', '.join(option.choices)}; got {text}.")
            return text
        case Kind.SOURCE:
            return reader.source(first)
        case Kind.PAIR:
            ((key, word),) = pairs(flag, words, reader).items()
            return key, reader.text(word)
        case Kind.RULE_FILE:
            return reader.rules(first)
        case Kind.NUMBERS:
            return [reader.number(word, flag, float) for word in words]
        case Kind.TEXTS:
            return [str(reader.value(word)) for word in words]
        case Kind.SELECTORS:
            return [selector for word in words for selector in reader.selectors(word)]
        case Kind.NAMED_TEXTS:
            return {key: reader.text(word) for key, word in pairs(flag, words, reader).items()}
        case Kind.NAMED_NUMBERS:
            named = pairs(flag, words, reader).items()
            return {key: reader.number(word, f"{flag} {key}", float) for key, word in named}
        case Kind.NAMED_VALUES:
            return {key: reader.value(word) for key, word in pairs(flag, words, reader).items()}
        case Kind.JSON_VALUES:
            named = pairs(flag, words, reader).items()
            return {key: _json_or_text(reader.value(word)) for key, word in named}
        case Kind.SETTINGS:
            named = pairs(flag, words, reader).items()
            return {key: _setting(key, reader.value(word)) for key, word in named}


def pairs(flag: str, words: Sequence[str], reader: WordReader) -> dict[str, str]:
    """The keys of a KEY=VALUE option, each with its value as it was typed."""
    found: dict[str, str] = {}
    for word in words:
        if (pair := reader.pair(word)) is None:
            # A storage option may be a secret, so it is not repeated.
            got = "" if OPTIONS[flag].kind is Kind.SETTINGS else f"; got {word}"
            raise UsageError(f"{flag} takes {OPTIONS[flag].value}{got}.")
        if (key := reader.text(pair[0])) in found:
            raise UsageError(f"{flag} gives {key} twice.")
        found[key] = pair[1]
    return found


def _json_or_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return None if value == "None" else value


def _setting(key: str, value: object) -> object:
    if not isinstance(value, str) or not (value in ("true", "false") or value.startswith("{")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise UsageError(f"The value of the storage option {key} is not JSON.") from None


def assigned(verb: Verb, words: Sequence[str]) -> dict[str, list[str]] | None:
    """The words that go to each parameter. None if there are too few or too many."""
    spare = len(words) - sum(not slot.startswith("[") for slot in verb.words.values())
    found, at = {}, 0
    for parameter, slot in verb.words.items():
        fewest = 0 if slot.startswith("[") else 1
        most = len(words) if "..." in slot else 1
        extra = max(min(spare, most - fewest), 0)
        found[parameter] = list(words[at : at + fewest + extra])
        at, spare = at + fewest + extra, spare - extra
    return None if spare else found


def arguments(
    verb: Verb, words: Mapping[str, Sequence[str]], typed: Typed, reader: WordReader
) -> dict[str, Any]:
    """All arguments for the verb's function, from `assigned` words and options."""
    found: dict[str, Any] = {}
    for parameter, slot in verb.words.items():
        read = reader.value if slot in TEXTS else reader.source
        if values := [*map(read, words[parameter])]:
            found[parameter] = values if "..." in slot else values[0]
    found |= keywords(typed, reader)
    for flag in verb.required:
        if flag not in typed:
            raise UsageError(f"{flag} is needed: {OPTIONS[flag].help}.")
    return with_rules_applied(verb, found)


def view_of(result: Any, typed: Typed, reader: WordReader) -> Any:
    """The result, or what an option such as `--by` makes of it."""
    for flag, words in typed.items():
        if method := OPTIONS[flag].method:
            result = getattr(result, method)(value_of(flag, words, reader))
    return result


def with_rules_applied(verb: Verb, found: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with any rules applied to the first source if no parameter takes them."""
    if "rename" not in found or "rename" in verb.parameters:
        return found
    rules = found.pop("rename")
    if "rules" in verb.parameters:
        return found | {"rules": rules}
    name = next(name for name, slot in verb.words.items() if slot != "FUNCTION")
    is_list = "..." in verb.words[name]
    first, *rest = found[name] if is_list else [found[name]]
    first = resolve(first, found.get("storage_options"), rules)
    return found | {name: [first, *rest] if is_list else first}
