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

    `{"params": p, "ema": p}` has no such tie.
    """
    found: dict[str, Hashable] = {}
    for first, members in _groups(flat).items():
        paths, spec = [flat.paths[i] for i in members], spec_of(flat.leaves[first])
        distinct = len({id(flat.leaves[i]) for i in members}) > 1  # as a state dict's ties are
        if distinct or spec.traits.get("parameter"):
            found |= dict.fromkeys(paths, first)
            continue
        for path in paths:
            owners = [x.origin for x in _above(flat, path) if x.stateful or _is_variable(x.origin)]
            if owners and not is_optimizer(owners[-1]):
                found[path] = first, id(owners[-1])
    return found


def state_dict_ties(flat: Flat) -> dict[str, Hashable]:
    """Those of `model_ties` that lie within one state dict. A file may keep one of their names.

    The same model under two keys gives none. A checkpoint does not record its modules, so there
    the dotted keys of PyTorch's tensors stand for a state dict.
    """
    ties = model_ties(flat)
    for first, members in _groups(flat).items():
        if is_lazy(flat.leaves[first]) and spec_of(flat.leaves[first]).library == "torch":
            paths = [flat.paths[i] for i in members]
            ties |= {path: first for path in paths if "." in path.rpartition("/")[2]}
    return {path: (key, id(_above(flat, path)[-1])) for path, key in ties.items()}


def _groups(flat: Flat) -> dict[int, list[int]]:
    """The indices of each set of tied leaves, by that of the first."""
    groups: dict[int, list[int]] = {}
    for i, first in enumerate(flat.ties):
        if first != i:
            groups.setdefault(first, [first]).append(i)
    return groups


def _is_variable(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _above(flat: Flat, path: str) -> list[Branch]:
    prefixes = ["", *(path[:i] for i, c in enumerate(path) if c == "/")]
    return [node for p in prefixes if type(node := flat.nodes.get(p)) is Branch]
