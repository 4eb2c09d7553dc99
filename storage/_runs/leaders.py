"""Ranking a long run's steps for pruning, without reading every one of them.

The best of some steps are no better than the best of all. So whatever this file says, and however
old it is, pruning never deletes a best step: at worst it keeps too many.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import NamedTuple

from .._errors import CheckpointError, Damage
from .._native.manifest import About
from .native import NativeRun
from .retention import ranked

_KEY = ".pytree-leaders.json"
_FEW_STEPS, _MOST_BYTES = 16, 1 << 20


class _Note(NamedTuple):
    """The highest step that was ranked by a rule, and the ids of the best up to there."""

    rule: object
    through: int
    leaders: dict[int, object]


def note_new_step(run: NativeRun, step: int) -> None:
    """Under the lock. A step that takes the number of one that was ranked has to be ranked anew."""
    with suppress(OSError):
        if step <= _note(run).through:
            run.place.remove(_KEY)


def contenders(
    run: NativeRun, steps: list[int], needed: set[int], count: int
) -> dict[int, About | str]:
    """Under the lock: the `needed` steps, and those that may be among the best `count`."""
    if len(steps) <= _FEW_STEPS:
        return run.abouts(steps)
    rule, noted = [*(run.best or ()), count], _note(run)
    through, leaders = (noted.through, noted.leaders) if noted.rule == rule else (-1, {})
    abouts = run.abouts([x for x in steps if x > through or x in needed or x in leaders])
    if any(getattr(abouts.get(step), "id", None) != own for step, own in leaders.items()):
        through, abouts = -1, run.abouts(steps)
    best = {step: getattr(abouts[step], "id", None) for step in ranked(abouts, run.best)[:count]}
    # A service may take only one write a second to an object, so it is not written every time.
    if (
        best != leaders
        or sum(step > through for step in steps) > _FEW_STEPS // 2
        or through > steps[-1]
    ):
        note = {"rule": rule, "through": steps[-1], "leaders": best}
        with suppress(CheckpointError, OSError):
            run.place.publish(_KEY, json.dumps(note).encode())
    return abouts


def _note(run: NativeRun) -> _Note:
    with suppress(
        OSError, Damage, ValueError, LookupError, TypeError, AttributeError, RecursionError
    ):
        note = json.loads(run.place.read(_KEY, _MOST_BYTES))
        if type(note["through"]) is int:
            leaders = {int(step): own for step, own in note["leaders"].items()}
            return _Note(note["rule"], note["through"], leaders)
    return _Note(None, -1, {})
