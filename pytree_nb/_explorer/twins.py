"""The two names of a weight: its path in the checkpoints, and its path in a monitor's records."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..core._analysis.name_heuristics import optimizer_slot
from ..core._tree.path_text import dotted

_RECORDED = "weights/"


def twins_of(saved: Sequence[str], recorded: Iterable[str]) -> dict[str, str]:
    """For each name of a weight that has both, the other.

    `weights/fc.bias` is the saved `fc.bias`, or `model/fc.bias` if no other path ends like that.
    """
    weights = {dotted(x[len(_RECORDED) :]): x for x in recorded if x.startswith(_RECORDED)}
    # Each saved path goes to the longest name that it ends in.
    candidates: dict[str, list[str]] = {}
    for path in saved if weights else ():
        keys = path.split("/")
        endings = (dotted("/".join(keys[i:])) for i in range(len(keys)))
        if (name := next((x for x in endings if x in weights), None)) is not None:
            candidates.setdefault(name, []).append(path)
    found: dict[str, str] = {}
    for name, paths in candidates.items():
        own = [x for x in paths if dotted(x) == name]
        if len(own := own or [x for x in paths if not optimizer_slot(x, paths)]) == 1:
            found |= {own[0]: weights[name], weights[name]: own[0]}
    return found
