"""Another tool's run as a `BaseRun`, with each step's statistics cached on first use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...core._analysis.diff import diff
from ...core._remedies import InPython, Mention, Message
from ...core._runtime.text import listing as listed
from ...core._runtime.text import printable
from ...core._warnings import warn
from .._errors import CheckpointError, MissingError, explained
from .._foreign.detect import folder_format
from .._logs.logged import Logged
from .._logs.settings import RunSettings
from .._open.checkpoint import Checkpoint
from .._open.contents import Contents, read_contents
from .._places.protocol import Readable
from .._runs.arguments import Best, ranked_by
from .._runs.protocol import BaseRun, StepSummary
from .cache import StepCache
from .steps import OtherStep, RunKind, RunListing


class OtherRun(BaseRun):
    """A run that we never write to.

    Args:
        path: The text that opens it again. A list of files has none.
        folder: The folder that holds it, if it is one.
    """

    def __init__(
        self, kind: RunKind, shown: str, path: str | None = None, folder: Readable | None = None
    ) -> None:
        self._kind, self._shown, self._path, self._folder = kind, shown, path, folder
        self._cached, self.bookkeeping = RunListing({}), kind.bookkeeping
        self.title, self.has_path = f"{kind.title} run", path is not None
        self.home = kind.home

    @property
    def path(self) -> str:
        return self._path or self._shown

    def __str__(self) -> str:
        return printable(self._shown)

    @property
    def best(self) -> Best | None:
        return self.best_asked or self._cached.rule

    def _listed(self) -> RunListing:
        with explained("read", self):
            self._cached = self._kind.listing()
        return self._cached

    def steps(self) -> list[int]:
        return sorted(self._listed().steps)

    def latest_step(self, steps: list[int]) -> int | None:
        highest = max(steps, default=None)
        later = [x for x in self._cached.unlisted if x.step is None or x.step > (highest or 0)]
        if highest is None or not (later or self._cached.is_mixed):
            self._warn_of_newer(self._cached.steps.get(highest or 0))
            return highest
        why = later[0].error if later else "It holds steps of more than one run."
        raise CheckpointError(
            f"The latest step of {self} cannot be told. Ask for one by its number; the highest "
            f"that is listed is {highest}. {why}"
        )

    def _warn_of_newer(self, latest: OtherStep | None) -> None:
        since = latest and latest.time
        newer = [str(x) for x in self._cached.unnumbered if (x.written_at() or 0) > (since or 0)]
        if latest and since and newer:
            warn(
                f"The latest step of {self} is {latest.name}. {listed(newer)} was written later, "
                "but its name tells no step. To open that, give its path."
            )

    def unnumbered(self) -> list[str]:
        """The checkpoints in its folder that are no steps, such as a final model."""
        names = [str(x) for x in self._cached.unnumbered]
        return [*names, str(self._folder)] if self._has_final_model() else names

    def logged(self) -> Logged:
        with explained("read", self):
            return self._kind.logged(self._cached if self._cached.steps else self._listed())

    def logs_version(self) -> object:
        with explained("read", self):
            return self._kind.logs_version()

    def settings(self) -> RunSettings:
        with explained("read", self):
            return self._kind.settings(self._listed())

    def unlisted(self) -> list[CheckpointError]:
        return [x.error for x in self._cached.unlisted]

    def beside(self, step: int) -> Iterable[Readable]:
        return self._step(step).beside()

    def contents_beside(self, place: Readable) -> Contents:
        return read_contents(place, cache_of=_cache_of)

    def _best_of(self, listing: RunListing, logged: Logged) -> int | None:
        if self.best_asked:
            metrics = {n: logged.at(n) | step.metrics for n, step in listing.steps.items()}
            return next(iter(ranked_by(metrics, self.best_asked)), None)
        return next((n for n, step in listing.steps.items() if step.name == listing.best), None)

    def best_step(self, steps: list[int]) -> int:
        listing, asked = self._listed(), self.best_asked
        if not asked and (best := self._best_of(listing, Logged())) is not None:
            return best
        logged = self.logged()
        lacking = asked and any(asked[0] not in x.metrics for x in listing.steps.values())
        if lacking and logged.unread:
            raise CheckpointError(f"The best step cannot be told. {logged.unread[0].reason}")
        if (best := self._best_of(listing, logged)) is not None:
            return best
        if asked:
            notes = "".join(f" {note}" for note in logged.notes)
            raise MissingError(f"No step of {self} has a number for {asked[0]!r}.{notes}")
        gone = listing.best and f"calls {listing.best!r} its best step, and that is gone"
        taker = InPython("pt.open_run", "`copy` or `runs`")
        advice = Message(
            " To go by a metric, give ", taker, " ", Mention("best", ("loss", "min")), "."
        )
        has_metrics = logged.curves or any(step.metrics for step in listing.steps.values())
        raise MissingError(
            Message(f"{self} {gone or listing.no_best}.", advice if has_metrics else "")
        )

    def tags(self) -> dict[str, int]:
        return {name: n for n, step in sorted(self._listed().steps.items()) for name in step.tags}

    def summaries(self) -> list[StepSummary]:
        listing = self._listed()
        best = self._best_of(listing, self.logged() if self.best_asked else Logged())
        with explained("read", self):
            return [
                replace(
                    StepSummary(n, x.time, x.metrics, list(x.tags), n == best, x.size()),
                    error=x.error,
                    name=x.name,
                )
                for n, x in sorted(listing.steps.items())
            ]

    def why_empty(self) -> str:
        if self.logs_version():
            return f"{self} has logged metrics, but no checkpoint. `log` shows them."
        return super().why_empty()

    def _step(self, number: int) -> OtherStep:
        """A step from the cached listing, if still current. Listing for each would be quadratic."""
        step = self._cached.steps.get(number)
        with explained("read", self):
            if step is None or not step.is_current():
                step = self._listed().steps.get(number)
        if step is None:
            raise MissingError(f"{self} has no step {number}.")
        return step

    def step_place(self, step: int) -> Readable:
        return self._step(step).place

    def contents(self, step: int) -> Contents:
        found = self._step(step)
        contents = read_contents(found.place, cache_of=_cache_of)
        with explained("read", self):
            for rival in found.rivals:
                _require_same(step, contents, rival)
            if not found.is_current():  # such as last.ckpt, which may now be a later step
                raise MissingError(f"Step {step} of {self} was replaced while it was opened.")
        metrics = found.metrics or contents.metrics
        return replace(
            contents, time=found.time, metrics=metrics, logged=lambda: self.logged().at(step)
        )

    def _has_final_model(self) -> bool:
        return self._folder is not None and folder_format(self._folder) is not None

    def final_model(self) -> Contents | None:
        if self._folder is None or not self._has_final_model():
            return None
        return read_contents(self._folder, cache_of=_cache_of)


def _require_same(step: int, contents: Contents, rival: Readable) -> None:
    """Raise unless another file of this step holds the same weights. The answer is cached."""
    cache = StepCache((rival, "same weights"), [contents.place, rival])
    if (same := cache.get("")) is None:
        trees = Checkpoint(contents), Checkpoint(read_contents(rival))
        cache.keep({"": (same := not diff(*trees, "state_dict"))})
    if not same:
        raise CheckpointError(
            f"Both {contents.place} and {rival} are step {step}, and their weights differ, so they "
            "are of different runs. Open one by its name, or pass pt.open_run one run's files."
        )


def _cache_of(place: Readable, parts: tuple[Readable, ...]) -> StepCache:
    """The cache for the statistics of a checkpoint that has just been opened.

    The files' versions are taken after opening. If one changes in between, reading it fails, so old
    statistics are never cached under a new version.
    """
    if place.version():
        files = [place, *parts]
    else:  # a model's folder may hold much else
        files = [*parts] or [place.child(key) for key, _ in place.walk()]
    return StepCache((place, "statistics"), files)
