"""Another tool's run as a `BaseRun`, with each step's statistics cached on first use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...core._analysis.diff import diff
from ...core._remedies import Mention, Message
from ...core._runtime.text import printable
from .._errors import CheckpointError, MissingError, explained
from .._foreign.detect import folder_format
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
            return highest
        why = later[0].error if later else "It holds steps of more than one run."
        raise CheckpointError(
            f"The latest step of {self} cannot be told. Ask for one by its number; the highest "
            f"that is listed is {highest}. {why}"
        )

    def unlisted(self) -> list[CheckpointError]:
        return [x.error for x in self._cached.unlisted]

    def beside(self, step: int) -> Iterable[Readable]:
        return self._step(step).beside()

    def _best_of(self, listing: RunListing) -> int | None:
        if self.best_asked:
            metrics = {number: step.metrics for number, step in listing.steps.items()}
            return next(iter(ranked_by(metrics, self.best_asked)), None)
        return next((n for n, step in listing.steps.items() if step.name == listing.best), None)

    def best_step(self, steps: list[int]) -> int:
        listing = self._listed()
        if (best := self._best_of(listing)) is not None:
            return best
        if self.best_asked:
            raise MissingError(f"No step of {self} has a number for {self.best_asked[0]!r}.")
        gone = listing.best and f"calls {listing.best!r} its best step, and that is gone"
        advice = Message(
            " To go by a metric, pass pt.open_run ", Mention("best", ("loss", "min")), "."
        )
        has_metrics = any(step.metrics for step in listing.steps.values())
        raise MissingError(
            Message(f"{self} {gone or listing.no_best}.", advice if has_metrics else "")
        )

    def summaries(self) -> list[StepSummary]:
        listing = self._listed()
        best = self._best_of(listing)
        return [
            StepSummary(n, x.time, x.metrics, list(x.tags), n == best, error=x.error, name=x.name)
            for n, x in sorted(listing.steps.items())
        ]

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
        return replace(contents, time=found.time, metrics=found.metrics or contents.metrics)

    def final_model(self) -> Contents | None:
        if self._folder is None or folder_format(self._folder) is None:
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
