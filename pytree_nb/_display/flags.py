"""The options in the library's messages, as the flags of the magics and the command."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

from ..core._remedies import Mention, Message


def with_flags(message: Message, flags: Container[str], quote: Callable[[str, str], str]) -> str:
    """An option that `flags` lacks keeps its Python spelling. `quote(text, flag)` makes a word."""

    def spell(mention: Mention) -> str:
        value = mention.value
        flag = f"--{'no-' * (value is False)}{mention.option.replace('_', '-')}"
        if flag not in flags:
            return str(mention)
        if value is None:
            return f"without {flag}"
        if value is ... or isinstance(value, bool):
            return flag
        if isinstance(value, Mapping):
            words = [f"{quote(key, flag)}={quote(x, flag)}" for key, x in value.items()]
        elif isinstance(value, tuple):
            words = ["=".join(quote(x, flag) for x in value)]
        else:
            words = [quote(str(x), flag) for x in (value if isinstance(value, list) else [value])]
        return " ".join(f"{flag} {word}" for word in words)

    return message.spelled(spell)
