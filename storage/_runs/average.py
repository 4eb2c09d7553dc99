"""The mean of several checkpoints, computed a block at a time when it is read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_numeric, number_kind
from ...core._arrays.grid import Box, Shape, box_shape, cells, overlap, part_in, within
from ...core._arrays.lazy import Reader
from ...core._arrays.memory import allocate
from ...core._arrays.spec import Array, DType, Spec
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._state.transform import Transformed
from .._errors import MismatchError, UsageError
from .._restore.target_spec import described
from .protocol import Run
from .refs import Ref, open_step, resolve


class Mean:
    """The transform that gives the mean of arrays of one shape, in the dtype of the last."""

    def __init__(self, cell: Shape) -> None:
        self._cell = cell

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[-1]

    def cell(self, inputs: Sequence[Shape]) -> Shape:
        return self._cell

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        shape, dtype = inputs[-1].shape, inputs[-1].dtype
        wide: DType = np.dtype(complex if number_kind(dtype) == "c" else float)
        if dtype.itemsize >= wide.itemsize:
            wide = np.result_type(wide, np.longdouble)

        def read(box: Box) -> Array:
            out = allocate(box_shape(box), dtype)
            for _, cell in cells(shape, self._cell, box):
                part = overlap(cell, box) or ()
                with np.errstate(all="ignore"):
                    total = readers[0](part).astype(wide)
                    for other in readers[1:]:
                        total += other(part).astype(wide)
                    part_in(out, within(part, box))[...] = total / len(readers)
            return out

        return read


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
    return _mean_tree({step: Flat.of(open_step(run, step)) for step in steps}, run.bookkeeping)


def _mean_tree(steps: Mapping[int, Flat], notes: tuple[str, ...]) -> object:
    """The last step's tree, with the mean of all steps in the place of each float array."""
    *_, last = steps.values()
    floats = {p: x for p, x in last.by_path.items() if _is_float(x) and not _is_counter(p, x)}
    floats = {p: x for p, x in floats.items() if not p.startswith(notes)}
    for step, flat in steps.items():
        odd = [
            path
            for path, leaf in floats.items()
            if not _is_float(flat.by_path.get(path)) or flat.by_path[path].shape != leaf.shape
        ]
        lone = [p for p, x in flat.by_path.items() if p not in last.by_path and _is_float(x)]
        odd += [path for path in lone if not path.startswith(notes)]
        if odd:
            first = [
                described(x.by_path[odd[0]]) if odd[0] in x.by_path else "nothing"
                for x in (flat, last)
            ]
            raise MismatchError(
                f"Steps {step} and {[*steps][-1]} cannot be averaged: they differ at "
                f"{listing(odd)}. At the first of these they have {first[0]} and {first[1]}."
            )
    means: dict[tuple[int, ...], Transformed] = {}

    def mean(path: str) -> object:
        inputs = [flat.by_path[path] for flat in steps.values()]
        found = Transformed(Mean(arrays.cell_of(inputs[-1])), inputs)
        if isinstance(inputs[-1], np.generic):
            return np.asarray(found)[()]
        return means.setdefault(tuple(map(id, inputs)), found)

    return last.rebuild(mean(p) if p in floats else x for p, x in last.by_path.items())
