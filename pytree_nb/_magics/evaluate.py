"""What a word means: a variable, an expression, a path, a selector or a number."""

from __future__ import annotations

import ast
import keyword
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._namespace.mistake import Mistake
from .._namespace.variables import public
from .._verbs.arguments import N
from ..core._arrays.dispatch import library_of
from ..core._rules.rules import Rules
from ..core._runtime.text import did_you_mean
from ..core._state.flat import Flat
from ..core._state.selector import Selector
from ..storage._errors import SeveralRunsError
from ..storage._formats import has_checkpoint_suffix
from ..storage._places.schemes import is_url
from ..storage._source.locations import hub_hint, near_source
from ..storage._source.source import resolve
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
        hint = _spelling_hint(error, code, self.names)
        if isinstance(error, NameError) and error.name:
            return f"there is no variable {error.name}.{hint}"
        text = error.msg if isinstance(error, SyntaxError) else str(error)
        return f"{type(error).__name__}: {text.rstrip('.')}.{hint}"

    def _is_python(self, word: str) -> bool:
        """Whether `word` is an expression that starts at a variable, as `state.step` does."""
        return _first_name(word) in self.names and _compiles(word)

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
        """The value of an expression in parentheses, or else the word's text."""
        return self.evaluate(word) if is_parenthesized(word) else self.text(word)

    def rules(self, word: str) -> Rules:
        """Rules from a file or an expression. A variable needs no parentheses."""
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
            near = did_you_mean(word, [*public(self.names), *self._verbs])
            if path := _near_path(text):
                near = f"{near[:-1]} or {path}?" if near else f" Did you mean {path}?"
            raise Mistake(f"There is no variable, file or store named {word}.{near}")
        if not _compiles(word):
            raise self._not_found(word, text, "")
        try:
            return self._eval(word)
        except Exception as error:
            raise self._not_found(word, text, self._reason(error, word)) from None

    def _not_found(self, word: str, text: str, reason: str) -> Mistake:
        """The error for a word that is no path, and that as Python fails for `reason`."""
        missing, near = f"There is no file or store {text}", _near_path(text)
        if inner := _inner_path_hint(word, self.names):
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
            near = did_you_mean(_first_name(word), public(self.names))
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
    try:
        return bool(re.search(r"[@*?]", text)) and resolve(text).location.run is not None
    except SeveralRunsError:  # some verbs take those
        return True


def variable_name(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise Mistake(f"Expected the name of a variable; got {word}.")
    return word


def _spelling_hint(error: Exception, code: str, variables: Mapping[str, object]) -> str:
    """A " Did you mean ...?" for the name, attribute or key at which `code` failed, or ""."""
    if isinstance(error, NameError):
        return did_you_mean(error.name or "", public(variables))
    if isinstance(error, AttributeError) and error.name:
        return did_you_mean(error.name, public(dir(error.obj)))
    if isinstance(error, KeyError) and error.args and isinstance(key := error.args[0], str):
        return did_you_mean(key, _keys_beside(key, code, variables))
    return ""


def _inner_path_hint(word: str, variables: Mapping[str, object]) -> str:
    """A hint to use --where, if `word` is a variable and then a path in it, as `state/opt`."""
    found = re.fullmatch(r"(\w+)[/.]([\w./]+)", word)
    if not found or found[1] not in variables:
        return ""
    try:
        flat = Flat.of(variables[found[1]])
    except Exception:  # it is no tree, and the first error says enough
        return ""
    if not any(map(Selector(found[2]).takes, flat.paths, flat.leaves)):
        return ""
    return f" {found[2]} is a path in {found[1]}. To select it, write {found[1]} --where {found[2]}"


def look_up(word: str, variables: Mapping[str, object]) -> object:
    """The value of a word such as `state["params"]`, or None. No code is run."""
    try:
        return _looked_up(ast.parse(word, mode="eval").body, variables)
    except (SyntaxError, ValueError):
        return None


def _keys_beside(key: str, code: str, variables: Mapping[str, object]) -> Iterable[str]:
    for node in ast.walk(ast.parse(code, mode="eval")):
        match node:
            case ast.Subscript(value, ast.Constant(asked)) if asked == key:
                if isinstance(found := _looked_up(value, variables), dict):
                    yield from (other for other in found if isinstance(other, str))


def _looked_up(node: ast.expr, variables: Mapping[str, object]) -> object:
    """The value of a variable, or of an item of a dict. Anything else might run user code."""
    match node:
        case ast.Name(name):
            return variables.get(name)
        case ast.Subscript(value, ast.Constant(key)):
            holder = _looked_up(value, variables)
            return holder.get(key) if isinstance(holder, dict) else None
    return None
