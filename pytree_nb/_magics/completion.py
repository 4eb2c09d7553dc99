"""Tab completion. It evaluates no expression and opens no URL: a key press must do no work."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from IPython.core.error import TryNext

from ..core._arrays.dispatch import is_array
from ..core._state.flat import Flat
from ..core._tree.branch import BranchSource
from ..core._tree.path_text import unquoted
from ..core._tree.registry import state_view
from ..storage._places.schemes import is_url
from ..storage._runs.protocol import Run
from ..storage._sources import (
    as_tree,
    has_checkpoint_suffix,
    is_path,
    is_store,
    open_source,
    run_of,
)
from ..storage._store import Store
from .evaluate import names_path
from .grammar import OPTIONS, VERBS, is_option
from .shell import CompletionEvent, Shell
from .verbs_ls_help import variables
from .words import is_quoted, scan, unquote

MAGIC_LINE = r"\s*(?:[\w.,\s]+=\s*)?%{1,2}pytree\s"
_MOST = 500


def complete(shell: Shell, event: CompletionEvent) -> list[str]:
    """The hook for IPython's `complete_command`, which every version since 7 has."""
    line = re.sub(MAGIC_LINE, "", event.text_until_cursor, count=1)
    words, left_open = scan(line)
    if left_open in tuple("([{"):
        raise TryNext  # within brackets it is Python, which IPython completes
    word = words.pop() if words and line.endswith(words[-1]) else ""
    try:
        found = _candidates(shell, words, word, event.text_until_cursor.lstrip().startswith("%%"))
    except Exception:  # a damaged file, say: running the line will tell what is wrong
        found = []
    # IPython replaces only what follows the last of its own delimiters, such as @, * or =.
    kept = len(word) - len(event.symbol)
    return [x[kept:] for x in dict.fromkeys(found) if x.startswith(word) and kept >= 0][:_MOST]


def _candidates(shell: Shell, words: list[str], word: str, cell: bool) -> list[str]:
    if not words:
        return ["map"] if cell else [*VERBS, *_sources(shell, word)]
    verb, words = (words[0], words[1:]) if words[0] in VERBS else ("show", words)
    given, flag = [], None
    for earlier in words:
        if flag is None and not is_option(earlier):
            given.append(earlier)
        flag = earlier if earlier in OPTIONS and OPTIONS[earlier].value else None
    if verb == "map" and not cell:
        if not given and flag is None and not word.startswith("-"):
            return [name for name, value in variables(shell).items() if callable(value)]
        given = given[1:]
    if flag is None and word.startswith("-"):
        flag, equals, value = word.partition("=")
        if not equals:
            return list(VERBS[verb].options)
        return [f"{flag}={x}" for x in _values(shell, verb, flag, value, given)]
    if flag is not None:
        return _values(shell, verb, flag, word, given)
    if verb == "help":
        return list(VERBS)
    return (
        _leaf_paths(shell, given[:1], word) if verb == "select" and given else _sources(shell, word)
    )


def _values(shell: Shell, verb: str, flag: str, word: str, given: list[str]) -> list[str]:
    if flag in ("--where", "--rename"):
        if verb == "save" and len(given) > 2:  # the paths start with the variables' names
            return _next_parts(Flat({x: shell.user_ns.get(x) for x in given[:-1]}).paths, word)
        return _leaf_paths(shell, given[:1], word)
    return _sources(shell, word) if flag in ("--like", "-o") else list(OPTIONS[flag].choices)


def _is_tree(value: object) -> bool:
    return (
        bool(state_view(type(value))) or is_array(value) or isinstance(value, BranchSource | Store)
    )


def _sources(shell: Shell, word: str) -> list[str]:
    names = [name for name, value in variables(shell).items() if _is_tree(value)]
    quote = word[:1] if is_quoted(word) else ""
    typed = word[len(quote) :]
    if is_url(typed):
        return names
    store, at, _ = typed.rpartition("@")
    # Waiting for a background save would raise its failure here, where nobody sees it.
    if at and (run := run_of(store, wait=False)):
        return [f"{quote}{store}@{ref}" for ref in _refs(run)]
    folder = typed[: len(typed) - len(os.path.basename(typed))]
    place = os.path.expanduser(folder or ".")
    for name in sorted(os.listdir(place)) if os.path.isdir(place) else ():
        path = folder + name
        if not path.startswith(typed) or (name.startswith(".") and typed == folder):
            continue
        if not quote and re.search(r"""[\s"'()\[\]{}]""", name):
            continue  # it would not read back as one word
        if has_checkpoint_suffix(name) or is_store(path):
            names.append(quote + path)
        elif os.path.isdir(os.path.join(place, name)):
            names.append(f"{quote}{path}/")
    return names


def _refs(run: Run) -> list[str]:
    return ["latest", "best", *run.tags(), *map(str, reversed(run.steps()))]


def _leaf_paths(shell: Shell, given: list[str], word: str) -> list[str]:
    if not given:
        return []
    name = given[0]
    source = shell.user_ns[name] if name in shell.user_ns else unquote(name)
    source = source.directory if isinstance(source, Store) else source
    if is_path(source):
        if is_url(text := os.fspath(source)) or not names_path(text):
            return []
        source = open_source(text, wait=False)
    return _next_parts(Flat.of(as_tree(source)).paths, word)


def _next_parts(paths: Iterable[str], word: str) -> list[str]:
    """The paths that start as `word` does, each up to its next separator, as for files."""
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
