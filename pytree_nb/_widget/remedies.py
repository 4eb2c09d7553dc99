"""The options that the library's messages name, as a form's words and buttons."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._explorer.operations import conforms
from .._explorer.wire import RefusalError, explain, in_python, text
from .._verbs.options import OPTIONS, Kind, flags_for
from .._verbs.verb import verbs
from ..core._remedies import Mention, Message, Remedy, message_of
from ..core._runtime.text import listing
from .messages import Notice, Retry, RetryOptions

_TYPES: dict[Kind, Any] = {
    Kind.ON: bool,
    Kind.OFF: bool,
    Kind.SELECTORS: list[str] | None,
    Kind.NAMED_TEXTS: dict[str, str],
}
_FIELDS = {("save", "step"): "the step field", ("map", "in_place"): "its own name under “into”"}
_LONGEST_PLAN = 100_000


class FormWording:
    """How one form, sent with `options`, shows the library's messages."""

    def __init__(self, kind: str, options: RetryOptions) -> None:
        self._kind, self._options = kind, options
        flags = verb.options if (verb := verbs().get(kind)) else []
        self._buttons = {OPTIONS[x].parameter: OPTIONS[x] for x in flags if OPTIONS[x].button}
        if kind != "restore":  # only there does a rename serve to match another tree
            self._buttons.pop("rename", None)
        for name, value in options.items():
            if not self._accepts(name, value):
                raise RefusalError(f"The form {kind!r} takes no option {name!r} of that value.")

    def _accepts(self, name: str, value: object) -> bool:
        """Whether a retry may set this option so. `...`, for a value to be chosen, never fits."""
        return name in self._buttons and conforms(value, _TYPES[self._buttons[name].kind])

    def failure(self, error: BaseException) -> Notice:
        retries, offered = self._retries(message_of(error))
        return {"text": explain(error, lambda x: self._spell(x, offered)), "retries": retries}

    def notice(self, message: Message) -> Notice:
        retries, offered = self._retries(message)
        said = message.spelled(lambda x: self._spell(x, offered))
        return {"text": text(said, _LONGEST_PLAN), "retries": retries}

    def remark(self, warning: Warning) -> str:
        """The text of a warning. Its action is done, so there is nothing to retry."""
        return message_of(warning).spelled(lambda x: self._spell(x, []))

    def _retries(self, message: Message) -> tuple[list[Retry], list[Remedy]]:
        """The buttons for a message, and the remedies that they cover."""
        retries: list[Retry] = []
        offered: list[Remedy] = []
        for together in _by_line(message):
            options = {**self._options, **{x.option: x.value for x in together}}
            if all(self._accepts(x.option, x.value) for x in together) and options != self._options:
                label = f"Retry with {' and '.join(map(_words, together))}"
                label += " (cannot be undone)" if options.get("overwrite") else ""
                if (retry := Retry(label=text(label, 200), options=options)) not in retries:
                    retries.append(retry)
                    offered += together
        return retries, offered

    def _spell(self, mention: Mention, offered: list[Remedy]) -> str:
        if mention in offered or (mention.option, mention.value) in self._options.items():
            return f"“{_words(mention)}”"
        return _FIELDS.get((self._kind, mention.option)) or in_python(mention)


def _by_line(message: Message) -> Iterator[list[Remedy]]:
    """The remedies of each line. They go together: one alone could do what nobody meant."""
    together: list[Remedy] = []
    for part in (*message.parts, "\n"):
        if isinstance(part, Remedy):
            together.append(part)
        elif isinstance(part, str) and "\n" in part and together:
            yield together
            together = []


def _words(mention: Mention) -> str:
    value, name = mention.value, OPTIONS[flags_for(mention.option)[0]].button
    if isinstance(value, Mapping):
        rules = [f"{old or '(root)'} → {new or '(root)'}" for old, new in value.items()]
        return f"{name} {listing(rules)}"
    if isinstance(value, list):
        return f"{name} {listing(value)}"
    return f"all {name}" if value is None else name
