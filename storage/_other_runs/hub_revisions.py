"""A repository on the Hub whose branches or tags are named by step, such as `step1000`."""

from __future__ import annotations

import re

from ...core._runtime.text import listing
from .._errors import UsageError
from .._places.hub import HubPlace, Repository
from .steps import NUMBER, OtherStep, RunKind, RunListing, labelled_step

_NUMBERED = re.compile(f"(?:(?:checkpoint|ckpt)[-_]?)?{NUMBER}")


class Revisions(RunKind):
    """The revisions as they were when the run was opened, each pinned to its commit."""

    title = "Hub revisions"

    def __init__(self, steps: dict[int, OtherStep]) -> None:
        self._steps = steps

    @staticmethod
    def of(place: HubPlace) -> Revisions | None:
        name, steps = place.repository.name, dict[int, OtherStep]()
        commits: dict[int, str] = {}
        for revision, commit in sorted(name.revisions().items()):
            found = _NUMBERED.fullmatch(revision)
            if (number := int(found[1]) if found else labelled_step(revision)) is None:
                continue
            if commits.setdefault(number, commit) != commit:
                raise UsageError(
                    f"{name} has several revisions for step {number}: "
                    f"{listing([steps[number].name, revision])}. Pass pt.open_run a dict from "
                    f"steps to names, such as {{{number}: '{name}@{revision}'}}."
                )
            steps[number] = OtherStep(
                HubPlace(Repository(name, revision, commit), place.key), revision
            )
        return Revisions(steps) if steps else None

    def listing(self) -> RunListing:
        return RunListing(self._steps)
