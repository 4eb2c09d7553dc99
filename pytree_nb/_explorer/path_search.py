"""The search box: which leaves its words match."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from ..core._arrays.spec import Array
from ..core._state.selector import Selector, SelectorError

_WORD = re.compile(r'(?:"(?:[^"\\]|\\.)*"|\S)+')


class SearchResult(NamedTuple):
    """The leaves that a query matches.

    Attributes:
        where: Selectors that usually match the same leaves. The caller has to check that.
        mask: For each entry, whether it matches. None for an empty query.
        note: How the words were read, unless that is plain.
        problem: Why nothing matches.
    """

    query: str
    where: list[str]
    mask: Array | None = None
    note: str | None = None
    problem: str | None = None


class _Term(NamedTuple):
    """A word as a selector, without any `!`, and the entries that it matches."""

    text: str
    mask: Array


def _term(paths: list[str], word: str) -> _Term:
    """The matches of one word. If no path starts with the word, it is looked for further in."""

    def matching(text: str) -> _Term:
        leaves_out = Selector(f"!{text}").takes_empty  # so that a second `!` is only a character
        return _Term(text, ~np.fromiter(map(leaves_out, paths), bool, len(paths)))

    for text in _readings(word):
        if (found := matching(text)).mask.any():
            break
    return found


def _readings(word: str) -> list[str]:
    """The selectors that a word may mean, best first. `path_search.js` has the same.

    It ends at a part's end, unless it matches nothing so, as while it is being typed. A number is
    never a part of a longer one.
    """
    if word.startswith("re:"):
        return [word]
    starts = ["*.", "*/", "*"] if re.match("[0-9]", word) else ["*"]
    ends = [""] if re.search("[0-9]$", word) else ["", "*"]
    return [word, *(start + word.strip("*") + end for start in starts for end in ends)]


def search(paths: list[str], query: str) -> SearchResult:
    """The leaves that `query` matches.

    A path has only one start, so the words that name a start are alternatives. Every other word
    narrows the search.
    """
    words = [word for word in _WORD.findall(query) if word != "!"]
    if not words:
        return SearchResult(query, [])
    starts: list[_Term] = []
    parts: list[_Term] = []
    without: list[_Term] = []
    try:
        for word in words:
            term = _term(paths, word.removeprefix("!"))
            if word.startswith("!"):
                without.append(term._replace(text=f"!{term.text}"))
            elif not term.mask.any():
                Selector(word).require_matches(paths)
            else:
                (parts if term.text.startswith(("*", "re:")) else starts).append(term)
    except SelectorError as error:
        return SearchResult(query, [], np.zeros(len(paths), bool), None, str(error))
    wanted = np.any([x.mask for x in starts] or [np.ones(len(paths), bool)], 0)
    for part in parts:
        wanted &= part.mask
    mask = wanted & ~np.any([x.mask for x in without], 0)
    either = " or ".join(x.text for x in starts)
    either = f"({either})" if len(starts) > 1 and parts else either
    reading = " and ".join(filter(None, [either, *(x.text for x in parts)]))
    problem = None
    if not wanted.any():
        problem = f"No path matches {reading}. To list either of two words, write re:one|other."
    elif not mask.any():
        problem = f"Every match is left out by {' '.join(x.text for x in without)}."
    reading = " ".join(filter(None, [reading, *(x.text for x in without)]))
    note = None if reading.split() == words else f"As {reading}"
    return SearchResult(query, _selectors(starts, parts, without), mask, note, problem)


def _selectors(starts: list[_Term], parts: list[_Term], without: list[_Term]) -> list[str]:
    """Selectors for the paths that have the parts in the order in which they were typed."""
    if len(starts + parts) > 1 and any(x.text.startswith("re:") for x in parts):
        return []
    tail = "".join(x.text for x in parts).replace("**", "*")
    taking = [x.text + tail for x in starts] or ([tail] if tail else [])
    return taking + [x.text for x in without]
