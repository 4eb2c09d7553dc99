"""One step of undo, shared by the magics and the widget.

Only the last change is remembered, so at most one old tree is kept alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from .._api.checkpoints import restore
from ..core._arrays.dispatch import library_of
from ..core._libraries.torch_types import Stateful
from ..core._runtime.text import listing
from ..core._tree.branch import Branch, NestingError, expand
from ..storage._restore.holders import TrainedTensor, ends, trained_tensors
from ..storage._restore.in_place import put_back
from ..storage._restore.snapshots import copy_of_state
from .fingerprint import fingerprint

Namespace = MutableMapping[str, object]
_EarlierState = tuple[Callable[[], Stateful | None], dict[str, object]]
_UNSET = object()


class UndoError(RuntimeError):
    """There is nothing to undo, or undoing would lose newer work."""


@dataclass(slots=True)
class _Change:
    """One step that can be undone: what a variable was, and what objects loaded in place held."""

    namespace: Namespace
    name: str | None = None
    before: object = _UNSET
    after: int = 0  # an id, since a reference would keep the new tree alive after `del`
    arrays: list[weakref.ref[object]] = field(default_factory=list)  # since ids are used again
    states: dict[int, _EarlierState] = field(default_factory=dict)
    loaded: dict[int, int] = field(default_factory=dict)  # the states' fingerprints afterwards
    other: tuple[str, Callable[[], object]] | None = None
    token: object = field(default_factory=object)

    def rebind(self, name: str, value: object) -> None:
        self.name, self.before, self.after = name, self.namespace.get(name, _UNSET), id(value)
        self.arrays = list(map(weakref.ref, _arrays(value)))
        self.arrays = [ref for ref in self.arrays if ref() is not None]  # some nodes make them anew
        self.namespace[name] = value

    def remember(self, holder: Stateful) -> None:
        """Copy `holder`'s state, for as long as `holder` itself lives."""
        key = id(holder)
        try:
            ref: Callable[[], Stateful | None] = weakref.ref(holder, _drop_state(key))
        except TypeError:
            ref = lambda: holder  # noqa: E731 - a class with slots has no weak references
        self.states[key] = ref, copy_of_state(holder)

    def newer_work(self) -> str | None:
        """What has changed since, and would be lost."""
        if self.name is not None and self.name in self.namespace:
            now = self.namespace[self.name]
            held = set(map(id, _arrays(now)))
            if id(now) != self.after or any(id(ref()) not in held for ref in self.arrays):
                return self.name
        for key, (ref, _) in list(self.states.items()) if self.loaded else ():
            if (holder := ref()) is not None and fingerprint(holder, {}) != self.loaded[key]:
                return f"The {kind_of(holder)}"
        return None


_last: list[_Change] = []


def _drop_state(key: int) -> Callable[[object], object]:
    return lambda _: [change.states.pop(key, None) for change in _last]


def _arrays(value: object) -> list[object]:
    try:
        found = ends(expand(value))
    except NestingError:
        return []
    return [end for end in found if library_of(end) and end.__class__.__weakrefoffset__]


def loaded_in_place(like: object) -> list[Stateful]:
    """The objects in a template that a restore loads through `load_state_dict`."""
    root = expand(like)
    holders = (end.origin for end in ends(root) if type(end) is Branch)
    distinct = {id(holder): holder for holder in holders if holder is not None}
    return [*distinct.values(), *trained_tensors(root).values()]


def kind_of(holder: object) -> str:
    return type(holder.tensor if type(holder) is TrainedTensor else holder).__name__


def has_plain_leaves(like: object) -> bool:
    """Whether a template has leaves that only a restore's result carries."""
    root = expand(like)
    trained = trained_tensors(root)
    return any(type(end) is not Branch and id(end) not in trained for end in ends(root))


def bind(namespace: Namespace, name: str, value: object) -> None:
    """Set a variable, in a way that `undo` takes back."""
    change = _Change(namespace)
    change.rebind(name, value)
    _last[:] = [change]


def restore_into(
    namespace: Namespace, name: str | None, source: object, like: object, **options: Any
) -> object:
    """Restore `source` and bind the result to `name`, if given, as one step for `undo`.

    A restore that fails, or that changes nothing in the namespace, leaves the last step in place.
    """
    change = _Change(namespace)
    holders = loaded_in_place(like)
    for holder in holders:
        change.remember(holder)
    result = restore(source, like, **options)
    if name is not None:
        change.rebind(name, result)
    if name is not None or change.states:
        _last[:] = [change]
    # These come last since they are slow: Ctrl-C in here must leave the step to be undone.
    change.loaded = {id(holder): fingerprint(holder, {}) for holder in holders}
    return result


def record(description: str, revert: Callable[[], object]) -> None:
    """Make `revert` the step that `undo` runs. It then says "Undone: `description`."."""
    _last[:] = [_Change({}, other=(description, revert))]


def latest() -> object | None:
    """A token for the step that `undo` would take back, or None. It holds no arrays."""
    change = _last[0] if _last else None
    return change.token if change and (change.name or change.states or change.other) else None


def undo(*, force: bool = False) -> str:
    """Take back the last change, and say what was done.

    Raises:
        UndoError: If there is none, or if what it set has changed since and not `force`.
    """
    if latest() is None:
        raise UndoError("There is nothing to undo.")
    change = _last[0]
    name, namespace = change.name, change.namespace
    if not force and (newer := change.newer_work()):
        raise UndoError(
            f"{newer} has changed since, and undo would lose its new value. "
            "To undo anyway: %pytree undo --force"
        )
    done = []
    if change.other is not None:
        change.other[1]()
        done.append(change.other[0])
    refs = [(ref(), state) for ref, state in list(change.states.values())]
    held = [(holder, state) for holder, state in refs if holder is not None]
    for (holder, _), kept in zip(held, put_back(held), strict=True):
        but = f", except for {listing(kept, 3)}, which had no values" if kept else ""
        done.append(f"the {kind_of(holder)} has its earlier state again{but}")
    if name is not None and change.before is _UNSET:
        namespace.pop(name, None)
        done.append(f"{name} is undefined again")
    elif name is not None and not (done and id(change.before) == change.after):
        namespace[name] = change.before
        done.append(f"{name} has its earlier value again")
    forget()
    return f"Undone: {'; '.join(done)}."


def forget() -> None:
    """Let go of the last change, and of the arrays that it keeps alive."""
    _last.clear()
