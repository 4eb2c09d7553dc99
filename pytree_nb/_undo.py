"""One step of undo, shared by the magics and the widget.

Only the last change is remembered, so at most one old tree is kept alive.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from .core._branch import Branch, expand

Namespace = MutableMapping[str, Any]
_UNSET: Any = object()


class UndoError(RuntimeError):
    """There is nothing to undo, or undoing would lose newer work."""


@dataclass(slots=True)
class _Change:
    """What a variable was, and what the objects loaded in place held."""

    namespace: Namespace
    name: str | None = None
    before: Any = _UNSET
    after: int = 0  # an id, since a reference would keep the new tree alive after `del`
    states: dict[int, tuple[Callable[[], Any], Any]] = field(default_factory=dict)
    other: tuple[str, Callable[[], object]] | None = None
    token: object = field(default_factory=object)

    def rebind(self, name: str, value: Any) -> None:
        self.name, self.before, self.after = name, self.namespace.get(name, _UNSET), id(value)
        self.namespace[name] = value

    def remember(self, holder: Any) -> None:
        """Copy `holder`'s state, for as long as `holder` itself lives."""
        key = id(holder)
        try:
            ref: Callable[[], Any] = weakref.ref(holder, _drop_state(key))
        except TypeError:
            ref = lambda: holder  # noqa: E731 - a class with slots has no weak references
        self.states[key] = ref, copy.deepcopy(holder.state_dict())


_last: list[_Change] = []


def _drop_state(key: int) -> Callable[[Any], object]:
    return lambda _: [change.states.pop(key, None) for change in _last]


def _holders(node: Any) -> Iterator[Any]:
    if type(node) is Branch:
        if node.stateful and node.origin is not None:
            yield node.origin
        else:
            for child in node.children:
                yield from _holders(child)


def loaded_in_place(like: Any) -> list[Any]:
    """The objects in a template that a restore loads through `load_state_dict`."""
    return list({id(holder): holder for holder in _holders(expand(like))}.values())


def bind(namespace: Namespace, name: str, value: Any) -> None:
    """Set a variable, in a way that `undo` takes back."""
    change = _Change(namespace)
    change.rebind(name, value)
    _last[:] = [change]


def restore_into(
    namespace: Namespace, name: str | None, source: Any, like: Any, **options: Any
) -> Any:
    """Restore `source` and bind the result to `name`, if given, as one step for `undo`.

    A restore that fails, or that changes nothing in the namespace, leaves the last step in place.
    """
    from . import restore

    change = _Change(namespace)
    for holder in loaded_in_place(like):
        change.remember(holder)
    result = restore(source, like, **options)
    if name is not None:
        change.rebind(name, result)
    if name is not None or change.states:
        _last[:] = [change]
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
        UndoError: If there is none, or if its variable was assigned again since and not `force`.
    """
    if latest() is None:
        raise UndoError("There is nothing to undo.")
    change = _last[0]
    name, namespace = change.name, change.namespace
    if name is not None and name in namespace and id(namespace[name]) != change.after and not force:
        raise UndoError(
            f"{name} was assigned again since, and undo would lose its new value. "
            "To undo anyway: %pytree undo --force"
        )
    done = []
    if change.other is not None:
        change.other[1]()
        done.append(change.other[0])
    for ref, state in list(change.states.values()):
        if (holder := ref()) is not None:
            holder.load_state_dict(state)
            done.append(f"the {type(holder).__name__} has its earlier state again")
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
