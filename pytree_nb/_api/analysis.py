"""Public functions that look at trees and checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from .._display.show import Overview, overview
from .._verbs.verb import Verb
from ..core._analysis import check as _check
from ..core._analysis import diff as _diff
from ..core._analysis import stats as _stats
from ..core._analysis.index_distance import Slicing
from ..core._remedies import Mention, Message
from ..core._state.flat import Flat
from ..core._state.nameless import comparable
from ..core._state.rename import Rename
from ..core._state.selector import Where
from ..storage._errors import CheckpointError, MismatchError, UsageError
from ..storage._open.checkpoint import contents_of
from ..storage._open.each_process import check_each, diff_each
from ..storage._publish.tokenizer import named_tokenizer
from ..storage._runs.check_run import check_run
from ..storage._source.labels import Labels, Tokens, tokens_in
from ..storage._source.pairing import config_changes, in_one_layout
from ..storage._source.source import is_path, resolve


@Verb(
    {"source": "SOURCE"},
    "shapes, dtypes, sizes and exact statistics",
    "state --where *kernel",
    gives="view",
    more=("--grad",),
)
def show(
    source: object,
    where: Where = None,
    depth: int | None = None,
    *,
    stats: bool | None = None,
    rename: Rename = None,
    storage_options: Mapping[str, object] | None = None,
) -> Overview:
    """The shapes, dtypes, sizes and exact statistics of a tree or a checkpoint, on one page.

    Repeated layers share a row, except those that hold NaN or Inf. Tied arrays count once.
    A checkpoint is streamed, or not read at all if it records its statistics.

    Args:
        where: A selector for the leaves to show.
        depth: How many levels to open. Each part of a dotted key is a level.
        stats: Whether to work out statistics. By default they are left out where they would
            download more than 256 MiB.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied first.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.show({"w": np.ones((2, 3), "float32"), "step": 7})
    dict · 2 leaves · 6 values · 24 B
          dtype    shape   size  bytes  mean  std  min  max
    w     float32  [2, 3]     6   24 B     1    0    1    1
    step  int                           = 7
    """
    if depth is not None and (not hasattr(depth, "__index__") or depth < 0):
        raise ValueError(f"depth must be a whole number, 0 or more; got {depth!r}.")
    found = resolve(source, storage_options, rename)
    return found.read(lambda tree: overview(tree, found.name, where, depth, stats))


@Verb(
    {"source": "SOURCE"},
    "a row of exact statistics for each array",
    "params --where *embed* --axis 0",
    gives="view",
    more=("--grad",),
)
def stats(
    source: object,
    where: Where = None,
    *,
    axis: int | None = None,
    rename: Rename = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> _stats.Stats:
    """Exact statistics of each array, by path. Those that a store recorded cost no reading.

    Args:
        where: A selector for the leaves to measure.
        axis: Give a row for each index of this axis, as "path[3]". Arrays without it stay whole.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied first.
        executor: Its workers read the arrays and do the work.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> w = pt.stats({"w": np.array([1.0, 3.0, np.nan])})["w"]
    >>> w.nan, w.mean, w.std
    (1, 2.0, 1.0)
    """
    found = resolve(source, storage_options, rename)
    return found.read(lambda tree: _stats.stats(tree, where, axis=axis, executor=executor))


@Verb(
    {"a": "SOURCE", "b": "OTHER"},
    "what differs, largest change first",
    "runs/exp@1100 state",
    gives="view",
    found=bool,
    more=("--grad", "--by"),
)
def diff(
    a: object,
    b: object,
    where: Where = None,
    *,
    rename: Rename = None,
    atol: float = 0,
    rtol: float = 0,
    axis: int | None = None,
    labels: object = None,
    center: bool = False,
    heads: bool = False,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> _diff.Diff:
    """What differs from source `a` to source `b`. The result is falsy if nothing does.

    Two models' configurations are compared too, unless there is a `where` or a `rename`. The
    result's `total` is the whole change, and `by("role")` and `by("layer")` say where it lies.

    Args:
        where: A selector for the leaves to compare.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied to `a` first.
        atol: Differences up to this size do not count.
        rtol: As `atol`, as a share of the value in `b`. The two are added.
        axis: Give a row for each index of this axis that changed, as "path[3]".
        labels: Names for those indices: a list, a tokenizer, or a folder that has one. By default
            they are the tokens and heads of the model.
        center: Take the indices' mean change from each. Adam moves all of a head's tokens alike.
        heads: Give a row for each head of attention that changed.
        executor: Its workers read the arrays and do the work.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> found = pt.diff({"w": np.ones(2)}, {"w": np.array([1.0, 1.5]), "b": 0})
    >>> found.added, found.changed["w"].max_abs
    (['b'], 0.5)
    """

    def compare(first: object, second: object, where: Where) -> _diff.Diff:
        first, second = _with_names_from(first, second), _with_names_from(second, first)
        first, second = in_one_layout([resolve(first, rename=rename), resolve(second)])
        return _diff.diff(
            first,
            second,
            where,
            atol=atol,
            rtol=rtol,
            executor=executor,
            renamed=bool(rename),
            with_total=True,
            slicing=slicing,
        )

    before, after = resolve(a, storage_options), resolve(b, storage_options)
    if axis is not None and (type(axis) is not int or heads):
        raise UsageError(Message(Mention("axis"), " is a whole number, and heads need none."))
    if (labels is not None or center) and axis is None:
        option = Mention("center" if center else "labels")
        raise UsageError(Message(option, " needs ", Mention("axis"), "."))
    names = Labels([after, before], _labels(labels, storage_options))

    def along(path: str, shape: tuple[int, ...]) -> Slicing | None:
        cut = None if axis is None else names.along(axis, path, shape)
        return cut and cut._replace(is_centered=center)

    slicing = names.by_head if heads else None if axis is None else along
    found = before.read(lambda x, y: diff_each(x, y, where, compare), after)
    if slicing:
        names.require_used(axis)
    try:
        found.config = config_changes(before, after) if where is None and not rename else {}
    except CheckpointError as error:
        found._notes = [*found._notes, f"The configurations were not compared. {error}"]
    return found


def _labels(given: Any, options: Mapping[str, object] | None) -> Sequence[str] | Tokens | None:
    """A list of labels, or the vocabulary of a tokenizer."""
    if given is None:
        return None
    if hasattr(given, "get_vocab"):
        return {index: token for token, index in given.get_vocab().items()}
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return [*map(str, given)]
    if is_path(given) and (found := tokens_in(named_tokenizer(resolve(given, options)))):
        return found
    usage = " takes a list, a tokenizer, or a folder with a tokenizer.json or a plain vocabulary."
    raise UsageError(Message(Mention("labels"), usage))


def _with_names_from(tree: object, other: object) -> object:
    """`tree`, with any names and dtypes that its file lacks and `other` has."""
    if (contents := contents_of(tree)) is None:
        return tree
    named, miscount = comparable(flat := Flat.of(tree), other)
    if miscount:
        raise MismatchError(f"{contents.place} cannot be compared. {miscount}")
    return tree if named is flat else named


@Verb(
    {"source": "SOURCE"},
    "NaN, Inf, dead weights and other trouble",
    "runs/exp",
    gives="view",
    found=bool,
    more=("--grad",),
)
def check(
    source: object,
    where: Where = None,
    *,
    rename: Rename = None,
    storage_options: Mapping[str, object] | None = None,
) -> _check.Findings:
    """A list of signs of trouble: NaN, Inf, dead or empty weights, outliers and huge values.

    A PyTorch model's gradients are checked too. For a whole run, the list starts where the trouble
    began, and also has the leaves that stopped changing or whose norm jumped. A leaf whose
    values cannot be seen is a finding too, and so is a source with no array.

    Args:
        where: A selector for the leaves to check.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied first.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> [(x.path, x.kind) for x in pt.check({"w": np.array([1.0, np.nan])})]
    [('w', 'nan')]
    """
    found = resolve(source, storage_options, rename)
    if (run := found.whole_run) is not None:
        return check_run(run, where)
    return found.read(lambda tree: check_each(tree, where))
