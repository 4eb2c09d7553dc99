"""The options in the library's messages, as the flags of the magic and the command."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Mapping

from ..core._remedies import Mention, Message
from .options import OPTIONS, Kind, flags_for


def with_flags(message: Message, flags: Container[str], quote: Callable[[str, str], str]) -> str:
    """An option that `flags` lacks keeps its Python spelling. `quote(text, flag)` makes a word."""

    def spell(mention: Mention) -> str:
        value, flag = mention.value, next(iter(flags_for(mention.option)), "")
        if flag not in flags:
            return str(mention)
        if value is None or value is (OPTIONS[flag].kind is Kind.OFF):
            return f"without {flag}"
        if value is ... or isinstance(value, bool):
            return flag
        if isinstance(value, Mapping):
            words = [f"{quote(key, flag)}={quote(_text(x), flag)}" for key, x in value.items()]
        elif isinstance(value, tuple):
            words = ["=".join(quote(x, flag) for x in value)]
        else:
            words = [quote(str(x), flag) for x in (value if isinstance(value, list) else [value])]
        return " ".join(f"{flag} {word}" for word in words)

    return message.spelled(spell)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
