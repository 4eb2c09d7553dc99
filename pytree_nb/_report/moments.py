"""The leaves that a report's findings name, each as it was at the step of its finding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from .._explorer.explorer import Explorer
from .._explorer.subjects import SavedSubject, Subject
from ..storage._errors import CheckpointError
from .heatmaps import small_heatmap
from .messages import ReportedMoment

MOST_MOMENTS = 100


def moments(subject: Subject, named: Iterable[tuple[int, str]]) -> list[ReportedMoment]:
    """The panes of the first leaves in `named`, which has the step and the path of each."""
    by_step: dict[int, list[str]] = {}
    for step, path in list(dict.fromkeys(named))[:MOST_MOMENTS]:
        by_step.setdefault(step, []).append(path)
    found: list[ReportedMoment] = []
    for step, paths in by_step.items():
        for explorer in _explorers_at(subject, step):
            for path in [x for x in paths if explorer.table.find(x) is not None]:
                paths.remove(path)
                leaf = small_heatmap(explorer, path)
                leaf["pane"]["place"] = explorer.main.title
                found.append({"step": step, "leaf": leaf})
    return found


def _explorers_at(subject: Subject, step: int) -> Iterator[Explorer]:
    """An explorer of the step's checkpoint, and one of its record, where it has them."""
    if isinstance(subject, SavedSubject) and subject.run is not None:
        for record in (False, True):
            with suppress(CheckpointError, OSError):
                yield Explorer(subject.at(step, record=record))
