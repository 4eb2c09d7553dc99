"""The verbs `watch` and `unwatch`: saving variables to a store whenever they have changed."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._api.checkpoints import store_at
from ..._display.messages import left_on_disk
from ..._namespace import changes
from ..._namespace.fingerprint import HashCache, fingerprint
from ..._namespace.mistake import Mistake
from ..._namespace.variables import public
from ..._verbs.arguments import keywords, pairs
from ...core._arrays.dispatch import is_array
from ...core._remedies import message_of
from ...core._runtime.text import did_you_mean, printable
from ...core._state.flat import Flat
from ...core._warnings import PytreeWarning
from ...storage._save.receipt import Receipt
from ...storage._source.locations import Location, saves_to_store
from ...storage._source.source import is_path, resolve
from ...storage._store import Store
from ..call import Call, say
from ..evaluate import Scope, variable_name
from ..short_errors import in_magic_words, release, short_message
from .save import RestoreLines, bundle, deletions, destination, earlier_work

_PER_SAVE_FLAGS = ("--metric", "--background")


class _WatchMessage(NamedTuple):
    """A line that a watch prints. Trouble goes to stderr."""

    text: str
    is_trouble: bool = False


def _failure_text(error: BaseException) -> str:
    text = short_message(error) or f"{type(error).__name__}: {error}"
    release(error)
    return text


def _metric_words(call: Call) -> dict[str, str]:
    """Each metric's expression, which is evaluated at every save."""
    return pairs("--metric", call.command.options.get("--metric", ()), call.scope)


@dataclass(slots=True)
class _VariableWatch:
    """One watch: variables and their store. It holds only names, so it keeps no array alive.

    Attributes:
        first: The fingerprint of the variables when the watch began.
        saved: The fingerprint of what was saved last.
        trouble: Why the last try failed.
        lacking: The metrics that the last step had no number for.
    """

    call: Call
    names: list[str]
    path: str
    store: Store
    first: int | None = None
    saved: int | None = None
    had_arrays: bool = False
    trouble: str | None = None
    lacking: set[str] = field(default_factory=set)
    hash_cache: HashCache = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(self.names)

    @property
    def in_background(self) -> bool:
        return "--background" in self.call.command

    def tree(self) -> object:
        variables = self.call.scope.names
        for name in self.names:
            if name not in variables:
                raise Mistake(
                    f"There is no variable {name}.{did_you_mean(name, public(variables))}"
                )
        values = [variables[name] for name in self.names]
        if len(values) == 1 and is_path(values[0]):
            raise Mistake(f"{self} is a {type(values[0]).__name__}, not a tree.")
        return resolve(bundle(self.names, values)).tree

    def save(self, tree: object, now: int, receipt: Receipt) -> list[_WatchMessage]:
        """Add `tree`, whose fingerprint is `now`, as a step."""
        has_arrays = any(is_array(x) and x.shape for x in Flat.of(tree).leaves)
        if self.had_arrays and not has_arrays and self.store._retention:
            # As after `state = None`, which frees memory.
            raise Mistake("It no longer holds arrays, and its step would push out one that does.")
        metrics, lacking = self._metrics()
        try:
            with receipt.of_save_to(self.path):
                step = self.store.save(tree, metrics=metrics, background=self.in_background)
        finally:
            if receipt.committed or receipt.in_background:
                self.saved, self.had_arrays = now, has_arrays
        verb = "saving" if self.in_background else "saved"
        saved = f"pytree watch: {verb} {self} as {Location(self.path, ref=step)}."
        offer = RestoreLines(self.names, tree, self.call.scope.names)
        texts = (
            " ".join([saved, *deletions(receipt)]),
            *earlier_work(resolve(self.store), receipt, offer),
        )
        lines = [*map(_WatchMessage, texts)]
        for name in [name for name in lacking if name not in self.lacking]:
            text = f"pytree watch: steps have no metric {name} until it is a number."
            lines.append(_WatchMessage(f"{text} {lacking[name]}", is_trouble=True))
        self.lacking = set(lacking)
        return lines

    def _metrics(self) -> tuple[dict[str, float], dict[str, str]]:
        """The metrics that are numbers now, and why each other one is not."""
        numbers, lacking = {}, {}
        for name, word in _metric_words(self.call).items():
            try:
                numbers[name] = self.call.scope.number(word, f"--metric {name}", float)
            except Exception as error:
                lacking[name] = _failure_text(error)
        return numbers, lacking

    def _save_change(
        self, tree: object, now: int, receipt: Receipt, by_cell: bool
    ) -> list[_WatchMessage]:
        # The cell that initializes the variables has run again, with the same seed.
        if by_cell and now == self.first and self.saved is not None and self.store._retention:
            self.store._run.use.leave_attempt()
        return self.save(tree, now, receipt)

    def save_if_changed(self, *, by_cell: bool) -> list[_WatchMessage]:
        """Save if the fingerprint has changed. After a failure the watch stays on, and retries.

        Each reason for a failure is reported once.
        """
        receipt = Receipt()
        try:
            now = fingerprint(tree := self.tree(), self.hash_cache)
            lines = [] if now == self.saved else self._save_change(tree, now, receipt, by_cell)
            self.trouble = None
        except KeyboardInterrupt as error:
            release(error)
            text = f"pytree watch: interrupted. {left_on_disk(receipt)} The watch is still on."
            lines = [_WatchMessage(text, is_trouble=True)]
        except Exception as error:
            earlier, self.trouble = self.trouble, _failure_text(error)
            text = f"pytree watch: {self} was not saved. {self.trouble}"
            if receipt.committed:
                text = f"pytree watch: {self} was saved, but a failure followed. {self.trouble}"
            lines = [] if self.trouble == earlier else [_WatchMessage(text, is_trouble=True)]
        return lines


