"""Work on an executor. Only lazy arrays are sent, so each worker reads and writes for itself."""

from __future__ import annotations

import functools
from concurrent.futures import Executor
from typing import Any

from ...core._arrays.lazy import LazyArray
from .._native import zarr_layout
from .._native.manifest import Entry
from .._places.protocol import Place
from .._process.executor import run_on
from .prepare import Item
from .write_chunks import Engine


def write_remotely(
    executor: Executor, engine: Engine, place: Place, items: list[Item]
) -> tuple[list[Item], int]:
    """Write the lazy items. Gives the other items, and the number of new bytes."""
    sent = [item for item in items if isinstance(item.leaf, LazyArray)]
    calls = (
        functools.partial(_write_alone, place, engine.compress, x.leaf, x.path, x.name, x.aliases)
        for x in sent
    )
    new_bytes = 0
    for (entry, added), item in zip(run_on(executor, calls), sent, strict=True):
        item.entry = entry
        new_bytes += added
        engine.advance(entry.spec.nbytes)
    return [item for item in items if not isinstance(item.leaf, LazyArray)], new_bytes


def _write_alone(staging: Place, compress: bool, *described: Any) -> tuple[Entry, int]:
    place, item = staging.child(""), Item(*described)
    added = Engine(zarr_layout.Writer(place), compress, threads=place.threads).write([item])
    place.flush()
    assert item.entry is not None
    return item.entry, added
