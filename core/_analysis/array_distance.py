"""The distance between two arrays of one shape, computed block by block."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dispatch import is_abstract, spec_of, tie_key
from .._arrays.dtypes import is_numeric, number_kind
from .._arrays.grid import Box
from .._arrays.lazy import digest_of, is_lazy
from .._arrays.memory import native
from .._arrays.spec import Array, Spec
from .._kernels import compiled
from .exact_sums import POINT, RUN, dot, fixed, quotient, root, runs
from .reduce import Operands, Reduction


@dataclass(frozen=True, slots=True)
class Change:
    """How the value at one path differs. The figures are None if the leaves hold no numbers.

    Attributes:
        max_abs: The largest `|b - a|`. Between integers it is an exact `int`.
        rel_l2: `‖b - a‖ / ‖a‖`. Like `max_abs`, it is infinite if `nonfinite` is not 0.
        cosine: The cosine similarity of `a` and `b`, over the elements where both are finite. It is
            None if either is all zeros.
        differing: The number of elements that differ by more than the tolerance.
        nonfinite: How many of those are NaN or infinite on either side.
    """

    max_abs: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    differing: int | None = None
    nonfinite: int = 0


class Distance(NamedTuple):
    """Counts of elements, and the inner products of `a`, `b` and `d = b - a`.

    An inner product is a float, or an integer in fixed point, which cannot overflow.
    """

    unequal: int = 0
    differing: int = 0
    nonfinite: int = 0
    largest: float = 0
    aa: float = 0
    bb: float = 0
    ab: float = 0
    dd: float = 0

    def exact(self) -> Distance:
        """The same in fixed point."""
        if type(self.aa) is int:
            return self
        return Distance._make((*self[:4], *(fixed(x, POINT) for x in self[4:])))

    @property
    def square(self) -> float:
        """The squared norm of the change."""
        return quotient(int(self.exact().dd), 1 << 2 * POINT)

    def change(self) -> Change:
        _, differing, nonfinite, largest, aa, bb, ab, dd = self
        if type(aa) is int:
            a, b = root(aa), root(int(bb))
            cosine = quotient(int(ab), a * b) if a and b else None
            rel_l2 = quotient(root(int(dd)), a) if a else math.inf
        else:
            cosine = ab / (math.sqrt(aa * bb) or math.inf) if aa and bb else None
            rel_l2 = math.sqrt(dd / aa) if aa else math.inf
        if nonfinite:
            largest = rel_l2 = math.inf
        cosine = cosine and min(max(cosine, -1.0), 1.0)
        return Change(largest, rel_l2 if self.unequal else 0.0, cosine, differing, nonfinite)


class Compared(NamedTuple):
    """Two arrays' comparison. It has a `distance` if their numbers were read.

    Attributes:
        is_same: Whether they are known to be equal without reading them.
        rows: The figures for each index of an axis, if they were asked for.
    """

    before: Spec
    after: Spec
    change: Change | None
    distance: Distance | None = None
    is_same: bool = False
    rows: Array | None = None


def pooled(distances: Iterable[Distance]) -> Distance:
    """The distance of several pairs of arrays together, in fixed point."""
    found = list(distances)
    exact = [x for x in found if type(x.aa) is int]
    # `fsum` rounds only once, and is far quicker than fixed point.
    if floats := [x for x in found if type(x.aa) is not int]:
        *counts, largest, aa, bb, ab, dd = zip(*floats, strict=True)
        sums = (*map(sum, counts), max(largest), *map(math.fsum, (aa, bb, ab, dd)))
        exact.append(Distance._make(sums).exact())
    return _merge(exact)


def unchanged(norm: float) -> Distance:
    """The distance of an array of this norm from itself."""
    square = fixed(min(norm, sys.float_info.max)) ** 2
    return Distance(aa=square, bb=square, ab=square)


def _merge(parts: Sequence[Distance]) -> Distance:
    if len(parts) <= 1:
        return parts[0] if parts else Distance()
    sums = Distance(*map(sum, zip(*parts, strict=True)))
    return sums._replace(largest=max(part.largest for part in parts))


def _unequal(a: Array, b: Array) -> Array:
    """A mask of the unequal elements of two vectors. NaN and NaT equal themselves.

    Padding between fields is ignored.
    """
    if a.dtype.names:
        fields = (_unequal(a[name], b[name]).reshape(len(a), -1).any(1) for name in a.dtype.names)
        return np.asarray(np.any(list(fields), 0))
    return np.asarray((a != b) & ((a == a) | (b == b)))


def _compiled_gap(
    a: Array, b: Array, atol: float, rtol: float
) -> tuple[int, int, float, float, float, float, float] | None:
    first, second = compiled.type_of(a.dtype), compiled.type_of(b.dtype)
    if not compiled.vectors or first is None or second is None:
        return None
    return compiled.passes.gap(a.ravel(), first, b.ravel(), second, atol, rtol)


def _compare_block(atol: float, rtol: float, box: Box, a: Array, b: Array) -> Distance:
    a, b = a.reshape(-1), b.reshape(-1)
    if found := _compiled_gap(a, b, atol, rtol):
        unequal, differing, largest, aa, bb, ab, dd = found
        return Distance(
            unequal, differing, 0, largest, *(fixed(x, POINT) for x in (aa, bb, ab, dd))
        )
    with np.errstate(all="ignore"):
        if number_kind(a.dtype) is None:
            return Distance(
                int(np.count_nonzero(_unequal(a, b))) if a.itemsize or b.itemsize else 0
            )
        # New arrays for each run would cost more in page faults than the arithmetic does.
        scratch = np.empty((3, min(len(a), RUN // 2)))
        pairs = zip(runs(a, RUN // 2), runs(b, RUN // 2), strict=True)
        return _merge([_compare_run(native(x), native(y), atol, rtol, scratch) for x, y in pairs])


def _have_same_bits(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.itemsize > 8:
        return False
    return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())


def _widened(values: Array, scratch: Array) -> tuple[Array, Array | None]:
    """`values` as wide floats, and for 64-bit integers also the low bits that floats would lose."""
    kind = number_kind(values.dtype)
    if kind == "i" and values.itemsize == 8:
        rest = np.where(np.abs(values.astype(np.float64)) < 2**53, 0, values & 2047)
        return (values - rest).astype(np.float64), rest.astype(np.float64)
    if values.dtype in (np.float64, np.longdouble, np.clongdouble):
        return np.ascontiguousarray(values), None
    if kind == "c":
        return np.ascontiguousarray(values, np.complex128), None
    np.copyto(scratch, values, "unsafe")
    return scratch, None


def _parts(values: Array) -> Array:
    return values.view(values.real.dtype)


def _scaled(values: Array) -> tuple[Array, int, float]:
    """A float64 vector that is `values / 2 ** power`, the power, and the vector's squared norm."""
    parts, power = _parts(values), 0
    if parts.itemsize == 8 and 1e-200 < (square := dot(parts, parts)) < 1e200:
        return parts, power, square
    power = int(np.frexp(np.abs(parts).max(initial=0))[1])
    parts = (np.ldexp(parts, -power) if power else parts).astype(np.float64, copy=False)
    return parts, power, dot(parts, parts)


