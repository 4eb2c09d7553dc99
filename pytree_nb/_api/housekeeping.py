"""Public functions for the chores after training: pruning, slimming, copying and tagging."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from copy import copy as shallow_copy

from .._verbs.options import RENAMING
from .._verbs.verb import Verb
from ..core._remedies import InPython, Mention, Message
from ..core._state.selector import Where
from ..storage._errors import UsageError
from ..storage._housekeeping.affected import AffectedSteps
from ..storage._housekeeping.copy import copy_run
from ..storage._housekeeping.destination import store_for_copy
from ..storage._housekeeping.named_steps import Refs, named_steps
from ..storage._places.protocol import Options
from ..storage._runs.arguments import checked_best
from ..storage._runs.native import NativeRun
from ..storage._runs.protocol import BaseRun
from ..storage._source.source import resolve
from ..storage._store import Store


def _run_and_ref(source: object, options: Options) -> tuple[BaseRun, int | str | None]:
    """The run that a source names, and the step after any `@`."""
    found = resolve(source, options)
    where = found.run_location if found.is_saved else None
    if where and where.run and where.ref is not None and not where.is_record:
        where.run.wait()
        return where.run, where.ref
    return found.require_run(), None


def _store_and_ref(source: object, options: Options) -> tuple[Store, int | str | None]:
    if isinstance(source, Store):
        return source, None
    run, ref = _run_and_ref(source, options)
    if not isinstance(run, NativeRun):
        raise UsageError(
            Message(
                f"{run} is another tool's run, and is never changed. To keep less of it, make a "
                "store of it with ",
                InPython("pt.copy", "`copy`"),
                ", which takes ",
                Mention("steps"),
                " and ",
                Mention("where"),
                ". Then delete the original yourself.",
            )
        )
    found = resolve(source, options)
    return Store(found.location.path, storage_options=found.options), ref


def _whole_store(source: object, options: Options) -> Store:
    store, ref = _store_and_ref(source, options)
    if ref is not None:
        raise UsageError(f"This is for a whole store. Leave out @{ref}")
    return store


def _one_or_the_other(ref: int | str | None, steps: Refs | None) -> Refs | None:
    if ref is not None and steps is not None:
        raise UsageError(
            Message(f"Name the steps by @{ref} or by ", Mention("steps"), ", not both.")
        )
    return steps if ref is None else ref


@Verb(
    {"store": "STORE"},
    "delete the steps of a store that are not to be kept",
    "runs/exp --keep-last 2 --dry-run",
    gives="view",
    without=RENAMING,
)
def prune(
    store: object,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: int | None = None,
    best: tuple[str, str] | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> AffectedSteps:
    """`Store.prune`, for a store or its path. `best` is for this call, if the store has a rule.

    >>> import numpy as np, pytree_nb as pt
    >>> for step in (1, 2, 3):
    ...     _ = pt.save({"w": np.full(2, step)}, "runs/pruned", step=step)
    >>> list(pt.prune("runs/pruned", keep_last=1))
    [1, 2]
    """
    found = _whole_store(store, storage_options)
    if best is not None:
        found = Store(found.directory, storage_options=found._options)
        found._run.best_asked = checked_best(best)  # as an argument, a dry run would store it
    return found.prune(
        keep_last=keep_last, keep_every=keep_every, keep_best=keep_best, dry_run=dry_run
    )


@Verb(
    {"store": "STORE"},
    "keep only some leaves of a store's steps",
    "runs/exp --steps ..1000 --where params",
    gives="view",
    without=RENAMING,
)
def slim(
    store: object,
    where: Where = None,
    *,
    steps: int | str | Iterable[int | str] | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> AffectedSteps:
    """`Store.slim`, for a store or its path. The steps are named by `STORE@REF`, or by `steps`.

    >>> import numpy as np, pytree_nb as pt
    >>> _ = pt.save({"params": np.ones(2), "optimizer": np.ones(4)}, "runs/slimmed", step=1)
    >>> list(pt.slim("runs/slimmed@1", "params")), list(pt.open("runs/slimmed"))
    ([1], ['params'])
    """
    found, ref = _store_and_ref(store, storage_options)
    if (refs := _one_or_the_other(ref, steps)) is None:
        examples = Mention("steps", "all"), " or ", Mention("steps", "..1000")
        raise UsageError(Message("Say which steps to slim, as in STORE@best, ", *examples, "."))
    return found.slim(refs, where, dry_run=dry_run)


@Verb(
    {"run": "RUN", "store": "DESTINATION"},
    "copy any run into a store, or bring a copy up to date",
    "runs/exp s3://bucket/exp",
    gives="view",
    without=RENAMING,
)
def copy(
    run: object,
    store: str | os.PathLike[str] | Store,
    *,
    where: Where = None,
    steps: int | str | Iterable[int | str] | None = None,
    best: tuple[str, str] | None = None,
    format: str | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> AffectedSteps:
    """Copy a run into a store, with its metrics, tags and records. Gives the steps that it sent.

    Each step is read back and checked. A second copy sends only what is new, and deletes nothing.
    A store that holds another run is refused.

    Args:
        run: What `open_run` takes, or one step, as in `RUN@best`.
        store: A store or its path, on a disk or in a bucket.
        where: Copy only these leaves.
        steps: Copy only these checkpoints: refs, or ranges such as "100..500".
        best: The metric that "best" goes by, in the run and from then on in the copy.
        format: Of a new store: "zarr" or "hdf5". By default it is that of a store that is copied.
        storage_options: For a bucket. If both are in buckets that differ, pass a `Store` for one.

    >>> import numpy as np, pytree_nb as pt
    >>> _ = pt.save({"w": np.ones(2)}, "runs/first", step=1, metrics={"loss": 0.3})
    >>> list(pt.copy("runs/first", "backup/first")), list(pt.copy("runs/first", "backup/first"))
    ([1], [])
    """
    source, ref = _run_and_ref(run, storage_options)
    if best is not None:
        source = shallow_copy(source)  # the caller's own object keeps its rule
        source.best_asked = checked_best(best)
    refs = _one_or_the_other(ref, steps)
    chosen = None if refs is None else named_steps(source, refs)
    target = store_for_copy(source, store, format, storage_options)
    dedupe = store._dedupe if isinstance(store, Store) else True
    return copy_run(source, target, chosen, where, dedupe=dedupe)


@Verb(
    {"step": "STEP", "name": "NAME"},
    "name a step of a store, which pruning then keeps",
    "runs/exp@best release",
    without=RENAMING,
)
def tag(step: object, name: str, *, storage_options: Mapping[str, object] | None = None) -> int:
    """`Store.tag`, for `STORE@REF`, or for a store's latest step. Gives the step's number.

    >>> import numpy as np, pytree_nb as pt
    >>> _ = pt.save({"w": np.ones(2)}, "runs/tagged", step=10)
    >>> pt.tag("runs/tagged@10", "warm"), pt.untag("runs/tagged", "warm")
    (10, 10)
    """
    store, ref = _store_and_ref(step, storage_options)
    store.tag(number := store.resolve("latest" if ref is None else ref), name)
    return number


@Verb({"store": "STORE", "name": "NAME"}, "remove a tag", "runs/exp release", without=RENAMING)
def untag(store: object, name: str, *, storage_options: Mapping[str, object] | None = None) -> int:
    """`Store.untag`, for a store or its path. Gives the step that had the tag.

    >>> import numpy as np, pytree_nb as pt
    >>> _ = pt.save({"w": np.ones(2)}, "runs/untagged", step=10, tags="warm")
    >>> pt.untag("runs/untagged", "warm")
    10
    """
    found = _whole_store(store, storage_options)
    number = found.resolve(name)
    found.untag(name)
    return number
