"""What a format's reader gives back: a tree, and the lazy arrays in it."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np

from ...core._arrays.grid import Box, Shape, box_shape
from ...core._arrays.lazy import LazyArray, Reader, StatsCache
from ...core._arrays.spec import Array, Spec
from ...core._runtime.text import printable, quoted_path
from ...core._state.exact_selectors import with_advice
from .._errors import Damage, UnreadableError
from .._places.protocol import Readable
from .refusals import blaming


@dataclass(frozen=True)
class Foreign:
    """Another tool's file, opened.

    Attributes:
        tree: Its arrays are lazy.
        format: What `Checkpoint.format` gives.
        loose_keys: Whether the format loses the types of keys, and empty nodes.
        file: The file that was read, if a folder was opened.
        parts: The files that it was read from, such as shards. It is empty if that is just the
            file, or the whole folder, that was opened.
        is_ordered: Whether the order of its keys means anything. If not, they are sorted.
    """

    tree: object
    format: str
    metadata: dict[str, object] = field(default_factory=dict)
    loose_keys: bool = True
    file: str | None = None
    parts: tuple[Readable, ...] = ()
    is_ordered: bool = True


class ForeignArray(LazyArray):
    """An array in another tool's file.

    Args:
        place: That file, or the folder that holds its files.
    """

    _path = ""

    def __init__(self, place: Readable, spec: Spec, cell: Shape | None = None) -> None:
        if not all(type(n) is int and n >= 0 for n in spec.shape):
            raise Damage("an array's shape is malformed")
        if spec.dtype.hasobject or spec.dtype.subdtype or not spec.dtype.itemsize:
            raise Damage("an array's dtype is malformed")
        if spec.size == 0 or len(spec.shape) > 32:
            np.empty((0, *spec.shape[1:]) if spec.size else spec.shape, spec.dtype)  # may refuse
        self._place, self._described, self._stored_cell = place, spec, cell
        self._remote = place.needs_download()

    def _join(self, tree: Foreign, path: str, cache: StatsCache | None) -> None:
        """Set the path, key handling and cache, which are known once the whole tree is read."""
        self._path, self._loose_keys = path, tree.loose_keys
        self._stats_slot = (cache, path) if cache else None

    @property
    def _spec(self) -> Spec:
        return self._described

    @property
    def _cell(self) -> Shape | None:
        return self._stored_cell

    @abstractmethod
    def _open(self) -> Reader:
        """A reader of non-empty boxes. It may raise anything: `blaming` words the error."""

    def _reader(self) -> Reader:
        shown = str(self._place)
        with blaming(shown, self._path):
            fetch = self._open()

        def read(box: Box) -> Array:
            if 0 in box_shape(box):
                return np.empty(box_shape(box), self.dtype)
            with blaming(shown, self._path):
                return fetch(box)

        return read


class Unreadable(ForeignArray):
    """A placeholder for an entry that we do not read, so that the others can still be read."""

    def __init__(self, place: Readable, reason: str, *, damage: bool = False) -> None:
        super().__init__(place, Spec((), np.dtype("V1")))
        self._reason, self._damage = printable(reason[:300]), damage
        self._unreadable_paths: list[str] = []  # of its whole tree, for the advice
        self._all_paths: list[str] = []

    def _open(self) -> Reader:
        return self._refuse

    def _refuse(self, box: Box) -> Array:
        if self._damage:
            raise Damage(self._reason)
        what = f"Cannot read {quoted_path(self._path)} of {self._place}: {self._reason}."
        paths = self._unreadable_paths
        text = with_advice(what, paths, self._all_paths, ..., verb="read the rest")
        raise UnreadableError(text, what, paths)

    def __repr__(self) -> str:
        return f"<unreadable: {self._reason}>"
