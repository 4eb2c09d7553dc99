"""Finding the leaves that look broken."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .._runtime.text import format_number, format_path, plural, printable
from .._state.flat import Flat
from .._state.gradients import gradients
from .._state.selector import Where
from . import name_heuristics as roles
from . import oddities
from .nonfinite import inner_arrays, troubling_in, troubling_outside_stats, why_unchecked
from .stats import LeafStats, stats
from .table import Column, Table, Tabular

_FLOAT16_LIMIT = 65520
"""From here on a value rounds to infinity. The largest float16 is 65504."""


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that looks wrong.

    Attributes:
        path: The leaf. It is empty for a whole step.
        kind: The kind of trouble, such as "nan" or "all_zero". The manual lists them all.
        message: What was seen.
        step: In a store, the step at which it first shows.
    """

    path: str
    kind: str
    message: str
    step: int | None = None

    def _sentence(self) -> str:
        place = f", in {self.path}" if self.path else ""
        return printable(f"{self.kind} at step {self.step}{place}: {self.message}")


CAUSE = ". Usually "
"""What comes between the two parts of a fault's message."""


@dataclass(frozen=True, slots=True)
class Fault(Finding):
    """A fault of training. Its message also has the usual cause, and its `path` folds `paths`."""

    paths: tuple[str, ...] = field(default=(), repr=False)


class Findings(Tabular, list[Finding]):
    """A list of findings that shows itself as a table."""

    _notes: Sequence[str] = ()  # an older release's pickle has none

    def __init__(
        self, findings: Iterable[Finding] = (), checked: str = "", notes: Sequence[str] = ()
    ) -> None:
        super().__init__(findings)
        self._checked, self._notes = checked, notes

    def _table(self) -> Table:
        columns = [
            Column("kind", str, left=True),
            Column("step"),
            Column("path", format_path, left=True),
            Column("message", lambda text: text.partition(CAUSE)[0], left=True),
        ]
        count = plural(len(self), "finding") if self else "No findings"
        rows = (
            {"path": x.path, "kind": x.kind, "message": x.message, "step": x.step} for x in self
        )
        causes = {x.kind: x.message.partition(CAUSE)[2] for x in self if CAUSE in x.message}
        notes = [*(f"{kind}: usually {text}" for kind, text in causes.items()), *self._notes]
        return Table(columns, rows, f"{count} in {self._checked}", notes)


def is_weight(leaf: LeafStats) -> bool:
    """Whether the array is one that training changes, unlike counters, indices and flags."""
    return leaf.size > 1 and type(leaf.min) is not int


def _is_constant(leaf: LeafStats) -> bool:
    # The figures of complex numbers are magnitudes, which can agree while the phases differ.
    real = "complex" not in leaf.dtype and not leaf.dtype.startswith(">c")
    return leaf.zeros == leaf.size or (real and not leaf.nan + leaf.inf and leaf.min == leaf.max)


def _starts_constant(path: str, leaf: LeafStats) -> bool:
    """Whether a freshly initialized model would have this constant here."""
    if oddities.is_matrix(leaf.shape):  # stacked layers make a matrix of each bias and scale
        return (roles.name(path), leaf.min) in (("bias", 0), ("scale", 1))
    return (
        roles.is_bias(path)
        or (roles.is_scale(path) and leaf.min != 0)
        or (roles.is_nameless(path) and leaf.min in (0, 1))
    )


def count_phrase(count: int, size: int, what: str) -> str:
    if size == 1:
        return f"it is {what}"
    return f"{count:,} of {size:,} values {'is' if count == 1 else 'are'} {what}"


def _nonfinite(path: str, leaf: LeafStats) -> Iterator[Finding]:
    nan, inf = troubling_in(path, leaf)
    if nan:
        yield Finding(path, "nan", count_phrase(nan, leaf.size, "NaN"))
    if inf:
        yield Finding(path, "inf", count_phrase(inf, leaf.size, "infinite"))


