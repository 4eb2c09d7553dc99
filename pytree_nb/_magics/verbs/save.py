"""The verb `save`, to a file or to a store."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from ..._api import checkpoints
from ..._display.messages import warn_of_left_behind
from ..._namespace.mistake import Mistake
from ...core._runtime.text import shorten
from ...storage._formats import has_checkpoint_suffix
from ...storage._source.locations import saves_to_store
from ...storage._source.source import is_path, resolve
from ...storage._store import Store
from ..call import Call, brief, say
from ..words import is_parenthesized, is_quoted
from .deletions import deletions
from .earlier_work import Offer, earlier_work

_NO_PLAIN_NAME = re.compile(r"[“”‘’–—].*|[\w-]+=[^/]*|.*,")
"""Words that were probably meant as something else, and would make a store with an odd name."""


def destination(call: Call, word: str) -> tuple[Store | str, str]:
    """The store or the path that the last word names, and its path."""
    found = call.scope.value(word)
    if isinstance(found, Store):
        return found, found.directory
    if not is_path(found) or not (path := os.fsdecode(found)):
        raise Mistake(f"The last word must be a path to save to; got {word}.")
    if word in call.scope.names:
        held = call.scope.names[word]
        place = held.directory if isinstance(held, Store) else held
        if is_path(place) and os.path.abspath(place) != os.path.abspath(path):
            say(f"Note: {word} is taken as a path. For the variable's value, write ({word}).")
        elif not is_path(place) and resolve(path).location.run is None:
            say(f"Note: {word} is taken as a path, since the last word is the destination.")
    return path, path


def bundle(words: Sequence[str], sources: Sequence[object]) -> object:
    """One source as it is; several as a dict keyed by their names."""
    if len(words) == 1:
        return sources[0]
    for word in words:
        if not word.isidentifier():
            raise Mistake(
                f"Several things are saved under their variables' names, and {word} is none. "
                'Save a dict instead, as in {"name": value}.'
            )
        if words.count(word) > 1:
            raise Mistake(f"{word} is named twice.")
    return dict(zip(words, sources, strict=True))


def _sources(call: Call, words: Sequence[str], last: str) -> list[object]:
    """The sources, once it is clear that the line's last word is meant as the destination."""
    scope = call.scope
    is_sure = is_quoted(last) or is_parenthesized(last) or has_checkpoint_suffix(last)
    if not is_sure and _NO_PLAIN_NAME.fullmatch(last):
        raise Mistake(f'The last word is the destination. If that is {last}, put it in "quotes".')
    if any(word.endswith("\\") for word in words):
        raise Mistake('A backslash does not shield a space. Put the path in quotes: "my runs/a.h5"')
    sources = [scope.source(word) for word in words]
    is_swapped = len(words) == 1 and is_path(sources[0]) and words[0] not in scope.names
    if is_swapped and last in scope.names and not resolve(scope.names[last]).is_saved:
        raise Mistake(
            f"The destination comes last: %pytree save {last} {words[0]}. "
            f'To copy {words[0]} into a store of that name, write "{last}".'
        )
    return sources


def save(call: Call) -> int | None:
    *words, last = call.command.words
    arguments, receipt = call.keywords(), call.receipt
    options, rules = arguments.get("storage_options"), arguments.pop("rename", None)
    sources, (target, path) = _sources(call, words, last), destination(call, last)
    original = resolve(bundle(words, sources), options)
    source = resolve(original, rename=rules)
    options = target._options if isinstance(target, Store) else options
    if call.target is not None and not saves_to_store(path, options):
        raise Mistake(f"-o is for a store, whose step it names. {path} is a single checkpoint.")
    with receipt.of_save_to(path):
        step = checkpoints.save(source, target, **arguments)
    warn_of_left_behind(original, resolve(target, options), step, arguments)
    what, size = shorten(", ".join(words), 80), brief(source.tree, arguments.get("where"))
    if step is None:
        say(f"Saved {what} to {path}: {size}.")
        return None
    start, end = ("Saving", ", in the background") if receipt.in_background else ("Saved", "")
    say(f"{start} {what} as {path.rstrip('/')}@{step}: {size}{end}.")
    offer = Offer(words, source.tree, call.scope.names)
    for line in (*deletions(receipt), *earlier_work(resolve(target, options), receipt, offer)):
        say(line)
    call.bind(step)
    return step
