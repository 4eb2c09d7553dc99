"""What a plain training loop leaves in a folder: numbered files, TensorBoard's logs, or both."""

from __future__ import annotations

import functools
import re
from dataclasses import replace

from ...core._runtime.text import listing, natural_key
from .._errors import UsageError
from .._formats import has_checkpoint_suffix
from .._logs.home import home_of
from .._logs.logged import Logged
from .._logs.tensorboard_logs import has_own_events
from .._places.protocol import Readable, finished_names, map_requests
from .files import ANY_NUMBER, SHARD, file_step, step_numbers
from .steps import OtherStep, RunKind, RunListing, UnreadableStep, add_step, follow_inside

_WORDS = "checkpoint|ckpt|snapshot|model|net|weights|params|state|ema|optim|optimizer|opt|scheduler"
_NUMBERED = re.compile(
    rf"(?i)(^|(?<![a-z])({_WORDS}|e|ep|epoch|it|iters?|iteration|steps?)[-_=.]?)[0-9]+(?![a-z0-9])"
)
"""Matches where a number may be a step, unlike those in `seed1`, `fp16` and `consolidated.00`."""
_BESIDE = re.compile(r"(?i)(?<![a-z])(optim|optimizer|opt|scheduler)(?![a-z])")
_BY_EPOCH = re.compile(r"(?i)(?<![a-z])(e|ep|epoch)[-_=]?[0-9]")
_BY_STEP = re.compile(r"(?i)(steps?|iter(ation)?s?)[-_=]?[0-9]")
_OF_A_STORE = re.compile(r"step-[0-9]{8,}\.(zarr|h5)")


def _is_checkpoint(name: str) -> bool:
    if name.startswith(".") or name.endswith((".npy", ".json")) or SHARD.search(name):
        return False
    is_known = has_checkpoint_suffix(name) or name.endswith((".ckpt", ".pth.tar", ".pt.tar"))
    return is_known and not _OF_A_STORE.fullmatch(name)


def _is_step(name: str) -> bool:
    return _is_checkpoint(name) and bool(_NUMBERED.search(name)) and not _BESIDE.search(name)


class NumberedFiles(RunKind):
    """Files such as `ckpt-100.pt`. A step's optimizer may have a file of its own."""

    title = "files"

    def __init__(self, folder: Readable) -> None:
        self._folder, self.home = folder, home_of(folder)

    @staticmethod
    def within(folder: Readable, names: list[str]) -> NumberedFiles | None:
        return NumberedFiles(folder) if any(map(_is_step, names)) else None

    def listing(self) -> RunListing:
        folder = self._folder
        files = sorted(filter(_is_checkpoint, finished_names(folder)), key=natural_key)
        names = list(filter(_is_step, files))
        kinds = {ANY_NUMBER.sub("*", name) for name in names}
        if (numbers := step_numbers(names) if names else []) is None or len(kinds) > 1:
            raise UsageError(
                f"The names in {folder} do not tell which file is which step: "
                f"{listing(names, 4)}. Give a pattern for one kind of them, such as "
                f"{str(folder.child(min(kinds)))!r}, or pass pt.open_run a dict by step."
            )
        beside: dict[int, list[str]] = {}
        for name in (x for x in files if _BESIDE.search(x)):
            beside.setdefault((step_numbers([name]) or [-1])[0], []).append(name)
        unlisted: list[UnreadableStep] = []

        def step(at: int) -> OtherStep | None:
            if (place := follow_inside(folder, names[at], unlisted, numbers[at])) is None:
                return None
            others = [x for k in beside.get(numbers[at], ()) if (x := follow_inside(folder, k))]
            size = functools.partial(_size_of, place, *others)
            return replace(file_step(place, names[at]), beside=lambda: others, size=size)

        steps: dict[int, OtherStep] = {}
        for number, found in zip(
            numbers, map_requests(folder, step, range(len(names))), strict=True
        ):
            if found:
                add_step(steps, number, found)
        rest = [folder.child(x) for x in files if not _is_step(x) and not _BESIDE.search(x)]
        return RunListing(steps, unlisted=unlisted, unnumbered=rest)

    def logged(self, listing: RunListing) -> Logged:
        logged, last = super().logged(listing), max(listing.steps, default=None)
        name = "" if last is None else listing.steps[last].name
        if last is None or _BY_STEP.search(name) or not _BY_EPOCH.search(name):
            return logged
        longer = (k for k, curve in logged.curves.items() if curve.steps[-1] > 2 * (last + 1))
        return logged.apart(longer, "the files are numbered by epoch")


def _size_of(*files: Readable) -> int | None:
    return sum(version.size for file in files if (version := file.version())) or None


class LogsAlone(NumberedFiles):
    """A run that has logged for TensorBoard, and has no checkpoint so far."""

    title = "TensorBoard"

    @staticmethod
    def within(folder: Readable, names: list[str]) -> LogsAlone | None:
        return LogsAlone(folder) if has_own_events(folder, names) else None
