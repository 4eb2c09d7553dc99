"""Telling a weight that a model uses twice from an array that a tree merely repeats."""

from __future__ import annotations

import sys
from collections.abc import Hashable

from .._arrays.dispatch import spec_of
from .._arrays.lazy import is_lazy
from .._tree.branch import Branch
from .flat import Flat
from .torch_parameters import is_optimizer


def model_ties(flat: Flat) -> dict[str, Hashable]:
    """For each path of a weight that a model uses twice, a key that its other paths have too.

    `{"params": p, "ema": p}` has no such tie. A checkpoint does not record its modules, so there
    every tie of PyTorch's tensors counts.
    """
    groups: dict[int, list[int]] = {}
    for i, first in enumerate(flat.ties):
        if first != i:
            groups.setdefault(first, [first]).append(i)
    found: dict[str, Hashable] = {}
    for first, members in groups.items():
        paths, spec = [flat.paths[i] for i in members], spec_of(flat.leaves[first])
        in_state_dict = (
            len({id(flat.leaves[i]) for i in members}) > 1
        )  # its ties are not one object
        saved = is_lazy(flat.leaves[first]) and spec.library == "torch"
        if in_state_dict or spec.traits.get("parameter") or saved:
            found |= dict.fromkeys(paths, first)
            continue
        for path in paths:
            owners = [x.origin for x in _above(flat, path) if x.stateful or _is_variable(x.origin)]
            if owners and not is_optimizer(owners[-1]):
                found[path] = first, id(owners[-1])
    return found


def _is_variable(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _above(flat: Flat, path: str) -> list[Branch]:
    prefixes = ["", *(path[:i] for i, c in enumerate(path) if c == "/")]
    return [node for p in prefixes if type(node := flat.nodes.get(p)) is Branch]
