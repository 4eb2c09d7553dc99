"""Runs that the user puts together: a pattern with wildcards, a list, or a dict by step."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Mapping

from ...core._runtime.text import listing, natural_key
from .._errors import UsageError
from .._places.protocol import Readable, finished_names
from .steps import LABEL, NUMBER, OtherStep, RunKind, RunListing, add_step, labelled_step

WILDCARD = re.compile(r"[*?]|\[.+\]")
ANY_NUMBER = re.compile(r"[0-9]+\.[0-9]+(?:e-?[0-9]+)?|[0-9]+e-[0-9]+|[0-9]+[kKM]?(?<![0-9]{19})")
_EPOCH = re.compile(f"(?i)epoch[-_=]?{NUMBER}")
_GROUPED = re.compile(r"[0-9][_,][0-9]{3}(?![0-9])")
SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}\.")


def file_step(place: Readable, name: str) -> OtherStep:
    version = place.version()
    return OtherStep(
        place, name, place.written_at(), is_current=lambda: place.afresh().version() == version
    )


def step_numbers(names: list[str], fixed: str = "") -> list[int] | None:
    """Each name's step number, or None if the names do not tell.

    It is the number labelled as a step, or else the only number in which the names differ.

    Args:
        fixed: The pattern that matched them. With one name, a number typed there is not the step.
    """
    if any(map(SHARD.search, names)):
        return None
    labelled = [n for n in map(labelled_step, names) if n is not None]
    if len(labelled) == len(names):
        pairs = sorted(
            (int(x[1]), n) for x, n in zip(map(_EPOCH.search, names), labelled, strict=True) if x
        )
        restarts = any(a[1] > b[1] for a, b in itertools.pairwise(pairs))  # in each epoch
        return None if restarts else labelled
    if any(LABEL.search(name) and _GROUPED.search(name) for name in names):
        return None
    if len({ANY_NUMBER.sub("0", name) for name in names}) > 1:
        return None
    columns = list(zip(*map(ANY_NUMBER.findall, names), strict=True))
    # A metric in the name, as in `12-0.31.pt`, varies too, but is no whole number.
    whole = [column for column in columns if all(map(str.isdigit, column))]
    typed = ANY_NUMBER.findall(fixed)
    varying = [x for x in whole if len(set(x)) > 1 or (len(x) == 1 and x[0] not in typed)]
    return list(map(int, varying[0])) if len(varying) == 1 else None


def _matching(names: list[str], part: str) -> list[str]:
    if part in names:  # such as a folder that is called `run[1]`
        return [part]
    visible = (name for name in names if part[0] == "." or name[0] != ".")
    return sorted((x for x in visible if fnmatch.fnmatchcase(x, part)), key=natural_key)


def _stands_alone(number: int, name: str) -> bool:
    """Whether the number is a word of its own in the name, unlike those in `fp16` or `7b`."""
    words = "e|ep|epoch|it|iters?|iteration|steps?|ckpt|checkpoint"
    return bool(re.search(f"(?i)(?<![a-z0-9])({words})?0*{number}(?![a-z0-9])", name))


class FilePattern(RunKind):
    """The files or folders below `folder` that match `parts`. Each listing matches anew."""

    title = "files"

    def __init__(self, folder: Readable, parts: list[str]) -> None:
        self.folder, self.parts = folder, parts

    def matches(self) -> dict[str, Readable]:
        found = {"": self.folder}
        for part in self.parts:
            found = {
                f"{above}/{name}".lstrip("/"): place.named(name)
                for above, place in found.items()
                for name in _matching(finished_names(place), part)
            }
        return found

    def listing(self) -> RunListing:
        found = self.matches()
        if (numbers := step_numbers(list(found), "/".join(self.parts))) is None:
            raise UsageError(
                f"The names {listing(list(found), 4)} do not tell which step each is. Pass "
                "pt.open_run a narrower pattern, a list in order, or a dict from steps to paths."
            )
        steps: dict[int, OtherStep] = {}
        for number, (name, place) in zip(numbers, found.items(), strict=True):
            add_step(steps, number, file_step(place, name))
        return RunListing(steps)


class ListedFiles(RunKind):
    """Files or folders that were named one by one."""

    title = "files"

    def __init__(self, places: Mapping[int, Readable]) -> None:
        self._places = places

    @staticmethod
    def in_order(places: list[Readable]) -> ListedFiles:
        """Number the files by their names if each has a step of its own, and else from 0."""
        numbers = step_numbers(names := [place.path for place in places]) or []
        in_order = numbers == sorted(numbers) or all(map(_stands_alone, numbers, names))
        if in_order and len(set(numbers)) == len(places):
            return ListedFiles(dict(zip(numbers, places, strict=True)))
        return ListedFiles(dict(enumerate(places)))

    def listing(self) -> RunListing:
        places = {number: place.afresh() for number, place in self._places.items()}
        return RunListing(
            {n: file_step(x, str(x)) for n, x in places.items() if x.readable().kind()}
        )
