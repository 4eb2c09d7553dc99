"""Asking a selector's function about a saved array that will fill a live tensor.

The function gets the saved array. But one that was written for saving a model may ask what only a
real parameter knows, as `getattr(x, "requires_grad", False)` does, and would quietly take nothing.
"""

from __future__ import annotations

from ...core._arrays.lazy import LazyArray, Reader
from ...core._arrays.spec import Spec
from ...core._state.selector import Selector


class _Watched(LazyArray):
    """A saved array that notes whether it was asked for its class or an attribute that it lacks."""

    def __init__(self, saved: LazyArray, live: object) -> None:
        self._saved, self._live = saved, live
        self.fell_short = self.was_read = False

    @property
    def _spec(self) -> Spec:
        return self._saved._spec

    def _reader(self) -> Reader:
        self.was_read = True
        return self._saved._reader()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` looks here if the type itself does not fit
        self.fell_short = True
        return type(self)

    def __getattr__(self, name: str) -> object:
        try:
            return super().__getattr__(name)
        except AttributeError:
            self.fell_short |= not name.startswith("__") and hasattr(self._live, name)
            raise


def takes_either(selector: Selector, path: str, saved: LazyArray, live: object) -> bool:
    """What `selector` says of the saved array, or of the live tensor if it needs that to answer."""
    watched = _Watched(saved, live)
    try:
        answer = selector.takes(path, watched)
    except AttributeError:
        if not watched.fell_short or watched.was_read:
            raise
        return selector.takes(path, live)
    if watched.was_read or not watched.fell_short:  # the values that count are the saved ones
        return answer
    try:
        return selector.takes(path, live)
    except (AttributeError, TypeError):  # it was written for NumPy's interface after all
        return answer
