"""`watch` and `unwatch`: saving variables after each cell that changed them."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field

from .._namespace.fingerprint import Known, fingerprint
from .._namespace.mistake import Mistake
from ..storage._sources import is_path
from ..storage._store import Store
from . import verb_save
from .call import Call, say
from .evaluate import Scope, variable_name
from .grammar import nearest
from .short_errors import release, short_message


@dataclass(slots=True)
class _Watch:
    """Variables that are saved to one store. It holds their names, so it keeps no array alive."""

    call: Call
    names: list[str]
    path: str
    store: Store
    saved: int | None = None
    trouble: str | None = None
    known: Known = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(self.names)

    def said(self, step: int) -> str:
        verb = "saving" if "--background" in self.call.command else "saved"
        return f"pytree watch: {verb} {self} as {self.path.rstrip('/')}@{step}."

    def save_if_changed(self) -> int | None:
        variables = self.call.scope.names
        for name in self.names:
            if name not in variables:
                raise Mistake(
                    f"There is no variable {name}.{nearest(name, self.call.scope.public())}"
                )
        values = [variables[name] for name in self.names]
        if len(values) == 1 and is_path(values[0]):
            raise Mistake(f"{self} is a {type(values[0]).__name__}, not a tree.")
        tree = verb_save.bundle(self.names, values)
        now = fingerprint(tree, self.known)
        if now == self.saved:
            return None
        background = "--background" in self.call.command
        step = self.store.save(tree, metrics=verb_save.metrics(self.call), background=background)
        self.saved = now
        return step


class Watcher:
    """One shell's watches, by the folder of their store."""

    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def __bool__(self) -> bool:
        return bool(self._watches)

    def watch(self, call: Call) -> None:
        if not call.command.words and not call.command.options:
            lines = [f"Watching {watch} into {watch.path}." for watch in self._watches.values()]
            say("\n".join(lines) or "Nothing is watched. To start: %pytree watch state runs/auto")
            return
        if len(call.command.words) < 2:
            raise Mistake("watch takes variables and a store: %pytree watch state runs/auto")
        *names, last = call.command.words
        names = list(map(variable_name, names))
        path, to_store = verb_save.destination(call, last)
        if not to_store:
            raise Mistake(f"watch saves steps to a store, whose name has no suffix; got {path}.")
        store = verb_save.open_store(call, last, path)
        folder = os.path.realpath(store.directory)
        watch = _Watch(
            Call(call.command, Scope(call.shell.user_ns), call.shell), names, path, store
        )
        if (earlier := self._watches.get(folder)) and earlier.names != names:
            raise Mistake(f"{path} already takes {earlier}. Unwatch that, or use another store.")
        watch.saved = earlier.saved if earlier else None  # running the cell again adds no step
        step = watch.save_if_changed()
        self._watches[folder] = watch
        say(f"Watching {watch}: each cell that changes it adds a step to {path}.")
        if step is not None:
            say(watch.said(step))

    def unwatch(self, call: Call) -> None:
        names = call.command.words
        watched = [name for watch in self._watches.values() for name in watch.names]
        for name in names:
            if name not in watched:
                raise Mistake(f"{name} is not watched.{nearest(name, watched)}")
        if not self._watches:
            say("Nothing is watched.")
        for folder, watch in list(self._watches.items()):
            if not names or not set(names).isdisjoint(watch.names):
                say(f"No longer watching {self._watches.pop(folder)}.")

    def stop_all(self) -> None:
        for watch in self._watches.values():
            say(f"No longer watching {watch}.")
        self._watches.clear()

    def doubt_background_saves(self) -> None:
        """One of them failed, so the next cell saves again even if it changes nothing."""
        for watch in self._watches.values():
            if "--background" in watch.call.command:
                watch.saved = None

    def save_changes(self) -> None:
        """A watch that fails stays on and tries again. It gives each reason once."""
        for watch in self._watches.values():
            try:
                step = watch.save_if_changed()
            except (Exception, KeyboardInterrupt) as error:
                trouble = short_message(error) or f"{type(error).__name__}: {error}"
                release(error)
                if trouble != watch.trouble:
                    print(f"pytree watch: {watch} was not saved. {trouble}", file=sys.stderr)
                watch.trouble = trouble
                continue
            watch.trouble = None
            if step is not None:
                say(watch.said(step))
