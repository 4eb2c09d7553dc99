"""Noticing that a list, an attribute or an array has changed since a lazy map's function saw it."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType

from .._arrays.dispatch import is_array
from .._tree.branch import BranchSource
from .._tree.state_node_types import attributes
from .live_inputs import Pinned, StaleError, can_change
from .torch_parameters import is_module

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_ITEM_BYTES, _ARRAY_BYTES = 1 << 10, 64 << 10
"""Comparing one item, and opening one array, take about as long as hashing this many bytes."""
_BYTES_PER_CALL = 1 << 20
"""The checking that one call pays for. A larger value is checked once in several calls."""


@dataclass
class _Use:
    """What the functions of all lazy maps do with one value.

    Attributes:
        is_written: Whether one of them has changed it, as it does a log or a count of its own.
        running: A token for each call that is under way.
    """

    value: object
    is_written: bool = False
    running: set[object] = field(default_factory=set)


_USES: weakref.WeakValueDictionary[int, _Use] = weakref.WeakValueDictionary()


def _parts(value: object, names: Collection[str]) -> list[object]:
    """A container's items, a model's tensors, and the attributes that have one of these names."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    if isinstance(value, functools.partial):
        return [*value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    own = attributes(value) if names else {}
    found = [own.get(name) for name in names]
    return [*found, *value.parameters(), *value.buffers()] if is_module(value) else found


def _is_closed(value: object) -> bool:
    closed = isinstance(value, (*_SCALARS, BranchSource, FunctionType, ModuleType))
    return closed or is_array(value)


def _are_same(now: Sequence[object], before: Sequence[object]) -> bool:
    return len(now) == len(before) and all(
        a is b or (type(a) is type(b) and type(a) in _SCALARS and a == b)
        for a, b in zip(now, before, strict=True)
    )


class OuterValue:
    """A value that a function reads from outside, and what it holds now, at any depth.

    Args:
        name: What an error calls it.
        names: The attributes that the function's code mentions. No others are looked at.
    """

    def __init__(self, name: str, value: object, names: Collection[str]) -> None:
        self._name, self._use = name, _USES.setdefault(id(value), _Use(value))
        self._nodes: list[tuple[Callable[[], list[object]], list[object]]] = []
        self._arrays: list[Pinned] = []
        self._unchecked: set[str] = set()
        waiting, seen = [value], set[int]()
        while waiting:
            if id(part := waiting.pop()) in seen:
                continue
            seen.add(id(part))
            if can_change(part):
                self._arrays.append(Pinned(part, name))
            elif not _is_closed(part):
                look = functools.partial(_parts, part, names)
                self._nodes.append((look, look()))
                waiting += self._nodes[-1][1]
        items = sum(len(parts) for _, parts in self._nodes)
        self._cost = _ITEM_BYTES * items + sum(_ARRAY_BYTES + x.nbytes for x in self._arrays)

    def _has_changed(self) -> bool:
        changed = any(not _are_same(look(), before) for look, before in self._nodes)
        return changed or any(x._has_changed() for x in self._arrays)

    def _is_due(self, path: str) -> bool:
        """Checking all of a model for each of its leaves would be quadratic.

        A leaf that comes up again is always checked, so no pass over the tree goes without.
        """
        since = self._unchecked
        return not since or path in since or len(since) * _BYTES_PER_CALL >= self._cost

    @contextmanager
    def unchanged(self, path: str) -> Iterator[None]:
        """Around the function's call for one leaf. What changes in here is its own doing."""
        use = self._use
        is_due = self._cost and not use.is_written and self._is_due(path)
        if is_due and self._has_changed() and not use.running and not use.is_written:
            self._unchecked = set()
            raise stale(f"the contents of {self._name}", "Make the map again, or give it a copy")
        if is_due:
            self._unchecked = set()
        self._unchecked.add(path)
        use.running.add(token := object())
        try:
            yield
        finally:
            if is_due and self._has_changed():
                use.is_written = True
            use.running.discard(token)


def stale(what: str, advice: str) -> StaleError:
    return StaleError(
        f"A lazy map runs when its result is read, and {what} changed after it was made. {advice}."
    )
