"""The public `Store`. The work is done in `_runs`."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ..core._state.selector import Where
from ._native.layouts import checkpoint_place
from ._native.store_files import require_tag_name
from ._open.checkpoint import Checkpoint
from ._places.protocol import Options
from ._process.signals import signals_deferred
from ._restore.match import Request
from ._restore.restore import restore
from ._runs import history as _history
from ._runs.arguments import checked_best
from ._runs.average import average
from ._runs.native import NativeRun
from ._runs.protocol import HasRun, StepSummary
from ._runs.refs import Ref, open_step, resolve
from ._runs.retention import OwnSteps, Retention
from ._runs.save_step import StepOptions, save_step
from ._sources import as_tree, is_path, is_store, retrying

if TYPE_CHECKING:
    from ..core._analysis.table import Table


class Store(HasRun):
    """A folder that holds the checkpoints of one training run, one for each step.

    Methods that take a `ref` accept a step's number, "latest", "best" or a tag.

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
    _run: NativeRun
    _own: OwnSteps | None = None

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
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        self._dedupe, self._options = dedupe, storage_options
        self._retention = Retention(keep_last, keep_every, keep_best)
        place = checkpoint_place(directory, storage_options)
        self._run = NativeRun(place, format, checked_best(best), needs_best=keep_best is not None)

    @property
    def directory(self) -> str:
        """The store's absolute path or URL."""
        return self._run.path

    @property
    def format(self) -> str:
        """The format of its steps: "zarr" or "hdf5"."""
        return self._run.layout.name

    def __repr__(self) -> str:
        return f"<Store {self._run}: {self.format}>"

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its failure."""
        self._run.wait()

    @property
    def _settled(self) -> NativeRun:
        self.wait()
        return self._run

    def _sparing_others(self, follows: Store | None = None) -> Store:
        """The same store, for a writer whose retention deletes only the steps that it saves.

        Those of an earlier such writer, which it `follows`, count as its own.
        """
        writer = copy.copy(self)
        writer._own = OwnSteps() if follows is None else follows._own
        return writer

    def _prunes_as(self, other: Store) -> bool:
        return (self._retention, self._run.best) == (other._retention, other._run.best)

    @signals_deferred()
    def save(
        self,
        tree: object,
        step: int | None = None,
        *,
        metrics: Mapping[str, object] | None = None,
        tags: str | Iterable[str] = (),
        metadata: object = None,
        overwrite: bool = False,
        background: bool = False,
        where: Where = None,
        compress: bool = False,
        timeout: float = 300,
    ) -> int:
        """Save a tree as a new step, all or nothing, and give the step's number.

        Args:
            tree: Any source. Lazy arrays are streamed.
            step: Its number; by default the highest plus one. It may not be below the highest.
            metrics: Numbers by name, such as the loss. The log shows them, and "best" goes by one.
            tags: One or more names for the step, to use as refs.
            metadata: Small values that `open(ref).metadata` gives back.
            overwrite: Replace the step if it exists.
            background: Copy the arrays, and write them after the call returns. See `wait`.
            where: Save only these leaves.
            compress: Use a codec that plain h5py and zarr-python read.
            timeout: On several hosts: the seconds after which a silent process counts as dead.
        """
        options = StepOptions(
            step=step,
            metrics=metrics,
            tags=tags,
            metadata=metadata,
            overwrite=overwrite,
            background=background,
            where=where,
            compress=compress,
            timeout=timeout,
            dedupe=self._dedupe,
            retention=self._retention,
            own=self._own,
        )
        return save_step(self._run, as_tree(tree, self._options), options)

    def steps(self) -> list[int]:
        """The saved steps, in rising order."""
        return self._settled.steps()

    def latest_step(self) -> int | None:
        """The highest step, or None if the store is empty."""
        return max(self.steps(), default=None)

    def resolve(self, ref: Ref) -> int:
        """The number of the step that `ref` means."""
        return resolve(self._settled, ref)

    def _checkpoint(self, ref: Ref) -> Checkpoint:
        return open_step(self._settled, ref)

    def open(self, ref: Ref = "latest") -> Checkpoint:
        """Open one step, with lazy arrays. See `pt.open`."""
        return self._checkpoint(ref)._validated()

    def restore(self, ref: Ref = "latest", like: object = None, **restore_options: Any) -> Any:
        """Read one step's tree. The options are those of `pt.restore`."""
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
            self._run.files.tag(name, resolve(self._run, ref))

    @signals_deferred()
    def untag(self, name: str) -> None:
        """Remove a tag. Its step stays."""
        with self._settled.changing():
            resolve(self._run, require_tag_name(name))
            self._run.files.remove_tag(name)

    def tags(self) -> dict[str, int]:
        """A dict from each tag to its step."""
        return self._settled.tags()

    @signals_deferred()
    def delete(self, ref: Ref) -> None:
        """Delete one step and its tags."""
        with self._settled.changing():
            self._run.files.delete([resolve(self._run, ref)], self._run.layout)

    @signals_deferred()
    def rewind(self, ref: Ref) -> None:
        """Delete every step after `ref`, and their tags, so that training can go on from there."""
        with self._settled.changing():
            self._run.files.rewind(resolve(self._run, ref), self._run.layout)

    def _summaries(self) -> list[StepSummary]:
        return _history.summaries(self._settled)

    def log(self) -> Table:
        """A table with one record for each step: its time, metrics, size, new bytes and tags."""
        return _history.log(self._settled)

    def history(self, where: Where = None) -> Table:
        """A table of each array's statistics at each step. No weights are read."""
        return _history.history(self._settled, where)

    def first_nonfinite(self, where: Where = None) -> tuple[int, list[str]] | None:
        """The first step that holds NaN or Inf, and the paths that do. No weights are read."""
        return _history.first_nonfinite(self._settled, where)

    def average(self, refs: Iterable[Ref]) -> Any:
        """A tree of lazy arrays with the mean of some steps, to pass to `save` or `restore`.

        Floats are summed in higher precision. Integers, random keys, step counters and leaves that
        are not arrays come from the highest of the steps.
        """
        return average(self._settled, refs)


def store_of(source: object, options: Options = None) -> Store | None:
    """The store that `source` is or names as a whole; else None."""
    if is_path(source) and is_store(source, options):
        return Store(source, storage_options=options)
    return source if isinstance(source, Store) else None
