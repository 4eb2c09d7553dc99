"""Refusing a tree that is too large for a checkpoint, before any work is spent on its leaves."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ...core._arrays.dispatch import is_array
from ...core._json.encode import MAX_NODES
from ...core._state.flat import Flat
from .._errors import UnstorableError
from .._limits import MAX_ARRAYS

_PLAIN = frozenset([dict, list, tuple])


def require_few_arrays(flat: Flat) -> None:
    if len(flat.leaves) > MAX_ARRAYS:
        distinct = map(flat.leaves.__getitem__, set(flat.ties))
        _require(sum(is_array(x) and not isinstance(x, np.generic) for x in distinct))


def refuse_surely_too_large(tree: object) -> None:
    """Count what lies in plain containers, a level at a time. That is far quicker than opening."""
    seen: set[int] = set()
    level: list[Any] = [tree]
    arrays: list[object] = []
    count = 0
    while level:
        arrays += [x for x in level if type(x) is np.ndarray]
        nodes = {id(x): x for x in level if type(x) in _PLAIN and id(x) not in seen}
        seen.update(nodes)
        if (count := count + sum(map(len, nodes.values()))) > MAX_NODES:
            raise UnstorableError(
                f"The tree passes the limit of {MAX_NODES:,} nodes and leaves. "
                "Keep long lists as NumPy arrays."
            )
        children = (x.values() if type(x) is dict else x for x in nodes.values())
        level = [*itertools.chain.from_iterable(children)]
    if len(arrays) > MAX_ARRAYS:
        _require(len({*map(id, arrays)}))


def _require(count: int) -> None:
    if count > MAX_ARRAYS:
        raise UnstorableError(
            f"The tree has {count:,} arrays or more, past the limit of {MAX_ARRAYS:,}. Stack some."
        )
