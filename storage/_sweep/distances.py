"""The distances among the weights of several runs. Each run is read once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core._analysis import name_heuristics as roles
from ...core._analysis.plot import draw_matrix
from ...core._analysis.reduce import Reduction, reduce_all
from ...core._analysis.table import Column, Table
from ...core._arrays.dispatch import is_abstract, is_array, spec_of
from ...core._arrays.dtypes import is_float
from ...core._arrays.grid import Box
from ...core._arrays.spec import Array
from ...core._runtime.text import listing, plural
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from ...core._tree.path_text import dotted
from .._errors import MissingError, UsageError
from .._runs.protocol import BaseRun
from .._runs.refs import open_step

_RUN = 1 << 18


class Distances(Table):
    """The Euclidean distances among runs. A row has `run`, `step`, and a key for each run.

    Attributes:
        runs: The runs' names.
        matrix: The distances as an array. They are NaN where two runs cannot be compared.
    """

    def __init__(
        self, steps: Mapping[str, int | None], matrix: Array, notes: Sequence[str]
    ) -> None:
        self.runs, self.matrix = [*steps], matrix
        keys = [f"./{name}" if name in ("run", "step") else name for name in steps]
        rows = (
            {"run": name, "step": step, **dict(zip(keys, row, strict=True))}
            for (name, step), row in zip(steps.items(), matrix.tolist(), strict=True)
        )
        numbers = {name: n for n, name in enumerate(steps, 1)}
        columns = [Column("run", lambda x: f"{numbers[x]}: {x}", left=True), Column("step")]
        columns += (Column(key, header=str(n)) for n, key in enumerate(keys, 1))
        title = f"The distances among the weights of {plural(len(steps), 'run')}"
        super().__init__(columns, rows, title, notes)

    def plot(
        self, column: str = "distance", *, ax: Any = None, log: bool = False, **style: Any
    ) -> Any:
        """Draw the matrix, and give the Matplotlib axes.

        Args:
            column: Only "distance" can be drawn.
            ax: The axes to draw on; by default new ones.
            log: Give the colours a logarithmic scale.
            style: Passed on to Matplotlib's `imshow`.
        """
        if column != "distance":
            raise ValueError(f"This plot is of distance; got {column!r}.")
        return draw_matrix(
            self.matrix, self.runs, column, ax, {"norm": "log"} | style if log else style
        )


def _block(box: Box, *blocks: Array) -> Array:
    """The squared distances among the blocks, from their inner products in float64."""
    flats, found = [x.reshape(-1) for x in blocks], np.zeros((len(blocks), len(blocks)))
    length = max(_RUN // len(blocks), 1024)
    with np.errstate(all="ignore"):
        for start in range(0, len(flats[0]), length):
            rows = np.stack([x[start : start + length].astype(float) for x in flats])
            # Runs from one start lie close together, and far from zero.
            rows -= next((x.copy() for x in rows if np.isfinite(x).all()), 0)
            products = rows @ rows.T
            found += np.maximum(np.add.outer(*[products.diagonal()] * 2) - 2 * products, 0)
    return found


def _weights(flat: Flat, where: Where, bookkeeping: tuple[str, ...]) -> dict[str, object]:
    """A step's arrays of floats, each once. By default, not scalars or the state of training."""
    selector = Selector(where)
    found = {
        path: leaf
        for i, (path, leaf) in enumerate(flat.by_path.items())
        if flat.ties[i] == i
        and is_array(leaf)
        and not is_abstract(leaf)
        and is_float(spec_of(leaf))
        and selector.takes(path, leaf)
        and (where is not None or not _is_training_state(path, flat, bookkeeping))
    }
    # One tool may keep its model under a key, where another has nothing else.
    tops = {path.partition("/")[0] + "/" for path in found}
    start = tops.pop() if len(tops) == 1 else ""
    return {dotted(path.removeprefix(start)): leaf for path, leaf in found.items()}


def _is_training_state(path: str, flat: Flat, bookkeeping: tuple[str, ...]) -> bool:
    is_scalar = not spec_of(flat.by_path[path]).shape  # such as a count of steps, or a loss
    is_moment = roles.optimizer_slot(path, flat.by_path) is not None
    return is_scalar or is_moment or path.startswith((*bookkeeping, "_loop/"))


def distances(runs: Mapping[str, BaseRun | None], ref: int | str, where: Where) -> Distances:
    steps, weights, paths, notes = {}, [], set[str](), []
    for name, run in runs.items():
        try:
            if run is None:
                raise MissingError("It cannot be read.")
            flat = (opened := open_step(run, ref))._flat
        except MissingError as error:
            notes.append(f"{name} is left out. {error}")
            continue
        steps[name] = opened.step
        weights.append(_weights(flat, where, run.bookkeeping))
        paths.update(flat.paths)
    if not steps:
        raise MissingError(" ".join([f"No run has the step {ref!r}.", *notes[:1]]))
    Selector(where).require_matches([*paths])
    if not any(weights):
        raise UsageError("There is no array of floats to compare.")
    alike: dict[frozenset[object], list[int]] = {}
    for i, own in enumerate(weights):
        alike.setdefault(frozenset((k, spec_of(x).shape) for k, x in own.items()), []).append(i)
    matrix = np.full((len(steps), len(steps)), np.nan)
    how = Reduction[Array, Any](lambda _: None, _block, lambda x: np.sum(x, 0), lambda _, x: x)
    for members in (members for outline, members in alike.items() if outline):
        jobs = {path: tuple(weights[i][path] for i in members) for path in weights[members[0]]}
        squares = reduce_all(how, jobs if members[1:] else {}, "distances").values()
        matrix[np.ix_(members, members)] = np.sqrt(sum(squares))
    if len(alike) > 1:
        notes.append("Runs whose weights have other names or shapes are not compared. See where=.")
    compared = (i for outline, members in alike.items() if outline for i in members)
    if broken := [[*steps][i] for i in compared if np.isnan(matrix[i, i])]:
        notes.append(f"These hold NaN or Inf: {listing(broken)}.")
    return Distances(steps, matrix, notes)
