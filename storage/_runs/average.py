"""The mean of several checkpoints, computed a block at a time when it is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...core._analysis.quantized_codes import Codes
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_numeric, number_kind
from ...core._arrays.grid import Box, Shape, box_shape, cells, overlap, part_in, within
from ...core._arrays.lazy import Reader
from ...core._arrays.memory import allocate
from ...core._arrays.spec import Array, DType, Spec
from ...core._runtime.text import listing
from ...core._state.align import partners
from ...core._state.flat import Flat
from ...core._state.spill import Spill
from ...core._state.transform import Transformed
from ...core._warnings import warn
from .._errors import MismatchError, UsageError
from .._restore.target_spec import described
from .protocol import Run
from .refs import Ref, open_step, resolve


class Mean:
    """The transform that gives a weighted mean of arrays of one shape, in the last's dtype."""

    def __init__(self, cell: Shape, weights: Sequence[float]) -> None:
        self._cell, self._weights = cell, weights

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[-1]

    def cell(self, inputs: Sequence[Shape]) -> Shape:
        return self._cell

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        shape, dtype = inputs[-1].shape, inputs[-1].dtype
        wide: DType = np.dtype(complex if number_kind(dtype) == "c" else float)
        if dtype.itemsize >= wide.itemsize:
            wide = np.result_type(wide, np.longdouble)

        used = [pair for pair in zip(readers, self._weights, strict=True) if pair[1]]

        def read(box: Box) -> Array:
            out = allocate(box_shape(box), dtype)
            for _, cell in cells(shape, self._cell, box):
                part = overlap(cell, box) or ()
                with np.errstate(all="ignore"):
                    terms = (_term(source(part), wide, weight) for source, weight in used)
                    total = next(terms)
                    for term in terms:
                        total += term
                    part_in(out, within(part, box))[...] = total / math.fsum(self._weights)
            return out

        return read


def _term(values: Array, wide: DType, weight: float) -> Array:
    term = values.astype(wide)
    if weight != 1:
        term *= weight
    return term


def _is_float(leaf: object) -> bool:
    if not arrays.is_array(leaf):
        return False
    spec = arrays.spec_of(leaf)
    return is_numeric(spec) and number_kind(spec.dtype) != "i"


def _is_counter(path: str, leaf: object) -> bool:
    """PyTorch's optimizers count their steps in a float."""
    name = path.replace(".", "/").split("/")[-1]
    return not arrays.spec_of(leaf).shape and name in ("step", "count")


def average(run: Run, refs: Iterable[Ref]) -> object:
    """A lazy tree with the mean of some steps of a run."""
    if isinstance(refs, str) or not isinstance(refs, Iterable):
        raise UsageError(f"average() takes a list of steps; got {refs!r}.")
    steps = sorted(resolve(run, ref) for ref in refs)
    if not steps or len(set(steps)) < len(steps):
        raise UsageError(f"average() needs one or more steps, each once; got {steps}.")
    trees = {str(step): Flat.of(open_step(run, step)) for step in steps}
    return _mean_tree("Steps", trees, [1] * len(trees), run.bookkeeping)


def average_of(trees: Sequence[object], weights: Iterable[float] | None) -> object:
    """A lazy tree with the weighted mean of live trees and open checkpoints."""
    shares = [1.0] * len(trees) if weights is None else list(map(float, weights))
    if len(shares) != len(trees) or not all(map(math.isfinite, shares)) or not math.fsum(shares):
        raise UsageError(
            f"average() needs one finite weight for each of its {len(trees)} sources, whose sum "
            f"is not 0; got {shares}."
        )
    spill = Spill()
    flats = {str(n): spill.settled_tree(Flat.of(tree)) for n, tree in enumerate(trees, 1)}
    last = flats[str(len(trees))]
    if codes := Codes.of(last, dict(zip(last.paths, last.paths, strict=True))).codes:
        warn(
            f"{listing(sorted(codes), 2)}: quantized codes have no mean. The result is right only "
            "where all sources have the same ones. Else average the pt.dequantize of each."
        )
    return _mean_tree("Sources", flats, shares, ())


def _mean_tree(
    noun: str, trees: Mapping[str, Flat], weights: Sequence[float], notes: tuple[str, ...]
) -> object:
    """The last tree, with the mean of all in the place of each float array."""
    *_, (last_name, last) = trees.items()
    floats = {p: x for p, x in last.by_path.items() if _is_float(x) and not _is_counter(p, x)}
    floats = {p: x for p, x in floats.items() if not p.startswith(notes)}
    paired = []
    for name, flat in trees.items():
        own = flat.by_path | {p: flat.by_path[q] for p, q in partners(last, flat).items()}
        odd = [p for p, x in floats.items() if not _is_float(own.get(p)) or own[p].shape != x.shape]
        known = last.by_path.keys() | partners(flat, last).keys()
        lone = [p for p, x in flat.by_path.items() if p not in known and _is_float(x)]
        if odd := odd + [path for path in lone if not path.startswith(notes)]:
            first = [
                described(x[odd[0]]) if odd[0] in x else "nothing" for x in (own, last.by_path)
            ]
            raise MismatchError(
                f"{noun} {name} and {last_name} cannot be averaged: they differ at "
                f"{listing(odd)}. At the first of these they have {first[0]} and {first[1]}."
            )
        paired.append(own)
    means: dict[tuple[object, ...], Transformed] = {}

    def mean(path: str) -> object:
        inputs = [own[path] for own in paired]
        found = Transformed(Mean(arrays.cell_of(inputs[-1]), weights), inputs)
        if isinstance(inputs[-1], np.generic):
            return np.asarray(found)[()]
        return means.setdefault(tuple(arrays.tie_key(x) or id(x) for x in inputs), found)

    return last.rebuild(mean(p) if p in floats else x for p, x in last.by_path.items())
