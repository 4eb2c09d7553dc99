"""What differs between two trees."""

from __future__ import annotations

import functools
import numbers
import reprlib
import shlex
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from fractions import Fraction
from typing import Any

import numpy as np

from .._arrays import torch_adapter
from .._arrays.dispatch import are_surely_untied, is_abstract, is_array, spec_of, tie_key
from .._arrays.dtypes import is_numeric
from .._arrays.grid import Shape
from .._arrays.lazy import is_deferred, packing_of
from .._arrays.spec import DType, Spec
from .._json.encode import Encoder, same_value
from .._runtime.gc_pause import collector_paused
from .._runtime.text import (
    format_number,
    format_shape,
    shorten,
)
from .._state.selector import Where
from .._state.spill import Spill
from .._tree.branch import Branch, BranchSource
from .._tree.class_names import function_id
from .._tree.node_types import NONE
from .._tree.stand_ins import Unresolved, class_name
from .array_distance import Change, Compared, comparison, unchanged
from .by_index import MOST_PARTS
from .diff_result import Diff
from .exact_sums import quotient
from .find_renames import find_renames
from .index_distance import Slicing, compare_slices, slice_changes
from .measures import has_numbers
from .paired import Entries, paired
from .prefix import find_prefix
from .quantized_codes import (
    compare_codes,
    inner_tensors,
    may_be_codes,
    quantized_notes,
    stored_type,
    suspect_notes,
    why_unpaired,
)
from .reduce import Operands, reduce_all
from .same_function import same_function
from .stats import stats

__all__ = ["Change", "Diff", "diff"]

_NUMBERS = frozenset([bool, int, float, complex])


def _described(leaf: object, spec: Spec | None = None) -> str:
    """A short description of a leaf or an empty node. No array is read."""
    if spec is not None and not spec.traits and is_array(leaf) and not packing_of(leaf):
        return _array_text(spec.dtype, spec.shape)
    if type(leaf) is Branch:
        return "None" if leaf.kind is NONE else f"empty {class_name(leaf)}"
    if not is_array(leaf):
        if inner_tensors(leaf):  # its repr would print them all
            return type(leaf).__name__ + format_shape(getattr(leaf, "shape", None))
        if type(leaf) is int and leaf.bit_length() > 128:
            return format_number(leaf)
        return shorten(_BRIEF.repr(leaf), 60)
    if spec is None and is_deferred(leaf):
        return "lazy array"
    spec = spec or spec_of(leaf)
    return (stored_type(leaf) or spec.shown_dtype) + format_shape(spec.shown_shape)


@functools.lru_cache(256)
def _array_text(dtype: DType, shape: Shape) -> str:
    return Spec(shape, dtype).label


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


def value_key(leaf: object) -> Hashable | None:
    """A key that is equal for equal leaves that are no arrays. None if there is no such key."""
    if type(leaf) is Branch:
        return (_described(leaf),)
    try:
        return repr(Encoder().value(leaf))
    except (TypeError, ValueError):
        return None


def are_same(a: object, b: Any) -> bool:
    """Whether two leaves or empty nodes, which are not both arrays, are equal."""
    if a is b:
        return True
    if is_array(a) or is_array(b):
        return False
    if type(a) is Branch or type(b) is Branch:
        return type(a) is type(b) and _described(a) == _described(b)
    same = same_value(a, b)
    if same is False or (same and function_id(a) is None):
        return same
    try:
        if same:  # so far, only their names are known to match
            return same_function(a, b, diff) is not False
        if (x := inner_tensors(a)) and (y := inner_tensors(b)):
            return type(a) is type(b) and x[1] == y[1] and not diff(x[0], y[0])
        if torch_adapter.is_tensor(a) and torch_adapter.is_tensor(b):
            return torch_adapter.are_equal(a, b)
        if isinstance(a, np.ma.MaskedArray):
            a, b = a.tolist(), b.tolist()
        elif isinstance(a, np.ndarray):
            return type(a) is type(b) and np.array_equal(a, b)
        return type(a) is type(b) and bool(a == b)
    except Exception:  # a user's __eq__ may raise anything; the leaves then count as different
        return False


def _as_array(leaf: object) -> object:
    """`leaf` as an array, if it is an array or a Python number that fits in one. Else None."""
    if type(leaf) in _NUMBERS:
        leaf = np.asarray(leaf)
    return leaf if is_array(leaf) else None


def _integer_change(a: int, b: int, atol: float, rtol: float) -> Change | None:
    """The change between Python integers that are too large for any dtype."""
    gap = abs(b - a)
    if not gap or np.inf in (atol, rtol) or gap <= Fraction(atol) + Fraction(rtol) * abs(b):
        return None
    cosine = None if not a or not b else 1.0 if (a > 0) == (b > 0) else -1.0
    return Change(gap, quotient(gap, abs(a)) if a else np.inf, cosine, 1)


