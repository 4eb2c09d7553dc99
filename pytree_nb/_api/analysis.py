"""Public functions that look at trees and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor

from ..core._analysis import check as _check
from ..core._analysis import diff as _diff
from ..core._analysis import stats as _stats
from ..core._rules.remapped import Remapped
from ..core._state.nameless import comparable
from ..core._state.rename import Rename
from ..core._state.selector import Where
from ..storage._errors import MismatchError
from ..storage._open.checkpoint import Checkpoint
from ..storage._open.each_process import check_each, diff_each
from ..storage._runs.trouble import check_run
from ..storage._sources import reading, run_of


def stats(
    source: object,
    where: Where = None,
    *,
    axis: int | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> _stats.Stats:
    """Exact statistics of each array, by path. Those that a store recorded cost no reading.

    Args:
        where: A selector for the leaves to measure.
        axis: Give a row for each index of this axis, as "path[3]". Arrays without it stay whole.
        executor: Its workers read the arrays and do the work.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> w = pt.stats({"w": np.array([1.0, 3.0, np.nan])})["w"]
    >>> w.nan, w.mean, w.std
    (1, 2.0, 1.0)
    """
    return reading(
        source,
        lambda x: _stats.stats(x, where, axis=axis, executor=executor),
        storage_options,
        where,
    )


def diff(
    a: object,
    b: object,
    where: Where = None,
    *,
    rename: Rename = None,
    atol: float = 0,
    rtol: float = 0,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> _diff.Diff:
    """What differs from source `a` to source `b`. The result is falsy if nothing does.

    Args:
        where: A selector for the leaves to compare.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied to `a` first.
        atol: Differences up to this size do not count.
        rtol: As `atol`, as a share of the value in `b`. The two are added.
        executor: Its workers read the arrays and do the work.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> found = pt.diff({"w": np.ones(2)}, {"w": np.array([1.0, 1.5]), "b": 0})
    >>> found.added, found.changed["w"].max_abs
    (['b'], 0.5)
    """

    def compare(first: object, second: object, where: Where) -> _diff.Diff:
        first, second = _informed(first, second), _informed(second, first)
        first = Remapped.of(first, rename) if rename else first
        return _diff.diff(
            first, second, where, atol=atol, rtol=rtol, executor=executor, renamed=bool(rename)
        )

    def against(first: object) -> _diff.Diff:
        return reading(b, lambda y: diff_each(first, y, where, compare), storage_options, where)

    return reading(a, against, storage_options)


def _informed(source: object, other: object) -> object:
    """`source`, with any names and dtypes that its file lacks and `other` has."""
    if not isinstance(source, Checkpoint):
        return source
    tree, miscount = comparable(source._flat, other)
    if miscount:
        raise MismatchError(f"{source._contents.place} cannot be compared. {miscount}")
    return source if tree is source._flat else tree


def check(
    source: object, where: Where = None, *, storage_options: Mapping[str, object] | None = None
) -> _check.Findings:
    """A list of signs of trouble: NaN, Inf, dead or empty weights, outliers and huge values.

    A PyTorch model's gradients are checked too. For a whole run, the list starts where the trouble
    began, and also has the leaves that stopped changing or whose norm jumped. A leaf whose
    values cannot be seen is a finding too, and so is a source with no array.

    Args:
        where: A selector for the leaves to check.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> [(x.path, x.kind) for x in pt.check({"w": np.array([1.0, np.nan])})]
    [('w', 'nan')]
    """
    if (run := run_of(source, storage_options)) is not None:
        return check_run(run, where)
    return reading(source, lambda tree: check_each(tree, where), storage_options, where)
