"""The public `Store`. The work is done in `_runs`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ..core._state.selector import Where
from ..core._warnings import warn
from ._errors import UsageError
from ._housekeeping.affected import AffectedSteps
from ._housekeeping.named_steps import named_steps
from ._housekeeping.slim import slim
from ._housekeeping.thin import prune_store
from ._native.layouts import checkpoint_place
from ._native.store_files import holds_store, require_tag_name
from ._other_runs.finding import has_other_steps
from ._process.signals import signals_deferred
from ._run import Run
from ._runs.arguments import Retention, checked_best, checked_metrics, whole_number
from ._runs.native import NativeRun
from ._runs.prune import rewind
from ._runs.record_step import add_record, measured_tree
from ._runs.refs import Ref, resolve_ref
from ._runs.save_step import StepOptions, save_step
from ._save.receipt import Receipt
from ._source.locations import refuse_step
from ._source.source import resolve


class Store(Run):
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
    none of them keeps, but never the latest, the best, a tagged one, or the last before a NaN.
    Nor does it delete those of another attempt: a program that passes no step number, and has
    restored nothing from the store, is taken to start afresh.

    >>> import numpy as np, pytree_nb as pt
    >>> store = pt.Store("runs/exp", best=("loss", "min"))
    >>> for step, loss in [(10, 0.5), (20, 0.2), (30, 0.4)]:
    ...     _ = store.save({"w": np.full(2, step)}, step, metrics={"loss": loss})
    >>> store.restore("best")
    {'w': array([20, 20])}
    """

    __module__ = "pytree_nb"
    _run: NativeRun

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
        self._dedupe, self._options, self._receipt = dedupe, storage_options, Receipt()
        self._retention = Retention(keep_last, keep_every, keep_best)
        place = checkpoint_place(directory, storage_options)
        if place.is_local and place.kind() is None:
            refuse_step(os.fsdecode(directory), storage_options)
        elif place.is_local and not holds_store(place) and has_other_steps(place):
            warn(  # or a training that was to resume would start afresh, unnoticed
                f"{place} holds checkpoints of another tool, which are not a store's steps. "
                f"Read them with pt.open_run({str(place)!r})."
            )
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

    @property
    def deleted(self) -> list[int]:
        """The steps that the latest save through this object has pruned. It waits for that save."""
        self.wait()
        return list(self._receipt.deleted)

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
            overwrite: Replace the step's values if it exists. It keeps the metrics and metadata
                that are not given.
            background: Copy the arrays, and write them after the call returns. See `wait`.
            where: Save only these leaves.
            compress: Use a codec that plain h5py and zarr-python read.
            timeout: On several hosts: the seconds after which a silent process counts as dead.
        """
        source = resolve(tree, self._options)
        options = StepOptions(
            step=step,
            metrics=metrics,
            tags=tags,
            metadata=source.metadata if metadata is None else metadata,
            models=source.models_text,
            overwrite=overwrite,
            background=background,
            where=where,
            compress=compress,
            timeout=timeout,
            dedupe=self._dedupe,
            retention=self._retention,
        )
        self._receipt = receipt = save_step(self._run, source.tree, options)
        assert receipt.step is not None
        return receipt.step

    @signals_deferred()
    def record(
        self,
        tree: object,
        step: int,
        *,
        metrics: Mapping[str, object] | None = None,
        where: Where = None,
    ) -> None:
        """Keep a tree's exact statistics at a step, and none of its values.

        A record shows in `log`, `history`, `check` and the browser, but is no checkpoint. A second
        record of a step adds to the first, and replaces the paths and metrics that both have.

        Args:
            tree: Any source, such as gradients or activations. It may be empty.
            step: The step of training to which it belongs.
            metrics: Numbers by name, such as the loss.
            where: Record only these leaves.

        >>> import numpy as np, pytree_nb as pt
        >>> store = pt.Store("runs/watched")
        >>> store.record({"grads": {"w": np.array([3.0, 4.0])}}, 10, metrics={"loss": 0.3})
        >>> store.history()[0]["l2"], store.steps()
        (5.0, [])
        """
        step, numbers = whole_number(step, "step"), checked_metrics(metrics)
        leaves = measured_tree(resolve(tree, self._options).tree, where)
        if not leaves and not numbers:
            raise UsageError("Nothing was recorded: there is no array of numbers, and no metric.")
        add_record(self._run, step, leaves, {step: numbers} if numbers else {})

    @signals_deferred()
    def tag(self, ref: Ref, name: str) -> None:
        """Name a step, which retention then keeps. A name that is in use moves to this step."""
        require_tag_name(name)
        with self._settled.changing():
            self._run.files.tag(name, resolve_ref(self._run, ref))

    @signals_deferred()
    def untag(self, name: str) -> None:
        """Remove a tag. Its step stays."""
        with self._settled.changing():
            resolve_ref(self._run, require_tag_name(name))
            self._run.files.remove_tag(name)

    @signals_deferred()
    def delete(self, ref: Ref) -> None:
        """Delete one step and its tags."""
        with self._settled.changing():
            step = resolve_ref(self._run, ref)
            self._run.uncache([step])
            self._run.files.delete([step], self._run.layout)

    @signals_deferred()
    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        dry_run: bool = False,
    ) -> AffectedSteps:
        """Delete the steps that no option keeps, as a save would, and give them in rising order.

        Each attempt is pruned by itself. The steps' metrics stay in the log. Without an option,
        those of this object apply. With `dry_run`, the result is only the plan.

        >>> import numpy as np, pytree_nb as pt
        >>> store = pt.Store("runs/finished")
        >>> for step in (10, 20, 30, 40):
        ...     _ = store.save({"w": np.full(2, step)}, step)
        >>> list(store.prune(keep_every=20)), store.steps()
        ([10, 30], [20, 40])
        """
        retention = Retention(keep_last, keep_every, keep_best) or self._retention
        return prune_store(self._settled, retention, dry_run=dry_run)

    def slim(
        self, refs: Ref | Iterable[Ref], where: Where, *, dry_run: bool = False
    ) -> AffectedSteps:
        """Keep only some leaves of some steps, and give the steps that lose any.

        A step keeps all else: its time, metrics, tags, metadata and model's files.

        Args:
            refs: One or more refs, ranges such as "100..500" and "..500", or "all".
            where: The leaves to keep.
            dry_run: Change nothing, and give the plan.

        >>> import numpy as np, pytree_nb as pt
        >>> store = pt.Store("runs/large")
        >>> _ = store.save({"params": np.ones(2), "optimizer": np.ones(4)}, 10)
        >>> list(store.slim("all", "params")), store.restore()
        ([10], {'params': array([1., 1.])})
        """
        return slim(run := self._settled, named_steps(run, refs), where, dry_run=dry_run)

    @signals_deferred()
    def rewind(self, ref: Ref) -> None:
        """Go back to `ref`, so that training can go on from there.

        It deletes the steps and records that are both numbered above `ref` and written after it.
        """
        with self._settled.changing():
            rewind(self._run, ref)
