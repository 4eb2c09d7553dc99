"""Public functions that make a lazy source from other sources."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..core._rules.remapped import Remapped
from ..core._state.live_inputs import with_inputs_pinned
from ..core._state.rename import Rename
from ..storage._errors import UsageError
from ..storage._runs.average import average_of
from ..storage._sources import as_tree


def remap(
    source: object, rules: Rename, *, storage_options: Mapping[str, object] | None = None
) -> Mapping[str, Any]:
    """A source in another layout: a mapping from each new path to its leaf. No weight is read.

    Like an open checkpoint, it is nested at each "/", and every function takes it. A leaf that is
    only renamed is the source's own. The others are lazy, and read the source when they are used.
    That is an error if a live array has changed in the meantime.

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
    return with_inputs_pinned(Remapped.of(as_tree(source, storage_options), rules))


def average(
    sources: Iterable[object],
    weights: Iterable[float] | None = None,
    *,
    storage_options: Mapping[str, object] | None = None,
) -> Any:
    """A tree of lazy arrays with the mean of some sources, for `restore`, `save` or `export`.

    Floats are summed in higher precision. The structure, the dtypes, integers, random keys, step
    counters and leaves that are not arrays come from the last source. Quantized weights must be the
    same in all.

    Args:
        sources: A list of them. They are read when the result is, and must not change before.
        weights: One for each source. They are divided by their sum, and may be negative.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.restore(pt.average([{"w": np.zeros(2)}, {"w": np.ones(2)}], weights=[1, 3]))
    {'w': array([0.75, 0.75])}
    """
    listed = isinstance(sources, Iterable) and not isinstance(sources, str | Mapping)
    if not listed or not (trees := [as_tree(source, storage_options) for source in sources]):
        raise UsageError("average() takes a list of one or more sources.")
    return with_inputs_pinned(average_of(trees, weights))
