"""`check` for the files that belong to a step and are not in its tree, such as optimizer.pt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ...core._analysis.check import Finding, check
from ...core._analysis.faults import is_narrow
from ...core._arrays.dispatch import is_array, spec_of
from ...core._state.selector import Selector
from .._errors import CheckpointError, explained
from .._logs.home import last_name
from .._open.checkpoint import Checkpoint
from .faults_in_checkpoints import Moments, count_moments
from .protocol import BaseRun


def check_beside(run: BaseRun, steps: list[int], selector: Selector) -> list[Finding]:
    """The files that do not open, and the NaN and Inf in the last step's optimizer.

    A leaf's path starts with its file's name. Earlier optimizers are read only to find the step
    since which a leaf has been so.
    """
    unread: list[Finding] = []
    onsets: dict[str, Finding] = {}
    lasting: set[str] | None = None
    for step in reversed(steps):
        found: dict[str, Finding] = {}
        try:
            for name, checkpoint in _opened(run, step):
                if "optim" in name.lower() and lasting != set():
                    found |= _nonfinite(name, checkpoint, selector)
        except CheckpointError as error:
            if step in run.steps():
                unread.insert(0, Finding("", "unreadable", str(error), step))
            continue
        lasting = set(found) if lasting is None else lasting & found.keys()
        onsets |= {path: replace(onsets.get(path, found[path]), step=step) for path in lasting}
    return [*unread, *sorted(onsets.values(), key=lambda x: x.path)]


def moments_beside(run: BaseRun, step: int) -> Moments:
    """What the optimizers in a step's other files have a state for. No values are read."""
    found: Moments = Counter()
    with suppress(CheckpointError):  # `check_beside` tells of that
        for name, checkpoint in _opened(run, step):
            if "optim" in name.lower():
                specs = {k: spec_of(x) for k, x in checkpoint._flat.by_path.items() if is_array(x)}
                found += count_moments(
                    {k: (x.shape, is_narrow(x.dtype.name)) for k, x in specs.items()}
                )
        place = run.step_place(step)
        if place.kind() == "folder" and place.has("zero_to_fp32.py"):
            found[(), False] += 1  # DeepSpeed's state is not read, and is in float32
    return found


def _opened(run: BaseRun, step: int) -> Iterator[tuple[str, Checkpoint]]:
    with explained("read", run):
        own: set[str] = set()
        for place in run.beside(step):
            own = own or run.contents(step).paths
            if place.path not in own:
                yield last_name(str(place)), Checkpoint(run.contents_beside(place))


def _nonfinite(name: str, checkpoint: Checkpoint, selector: Selector) -> dict[str, Finding]:
    found = check(checkpoint, lambda path, x: selector.takes(f"{name}/{path}", x), alone=False)
    named = (replace(x, path=f"{name}/{x.path}") for x in found if x.kind in ("nan", "inf"))
    return {x.path: x for x in named}
