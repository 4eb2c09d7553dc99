"""What a word means: a variable, an expression, a path, a selector or a number."""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._namespace.mistake import Mistake
from .._verbs.arguments import N
from ..core._arrays.dispatch import library_of
from ..core._rules.rules import Rules
from ..core._runtime.text import did_you_mean
from ..storage._formats import has_checkpoint_suffix
from ..storage._places.schemes import is_url
from ..storage._source.locations import hub_hint, near_source
from ..storage._source.source import resolve
from .near_names import inner_path, near_name, public
from .words import as_path, is_parenthesized, is_quoted, unquote, unquote_selector

_FIELD = re.compile(r"""\$\$|\{\{|\}\}|\$([^\W\d]\w*)|\$?\{([^\W\d][^{}]*)\}""")


class Scope:
    """The variables that a magic's line can see, and so the `WordReader` of its words.

    `verbs` are those that a misspelt first word may have meant.
    """

    def __init__(self, names: dict[str, object], verbs: Iterable[str] = ()) -> None:
        self.names, self._verbs = names, verbs

    def _eval(self, code: str) -> object:
        return eval(compile(code, "<%pytree>", "eval"), self.names)

    def evaluate(self, word: str) -> Any:
        try:
            return self._eval(word)
        except Exception as error:
            raise Mistake(f"{word} failed: {self._reason(error, word)}") from None

    def _reason(self, error: Exception, code: str) -> str:
        hint = near_name(error, code, self.names)
        if isinstance(error, NameError) and error.name:
            return f"there is no variable {error.name}.{hint}"
        text = error.msg if isinstance(error, SyntaxError) else str(error)
        return f"{type(error).__name__}: {text.rstrip('.')}.{hint}"

    def _is_python(self, word: str) -> bool:
        """Whether `word` is an expression that starts at a variable, as `state.step` does."""
        return _first_name(word) in self.names and _compiles(word)

    def public(self) -> list[str]:
        return public(self.names)

    def text(self, word: str) -> str:
        """A path or an option's value: quotes dropped, `{name}` and `$name` filled in."""
        pieces, at = [], 0
        filled: list[str] = []
        for found in _FIELD.finditer(word):
            # Fields are set aside first, so that quotes in them or in their values are kept.
            pieces += [word[at : found.start()], "\0"]
            filled.append(self._fill(found, word))
            at = found.end()
        if "\0" in word:
            raise Mistake("A path or value cannot hold a null character.")
        parts = unquote("".join([*pieces, word[at:]])).split("\0")
        return "".join(part + value for part, value in zip(parts, [*filled, ""], strict=True))

    def _fill(self, found: re.Match[str], word: str) -> str:
        field = found[1] or found[2]
        if field is None:
            return found[0][0]
        if found[0][0] == "$" and field not in self.names and field in os.environ:
            return os.environ[field]
        code = f'f"""{{{field}}}"""'
        try:
            return str(self._eval(code))
        except Exception as error:
            reason = self._reason(error, code)
            raise Mistake(f"Cannot fill in {found[0]} in {word}: {reason}") from None

    def value(self, word: str) -> object:
        """An expression if in parentheses, else text."""
        return self.evaluate(word) if is_parenthesized(word) else self.text(word)

    def rules(self, word: str) -> Rules:
        """A file, or an expression. One that starts at a variable needs no parentheses."""
        is_code = word in self.names or (self._is_python(word) and not _exists(word))
        is_code = is_code and not re.fullmatch(r"\w+\.rules", word)
        found = self.evaluate(word) if is_code else self.value(word)
        if isinstance(found, str) and "=>" not in found:
            found = Path(found)
        if not isinstance(found, Rules | str | os.PathLike):
            raise Mistake(
                f"--rules takes a file or pt.Rules, but {word} is a {type(found).__name__}."
            )
        return found if isinstance(found, Rules) else Rules(found)

    def source(self, word: str) -> object:
        """A live tree, or the text of a path for the library to open."""
        if is_quoted(word):
            return self.text(word)
        if word in self.names or is_parenthesized(word):
            return self.evaluate(word)
        try:
            text = self.text(word)
        except Mistake:
            if not _compiles(word) or has_checkpoint_suffix(word):
                raise
            return self.evaluate(word)  # braces of Python's own, as in {k: v}
        is_product = "*" in text and self._is_python(word) and "/" not in text  # as w*2 is
        if names_path(text) and (not is_product or has_checkpoint_suffix(text)):
            return text
        if word.isidentifier():
            near = did_you_mean(word, [*self.public(), *self._verbs])
            if path := _near_path(text):
                near = f"{near[:-1]} or {path}?" if near else f" Did you mean {path}?"
            raise Mistake(f"There is no variable, file or store named {word}.{near}")
        if not _compiles(word):
            raise self._neither(word, text, "")
        try:
            return self._eval(word)
        except Exception as error:
            raise self._neither(word, text, self._reason(error, word)) from None

    def _neither(self, word: str, text: str, reason: str) -> Mistake:
        """The error for a word that is no path, and that as Python fails for `reason`."""
        missing, near = f"There is no file or store {text}", _near_path(text)
        if inner := inner_path(word, self.names):
            return Mistake(f"{word} is no file, store or value.{inner}")
        if near or re.fullmatch(r"[^\[(]*[/@{][^\[(]*", word):
            hint = f" Did you mean {near}?" if near else ""
            if self._is_python(word):
                return Mistake(f"{missing}.{hint} As Python, it failed: {reason}")
            return Mistake(f"{missing}.{hint or hub_hint(text)}")
        if reason:
            return Mistake(f"{word} failed: {reason}")
        return Mistake(f"{missing}, and it is not a Python expression.")

    def selectors(self, word: str) -> list[Any]:
        found = self.evaluate(word) if is_parenthesized(word) else unquote_selector(word)
        return list(found) if isinstance(found, list | tuple) else [found]

    def pair(self, word: str) -> tuple[str, str] | None:
        """The two sides of `key=value`, as typed. Quotes may go around either, or the whole."""
        if found := re.fullmatch(r"""((?:"[^"]*"|'[^']*'|[^="'])*)=(.*)""", word, re.DOTALL):
            return found[1], found[2]
        if is_quoted(word) and word[-1] == word[0] and "=" in word:
            key, _, value = word[1:].partition("=")
            return word[0] + key + word[0], word[0] + value
        return None

    def number(self, word: str, what: str, kind: type[N]) -> N:
        """A number that is typed, filled in, or the value of an expression."""
        found: Any = self.evaluate(word) if self._is_python(word) else self.value(word)
        if library_of(found) == "torch":
            found = found.detach()  # a loss needs a gradient, and float() would warn of that
        try:
            if isinstance(found, str) or kind is float:
                return kind(found)
            return kind(found.__index__())
        except (TypeError, ValueError, AttributeError, OverflowError, RuntimeError):
            expected = "a whole number" if kind is int else "a number"
            if self._is_python(word) or is_parenthesized(word):
                got = f"{word} is {'None' if found is None else f'a {type(found).__name__}'}."
                raise Mistake(f"{what} takes {expected}, but {got}") from None
            near = did_you_mean(_first_name(word), self.public())
            raise Mistake(
                f"{what} takes {expected}, a variable or an (expression); got {word}.{near}"
            ) from None


def _first_name(word: str) -> str:
    return re.split(r"\W", word, maxsplit=1)[0]


def _near_path(text: str) -> str:
    return as_path(near) if (near := near_source(text)) else ""


def _compiles(word: str) -> bool:
    try:
        compile(word, "<%pytree>", "eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))


def names_path(text: str) -> bool:
    if is_url(text) or has_checkpoint_suffix(text) or _exists(text):
        return True
    return bool(re.search(r"[@*?]", text)) and resolve(text).location.run is not None


def variable_name(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise Mistake(f"Expected the name of a variable; got {word}.")
    return word
