"""The part of a manifest that holds the values in which the processes of a save differed."""

from __future__ import annotations

from typing import Any, NamedTuple

FOLDER = "_pytree_process"


class OwnValues(NamedTuple):
    """How one process's tree differs from that of process 0.

    Attributes:
        arrays: Maps the index of an entry to that of the entry that replaces it.
        records: Each JSON node that differs, as the child positions that lead to it and its value.
    """

    arrays: dict[int, int]
    records: list[tuple[list[int], object]]

    def applied_to(self, tree: object) -> object:
        for positions, record in self.records:
            tree = _replaced(tree, positions, record)
        return tree


def _replaced(node: Any, positions: list[int], record: object) -> object:
    if not positions:
        return record
    children = list(node["children"])
    children[positions[0]] = _replaced(children[positions[0]], positions[1:], record)
    return node | {"children": children}


class PerProcess(NamedTuple):
    """Each rank's `own` values, and the `paths` of the leaves and nodes that differ in any."""

    paths: list[str]
    own: list[OwnValues]

    def to_json(self) -> object:
        own = [{"arrays": [*x.arrays.items()], "records": x.records} for x in self.own]
        return {"paths": self.paths, "own": own}

    @classmethod
    def from_json(cls, values: Any, entries: int) -> PerProcess:
        own = [OwnValues(dict(x["arrays"]), [*map(tuple, x["records"])]) for x in values["own"]]
        if not own or not all(i in range(entries) for x in own for i in x.arrays.values()):
            raise ValueError("the values of a process name an array that is not there")
        return cls([*map(str, values["paths"])], own)