def _oddities(flat: Flat, weights: Mapping[str, LeafStats]) -> Iterator[Finding]:
    """The findings about odd weights. Pass no masks or optimizer state, which have any scale."""
    floats = [(path, x.shape) for path, x in weights.items() if "float" in x.dtype]
    for path in oddities.empty_weights(floats):
        yield Finding(path, "empty", "its shape is [0], as when ZeRO-3's shards are not gathered")
    for path, shape in floats:
        leaf = flat.by_path[path]
        if seen := oddities.dead_units(leaf, shape, weights[path].zeros):
            yield Finding(path, "dead_units", seen)
    for path, seen in oddities.find_outliers({k: (x.shape, x) for k, x in weights.items()}).items():
        yield Finding(path, "outlier", seen)


def _check_array(path: str, leaf: LeafStats, slot: str | None, fresh: bool) -> Iterator[Finding]:
    yield from _nonfinite(path, leaf)
    if roles.is_buffer(path):
        return
    if type(leaf.min) is float and leaf.max is not None and leaf.shape:
        extreme = max(leaf.min, leaf.max, key=abs)
        if abs(extreme) >= _FLOAT16_LIMIT:
            message = f"it reaches {format_number(extreme)}, and float16 ends at 65504"
            yield Finding(path, "float16_overflow", message)
    if is_weight(leaf) and _is_constant(leaf) and not fresh and not _starts_constant(path, leaf):
        message = f"all {leaf.size:,} values are {format_number(leaf.min)}"
        cause = ", so its parameter may get no gradient" if slot else ""
        yield Finding(path, "constant" if leaf.min else "all_zero", message + cause)


def _check_other(path: str, leaf: object) -> Iterator[Finding]:
    """The findings about a leaf that has no statistics."""
    nan, inf = troubling_outside_stats(path, leaf)
    if nan:
        is_number = isinstance(leaf, float | complex)
        yield Finding(path, "nan", "it is NaN" if is_number else f"it holds {nan:,} NaN")
    if inf:
        yield Finding(path, "inf", f"it holds {inf:,} Inf")
    if reason := why_unchecked(leaf):
        yield Finding(path, "unchecked", reason)


def nothing_checked(where: Where) -> Finding:
    """The finding for a source or a selection that has no array of numbers."""
    whose = "the source has" if where is None else "the selector takes"
    return Finding("", "unchecked", f"{whose} no array of numbers")


def check(tree: object, where: Where = None, *, alone: bool = True) -> Findings:
    """What looks wrong in a live tree or an open checkpoint, NaN and Inf first.

    A tree that is checked `alone`, and not as a part of a run, must have an array.
    """
    flat = Flat.of(tree)
    chosen = flat.select(where)
    paths = {flat.paths[i] for i in chosen}
    measured = stats(flat, lambda path, _: path in paths, reading=True)
    # A tied array is judged once, unless only its second name makes its Inf a sign of trouble.
    arrays = {
        path: leaf
        for path, leaf in measured.items()
        if path not in measured._tied
        or troubling_in(path, leaf) > troubling_in(measured._tied[path], leaf)
    }
    slots = {path: roles.optimizer_slot(path, flat.by_path) for path in arrays}
    # A moment that is constant throughout belongs to an optimizer that has taken no step.
    used = {slots[p] for p, leaf in arrays.items() if is_weight(leaf) and not _is_constant(leaf)}
    findings: list[Finding] = []
    special = 0
    for i in chosen:
        path, value = flat.paths[i], flat.leaves[i]
        if path in arrays:
            fresh = slots[path] is not None and slots[path] not in used
            findings += _check_array(path, arrays[path], slots[path], fresh)
        elif path not in measured:
            findings += _check_other(path, value)
            special += int(inner_arrays(value) is not None)
    said = {x.path for x in findings}  # one finding is enough to send someone to a leaf
    weights = {k: x for k, x in arrays.items() if not slots[k] and not roles.is_buffer(k)}
    findings += (x for x in _oddities(flat, weights) if x.path not in said)
    found = gradients(flat, chosen)
    for name, leaf in zip(found, stats(list(found.values())).values(), strict=True):
        findings += _nonfinite(f"grads/{name}", leaf)
    findings.sort(key=lambda finding: finding.kind not in ("nan", "inf"))
    if alone and not findings and not arrays and not special:
        findings.append(nothing_checked(where))
    also = f" and {plural(len(found), 'gradient')}" if found else ""
    return Findings(findings, plural(len(arrays) + special, "array") + also)
