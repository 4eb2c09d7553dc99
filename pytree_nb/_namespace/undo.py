"""The undo stack, which the magics and the widget share."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..core._arrays.dispatch import is_abstract, library_of, spec_of
from ..core._libraries.torch_types import Stateful
from ..core._runtime.text import listing
from ..core._state.flat import Flat
from ..storage._restore.in_place import copy_of_state, put_back
from .fingerprint import VariableFingerprint, fingerprint
from .variables import Namespace, kinds_of, parts_of

_EarlierState = tuple[Callable[[], Stateful | None], dict[str, object]]
_UNSET = object()
_RUNNING_STATISTIC = re.compile(r"((running|moving)_(mean|var|variance)|num_batches_tracked)$")
MOST_STEPS = 20
SPARE_BYTES = 1 << 30
"""The bytes that the steps may keep alive. The largest step is exempt, so any model has one."""

T = TypeVar("T")


class _Step:
    """One step of undo: a variable's earlier value, and objects' earlier states.

    It keeps none of the new values alive.

    Attributes:
        label: A few words for it, such as "map into params".
        nbytes: The size of the arrays that this step may be the last to keep alive.
        token: Identifies the step without keeping its arrays alive.
    """

    def __init__(self, label: str) -> None:
        self.label, self.nbytes, self.token = label, 0, object()
        self._namespace: Namespace = {}
        self._name: str | None = None
        self._before: object = _UNSET
        self._after = 0
        self._fingerprint: VariableFingerprint | None = None
        self._states: dict[int, _EarlierState] = {}
        self._loaded: dict[int, dict[str, int]] = {}

    def __bool__(self) -> bool:
        """Whether anything is left to take back."""
        return self._name is not None or bool(self._states)

    def remember(self, holder: Stateful) -> None:
        """Copy `holder`'s state, for as long as `holder` itself lives."""
        key, owner = id(holder), weakref.ref(self)

        def drop(_: object) -> None:
            if (step := owner()) is not None:
                step.nbytes -= _nbytes(step._states.pop(key)[1])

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

    def take_fingerprints(self) -> None:
        """Hash what was set and loaded, to detect later changes. This is slow."""
        if self._name is not None:
            value = self._namespace[self._name]
            earlier, parts = parts_of(self._before), parts_of(value)
            now = set(map(id, parts))
            with suppress(Exception):  # undo then cannot tell, and says so
                self._fingerprint = VariableFingerprint(value, now.intersection(map(id, earlier)))
                self.nbytes += _nbytes([x for x in earlier if id(x) not in now])
        for holder, _ in self._live_holders():
            self._loaded[id(holder)] = _leaf_fingerprints(holder)

    def _live_holders(self) -> list[tuple[Stateful, dict[str, object]]]:
        found = [(ref(), state) for ref, state in list(self._states.values())]
        return [(holder, state) for holder, state in found if holder is not None]

    def newer_work(self) -> str | None:
        """A clause that names what has changed since this step, and that undo would lose."""
        if (name := self._name) is not None and name in self._namespace:
            now = self._namespace[name]
            if id(now) == self._after and self._fingerprint is None:
                return f"{name} may have changed since"
            if id(now) != self._after or not (self._fingerprint and self._fingerprint.matches(now)):
                return f"{name} has changed since"
        for holder, _ in self._live_holders():
            if id(holder) not in self._loaded:
                return f"The {kinds_of([holder])} may have changed since"
            old, new = self._loaded[id(holder)], _leaf_fingerprints(holder)
            if changed := [path for path in old | new if old.get(path) != new.get(path)]:
                which = listing(changed, 3)
                if all(map(_RUNNING_STATISTIC.search, changed)):
                    which = f"only its running statistics, as a forward pass does: {which}"
                return f"The {kinds_of([holder])} has changed since ({which})"
        return None

    def revert(self) -> list[str]:
        """Take the step back, and give a clause for each thing that was restored."""
        held, name = self._live_holders(), self._name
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


def _leaf_fingerprints(holder: Stateful) -> dict[str, int]:
    return {path: fingerprint(leaf, {}) for path, leaf in Flat(holder).by_path.items()}


def _nbytes(tree: object) -> int:
    """The size of its arrays in memory."""
    flat = Flat(tree)
    own = (flat.leaves[i] for i in set(flat.ties))
    held = (x for x in own if library_of(x) not in (None, "lazy") and not is_abstract(x))
    return sum(spec_of(x).nbytes for x in held)


class UndoError(RuntimeError):
    """There is nothing to undo, or undoing would lose newer work."""


class Latest(NamedTuple):
    """The token and the label of the step that `undo` would take back."""

    token: object
    label: str


class _CallbackStep(_Step):
    """A step that is taken back by a function."""

    def __init__(self, label: str, outcome: str, revert: Callable[[], object]) -> None:
        super().__init__(label)
        self._outcome, self._revert = outcome, revert

    def __bool__(self) -> bool:
        return True

    def revert(self) -> list[str]:
        self._revert()
        return [self._outcome]


_stack: list[_Step] = []


def _push(step: _Step) -> None:
    if not step:
        return
    _stack[:] = [*filter(None, _stack), step][-MOST_STEPS:]
    step.take_fingerprints()  # after the push, so that Ctrl-C in here leaves the step to be undone
    sizes = [step.nbytes for step in _stack]
    while sum(sizes) - max(sizes) > SPARE_BYTES:
        del sizes[0], _stack[0]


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
    step = _Step(label)
    for holder in holders:
        step.remember(holder)
    result = action()
    if name is not None:
        step.rebind(namespace, name, result)
    _push(step)
    return result


def add_callback(label: str, outcome: str, revert: Callable[[], object]) -> None:
    """Add a step that is undone by calling `revert`. `undo` then says "Undone: `outcome`.".

    If it raises `UndoError`, the step is given up, so that the earlier ones can be reached.
    """
    _push(_CallbackStep(label, outcome, revert))


def latest() -> Latest | None:
    while _stack and not _stack[-1]:
        _stack.pop()
    return Latest(_stack[-1].token, _stack[-1].label) if _stack else None


def undo(*, force: bool = False) -> str:
    """Take back the last step, and say what was done.

    Raises:
        UndoError: If there is none or, without `force`, if what it set has changed since.
    """
    if latest() is None:
        raise UndoError("There is nothing to undo.")
    step = _stack[-1]
    if not force and (newer := step.newer_work()):
        raise UndoError(
            f"{newer}, and undo would lose its new value. To undo anyway: %pytree undo --force"
        )
    try:
        done = step.revert()
    except UndoError as error:
        _stack.pop()
        raise UndoError(f"{error}{_next_hint()}") from None
    _stack.pop()
    return f"Undone: {'; '.join(done)}.{_next_hint()}"


def _next_hint() -> str:
    return f" Next to undo: {step.label}." if (step := latest()) else ""


def forget() -> None:
    """Let go of every step, and of the arrays that they keep alive."""
    _stack.clear()
