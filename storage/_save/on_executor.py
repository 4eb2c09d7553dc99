"""Work on an executor. Only lazy arrays are sent, so each worker reads and writes for itself."""

from __future__ import annotations

import functools
from concurrent.futures import Executor

from ...core._arrays.lazy import LazyArray
from .._native.manifest import Entry
from .._native.protocol import Layout, WriteHints
from .._places.protocol import Writable
from .._process.executor import run_on
from .prepare import Item
from .write_chunks import Engine


def write_remotely(
    executor: Executor, engine: Engine, layout: Layout, place: Writable, items: list[Item]
) -> tuple[list[Item], int]:
    """Write the lazy items. Gives the other items, and the number of new bytes."""
    sent = [item for item in items if isinstance(item.leaf, LazyArray)]
    calls = (
        functools.partial(
            _write_alone, layout, place, engine.compress, Item(x.leaf, x.path, x.name, x.aliases)
        )
        for x in sent
    )
    new_bytes = 0
    for (entry, added), item in zip(run_on(executor, calls), sent, strict=True):
        item.entry = entry
        new_bytes += added
        engine.advance(entry.spec.nbytes)
    return [item for item in items if not isinstance(item.leaf, LazyArray)], new_bytes


def _write_alone(
    layout: Layout, staging: Writable, compress: bool, item: Item
) -> tuple[Entry, int]:
    place = staging.child("")
    with layout.writer(place, WriteHints()) as writer:
        added = Engine(writer, compress, threads=place.threads).write([item])
    place.flush()
    assert item.entry is not None
    return item.entry, added
