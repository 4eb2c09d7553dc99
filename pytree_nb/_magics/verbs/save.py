"""The verb `save`, to a file or to a store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypedDict

from ..._api import checkpoints, transforms
from ..._display.messages import left_behind
from ..._namespace.mistake import Mistake
from ...core._runtime.text import shorten
from ...core._state.selector import Where
from ...core._warnings import warn
from ...storage._destination import saves_to_store
from ...storage._open.checkpoint import Checkpoint
from ...storage._run_names import is_store
from ...storage._sources import as_tree, is_path, is_saved
from ...storage._store import Store
from ..call import Call, brief, say
from ..evaluate import pair
from ..grammar import RETENTION, STORE_ONLY
from ..typo_hints import BACKSLASH
from ..words import is_parenthesized
from .deletions import deletions
from .earlier_work import Offer, earlier_work


def destination(call: Call, word: str) -> tuple[str, bool]:
    """The path that the last word names, and whether it is a store's."""
    found = call.scope.value(word)
    found = found.directory if isinstance(found, Store) else found
    if not is_path(found) or not os.fspath(found):
        raise Mistake(f"The last word must be a path to save to; got {word}.")
    path = str(os.fspath(found))
    to_store = saves_to_store(path)
    if word in call.scope.names:
        held = call.scope.names[word]
        place = held.directory if isinstance(held, Store) else held
        if is_path(place) and os.path.abspath(place) != os.path.abspath(path):
            say(f"Note: {word} is taken as a path. For the variable's value, write ({word}).")
        elif not is_path(place) and not is_store(path):
            say(f"Note: {word} is taken as a path, since the last word is the destination.")
    return path, to_store


def bundle(words: Sequence[str], sources: Sequence[object]) -> object:
    """One source as it is; several as a dict keyed by their names."""
    if len(words) == 1:
        return as_tree(sources[0])
    for word in words:
        if not word.isidentifier():
            raise Mistake(
                f"Several things are saved under their variables' names, and {word} is none. "
                'Save a dict instead, as in {"name": value}.'
            )
        if words.count(word) > 1:
            raise Mistake(f"{word} is named twice.")
    return dict(zip(words, sources, strict=True))


def open_store(call: Call, word: str, path: str) -> Store:
    """The store with the line's options. A `(store)` given without any keeps its own."""
    format = call.text("--format")
    last, every, top = map(call.whole_number, ("--keep-last", "--keep-every", "--keep-best"))
    best = None
    if (typed := call.command.one("--best")) is not None:
        metric, mode = map(call.scope.text, pair(typed, "--best", "METRIC=min|max"))
        best = metric, mode
    plain = is_parenthesized(word) and not any(option in call.command for option in RETENTION)
    if plain and isinstance(store := call.scope.value(word), Store):
        return store
    dedupe = "--no-dedupe" not in call.command
    return Store(
        path,
        format=format,
        dedupe=dedupe,
        keep_last=last,
        keep_every=every,
        best=best,
        keep_best=top,
    )


def metrics(call: Call) -> dict[str, float] | None:
    typed = call.pairs("--metric")
    return {k: call.scope.number(v, f"--metric {k}", float) for k, v in typed.items()} or None


def _sources(call: Call, words: Sequence[str], last: str) -> list[object]:
    scope = call.scope
    if any(word.endswith("\\") for word in words):
        raise Mistake(BACKSLASH)
    if len(words) == 1 and last in scope.names and not is_saved(scope.names[last]):
        first = scope.source(words[0])
        if is_path(first) and words[0] not in scope.names:
            raise Mistake(
                f"The destination comes last: %pytree save {last} {words[0]}. "
                f'To copy {words[0]} into a store of that name, write "{last}".'
            )
        return [first]
    return [scope.source(word) for word in words]


def _warn_of_losses(tree: object, **lacking: bool) -> None:
    if isinstance(tree, Checkpoint) and (lost := left_behind(tree, **lacking)):
        warn(lost)


class _SaveOptions(TypedDict):
    """The options that a file and a store both take."""

    metadata: dict[str, object] | None
    overwrite: bool
    compress: bool
    where: Where


def save(call: Call) -> int | None:
    command, scope = call.command, call.scope
    *words, last = command.words
    tree = bundle(words, _sources(call, words, last))
    (path, to_store), where = destination(call, last), call.where()
    options: _SaveOptions = {
        "metadata": {k: scope.value(v) for k, v in call.pairs("--metadata").items()} or None,
        "overwrite": "--overwrite" in command,
        "compress": "--compress" in command,
        "where": where,
    }
    source = tree
    if rules := call.rename():
        if options["metadata"] is None and isinstance(tree, Checkpoint):
            options["metadata"] = tree.metadata or None
        tree = transforms.remap(tree, rules)
    what = shorten(", ".join(words), 80)
    if not to_store:
        if stray := [option for option in (*STORE_ONLY, "-o") if option in command]:
            raise Mistake(
                f"{stray[0]} is for a store, and {path} is a single checkpoint. "
                "A store's name has no suffix, as in runs/exp"
            )
        with call.receipt.of_save_to(path):
            checkpoints.save(tree, path, **options)
        _warn_of_losses(source)
        say(f"Saved {what} to {path}: {brief(tree, where)}.")
        return None
    numbers = metrics(call)
    tags = [str(scope.value(word)) for word in command.all("--tag")]
    background, number = "--background" in command, call.whole_number("--step")
    store = open_store(call, last, path)
    with call.receipt.of_save_to(path):
        step = store.save(
            tree, number, metrics=numbers, tags=tags, background=background, **options
        )
    is_over_itself = (
        isinstance(source, Checkpoint) and source.path == store._run.step_place(step).path
    )
    _warn_of_losses(source, step=False, metrics=not numbers and not is_over_itself)
    start, end = ("Saving", ", in the background") if background else ("Saved", "")
    say(f"{start} {what} as {path.rstrip('/')}@{step}: {brief(tree, where)}{end}.")
    offer = Offer(words, tree, scope.names)
    for line in (*deletions(call.receipt), *earlier_work(store, call.receipt, offer)):
        say(line)
    call.bind(step)
    return step
