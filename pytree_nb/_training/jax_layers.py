"""Seeing the calls of a model's layers in Flax NNX and Equinox, which have no hooks.

The layers' classes get another `__call__` for a while. Compilation is off meanwhile, so that a
scan is a loop and every array has values.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np

from ..core._libraries.jax_private import is_jax_module, value_of
from ..core._state.flat import Flat
from ..core._tree.branch import Branch
from ..core._tree.path_text import child_path
from ..storage._errors import UsageError

_CORNER = 8
"""How many values of each array tell whose copy a layer is."""


class Place(NamedTuple):
    """A layer's path. In a scan, `slice` tells which of the stacked layers runs."""

    name: str
    slice: int | None = None


Around = Callable[[Place, Any, Callable[[], object], object], object]
"""Takes a place, the layer, its call and its inputs. It makes the call, and gives the output."""


def jax_layers_of(model: object) -> dict[str, Any]:
    """The modules that can be called, by path. The model's own is ""."""
    if type((flat := Flat(model)).root) is not Branch:
        raise UsageError(
            f"This {type(model).__name__} is no pytree, so its layers cannot be found. "
            "Modules of Flax NNX are pytrees from version 0.11, unless they have pytree=False."
        )
    found = {path: x.origin for path, x in reversed(flat.nodes.items()) if type(x) is Branch}
    return {path: x for path, x in found.items() if is_jax_module(x) and callable(x)}


def _weights(layer: object) -> list[Any]:
    jax = sys.modules["jax"]
    arrays = (x for x in jax.tree.leaves(layer) if isinstance(x, jax.Array | np.ndarray))
    return [value_of(x) for x in arrays if jax.dtypes.issubdtype(x.dtype, np.floating) and x.size]


def _equal_slices(own: Any, other: Any) -> set[int | None]:
    """The slices of `other` that begin as `own` does, or None for the whole of it."""
    stacked = other.shape[1:] == own.shape and other.ndim > own.ndim
    if not stacked and other.shape != own.shape:
        return set()
    corner = [1] * (own.ndim - 1) + [min(length, _CORNER) for length in own.shape[-1:]]
    cut = sys.modules["jax"].lax.slice
    start = np.asarray(cut(own, [0] * own.ndim, corner))
    starts = np.asarray(cut(other, [0] * other.ndim, [*other.shape[: int(stacked)], *corner]))
    rows = starts.astype(start.dtype).reshape(-1, start.size)
    return {n if stacked else None for n, x in enumerate(rows) if x.tobytes() == start.tobytes()}


class _Watcher:
    """Tells which of one model's layers is called, and lets `around` make the call."""

    def __init__(self, layers: Mapping[str, Any], names: Collection[str], around: Around) -> None:
        self._layers, self._names, self._around = layers, names, around
        self._places = {id(x): Place(name) for name, x in reversed([*layers.items()])}
        self._copies: Counter[Place] = Counter()

    def call(self, layer: Any, run: Callable[[], object], inputs: object) -> object:
        if (place := self._places.get(id(layer))) is not None:
            return self._around(place, layer, run, inputs) if place.name in self._names else run()
        if (place := self._original(layer)) is None:
            return run()
        before = self._places
        self._places = before | {
            id(x): Place(child_path(place.name, name) if name else place.name, place.slice)
            for name, x in jax_layers_of(layer).items()
        }
        try:
            return self.call(layer, run, inputs)
        finally:
            self._places = before

    def _original(self, copy: object) -> Place | None:
        """A transform calls a copy of a layer, and a scan a slice. The weights tell of which."""
        alike = {name: x for name, x in self._layers.items() if type(x) is type(copy)}
        own = _weights(copy) if alike else []
        if any(x is None for x in own):
            if alike.keys() & self._names:
                raise without_values(f"A {type(copy).__name__}")
            return None
        same, equal = [], list[Place]()
        for name, layer in alike.items() if own else ():
            if len(theirs := _weights(layer)) == len(own):
                if all(x is y for x, y in zip(own, theirs, strict=True)):
                    same.append(Place(name))
                elif all(found := [*map(_equal_slices, own, theirs)]):
                    sliced = [x for x in found if None not in x] or found
                    equal += (Place(name, n) for n in set.intersection(*sliced))
        # Layers with equal weights, such as norms before training, take turns.
        place = min(same or equal, key=lambda x: (self._copies[x], x.slice or 0), default=None)
        self._copies.update([place] if place else ())
        return place


def without_values(layer: str) -> UsageError:
    return UsageError(
        f"{layer} runs where JAX only traces it, so its arrays have no values. That is so under "
        "jax.checkpoint and nnx.remat, and in a jit that began outside. Leave that out."
    )


_WATCHERS: ContextVar[tuple[_Watcher, ...]] = ContextVar("watchers", default=())
_LOCK = threading.Lock()
_USERS: Counter[type] = Counter()
_OWN_CALLS: dict[type, object] = {}


@contextmanager
def _patched(cls: Any) -> Iterator[None]:
    """Send the calls of one class to the watchers. The last user to leave undoes that."""

    def call(layer: Any, /, *args: object, **kwargs: object) -> object:
        run = partial(original.__get__(layer, type(layer)), *args, **kwargs)
        # Through `super()`, a base class sees the call that its subclass has reported.
        for watcher in _WATCHERS.get() if type(layer) is cls else ():
            run = partial(watcher.call, layer, run, (args, kwargs))
        return run()

    with _LOCK:
        if not _USERS[cls]:
            original = inspect.getattr_static(cls, "__call__")
            _OWN_CALLS[cls] = vars(cls).get("__call__")
            cls.__call__ = wraps(original, updated=())(call)
        _USERS[cls] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[cls] -= 1
            if not _USERS[cls]:
                del _USERS[cls], cls.__call__
                if (own := _OWN_CALLS.pop(cls)) is not None:
                    cls.__call__ = own


@contextmanager
def intercepted(
    layers: Mapping[str, Any], names: Collection[str], around: Around
) -> Iterator[None]:
    """In this thread, let `around` make each call of the layers that have these `names`."""
    watcher = _Watcher(layers, names, around)
    with ExitStack() as stack:
        stack.enter_context(sys.modules["jax"].disable_jit())
        for cls in {*map(type, layers.values())}:
            stack.enter_context(_patched(cls))
        stack.callback(lambda: _WATCHERS.set(tuple(x for x in _WATCHERS.get() if x is not watcher)))
        _WATCHERS.set((*_WATCHERS.get(), watcher))
        yield
