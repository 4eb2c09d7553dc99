"""A Trainer's trainer_state.json: its whole log up to one step, and which step is the best."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core._analysis.curves import Curve
from ...core._arrays.spec import Array
from ...core._runtime.gc_pause import collector_paused
from .._errors import CheckpointError, Damage, Refusal
from .._foreign.files import read_json
from .._logs.home import last_name
from .._logs.logged import Logged, losses_first
from .._native.manifest import checksum
from .._places.file_range import FileRange
from .._runs.arguments import Best
from .steps import numbers_in

NAME = "trainer_state.json"
_SETTINGS = ("train_batch_size", "max_steps", "num_train_epochs")

Digests = Mapping[str, tuple[int, str]]
"""For each metric, how many values were logged, and a checksum of them and their steps."""


class TrainerState(NamedTuple):
    """What the file says.

    Attributes:
        points: For each metric, a row of a step and a value for each time that it was logged.
        best: The name of the best step's folder.
    """

    points: dict[str, Array]
    best: str | None
    best_value: float | None
    settings: dict[str, Any]

    def logged(self) -> Logged:
        curves = {name: Curve.of(x[:, 0], x[:, 1]) for name, x in self.points.items()}
        return with_hidden_nans(Logged(curves))

    def digests(self) -> Digests:
        return {name: (len(x), checksum(x.tobytes())) for name, x in self.points.items()}

    def continues(self, earlier: Digests) -> bool:
        """Whether its log starts with an earlier one."""
        return all(
            name in self.points and checksum(self.points[name][:count].tobytes()) == digest
            for name, (count, digest) in earlier.items()
        )

    def rule(self) -> Best | None:
        """The Trainer does not name the metric for "best", but only one may have the best value."""
        found = [*self._rules()]
        if len(found) == 2 and (name := found[0][0]) == found[1][0]:  # there is one value so far
            return name, "min" if name.endswith("loss") else "max"  # as the Trainer assumes
        return found[0] if len(found) == 1 else None

    def _rules(self) -> Iterator[Best]:
        for name, curve in self.logged().curves.items():
            for mode in ("min", "max") if name.startswith("eval_") else ():
                if (point := curve.best(mode)) and point[1] == self.best_value:
                    yield name, mode


def with_hidden_nans(logged: Logged) -> Logged:
    """The Trainer leaves NaN out of its mean loss, and so logs 0 where every loss was NaN."""
    if (loss := logged.curves.get("loss")) and (norm := logged.curves.get("grad_norm")):
        hidden = (loss.values == 0) & np.isin(loss.steps, norm.steps[~np.isfinite(norm.values)])
        loss = Curve(loss.steps, np.where(hidden, np.nan, loss.values))
        return logged.with_curves({**logged.curves, "loss": loss})
    return logged


@collector_paused()
def read_state(file: FileRange) -> TrainerState | None:
    """None if the file is half written or damaged."""
    try:
        state = read_json(file)
    except (CheckpointError, Damage, Refusal, ValueError, RecursionError):
        return None
    if not isinstance(state, dict) or not isinstance(lines := state.get("log_history"), list):
        return None
    columns: dict[str, list[float]] = defaultdict(list)
    for line in lines:
        if type(line) is dict and type(step := line.pop("step", None)) is int and abs(step) < 2**53:
            for name, value in line.items():
                if type(value) is float or (type(value) is int and abs(value) < 2**63):
                    columns[name] += step, value
    points = {name: np.array(columns[name], float).reshape(-1, 2) for name in losses_first(columns)}
    best, numbers = state.get("best_model_checkpoint"), numbers_in(state)
    settings = {name: numbers[name] for name in _SETTINGS if name in numbers}
    name_of_best = last_name(best) if isinstance(best, str) else None
    return TrainerState(points, name_of_best, numbers.get("best_metric"), settings)
