"""Measuring a step of another tool's run in time slices, so that no request takes long."""

from __future__ import annotations

import time
from collections.abc import Hashable

from ..core._analysis.stats import stats, unmeasured
from ..core._state.flat import Flat
from ..storage._runs.protocol import BaseRun
from ..storage._runs.refs import open_listed

TIME_SLICE = 0.15
"""The seconds of work after which a request replies. The next request goes on from there."""

BATCH_BYTES, BATCH_LEAVES = 32 << 20, 128


class StepMeasurement:
    """The progress of measuring one step. Once it is done, `stats(flat)` reads no weights."""

    def __init__(self, run: BaseRun, step: int, saved: Hashable) -> None:
        self.key, self.flat = (step, saved), Flat.of(open_listed(run, step))
        self._left = unmeasured(self.flat.leaves)

    def advance(self, deadline: float) -> bool:
        """Measure until `deadline`, and say whether the step is done."""
        while left := self._left:
            batch = [left.pop()]
            while (
                left
                and sum(x.nbytes for x in (*batch, left[-1])) <= BATCH_BYTES
                and len(batch) < BATCH_LEAVES
            ):
                batch.append(left.pop())
            stats(batch)  # the step's cache keeps them
            if time.perf_counter() > deadline:
                break
        return not self._left