def _tolerance(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}.")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or more; got {value}.")
    return float(value)


def _rank(item: tuple[str, Change]) -> tuple[bool, float]:
    change = item[1]
    return not change.nonfinite, np.inf if change.rel_l2 is None else -change.rel_l2


@collector_paused()
def diff(
    a: object,
    b: object,
    where: Where = None,
    *,
    atol: float = 0,
    rtol: float = 0,
    executor: Executor | None = None,
    renamed: bool = False,
    with_total: bool = False,
    slicing: Callable[[str, Shape], Slicing | None] | None = None,
) -> Diff:
    """Compare two live trees or open checkpoints.

    Args:
        renamed: Whether `a` was renamed already.
        with_total: Whether the result is to have its `total` and `by`.
        slicing: Tells, by its path and shape, how an array is to be cut into rows.
    """
    atol, rtol = _tolerance("atol", atol), _tolerance("rtol", rtol)
    olds, news, borrowed, quantized = paired(a, b, where)
    codes = {*quantized[0].codes, *quantized[1].codes}
    result = Diff()
    result._borrowed = borrowed
    result._tolerant = bool(atol or rtol)

    jobs: dict[str, Operands] = {}
    owners: dict[str, str] = {}
    firsts: dict[object, str] = {}
    may_tie = not are_surely_untied(olds.values())
    for path in filter(news.__contains__, olds):
        x, y = _as_array(olds[path]), _as_array(news[path])
        if x is not None and y is not None:
            ties = (tie_key(x), tie_key(y)) if may_tie and path not in codes else (None,)
            owners[path] = path if None in ties else firsts.setdefault(ties, path)
            jobs.setdefault(owners[path], (x, y))
    compared = compare_codes({path: jobs.pop(path) for path in [*jobs] if path in codes}, executor)
    jobs, cuts = _with_cuts(jobs, slicing) if slicing else (jobs, {})
    compared |= compare_slices(jobs, cuts, atol, rtol, executor)
    rest = {path: job for path, job in jobs.items() if path not in cuts} if cuts else jobs
    compared |= reduce_all(comparison(atol, rtol), rest, "comparing", executor)
    by_path = {path: compared[owner] for path, owner in owners.items()}
    doubtful, turned = _note_changes(result, olds, news, by_path, (atol, rtol))
    result.changed = dict(sorted(result.changed.items(), key=_rank))
    if with_total:
        arrays = (
            x for x in jobs if type(olds[x]) not in _NUMBERS and type(news[x]) not in _NUMBERS
        )
        _note_distances(result, {path: compared[path] for path in arrays}, jobs)
    if cuts:
        _note_slices(result, by_path, owners, cuts)

    removed = {path: leaf for path, leaf in olds.items() if path not in news}
    added = {path: leaf for path, leaf in news.items() if path not in olds}
    result.renamed = find_renames(removed, added, value_key, executor)
    arrived = set(result.renamed.values())
    result.removed = [path for path in removed if path not in result.renamed]
    result.added = [path for path in added if path not in arrived]
    result._before |= {path: _described(leaf) for path, leaf in removed.items()}
    result._after |= {path: _described(leaf) for path, leaf in added.items()}
    result._remark, notes = quantized_notes(quantized, {*result._before, *result._after})
    result._notes = [
        *notes,
        *suspect_notes(doubtful, turned),
        *(_prefix_note(olds, news, renamed) if removed and added else []),
        *([] if owners else why_unpaired(a, b)),
        *_graph_note(a, b),
    ]
    return result


