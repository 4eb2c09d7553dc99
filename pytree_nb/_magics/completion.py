"""Tab completion. It evaluates no expression and opens no URL: a key press must do no work."""

from __future__ import annotations

import glob
import inspect
import numbers
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from IPython.core.completer import Completion

from .._verbs.options import OPTIONS, Kind
from ..core._arrays.dispatch import is_array, spec_of
from ..core._rules.rules import Rules
from ..core._state.flat import Flat
from ..core._tree.branch import BranchSource
from ..core._tree.path_text import unquoted
from ..core._tree.registry import state_view
from ..storage._formats import has_checkpoint_suffix
from ..storage._places.schemes import is_url
from ..storage._run import Run
from ..storage._source.source import is_path, resolve
from .evaluate import look_up, names_path
from .grammar import cell_magics, is_option, magics
from .shell import Shell, variables
from .words import as_path, escape_fields, is_quoted, scan, unquote

_MAGIC_LINE = re.compile(r"\s*(?:%time\s+)?(?:[^#%=]+=\s*)?(%{1,2})pytree\s")
_MOST = 500


class Choices(NamedTuple):
    """The last word of a line, and the words that may replace it."""

    typed: str
    words: list[str]


class CompleterPatch:
    """Wraps IPython's completer, so that Tab on a magic's line offers our words and no others.

    IPython's hooks cannot do that. They add to the names that Jedi finds, cannot say that nothing
    fits, and replace only the end of a word. Of the two methods that are wrapped, `completions`
    serves Jupyter and the terminal, and `complete` the older front ends.
    """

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
        self._on = False  # another extension may have wrapped ours, and go on calling them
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


def complete(shell: Shell, line: str) -> Choices | None:
    """What Tab offers at the end of `line`. None where that is Python, which IPython completes."""
    if not (magic := _MAGIC_LINE.match(line)):
        return None
    rest = line[magic.end() :]
    # With a letter added, the last word is the one at the cursor, even if that is empty.
    words, left_open = scan(rest + "x")
    if words == scan(rest)[0]:
        return Choices("", [])  # within a comment
    word = words.pop()[:-1]
    if left_open and scan(_closed(word))[1]:
        return None  # within brackets
    try:
        found = _candidates(shell, words, word, magic[1] == "%%")
    except Exception:  # a damaged file, say: running the line will tell what is wrong
        found = []
    start = _unquoted(word)
    found = [
        x for x in dict.fromkeys(found) if x.startswith(word) or _unquoted(x).startswith(start)
    ]
    dotted = re.fullmatch(r"(?:.*=)?(\w+)\.[\w.]*", word)
    if not found and dotted and dotted[1] in shell.user_ns and "--where" not in words[-1:]:
        return None  # as in model.enc
    return Choices(word, found[:_MOST])


def _closed(word: str) -> str:
    """`word` with the quote that it leaves open, if any, closed."""
    left_open = scan(word)[1]
    return word + left_open if is_quoted(left_open) else word


def _unquoted(word: str) -> str:
    return unquote(_closed(word))


def _candidates(shell: Shell, words: list[str], word: str, cell: bool) -> list[str]:
    if not words:
        return [*cell_magics()] if cell else [*magics(), *_sources(shell, word)]
    name, words = (words[0], words[1:]) if words[0] in magics() else ("show", words)
    verb = cell_magics()[name] if cell else magics()[name]
    given, flag = [], None
    for earlier in words:
        if flag is None and not is_option(earlier):
            given.append(earlier)
        flag = earlier if earlier in OPTIONS and OPTIONS[earlier].value else None
    trees = given[1:] if name == "map" and not cell else given
    if flag is not None:
        return _values(shell, name, flag, word, trees)
    used = {earlier.partition("=")[0] for earlier in words}
    options = [x for x in verb.options if x not in used or OPTIONS[x].repeats]
    if word.startswith("-"):
        flag, equals, value = word.partition("=")
        return (
            [f"{flag}={x}" for x in _values(shell, name, flag, value, trees)] if equals else options
        )
    if len(given) >= len(verb.words) and "..." not in verb.usage:
        return options
    if name == "help":
        return list(magics())
    if name == "map" and not cell and not given:
        return _names(shell, lambda value: callable(value) or inspect.ismodule(value))
    if name == "select" and given:
        return _leaf_paths(shell, given[:1], word)
    if name == "unwatch":
        return _names(shell, _is_tree)
    bundled = name in ("save", "watch")  # a step counter is saved beside a model
    return [*_sources(shell, word), *(_names(shell, _is_number) if bundled else ())]


