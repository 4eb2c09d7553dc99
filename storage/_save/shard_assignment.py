"""Saving from several processes: who writes which chunk, and what each reports.

Where the processes differ in a value that is not sharded, each stores its own.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...core._analysis.block_summary import Summary, merge, stats_json
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_numeric
from ...core._arrays.grid import BLOCK_BYTES, Box, Shape, box_shape, cells
from ...core._arrays.memory import as_bytes, contiguous
from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing
from ...core._tree.branch import Branch
from ...core._tree.path_text import child_path
from .._errors import CheckpointError, UsageError
from .._native.manifest import checksum
from .._native.per_process import FOLDER, OwnValues, PerProcess
from .._native.protocol import Layout
from .._places.protocol import Writable
from .prepare import Draft, SaveItem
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
    _add_own_values(team, draft, unshared)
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


def _add_own_values(team: Team, draft: Draft, unshared: list[int]) -> None:
    """Compare the plain values, and the items at `unshared`, with those of process 0.

    A process writes its own copy of each array that differs. Process 0 lists all in the manifest.
    """
    digests = [_digest(draft.items[i]) for i in unshared]
    if team.rank:
        tree, first, bad_values = team.receive("values")
        indices = [i for i, a, b in zip(unshared, digests, first, strict=True) if a != b]
        draft.items += [_copy(draft.items[i], i, team.rank, writes=True) for i in indices]
        records = [*_changes_of(tree, draft.tree)]
        return team.send(f"values-{team.rank}", [indices, records, draft.bad_values - bad_values])
    team.send("values", [draft.tree, digests, draft.bad_values])
    for rank in range(1, team.size):
        indices, records, more_bad = team.receive(f"values-{rank}", rank)
        copies = {i: _copy(draft.items[i], i, rank, writes=False) for i in indices}
        _add_process(draft, copies, records, more_bad)
    _drop_if_alike(draft)


def copy_own_values(draft: Draft, others: Iterable[Draft]) -> None:
    """Add the values of the other processes of a checkpoint, whose process 0 is in `draft`."""
    bad_values = draft.bad_values
    for rank, other in enumerate(others, 1):
        own = (i for i, x in enumerate(other.items) if x.leaf is not draft.items[i].leaf)
        copies = {i: replace(_copy(other.items[i], i, rank, writes=True), mine=None) for i in own}
        records = [*_changes_of(draft.tree, other.tree)]
        _add_process(draft, copies, records, other.bad_values - bad_values)
    _drop_if_alike(draft)


def _add_process(
    draft: Draft, copies: dict[int, SaveItem], records: list[Any], more_bad: int
) -> None:
    """Add one rank's own values: `copies` by the item that each replaces, and tree `records`."""
    draft.processes = draft.processes or PerProcess([], [OwnValues({}, [])])
    places = {i: len(draft.items) + n for n, i in enumerate(copies)}
    draft.processes.own.append(OwnValues(places, records))
    draft.items += copies.values()
    draft.bad_values += max(more_bad, 0)
    paths = [path for x in copies.values() for path in (x.path, *x.tied_paths)]
    paths += (_path_at(draft.root, positions) for positions, _ in records)
    draft.processes.paths[:] = dict.fromkeys([*draft.processes.paths, *paths])


def _drop_if_alike(draft: Draft) -> None:
    if draft.processes and not draft.processes.paths:
        draft.processes = None


def _digest(item: SaveItem) -> str:
    assert item.read is not None
    sums = [checksum(as_bytes(contiguous(item.read(box))).data) for _, box in item.chunks()]
    return checksum("".join(sums).encode())


def _copy(item: SaveItem, index: int, rank: int, *, writes: bool) -> SaveItem:
    """The item under which one rank's own version of an array is stored."""
    assert item.entry is not None
    copy = replace(item, name=f"{FOLDER}/{rank}/{index}", aliases=[])
    copy.set_grid(item.entry.spec, item.entry.cell)
    copy.mine = set(range(len(item.entry.checksums))) if writes else set()
    return copy


def _changes_of(first: str, own: str) -> Iterator[tuple[list[int], object]]:
    if first != own:
        yield from _changes(json.loads(first), json.loads(own), [])


def _changes(first: Any, own: Any, positions: list[int]) -> Iterator[tuple[list[int], object]]:
    """The smallest subtrees of `own` that differ. They are compared as text, where 1 is not 1.0."""
    heads = [
        json.dumps(x | {"children": len(x["children"])} if _is_node(x) else x) for x in (first, own)
    ]
    if heads[0] != heads[1]:
        yield positions, own
    elif _is_node(own):
        for i, pair in enumerate(zip(first["children"], own["children"], strict=True)):
            yield from _changes(*pair, [*positions, i])


def _is_node(record: object) -> bool:
    return isinstance(record, dict) and "children" in record


def _path_at(node: object, positions: list[int]) -> str:
    path = ""
    for position in positions:
        if type(node) is not Branch:
            break
        text, node = [*node.named()][position]
        path = child_path(path, text)
    return path