class Watcher:
    """One shell's watches, by the folder of their store."""

    def __init__(self) -> None:
        self._watches: dict[str, _VariableWatch] = {}
        self._entered: dict[str, int] = {}
        self._lock = threading.RLock()  # a kernel may answer a widget on another thread
        self.in_cell = False

    def __bool__(self) -> bool:
        return bool(self._watches)

    def watch(self, call: Call) -> None:
        if not call.command.words and not call.command.options:
            lines = [f"Watching {watch} into {watch.path}." for watch in self._watches.values()]
            say("\n".join(lines) or "Nothing is watched. To start: %pytree watch state runs/auto")
            return
        names = call.command.words[:-1]
        was_on = self._is_on(names)
        try:
            with self._lock:
                self._start(call, _parse_watch(call))
        except BaseException as error:
            if was_on or isinstance(error, KeyboardInterrupt):
                state = "is still" if self._is_on(names) else "is not being"
                error.add_note(f"{', '.join(names)} {state} watched.")
            raise

    def _is_on(self, names: list[str]) -> bool:
        return any(watch.names == names for watch in self._watches.values())

    def _start(self, call: Call, watch: _VariableWatch) -> None:
        folder = os.path.realpath(watch.store.directory)
        if (earlier := self._watches.get(folder)) and earlier.names != watch.names:
            raise Mistake(
                f"{watch.path} already takes {earlier}. Unwatch that, or use another store."
            )
        now = fingerprint(tree := watch.tree(), watch.hash_cache)
        unchanged = earlier is not None and earlier.saved == now
        watch.first = now
        if earlier and unchanged:  # running the cell again adds no step
            watch.saved, watch.had_arrays = now, earlier.had_arrays
        use = watch.store._run.use
        # A line that runs again begins a new attempt, unless it closely follows a restore.
        if folder in self._entered and (self._entered[folder] == use.entered or use.saves > 1):
            use.leave_attempt()
        self._entered[folder] = use.entered
        # If the save fails, the earlier watch must not go on to save and prune in its place.
        self._stop(folder)
        lines = [] if unchanged else watch.save(tree, now, call.receipt)
        self._watches[folder] = watch
        if self._after_action not in changes.listeners:
            changes.listeners.append(self._after_action)
        say(f"Watching {watch}: each cell that changes it adds a step to {watch.path}.")
        _print(lines)

    def _stop(self, folder: str) -> None:
        self._watches.pop(folder, None)
        if not self._watches and self._after_action in changes.listeners:
            changes.listeners.remove(self._after_action)

    def unwatch(self, call: Call) -> None:
        names = call.command.words
        watched = [name for watch in self._watches.values() for name in watch.names]
        for name in names:
            if name not in watched:
                raise Mistake(f"{name} is not watched.{did_you_mean(name, watched)}")
        if not self._watches:
            say("Nothing is watched.")
        self.stop(names)

    def stop(self, names: list[str]) -> None:
        """End the watches of these variables, or all if there are none."""
        for folder, watch in list(self._watches.items()):
            if not names or not set(names).isdisjoint(watch.names):
                self._stop(folder)
                say(f"No longer watching {watch}.")

    def doubt_background_saves(self) -> None:
        """After a failed background save, make the next cell save even if it changes nothing."""
        for watch in self._watches.values():
            if watch.in_background:
                watch.saved = None

    def save_changes(self) -> None:
        with self._lock:
            for watch in list(self._watches.values()):
                _print(watch.save_if_changed(by_cell=True))

    def _after_action(self) -> list[str]:
        """Save what a widget has changed. Nothing is printed, since no cell would show it."""
        if self.in_cell:  # it may be in the middle of an update, and its end saves anyway
            return []
        with self._lock, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PytreeWarning)
            watches = list(self._watches.values())
            lines = [x.text for each in watches for x in each.save_if_changed(by_cell=False)]
        lines += [
            f"pytree watch: {in_magic_words(message_of(x.message))}"
            for x in caught
            if isinstance(x.message, PytreeWarning)
        ]
        return [printable(part) for line in lines for part in line.split("\n")]


def _parse_watch(call: Call) -> _VariableWatch:
    if len(call.command.words) < 2:
        raise Mistake("watch takes variables and a store: %pytree watch state runs/auto")
    *words, last = call.command.words
    names = list(map(variable_name, words))
    target, path = destination(call, last)
    typed = {flag: x for flag, x in call.command.options.items() if flag not in _PER_SAVE_FLAGS}
    options = keywords(typed, call.scope)
    if isinstance(target, str) and not saves_to_store(path, options.get("storage_options")):
        raise Mistake(f"watch saves steps to a store, whose name has no suffix; got {path}.")
    _metric_words(call)  # a pair that is malformed never becomes a number
    store = store_at(target, **options)
    return _VariableWatch(
        Call(call.command, Scope(call.shell.user_ns), call.shell), names, path, store
    )


def _print(lines: list[_WatchMessage]) -> None:
    for line in lines:
        say(line.text, sys.stderr if line.is_trouble else None)