def _values(shell: Shell, verb: str, flag: str, word: str, given: list[str]) -> list[str]:
    if flag in ("--where", "--rename"):
        if verb == "save" and len(given) > 2:  # the paths start with the variables' names
            return _next_parts(Flat({x: shell.user_ns.get(x) for x in given[:-1]}).paths, word)
        return _leaf_paths(shell, given[:1], word)
    if (kind := OPTIONS[flag].kind) is Kind.SOURCE:
        return _sources(shell, word)
    if kind is Kind.RULE_FILE:
        files = glob.glob(glob.escape(_unquoted(word)) + "*.rules")
        return [
            *_names(shell, lambda x: isinstance(x, Rules)),
            *(_as_typed(x, word) for x in files),
        ]
    if flag == "-o":
        return _names(shell, _is_tree)
    key, equals, _ = word.partition("=")
    if equals and kind in (Kind.NAMED_NUMBERS, Kind.PAIR):
        values = ["min", "max"] if kind is Kind.PAIR else _names(shell, _is_number)
        return [f"{key}={value}" for value in values]
    if kind in (Kind.WHOLE_NUMBER, Kind.NUMBER, Kind.NUMBERS):
        return _names(shell, _is_number)
    return OPTIONS[flag].choices


def _names(shell: Shell, fits: Callable[[object], bool]) -> list[str]:
    return [name for name, value in variables(shell).items() if fits(value)]


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or (is_array(value) and not spec_of(value).shape)


def _is_tree(value: object) -> bool:
    return bool(state_view(type(value))) or is_array(value) or isinstance(value, BranchSource | Run)


def _sources(shell: Shell, word: str) -> list[str]:
    paths = [_as_typed(path, word) for path in _paths(_unquoted(word))]
    return paths if is_quoted(word) else [*_names(shell, _is_tree), *paths]


def _as_typed(path: str, word: str) -> str:
    """`path` as a word. A quote that the user has opened is left for the user to close."""
    if is_quoted(word) and scan(word)[1] and word[0] not in path:
        return word[0] + escape_fields(path)
    return as_path(path)


def _paths(typed: str) -> Iterator[str]:
    if is_url(typed):
        return
    # With a letter added, the ref that is being typed is not empty.
    if "@" in typed and (found := resolve(f"{typed}x").location).run and found.ref is not None:
        run = found.run
        refs = ["latest", *run.named_refs(), *map(str, reversed(run.steps()))]
        paths = (str(found._replace(ref=ref)) for ref in refs)
        yield from (path for path in paths if path.startswith(typed))
        return
    folder = typed[: len(typed) - len(os.path.basename(typed))]
    place = os.path.expanduser(folder or ".")
    for name in sorted(os.listdir(place)) if os.path.isdir(place) else ():
        path = folder + name
        hidden = name.startswith(".pytree-") or (name.startswith(".") and typed == folder)
        if hidden or not path.startswith(typed) or not name.isprintable():
            continue
        is_folder = os.path.isdir(os.path.join(place, name))
        if has_checkpoint_suffix(name) or (is_folder and resolve(path).is_store):
            yield path
        elif is_folder:
            yield f"{path}/"


def _leaf_paths(shell: Shell, given: list[str], word: str) -> list[str]:
    if not given:
        return []
    name = given[0]
    source = found if (found := look_up(name, shell.user_ns)) is not None else unquote(name)
    source = source._run.path if isinstance(source, Run) else source
    if is_path(source) and (is_url(text := os.fspath(source)) or not names_path(text)):
        return []
    # Waiting for a background save would raise its failure here, where nobody sees it.
    return _next_parts(Flat.of(resolve(source).open(wait=False)).paths, word)


def _next_parts(paths: Iterable[str], word: str) -> list[str]:
    """The paths that start with `word`, each cut after its next separator, as for file names."""
    found = re.match(r"""["']?!?""", word)
    mark = found[0] if found else ""
    typed = word[len(mark) :]
    part = re.compile(r"[^/.]*[/.]?")
    parts = (
        typed + step[0]
        for path in map(unquoted, paths)
        if path.startswith(typed) and (step := part.match(path, len(typed)))
    )
    safe = r"""[^"']*""" if is_quoted(mark) else r"""[^\s"'()\[\]{}]*"""
    return [mark + x for x in dict.fromkeys(parts) if x.isprintable() and re.fullmatch(safe, x)]