def _compare_run(first: Array, second: Array, atol: float, rtol: float, scratch: Array) -> Distance:
    scratch, same = scratch[:, : len(first)], _have_same_bits(first, second)
    a, a_rest = _widened(first, scratch[0])
    b, b_rest = (a, a_rest) if same else _widened(second, scratch[1])
    if a.dtype != b.dtype:
        a, b = (x.astype(np.result_type(a, b)) for x in (a, b))
    x, x_power, xx = _scaled(a)
    y, y_power, yy = (x, x_power, xx) if same else _scaled(b)
    if not np.isfinite(xx + yy):
        finite = np.isfinite(a) & np.isfinite(b)
        odd = int(np.count_nonzero(_unequal(a[~finite], b[~finite])))
        rest = _compare_run(first[finite], second[finite], atol, rtol, scratch)
        return _merge([Distance(odd, odd, odd), rest])
    aa, bb = fixed(xx, 2 * x_power + POINT), fixed(yy, 2 * y_power + POINT)
    if same:
        return Distance(aa=aa, bb=aa, ab=aa)
    d = np.subtract(b, a, out=scratch[2] if a.dtype == scratch.dtype else None)
    if a_rest is not None or b_rest is not None:
        d += (0 if b_rest is None else b_rest) - (0 if a_rest is None else a_rest)
    unequal = int(np.count_nonzero(d != 0))
    if not unequal:
        return Distance(aa=aa, bb=aa, ab=aa)
    _, z_power, zz = _scaled(d)
    if not np.isfinite(zz):  # the difference of two finite numbers overflowed
        _, z_power, zz = _scaled(b / 2 - a / 2)
        z_power += 1
    ab, dd = fixed(dot(x, y), x_power + y_power + POINT), fixed(zz, 2 * z_power + POINT)
    d = np.abs(d, out=d if np.isrealobj(d) else None)
    largest: Any = float(d.max())
    if number_kind(first.dtype) == number_kind(second.dtype) == "i":
        largest = int(largest) if largest < 2**53 else _largest_gap(first, second, d == largest)
    differing = unequal
    if atol or rtol:
        differing = int(np.count_nonzero(d > (atol + rtol * np.abs(b) if rtol else atol)))
    return Distance(unequal, differing, 0, largest, aa, bb, ab, dd)


