"""Refusing an optimizer's moments when a rule has rearranged their weights but not them.

If a transposed weight is square, the shapes do not reveal the mistake.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ...core._analysis.name_heuristics import optimizer_slot
from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._arrays.lazy import is_deferred
from ...core._rules.leaves import Rearranged
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._tree.branch import Branch, children_by_key
from ...core._tree.path_text import unquoted


def _is_unmoved(leaf: object) -> bool:
    """Whether a leaf is an array with axes, in the layout in which it was saved."""
    if type(leaf) is Rearranged or not arrays.is_array(leaf):
        return False
    return is_deferred(leaf) or bool(arrays.spec_of(leaf).shape)


def left_behind(optimizer: Branch, names: Sequence[str | None], saved: Flat) -> list[str]:
    """The parameters of a saved PyTorch optimizer that were rearranged without their moments."""
    moved = {unquoted(p) for p, leaf in saved.by_path.items() if type(leaf) is Rearranged}
    state = children_by_key(children_by_key(optimizer).get("state")) if moved else {}
    return [
        name
        for number, name in enumerate(names)
        if name in moved and any(map(_is_unmoved, children_by_key(state.get(number)).values()))
    ]


def objection(saved: Flat, loaded: Iterable[str], named: tuple[str, ...]) -> str:
    """A sentence on moments that are loaded as they were, and may belong to rearranged weights.

    Args:
        loaded: The saved paths that are restored.
        named: The starts of the paths of optimizers that `left_behind` has checked.
    """
    if Rearranged not in set(map(type, saved.leaves)):
        return ""
    weights: dict[Shape, list[str]] = {}
    for path, leaf in saved.by_path.items():
        if type(leaf) is Rearranged and not optimizer_slot(path, saved.by_path):
            for shape in {spec.shape for spec in leaf._specs}:
                weights.setdefault(shape, []).append(path)
    plain = {
        tail
        for path, leaf in saved.by_path.items()
        if _is_unmoved(leaf) and not optimizer_slot(path, saved.by_path)
        for tail in _optax_names(path)
    }
    moments = [
        path
        for path in loaded
        if _is_unmoved(leaf := saved.by_path.get(path)) and not path.startswith(named)
        if optimizer_slot(path, saved.by_path) and plain.isdisjoint(_suffixes(path))
        if arrays.spec_of(leaf).shape in weights
    ]
    if not moments:
        return ""
    weight = weights[arrays.spec_of(saved.by_path[moments[0]]).shape][0]
    return (
        f"A rule rearranges weights such as {weight}, but not {listing(moments, 3)}, of the same "
        "saved shape. If those are an optimizer's moments of such weights, give them rules too. "
        "If not, say so with a rule that keeps their axes: OLD => NEW | ... -> ..."
    )


def _suffixes(path: str) -> list[str]:
    """The path, and what follows each of its separators."""
    plain = unquoted(path)
    return [plain, *(plain[cut.end() :] for cut in re.finditer(r"[/.]", plain))]


def _optax_names(path: str) -> list[str]:
    """The suffixes of a weight's path by which Optax would name its moments."""
    return [unquoted(path), unquoted(path).partition("/")[2]]
