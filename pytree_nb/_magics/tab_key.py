"""Making Tab on a magic's line offer our words, and no others.

IPython's hooks cannot do that. They add to the names that Jedi finds, cannot say that nothing
fits, and replace only the end of a word. So this stands in front of the completer's two entries.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from IPython.core.completer import Completion

from .completion import Choices, complete
from .shell import Shell


class TabKey:
    """`completions` serves Jupyter and the terminal, and `complete` the older front ends."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._on = shell, False
        self._their_completions = shell.Completer.completions
        self._their_complete = shell.Completer.complete

    def _entries(self) -> list[tuple[str, object, object]]:
        return [
            ("completions", self._completions, self._their_completions),
            ("complete", self._complete, self._their_complete),
        ]

    def install(self) -> None:
        self._on = True
        for name, ours, _ in self._entries():
            setattr(self._shell.Completer, name, ours)

    def remove(self) -> None:
        self._on = False  # another extension may stand in front of us by now, and go on calling
        for name, ours, theirs in self._entries():
            if getattr(self._shell.Completer, name) == ours:
                setattr(self._shell.Completer, name, theirs)

    def _choices(self, before: str) -> Choices | None:
        return complete(self._shell, before.rpartition("\n")[2]) if self._on else None

    def _completions(self, text: str, offset: int) -> Iterable[Completion]:
        if (choices := self._choices(text[:offset])) is None:
            return self._their_completions(text, offset)
        start = offset - len(choices.typed)
        return iter([Completion(start, offset, word, type="pytree") for word in choices.words])

    def _complete(
        self, text: str | None = None, line_buffer: str | None = None, cursor_pos: int | None = None
    ) -> tuple[str, Sequence[str]]:
        choices = self._choices((line_buffer or "")[:cursor_pos])
        return self._their_complete(text, line_buffer, cursor_pos) if choices is None else choices
