"""The verbs `watch` and `unwatch`, and the moments at which watches look for changes."""

from __future__ import annotations

import os
import sys
import threading
import warnings

from ..._api.checkpoints import store_at
from ..._namespace import changes
from ..._namespace.fingerprint import fingerprint
from ..._namespace.mistake import Mistake
from ..._verbs.arguments import keywords
from ...core._remedies import message_of
from ...core._runtime.text import did_you_mean, printable
from ...core._warnings import PytreeWarning
from ...storage._source.locations import saves_to_store
from ..call import Call, say
from ..evaluate import Scope, variable_name
from ..short_errors import in_magic_words
from . import save
from .watched_variables import Line, Watch, metric_words

_OF_EACH_SAVE = ("--metric", "--background")


class Watcher:
    """One shell's watches, by the folder of their store."""

    def __init__(self) -> None:
        self._watches: dict[str, Watch] = {}
        self._entered: dict[str, int] = {}
        self._turn = threading.RLock()  # a kernel may answer a widget on another thread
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
            with self._turn:
                self._start(call, _asked_for(call))
        except BaseException as error:
            if was_on or isinstance(error, KeyboardInterrupt):
                state = "is still" if self._is_on(names) else "is not being"
                error.add_note(f"{', '.join(names)} {state} watched.")
            raise

    def _is_on(self, names: list[str]) -> bool:
        return any(watch.names == names for watch in self._watches.values())

    def _start(self, call: Call, watch: Watch) -> None:
        folder = os.path.realpath(watch.store.directory)
        if (earlier := self._watches.get(folder)) and earlier.names != watch.names:
            raise Mistake(
                f"{watch.path} already takes {earlier}. Unwatch that, or use another store."
            )
        now = fingerprint(tree := watch.tree(), watch.known)
        unchanged = earlier is not None and earlier.saved == now
        watch.first = now
        if earlier and unchanged:  # running the cell again adds no step
            watch.saved, watch.had_arrays = now, earlier.had_arrays
        use = watch.store._run.use
        # The line runs again. It goes on only from a restore, and one that is not long past.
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
        _tell(lines)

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
        """One of them failed, so the next cell saves again even if it changes nothing."""
        for watch in self._watches.values():
            if watch.in_background:
                watch.saved = None

    def save_changes(self) -> None:
        with self._turn:
            for watch in list(self._watches.values()):
                _tell(watch.save_if_changed(by_cell=True))

    def _after_action(self) -> list[str]:
        """Save what a widget has changed. Nothing is printed, since no cell would show it."""
        if self.in_cell:  # it may be in the middle of an update, and its end saves anyway
            return []
        with self._turn, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PytreeWarning)
            watches = list(self._watches.values())
            lines = [x.text for each in watches for x in each.save_if_changed(by_cell=False)]
        lines += [
            f"pytree watch: {in_magic_words(message_of(x.message))}"
            for x in caught
            if isinstance(x.message, PytreeWarning)
        ]
        return [printable(part) for line in lines for part in line.split("\n")]


def _asked_for(call: Call) -> Watch:
    if len(call.command.words) < 2:
        raise Mistake("watch takes variables and a store: %pytree watch state runs/auto")
    *words, last = call.command.words
    names = list(map(variable_name, words))
    target, path = save.destination(call, last)
    typed = {flag: x for flag, x in call.command.options.items() if flag not in _OF_EACH_SAVE}
    options = keywords(typed, call.scope)
    if isinstance(target, str) and not saves_to_store(path, options.get("storage_options")):
        raise Mistake(f"watch saves steps to a store, whose name has no suffix; got {path}.")
    metric_words(call)  # a pair that is malformed never becomes a number
    store = store_at(target, **options)
    return Watch(Call(call.command, Scope(call.shell.user_ns), call.shell), names, path, store)


def _tell(lines: list[Line]) -> None:
    for line in lines:
        say(line.text, sys.stderr if line.is_trouble else None)
