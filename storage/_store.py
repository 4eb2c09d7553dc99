"""A folder with one complete checkpoint for each step."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ..core._state.flat import Flat
from ..core._state.leaving_out import within
from ..core._state.selector import Where
from ._errors import UsageError
from ._native.store_files import require_tag_name
from ._open.checkpoint import Checkpoint
from ._places.protocol import place_of
from ._process.signals import signals_deferred
from ._resolve import as_tree, retrying
from ._restore.match import Request
from ._restore.restore import restore
from ._runs import background as _background
from ._runs import history as _history
from ._runs.average import average
from ._runs.native import Catalog, Ref
from ._runs.retention import Retention, StepSummary, checked_best, checked_metrics, whole_number
from ._save import shard_assignment
from ._save.begin import Opening
from ._save.prepare import prepare, snapshot
from ._save.save import SaveJob, write

if TYPE_CHECKING:
    from ..core._analysis.table import Table


class Store:
    """The checkpoints of one run. A `ref` is a step, "latest", "best" or a tag.

    Args:
        directory: A path or a bucket's URL. It is made when it is first needed.
        format: "zarr", which a new store takes by default, or "hdf5". The store remembers it.
        dedupe: Whether a Zarr step shares the chunks that have not changed since the one before.
        keep_last: Keep this many of the highest steps.
        keep_every: Keep the steps that are multiples of this.
        best: The metric that "best" goes by, as `("loss", "min")`. The store remembers it.
        keep_best: Keep this many of the best steps.
        storage_options: For a bucket: its endpoint, credentials and the like.

    Without a `keep_*` option nothing is ever deleted. With one, each save deletes the steps that
    none of them keeps, but never the latest, the best or a tagged one.

    >>> import numpy as np, pytree_nb as pt
    >>> store = pt.Store("runs/exp", best=("loss", "min"))
    >>> for step, loss in [(10, 0.5), (20, 0.2), (30, 0.4)]:
    ...     _ = store.save({"w": np.full(2, step)}, step, metrics={"loss": loss})
    >>> store.restore("best")
    {'w': array([20, 20])}
    """

    __module__ = "pytree_nb"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        format: str | None = None,
        dedupe: bool = True,
        keep_last: int | None = None,
        keep_every: int | None = None,
        best: tuple[str, str] | None = None,
        keep_best: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._dedupe, self._options = dedupe, storage_options
        self._retention = Retention(keep_last, keep_every, keep_best)
        place = place_of(directory, storage_options)
        self._catalog = Catalog(place, format, checked_best(best), needs_best=keep_best is not None)

    @property
    def directory(self) -> str:
        """Its absolute path or URL."""
        return self._catalog.place.path

    @property
    def format(self) -> str:
        return self._catalog.format

    def __repr__(self) -> str:
        return f"<Store {self._catalog.place}: {self.format}>"

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its failure."""
        _background.wait(self.directory)

    @property
    def _settled(self) -> Catalog:
        self.wait()
        return self._catalog

    @signals_deferred()
    def save(
        self,
        tree: Any,
        step: int | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        tags: str | Iterable[str] = (),
        metadata: Any = None,
        overwrite: bool = False,
        background: bool = False,
        where: Where = None,
        compress: bool = False,
        timeout: float = 300,
    ) -> int:
        """Add a step, by default the highest plus one, and give its number.

        With `background=True` the arrays are copied, and written after the call returns. The
        other options are those of `pt.save`.
        """
        catalog = self._catalog
        opening = Opening(as_tree(tree, self._options), catalog.place, timeout)
        with within(where), _background.turn(self.directory), ExitStack() as stack:
            with opening.checking():
                opening.step = None if step is None else whole_number(step, "step")
                flat = opening.select(where, is_step=True)
                names = [require_tag_name(x) for x in ([tags] if isinstance(tags, str) else tags)]
                numbers = checked_metrics(metrics)
                self.wait()
                draft = prepare(flat, metadata)
            team = stack.enter_context(opening.team(draft))
            leading = team is None or team.rank == 0
            if team is not None and not leading:
                claim, format = team.hear("step")
            else:
                stack.enter_context(catalog.changing(creating=True))
                claim, format = catalog.claim(opening.step, overwrite), catalog.format
            if team is not None and leading:
                team.announce("step", [claim, format])
            number, *others = claim
            shard_assignment.assign(team, draft, format)
            job = SaveJob(draft, format, overwrite, compress, number, numbers, team=team)
            job.dedupe = self._dedupe

            def finish(held: ExitStack) -> None:
                with held:
                    job.previous, job.replaced = (catalog.earlier(x, format) for x in others)
                    write(job, catalog.step_place(number, format))
                    if leading:
                        catalog.conclude(number, names, self._retention)

            if background:
                snapshot(draft)
                held, what = stack.pop_all(), f"{catalog.place}@{number}"
                _background.start(self.directory, what, lambda: finish(held))
            else:
                finish(stack.pop_all())
        return int(number)

    def steps(self) -> list[int]:
        """The saved steps, in rising order."""
        return self._settled.steps()

    def latest_step(self) -> int | None:
        return max(self.steps(), default=None)

    def resolve(self, ref: Ref) -> int:
        """The number of the step that `ref` means."""
        return self._settled.resolve(ref)

    def _checkpoint(self, ref: Ref) -> Checkpoint:
        return Checkpoint(self._settled.contents(ref))

    def open(self, ref: Ref = "latest") -> Checkpoint:
        """One step, with lazy arrays. See `pt.open`."""
        return self._checkpoint(ref)._validated()

    def restore(self, ref: Ref = "latest", like: Any = None, **restore_options: Any) -> Any:
        """One step's tree. The options are those of `pt.restore`."""
        if unknown := restore_options.keys() - {field.name for field in fields(Request)}:
            hint = " The step is its first argument: restore(1200)." * ("step" in unknown)
            raise TypeError(f"Store.restore() has no option {min(unknown)}=.{hint}")
        request = Request(like, **restore_options)
        return retrying(lambda: restore(self._checkpoint(ref), request))

    @signals_deferred()
    def tag(self, ref: Ref, name: str) -> None:
        """Name a step, which retention then keeps. A name that is in use moves to this step."""
        require_tag_name(name)
        with self._settled.changing():
            self._catalog.folder.tag(name, self._catalog.resolve(ref))

    @signals_deferred()
    def untag(self, name: str) -> None:
        """Remove a tag. Its step stays."""
        with self._settled.changing():
            self._catalog.resolve(require_tag_name(name))
            self._catalog.folder.remove_tag(name)

    def tags(self) -> dict[str, int]:
        """Each tag's step."""
        return self._settled.tags()

    @signals_deferred()
    def delete(self, ref: Ref) -> None:
        """Delete one step and its tags."""
        with self._settled.changing():
            self._catalog.folder.delete([self._catalog.resolve(ref)], self.format)

    @signals_deferred()
    def rewind(self, ref: Ref) -> None:
        """Delete every step after `ref`, and their tags, so that training can go on from there."""
        with self._settled.changing():
            self._catalog.folder.rewind(self._catalog.resolve(ref), self.format)

    def _summaries(self) -> list[StepSummary]:
        return _history.recounted(self, self._settled.summaries())

    def log(self) -> Table:
        """One record for each step: its time, metrics, size, new bytes and tags."""
        return _history.log(self)

    def history(self, where: Where = None) -> Table:
        """The statistics of each array at each step. No weights are read."""
        return _history.history(self, where)

    def first_nonfinite(self, where: Where = None) -> tuple[int, list[str]] | None:
        """The first step that holds NaN or Inf, and the paths that do. No weights are read."""
        return _history.first_nonfinite(self, where)

    def average(self, refs: Iterable[Ref]) -> Any:
        """A tree of lazy arrays with the mean of some steps, to pass to `save` or `restore`.

        Floats are summed in higher precision. Integers, random keys, step counters and all that
        is no array come from the highest of the steps.
        """
        if isinstance(refs, str) or not isinstance(refs, Iterable):
            raise UsageError(f"average() takes a list of steps; got {refs!r}.")
        steps = sorted(self.resolve(ref) for ref in refs)
        if not steps or len(set(steps)) < len(steps):
            raise UsageError(f"average() needs one or more steps, each once; got {steps}.")
        return average({step: Flat.of(self._checkpoint(step)) for step in steps})