def _with_cuts(
    jobs: Mapping[str, Operands], slicing: Callable[[str, Shape], Slicing | None]
) -> tuple[dict[str, Operands], dict[str, Slicing]]:
    """The jobs with their shapes known, and how to cut those that are to be cut."""
    spill = Spill()
    settled = {path: tuple(map(spill.settled, job)) for path, job in jobs.items()}
    shapes = {k: spec_of(job[0]).shape for k, job in settled.items() if all(map(has_numbers, job))}
    cuts = {path: x for path, shape in shapes.items() if (x := slicing(path, shape))}
    if (count := sum(shapes[k][x.axis] // x.width for k, x in cuts.items())) > MOST_PARTS:
        raise ValueError(
            f"That gives {count:,} rows, past the limit of {MOST_PARTS:,}. "
            "Choose the arrays with where=."
        )
    return settled, {path: x for path, x in cuts.items() if 0 not in shapes[path]}


def _note_distances(
    result: Diff, compared: Mapping[str, Compared], jobs: Mapping[str, Operands]
) -> None:
    """An array that is the same without being read adds its norm, which a store has recorded."""
    same = [path for path, x in compared.items() if x.is_same and is_numeric(x.before)]
    norms = dict.fromkeys(same, 1.0)  # if nothing differs, they do not matter
    if any(x.distance and x.distance.unequal for x in compared.values()):
        found = stats([jobs[path][0] for path in same]).values()
        norms = {path: x.l2 for path, x in zip(same, found, strict=True)}
    result._distances = {
        path: x.distance or unchanged(norms[path])
        for path, x in compared.items()
        if x.distance or path in norms
    }


def _note_slices(
    result: Diff,
    compared: Mapping[str, Compared],
    owners: Mapping[str, str],
    cuts: Mapping[str, Slicing],
) -> None:
    """Replace each array that was cut by its slices that differ. A tied one is listed once."""
    found: list[tuple[str, Change, str | None, float]] = []
    for path, owner in owners.items():
        _, _, _, distance, _, rows = compared[path]
        if distance and rows is not None and result.changed.pop(path, None) and path == owner:
            changes, cut = slice_changes(rows, cuts[path].width), cuts[path]
            result._same += len(rows) // cut.width - len(changes)
            square = distance.square
            found += (
                (f"{path}[{i}]", x, cut.label(i), n * square) for i, (x, n) in changes.items()
            )
    found.sort(key=lambda x: (not x[1].nonfinite, -x[3]))
    whole = sum(x[3] for x in found) or 1
    result.changed = {path: change for path, change, *_ in found} | result.changed
    result._slices = {path: (label, square / whole) for path, _, label, square in found}


def _prefix_note(olds: Entries, news: Entries, renamed: bool) -> list[str]:
    if (prefix := find_prefix(olds, news)) is None:
        return []
    note = prefix.sentence("the first", "the second")
    if renamed:
        return [note]
    rules, flag = {prefix.old: prefix.new}, shlex.quote(f"{prefix.old}={prefix.new}")
    return [f"{note} To pair them, pass rename={rules!r} or --rename {flag}"]


def _graph_note(*sources: object) -> list[str]:
    if all(isinstance(x, BranchSource) and getattr(x, "format", "") == "onnx" for x in sources):
        return ["Only the weights were compared, and not the graphs of these ONNX models."]
    return []


def _is_template(entries: Entries) -> bool:
    """Whether a tree has only shapes: all its arrays of more than one element are abstract."""
    found = (x for x in entries.values() if is_array(x) and not is_abstract(x))
    return not any(is_deferred(x) or spec_of(x).size > 1 for x in found)


def _note_changes(
    result: Diff,
    olds: Entries,
    news: Entries,
    compared: Mapping[str, Compared],
    tolerances: tuple[float, float],
) -> tuple[list[str], list[str]]:
    """Fill `result` for the paths that both trees have.

    Returns the paths that may be quantized codes, and the paths that may be transposed.
    """
    doubtful, turned = [], []
    of_shapes = functools.cache(lambda first: _is_template(olds if first else news))
    for path in filter(news.__contains__, olds):
        x, y = olds[path], news[path]
        before = after = None
        reshaped = recast = False
        hollow = is_abstract(x), is_abstract(y)
        if path in compared:
            before, after, change = compared[path][:3]
            if before != after or type(x) is not type(y):
                reshaped = before.shown_shape != after.shown_shape
                recast = _type_name(x, before) != _type_name(y, after)
            if hollow[0] != hollow[1] and not reshaped and not of_shapes(hollow[0]):
                change = Change()  # a weight that was never loaded, in a model that has the others
            if recast and change and (change.rel_l2 or 0) > 1 and may_be_codes(before, after):
                doubtful.append(path)
            if reshaped and before.shape == after.shape[::-1] and any(map(stored_type, (x, y))):
                turned.append(path)
        elif type(x) is type(y) is int:
            change = _integer_change(x, y, *tolerances)
        else:
            change = None if are_same(x, y) else Change()
        if result.first is None and (reshaped or change):
            result.first = path
        if reshaped:
            result.reshaped.append(path)
        if recast:
            result.recast.append(path)
        if change:
            result.changed[path] = change
        if reshaped or recast or change:
            result._before[path], result._after[path] = _described(x, before), _described(y, after)
        else:
            result._same += int(type(x) is not Branch)
            result._by_name += int(Unresolved in (type(x), type(y)))
        if change and hollow[0] != hollow[1]:
            (result._before if hollow[0] else result._after)[path] += ", abstract"
        else:
            result._abstract += any(hollow)
    return doubtful, turned


def _type_name(leaf: object, spec: Spec) -> str:
    return type(leaf).__name__ if type(leaf) in _NUMBERS else spec.shown_dtype
