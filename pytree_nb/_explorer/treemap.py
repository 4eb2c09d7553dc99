"""The blocks of a treemap: the tree, down to the parts that are large enough to be seen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._display.outline import Node
from ..core._arrays.spec import Array
from ..core._runtime.text import plural, shorten
from . import messages as m
from .leaf_table import LeafTable, members
from .replies import sums_at
from .visible_rows import VisibleRows

_MOST_BLOCKS = 3000


def treemap(table: LeafTable, listed: VisibleRows, weight: m.Weight) -> m.TreemapReply:
    """An array that has several paths takes its room at the first of them."""
    matched = members([listed.matched])
    weights = np.zeros(len(table.paths))
    firsts = matched[np.unique(table.ties[matched], return_index=True)[1]]
    weights[firsts] = table.columns[weight][firsts]
    least = weights.sum() / _MOST_BLOCKS if len(matched) > _MOST_BLOCKS else 0
    blocks: list[m.Block] = []
    ends: dict[int, Sequence[int] | Array] = {}

    def weight_of(node: Node) -> float:
        return float(weights[members([node.leaves]) if node.leaf is None else node.leaf].sum())

    def add(name: str, parent: int, amount: float, joint: str = ": ") -> m.Block:
        blocks.append(
            {"name": shorten(name, 300), "joint": joint, "parent": parent, "weight": amount}
        )
        return blocks[-1]

    def descend(top: Node, parent: int) -> None:
        name, node, _ = listed.run_from(top)
        own, block = (
            len(blocks),
            add(name if top.name else name[1:], parent, weight_of(node), top.joint),
        )
        if node.leaf is not None:
            block["path"] = table.paths[node.leaf]
        else:
            block["selector"] = node.path
        children = [(x, amount) for x in node.children if (amount := weight_of(x))]
        if not (large := [x for x, amount in children if amount > least]):
            ends[own] = listed.entries(node)
            return
        for child in large:
            descend(child, own)
        if small := [(x, amount) for x, amount in children if amount <= least]:
            ends[len(blocks)] = members([listed.entries(x) for x, _ in small])
            add(plural(len(small), "small part"), own, sum(amount for _, amount in small))

    if weights.any():
        descend(table.outline, -1)
    sums = table.rollup(list(ends.values()))
    for i, place in enumerate(ends):
        blocks[place]["sums"] = sums_at(sums, i)
    return {"blocks": blocks}