def _largest_gap(a: Array, b: Array, among: Array) -> int:
    return int(max(abs(y - x) for x, y in zip(a[among].tolist(), b[among].tolist(), strict=True)))


def compared_by(specs: Sequence[Spec], gap: Distance) -> Compared:
    before, after = specs
    if not is_numeric(before):
        return Compared(before, after, Change(differing=gap.unequal) if gap.unequal else None)
    return Compared(before, after, gap.change() if gap.differing else None, gap)


def _compare_small(
    atol: float, rtol: float, specs: Sequence[Spec], a: Array, b: Array
) -> Compared | None:
    """The result for small arrays, in plain floats: nothing is merged, and nothing can overflow."""
    if (found := _compiled_gap(a, b, atol, rtol)) is None:
        return None
    gap = Distance(found[0], found[1], 0, *found[2:])
    return Compared(specs[0], specs[1], gap.change() if gap.differing else None, gap)


def _are_comparable(a: Spec, b: Spec) -> bool:
    if is_numeric(a) or is_numeric(b):
        return is_numeric(a) and is_numeric(b)
    return a.shape == b.shape and (
        a.shown_dtype == b.shown_dtype or (a.dtype.kind == b.dtype.kind and a.dtype.kind in "SUMm")
    )


def stored_identity(leaf: object) -> Hashable | None:
    """A key that is equal for saved arrays in the very same files, which need no comparing.

    Equal checksums are not enough: a copy has them even if its chunks are missing or damaged.
    """
    if not is_lazy(leaf) or (digest := digest_of(leaf)) is None or (files := leaf._files) is None:
        return None
    return digest, files


def known_result(job: Operands) -> tuple[Compared] | None:
    a, b = job
    are_plain = type(a) is type(b) is np.ndarray
    if are_plain and a.dtype == b.dtype and a.shape == b.shape and a is not b:
        return None
    if is_lazy(a) and is_lazy(b) and a is not b and a._digest is None and a._spec == b._spec:
        return None
    before, after = spec_of(a), spec_of(b)
    is_alike = before == after
    if (
        is_abstract(a)
        or is_abstract(b)
        or not (is_alike or before.shown_shape == after.shown_shape)
    ):
        return (Compared(before, after, None),)
    if not is_alike and not _are_comparable(before, after):
        return (Compared(before, after, Change()),)
    may_be_one = digest_of(a) == digest_of(b)  # if not, their files need no look
    for identity in (tie_key, stored_identity) if may_be_one else ():
        if (key := identity(a)) is not None and key == identity(b):
            return (Compared(before, after, None, is_same=True),)
    return None


def comparison(atol: float, rtol: float) -> Reduction[Distance, Compared]:
    block, small = (
        functools.partial(_compare_block, atol, rtol),
        functools.partial(_compare_small, atol, rtol),
    )
    return Reduction(known_result, block, _merge, compared_by, small=small)
