"""Finding the values in which the processes of a save differ, so that each stores its own."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...core._arrays.memory import as_bytes, contiguous
from ...core._tree.branch import Branch
from ...core._tree.path_text import child_path
from .._native.manifest import checksum
from .._native.per_process import FOLDER, OwnValues, PerProcess
from .prepare import Draft, SaveItem
from .process_group import Team


def add_own_values(team: Team, draft: Draft, unshared: list[int]) -> None:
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
