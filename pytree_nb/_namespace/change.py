"""One step that undo can take back: a variable that was set, or objects that were loaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress

from ..core._arrays.dispatch import is_abstract, library_of, spec_of
from ..core._libraries.torch_types import Stateful
from ..core._runtime.text import listing
from ..core._state.flat import Flat
from ..storage._restore.in_place import put_back
from ..storage._restore.snapshots import copy_of_state
from .fingerprint import Mark, fingerprint
from .objects import kinds_of, parts_of

Namespace = MutableMapping[str, object]
_EarlierState = tuple[Callable[[], Stateful | None], dict[str, object]]
_UNSET = object()


class Change:
    """What a variable was, and what objects held. It keeps nothing of their new values alive.

    Attributes:
        label: A few words for it, such as "map into params".
        nbytes: The size of the arrays that only this may be keeping alive.
        token: Stands for it, and holds no arrays.
    """

    def __init__(self, label: str) -> None:
        self.label, self.nbytes, self.token = label, 0, object()
        self._namespace: Namespace = {}
        self._name: str | None = None
        self._before: object = _UNSET
        self._after = 0
        self._mark: Mark | None = None
        self._states: dict[int, _EarlierState] = {}
        self._loaded: dict[int, int] = {}

    def __bool__(self) -> bool:
        """Whether anything of it is left to take back."""
        return self._name is not None or bool(self._states)

    def remember(self, holder: Stateful) -> None:
        """Copy `holder`'s state, for as long as `holder` itself lives."""
        key, owner = id(holder), weakref.ref(self)

        def drop(_: object) -> None:
            if (change := owner()) is not None:
                change.nbytes -= _nbytes(change._states.pop(key)[1])

        try:
            ref: Callable[[], Stateful | None] = weakref.ref(holder, drop)
        except TypeError:
            ref = lambda: holder  # noqa: E731 - a class with slots has no weak references
        state = copy_of_state(holder)
        self._states[key] = ref, state
        self.nbytes += _nbytes(state)

    def rebind(self, namespace: Namespace, name: str, value: object) -> None:
        self._namespace, self._name = namespace, name
        self._before, self._after = namespace.get(name, _UNSET), id(value)
        namespace[name] = value

    def note_outcome(self) -> None:
        """Hash what was set and loaded, so that later work can be told from it. This is slow."""
        if self._name is not None:
            value = self._namespace[self._name]
            earlier, parts = parts_of(self._before), parts_of(value)
            now = set(map(id, parts))
            with suppress(Exception):  # undo then cannot tell, and says so
                self._mark = Mark(value, now.intersection(map(id, earlier)))
                self.nbytes += _nbytes([x for x in earlier if id(x) not in now])
        for holder, _ in self._held():
            self._loaded[id(holder)] = fingerprint(holder, {})

    def _held(self) -> list[tuple[Stateful, dict[str, object]]]:
        found = [(ref(), state) for ref, state in list(self._states.values())]
        return [(holder, state) for holder, state in found if holder is not None]

    def newer_work(self) -> str | None:
        """A clause on what has changed since, and would be lost."""
        if (name := self._name) is not None and name in self._namespace:
            now = self._namespace[name]
            if id(now) == self._after and self._mark is None:
                return f"{name} may have changed since"
            if id(now) != self._after or not (self._mark and self._mark.fits(now)):
                return f"{name} has changed since"
        for holder, _ in self._held():
            if id(holder) not in self._loaded:
                return f"The {kinds_of([holder])} may have changed since"
            if fingerprint(holder, {}) != self._loaded[id(holder)]:
                return f"The {kinds_of([holder])} has changed since"
        return None

    def revert(self) -> list[str]:
        """Take it back, and give a clause for each thing that is as it was."""
        held, name = self._held(), self._name
        done: dict[str, None] = {}
        for (holder, _), kept in zip(held, put_back(held), strict=True):
            but = f", except for {listing(kept, 3)}, which had no values" if kept else ""
            done[f"the {kinds_of([holder])} has its earlier state again{but}"] = None
        if name is not None and self._before is _UNSET:
            self._namespace.pop(name, None)
            done[f"{name} is undefined again"] = None
        elif name is not None:
            if not done or self._namespace.get(name, _UNSET) is not self._before:
                done[f"{name} has its earlier value again"] = None
            self._namespace[name] = self._before
        return list(done)


def _nbytes(tree: object) -> int:
    """The size of its arrays in memory."""
    flat = Flat(tree)
    own = (flat.leaves[i] for i in set(flat.ties))
    held = (x for x in own if library_of(x) not in (None, "lazy") and not is_abstract(x))
    return sum(spec_of(x).nbytes for x in held)
