"""Public functions that make a lazy source from other sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core._rules.remapped import Remapped
from ..core._state.rename import Rename
from ..storage._sources import as_tree


def remap(
    source: object, rules: Rename, *, storage_options: Mapping[str, object] | None = None
) -> Mapping[str, Any]:
    """A source in another layout: a mapping from each new path to its leaf. No weight is read.

    Like an open checkpoint, it is nested at each "/", and every function takes it. A leaf that is
    only renamed is the source's own. The others are lazy, and read the source when they are used.

    Args:
        rules: `pt.Rules`, or a dict from old prefixes to new ones.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> rules = pt.Rules("qk.weight => attn/{p:q,k}/kernel | (p out) in -> in out")
    >>> ported = pt.remap({"qk.weight": np.arange(4).reshape(2, 2)}, rules)
    >>> list(ported), ported["attn/k/kernel"].tolist()
    (['attn/q/kernel', 'attn/k/kernel'], [[2], [3]])
    >>> pt.restore(pt.remap(ported, rules.inverse()))["qk.weight"].tolist()
    [[0, 1], [2, 3]]
    """
    return Remapped.of(as_tree(source, storage_options), rules)
