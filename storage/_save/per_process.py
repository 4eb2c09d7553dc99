"""Finding the values in which the processes of a save differ, so that each stores its own."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...core._arrays.memory import as_bytes, contiguous
from ...core._tree.branch import Branch
from ...core._tree.path_text import child_path
from .._native.manifest import checksum
from .._native.per_process import FOLDER, OwnValues, PerProcess
from .prepare import Draft, Item
from .process_group import Team


def add_own_values(team: Team, draft: Draft, unshared: list[int]) -> None:
    """Compare the plain values, and the items at `unshared`, with those of process 0.

    A process writes its own copy of each array that differs. Process 0 lists all in the manifest.
    """
    digests = [_digest(draft.items[i]) for i in unshared]
    if team.rank:
        tree, first, bad_values = team.hear("values")
        indices = [i for i, a, b in zip(unshared, digests, first, strict=True) if a != b]
        draft.items += [_copy(draft.items[i], i, team.rank, writes=True) for i in indices]
        records = (
            [] if tree == draft.tree else _changes(json.loads(tree), json.loads(draft.tree), [])
        )
        more_bad = max(draft.bad_values - bad_values, 0)
        return team.announce(f"values-{team.rank}", [indices, [*records], more_bad])
    team.announce("values", [draft.tree, digests, draft.bad_values])
    own, paths = [OwnValues({}, [])], dict[str, None]()
    for rank in range(1, team.size):
        indices, records, more_bad = team.hear(f"values-{rank}", rank)
        own.append(OwnValues({i: len(draft.items) + n for n, i in enumerate(indices)}, [*records]))
        copies = [_copy(draft.items[i], i, rank, writes=False) for i in indices]
        draft.items += copies
        draft.bad_values += more_bad
        paths |= {path: None for x in copies for path in (x.path, *x.tied_paths)}
        paths |= {_path_at(draft.root, positions): None for positions, _ in records}
    if paths:
        draft.processes = PerProcess([*paths], own)


def _digest(item: Item) -> str:
    assert item.read is not None
    sums = [checksum(as_bytes(contiguous(item.read(box))).data) for _, box in item.chunks()]
    return checksum("".join(sums).encode())


def _copy(item: Item, index: int, rank: int, *, writes: bool) -> Item:
    assert item.entry is not None
    copy = replace(item, name=f"{FOLDER}/{rank}/{index}", aliases=[])
    copy.set_grid(item.entry.spec, item.entry.cell)
    copy.mine = set(range(len(item.entry.checksums))) if writes else set()
    return copy


def _changes(first: Any, own: Any, positions: list[int]) -> Iterator[tuple[list[int], object]]:
    """The smallest records of `own` that differ. They are compared as text, where 1 is not 1.0."""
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
