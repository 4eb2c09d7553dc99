"""Saving arrays that span processes: who writes which chunk, and what each reports."""

from __future__ import annotations

import math
import os

from ...core._analysis.block_summary import Summary, merge, stats_json
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_numeric
from ...core._arrays.grid import BLOCK_BYTES, Box, Shape, box_shape, cells
from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing
from .._errors import CheckpointError, UsageError
from .._native.manifest import checksum
from .._native.per_process import FOLDER
from .._native.protocol import Layout
from .._places.protocol import Writable
from .per_process import add_own_values
from .prepare import Draft
from .process_group import Team
from .write_chunks import WriteEngine

_LARGEST_CHUNK = 64 << 20
_NEGATIVE_CACHE_SECONDS = 65
"""How long a mount may remember that a name was missing. On NFS it is 60 seconds."""


def shard_cell(shape: Shape, itemsize: int, boxes: list[Box]) -> Shape:
    """A chunk shape of about a block's size, such that no chunk crosses the edge of a shard."""
    steps = [math.gcd(*(box[axis].start for box in boxes)) for axis in range(len(shape))]
    cell = [step or max(n, 1) for step, n in zip(steps, shape, strict=True)]
    for axis, length in enumerate(cell):
        row = itemsize * math.prod(cell[axis + 1 :])
        most = BLOCK_BYTES // row
        if most and steps[axis]:
            cell[axis] = _divisor(length, most, row)
            break
        if most:  # the axis is not sharded, so cut it into pieces of nearly equal length
            pieces = math.ceil(length / most)
            cell[axis] = math.ceil(length / pieces)
            break
        cell[axis] = 1
    return tuple(cell)


def _divisor(length: int, most: int, row: int) -> int:
    """A divisor of `length` near `most`, as a number of rows of `row` bytes for one chunk."""
    low = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    divisors = sorted({*low, *(length // n for n in low)})
    below = max(n for n in divisors if n <= most)
    above = next((n for n in divisors if n > most), length)
    # A prime length would otherwise give a chunk for every row.
    return above if below * 8 < most and above * row <= _LARGEST_CHUNK else below


def assign(team: Team | None, draft: Draft, layout: Layout) -> None:
    """Give each chunk to one process that holds it. Every process comes to the same result."""
    if team is None:
        return
    if not layout.many_writers:
        raise UsageError(
            Message(
                "Arrays that span several processes need Zarr: "
                "save to a .zarr path, or to a store with ",
                Remedy("format", "zarr"),
                ".",
            )
        )
    load, unshared = [0] * team.size, list[int]()
    for index, item in enumerate(draft.items):
        if item.entry is None:
            raise UsageError("A lazy map cannot be saved with arrays that span several processes.")
        spec, holders = item.entry.spec, dict[str, tuple[Box, list[int]]]()
        adapter = arrays.adapter_of(item.leaf)
        owners = adapter.owners(item.leaf) if adapter else None
        for box, rank in owners or ():
            if 0 not in box_shape(box):
                holders.setdefault(str(box), (box, []))[1].append(rank)
        if not holders:
            load[0] += spec.nbytes
            if spec.nbytes:
                unshared.append(index)
            continue
        boxes = [box for box, _ in holders.values()]
        cell = shard_cell(spec.shape, spec.dtype.itemsize, boxes)
        item.set_grid(spec, cell)
        item.mine = set()
        for _, (box, ranks) in sorted(holders.items()):
            for number, _part in cells(spec.shape, cell, box):
                writer = min(sorted(ranks), key=load.__getitem__)
                load[writer] += math.prod(cell) * spec.dtype.itemsize
                if writer == team.rank:
                    item.mine.add(number)
    add_own_values(team, draft, unshared)
    for item in draft.items:
        if team.rank and item.mine is None:
            item.mine = set()


def _grid_checksum(draft: Draft) -> str:
    """A checksum of how each array is cut into chunks."""
    entries = filter(None, (x.entry for x in draft.items if not x.name.startswith(FOLDER)))
    return checksum(ascii([(e.name, e.spec[:2], e.cell, e.codec) for e in entries]).encode())


def common_name(target: Writable) -> str:
    """The part of a path that all processes must agree on, since their mount points may differ."""
    return os.path.basename(target.path) if target.is_local else target.path


def shared_staging(target: Writable, key: str, timeout: float) -> Writable:
    """The staging folder of rank 0, as this process sees it."""
    place = target.child(key)
    if not place.appears(min(timeout, _NEGATIVE_CACHE_SECONDS)):
        raise CheckpointError(
            f"This process does not see the folder that the first one made for {target}. "
            "All must save to the same path, on a file system that they share or in a bucket."
        )
    return place


def report(team: Team, draft: Draft, engine: WriteEngine, new_bytes: int) -> None:
    """Tell the first process which chunks are now durable."""
    written = {
        item.name: [[n, item.entry.checksums[n]] for n in item.mine]
        for item in draft.items
        if item.mine and item.entry
    }
    sent = {
        "layout": _grid_checksum(draft),
        "checksums": written,
        "summaries": {name: part.to_json() for name, part in engine.summaries.items()},
        "new_bytes": new_bytes,
    }
    team.send(f"report-{team.rank}", sent)


def collect(team: Team, draft: Draft, engine: WriteEngine) -> int:
    """Complete the entries from the others' reports. Gives the bytes that they added."""
    entries = {item.name: item.entry for item in draft.items if item.entry}
    totals, new_bytes = engine.summaries, 0
    grids = _grid_checksum(draft)
    for rank in range(1, team.size):
        sent = team.receive(f"report-{rank}", rank)
        if sent["layout"] != grids:
            raise CheckpointError(
                f"Nothing was saved: processes 0 and {rank} differ in their arrays' paths, "
                "shapes, dtypes or shards, or in compress=."
            )
        for name, pairs in sent["checksums"].items():
            for number, digest in pairs:
                entries[name].checksums[number] = digest
        for name, part in sent["summaries"].items():
            totals[name] = merge([totals.get(name, Summary()), Summary.from_json(part)])
        new_bytes += sent["new_bytes"]
    team.require_no_failure()
    if unwritten := [entry.path for entry in entries.values() if "" in entry.checksums]:
        raise CheckpointError(f"Nothing was saved: no process holds all of {listing(unwritten)}.")
    for name, total in totals.items():
        entries[name].stats = stats_json(total) if is_numeric(entries[name].spec) else None
    return new_bytes
