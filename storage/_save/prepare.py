"""What a save will write. Whatever cannot be stored is found here, before any byte is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ...core._analysis.nonfinite import is_troubling_value, troubling
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import dtype_to_json
from ...core._arrays.grid import Box, Shape, box_shape, cells, slab_shape, whole
from ...core._arrays.lazy import Reader
from ...core._arrays.memory import allocate
from ...core._arrays.spec import Array, Spec
from ...core._json.encode import Encoder
from ...core._runtime.gc_pause import collector_paused
from ...core._runtime.json_type import Json
from ...core._runtime.text import printable, quoted_path
from ...core._runtime.threads import run_all
from ...core._state.computed_array import Computed
from ...core._state.exact_selectors import with_advice
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._tree.path_text import heads
from .._errors import UnstorableError
from .._native.array_names import stored_names
from .._native.manifest import Entry, dumps, require_room
from .._native.per_process import PerProcess
from .._native.stored_array import copy_values
from .size_limits import require_few_arrays

_SHOWN_PROBLEMS = 20
_SMALL_BYTES = 256 << 10
_REGISTER_ADVICE = "teach their type to pt.register_leaf"


@dataclass(slots=True, eq=False)
class SaveItem:
    """One array to write. The result of a lazy map has no entry or reader until `open_computed`.

    Attributes:
        tied_paths: The paths of its `aliases`.
        mine: The numbers of the chunks that this process writes, if not all.
    """

    leaf: object
    path: str
    name: str
    aliases: list[str] = field(default_factory=list)
    entry: Entry | None = None
    read: Reader | None = None
    mine: set[int] | None = None
    tied_paths: list[str] = field(default_factory=list)

    def open(self) -> None:
        self.read = arrays.reader(self.leaf)
        spec = arrays.spec_of(self.leaf)
        dtype_to_json(spec.dtype)
        self.set_grid(spec, slab_shape(spec.shape, spec.dtype.itemsize))

    def set_grid(self, spec: Spec, cell: Shape) -> None:
        self.entry = Entry(self.path, self.name, spec, cell, aliases=self.aliases)
        self.entry.checksums = [""] * self.entry.chunk_count

    def chunks(self) -> list[tuple[int, Box]]:
        entry = self.entry
        assert entry is not None
        if len(entry.checksums) == 1 and self.mine is None:
            return [(0, whole(entry.spec.shape))]
        found = cells(entry.spec.shape, entry.cell) if entry.checksums else ()
        return [(n, box) for n, box in found if self.mine is None or n in self.mine]


@dataclass
class Draft:
    """All that a save will write.

    `tree`, `metadata` and `models` are JSON text. `bad_values` counts the NaN and Inf in `tree`.
    `root` is the tree itself, until its arrays are copied.
    """

    items: list[SaveItem]
    tree: str
    metadata: str
    bad_values: int = 0
    root: object = None
    processes: PerProcess | None = None
    models: str = ""

    def count_nonfinite(self) -> int:
        """The leaves with a NaN or Inf that is a sign of trouble, once the arrays are written."""
        count = self.bad_values
        for item in self.items:
            if item.entry is not None and isinstance(stats := item.entry.stats, dict):
                nan, inf = stats.get("nan", 0), stats.get("inf", 0)
                scalar = not item.entry.spec.shape
                paths = [item.path, *item.tied_paths]
                count += sum(any(troubling(path, nan, inf, scalar=scalar)) for path in paths)
        return count


@collector_paused()
def prepare(flat: Flat, metadata: object, where: Where) -> Draft:
    """Encode a tree for saving. `where` is the selector that gave it, for the advice of errors."""
    flat = flat.as_stored()
    require_few_arrays(flat)
    places = zip(flat.paths, stored_names(flat.root), strict=True)
    items: list[SaveItem] = []
    tied: dict[Hashable, int] = {}
    bad_values: list[bool] = []

    def store(leaf: object) -> Json:
        path, name = next(places)
        if isinstance(leaf, np.generic) or not arrays.is_array(leaf):
            bad_values.append(is_troubling_value(path, leaf))
            return None
        if type(leaf) is np.ndarray and leaf.dtype.names:  # it gets no statistics
            bad_values.append(is_troubling_value(path, leaf))
        key = id(leaf) if type(leaf) is Computed else arrays.tie_key(leaf)
        if key in tied:
            items[tied[key]].aliases.append(name)
            items[tied[key]].tied_paths.append(path)
            return {"type": "array", "index": tied[key]}
        item = SaveItem(leaf, path, name)
        if type(leaf) is not Computed:
            item.open()
        if key is not None:
            tied[key] = len(items)
        items.append(item)
        return {"type": "array", "index": len(items) - 1}

    encoder = Encoder(store)
    record = encoder.tree(flat.root)
    if encoder.problems:
        refused = set(encoder.refused)
        unusable = [
            path
            for path in flat.paths
            if "" in refused or any(x in refused and path[len(x) :][:1] != "." for x in heads(path))
        ]
        cause = _refusal(encoder.problems)
        are_known = all(arrays.library_of(flat.by_path[path]) == "jax" for path in unusable)
        advice = "" if are_known else _REGISTER_ADVICE
        raise UnstorableError(with_advice(cause, unusable, flat.paths, where, otherwise=advice))
    draft = Draft(items, dumps(record), _metadata_text(metadata), sum(bad_values), flat.root)
    require_room((draft.tree + draft.metadata).encode())
    return draft


def _metadata_text(metadata: object) -> str:
    encoder = Encoder()
    record = encoder.tree(Flat({} if metadata is None else metadata).root)
    if encoder.problems:
        cause = _refusal([f"in the metadata, {problem}" for problem in encoder.problems])
        raise UnstorableError(with_advice(cause, (), (), None, otherwise=_REGISTER_ADVICE))
    return dumps(record)


def _refusal(problems: list[str]) -> str:
    lines = [f"\n  {printable(problem)}" for problem in problems[:_SHOWN_PROBLEMS]]
    if len(problems) > _SHOWN_PROBLEMS:
        lines.append(f"\n  and {len(problems) - _SHOWN_PROBLEMS:,} more")
    return f"Nothing was saved, because of these leaves:{''.join(lines)}"


def open_computed(item: SaveItem) -> None:
    """Compute the result of a lazy map. Its values stay in memory until `read` is dropped."""
    item.read = arrays.reader(item.leaf)
    spec = arrays.spec_of(item.leaf)
    try:
        dtype_to_json(spec.dtype)
    except TypeError as error:
        raise UnstorableError(_refusal([f"{quoted_path(item.path)}: {error}"])) from None
    item.set_grid(spec, slab_shape(spec.shape, spec.dtype.itemsize))


def snapshot(draft: Draft) -> None:
    """Copy every array to host memory, where later mutation or donation cannot affect the save."""

    def tasks() -> Iterator[Callable[[], None]]:
        for item in draft.items:
            if item.entry is None:
                open_computed(item)
            assert item.entry is not None and item.read is not None
            read, spec, chunks = item.read, item.entry.spec, item.chunks()
            if item.mine is None:
                item.read = arrays.reader(allocate(spec.shape, spec.dtype))
            else:
                held = {str(box): allocate(box_shape(box), spec.dtype) for _, box in chunks}
                item.read = functools.partial(_held_chunk, held)
            item.leaf = None
            for _, box in chunks:
                task = functools.partial(_copy, item.read(box), read, box)
                if spec.nbytes > _SMALL_BYTES:
                    yield task
                else:
                    task()

    run_all(tasks())
    draft.root = None


def _held_chunk(held: dict[str, Array], box: Box) -> Array:
    return held[str(box)]


def _copy(target: Array, read: Reader, box: Box) -> None:
    copy_values(target, read(box))
