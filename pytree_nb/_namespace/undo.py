"""The steps that undo can take back, shared by the magics and the widget."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from ..core._libraries.torch_types import Stateful
from .change import Change, Namespace

MOST_STEPS = 20
SPARE_BYTES = 1 << 30
"""What the steps may keep alive besides the largest, so that even a large model has one."""

T = TypeVar("T")


class UndoError(RuntimeError):
    """There is nothing to undo, or undoing would lose newer work."""


class Latest(NamedTuple):
    """The step that `undo` would take back. `token` stands for it, and holds no arrays."""

    token: object
    label: str


class _Recorded(Change):
    """A step that is taken back by a function."""

    def __init__(self, label: str, outcome: str, revert: Callable[[], object]) -> None:
        super().__init__(label)
        self._outcome, self._revert = outcome, revert

    def __bool__(self) -> bool:
        return True

    def revert(self) -> list[str]:
        self._revert()
        return [self._outcome]


_steps: list[Change] = []


def _push(change: Change) -> None:
    if not change:
        return
    _steps[:] = [*filter(None, _steps), change][-MOST_STEPS:]
    change.note_outcome()  # after the push, so that Ctrl-C in here leaves the step to be undone
    sizes = [step.nbytes for step in _steps]
    while sum(sizes) - max(sizes) > SPARE_BYTES:
        del sizes[0], _steps[0]


def bind(namespace: Namespace, name: str, value: object, label: str) -> None:
    """Set a variable, in a way that `undo` takes back."""
    load(namespace, name, (), lambda: value, label)


def load(
    namespace: Namespace,
    name: str | None,
    holders: Iterable[Stateful],
    action: Callable[[], T],
    label: str,
) -> T:
    """Call `action`, which may load `holders`, and bind its result to `name`, as one step.

    An action that fails, or that changes nothing in the namespace, adds no step.
    """
    change = Change(label)
    for holder in holders:
        change.remember(holder)
    result = action()
    if name is not None:
        change.rebind(namespace, name, result)
    _push(change)
    return result


def record(label: str, outcome: str, revert: Callable[[], object]) -> None:
    """Make `revert` a step, after which `undo` says "Undone: `outcome`.".

    If it raises `UndoError`, the step is given up, so that the earlier ones can be reached.
    """
    _push(_Recorded(label, outcome, revert))


def latest() -> Latest | None:
    while _steps and not _steps[-1]:
        _steps.pop()
    return Latest(_steps[-1].token, _steps[-1].label) if _steps else None


def undo(*, force: bool = False) -> str:
    """Take back the last change, and say what was done.

    Raises:
        UndoError: If there is none, or if what it set has changed since and not `force`.
    """
    if latest() is None:
        raise UndoError("There is nothing to undo.")
    change = _steps[-1]
    if not force and (newer := change.newer_work()):
        raise UndoError(
            f"{newer}, and undo would lose its new value. To undo anyway: %pytree undo --force"
        )
    try:
        done = change.revert()
    except UndoError as error:
        _steps.pop()
        raise UndoError(f"{error}{_next()}") from None
    _steps.pop()
    return f"Undone: {'; '.join(done)}.{_next()}"


def _next() -> str:
    return f" Next to undo: {step.label}." if (step := latest()) else ""


def forget() -> None:
    """Let go of every step, and of the arrays that they keep alive."""
    _steps.clear()
