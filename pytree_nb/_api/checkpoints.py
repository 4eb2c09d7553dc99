"""Public functions that save, restore, open and verify checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from ..core._rules.remapped import Remapped
from ..core._state.leaving_out import within
from ..core._state.rename import Rename
from ..core._state.selector import Where
from ..storage._errors import UsageError
from ..storage._open import verify as _verify
from ..storage._open.checkpoint import Checkpoint
from ..storage._restore import restore as _restore
from ..storage._restore.match import Request
from ..storage._restore.plan import Plan
from ..storage._runs.verify_run import Verified, verify_run
from ..storage._save import save as _save
from ..storage._save.export import require_room_for_metadata
from ..storage._sources import as_tree, is_path, is_saved, open_source, reading, run_of


def save(
    tree: object,
    path: str | os.PathLike[str],
    *,
    where: Where = None,
    rename: Rename = None,
    overwrite: bool = False,
    metadata: object = None,
    compress: bool = False,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
    timeout: float = 300,
) -> None:
    """Save a tree, all or nothing. When this returns, the checkpoint survives a power cut.

    Args:
        tree: Any source. Lazy arrays are streamed.
        path: Its suffix gives the format: .h5, .hdf5 or .zarr, or one to export to, such as
            .safetensors.
        where: Save only these leaves.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`. `where` sees the new paths.
        overwrite: Replace a checkpoint of ours that is there.
        metadata: Small values that `open(path).metadata` gives back.
        compress: Use a codec that plain h5py and zarr-python read.
        executor: Compute and write lazy arrays on its workers. Zarr only.
        storage_options: For a bucket: its endpoint, credentials and the like.
        timeout: On several hosts: the seconds after which a silent process counts as dead.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.save({"w": np.ones(2), "step": 7}, "model.h5")
    >>> pt.restore("model.h5")
    {'w': array([1., 1.]), 'step': 7}
    """
    if is_path(tree) and not is_path(path):
        raise UsageError("The tree comes first, and then its path: save(tree, path).")
    if metadata and is_path(path):
        require_room_for_metadata(path)
    source = as_tree(tree, storage_options)
    if metadata is None and isinstance(source, Checkpoint):
        metadata = source.metadata or None
    if rename:
        source = Remapped.of(source, rename)
    with within(where):
        _save.save(
            source,
            path,
            where=where,
            overwrite=overwrite,
            metadata=metadata,
            compress=compress,
            executor=executor,
            options=storage_options,
            timeout=timeout,
        )


def _check_order(source: object, like: object) -> None:
    if is_path(like) and not is_saved(source):
        raise UsageError("The checkpoint comes first, and then the template: (path, like=tree).")


def restore(
    source: object,
    like: object = None,
    *,
    where: Where = None,
    rename: Rename = None,
    strict: bool = True,
    cast: bool = False,
    resize: bool = False,
    to: str | None = None,
    verify: bool = True,
    process: int | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Any:
    """The tree that was saved: the same containers, keys, dtypes, ties and libraries.

    Args:
        source: A path, a URL, `store@ref`, an open checkpoint, or another tool's file.
        like: A template, matched by path. It gives classes, functions, devices and shardings.
            Objects in it that have `load_state_dict` are loaded in place.
        where: Read only these leaves. The others keep the template's value, or are left out.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied to the saved paths first.
        strict: If False, missing, unexpected and reshaped leaves give a warning, not an error.
        cast: Convert arrays to the template's dtypes.
        resize: An array of another shape gets the block that overlaps, and keeps the template's
            values in the rest. It must have the same number of axes.
        to: "numpy", "jax" or "torch".
        verify: If False, bytes whose checksum is wrong are returned as they are.
        process: For a save by several processes: take the values that this one had for itself.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.save({"old": {"w": np.ones(2)}}, "model.zarr")
    >>> like = {"new": {"w": np.zeros(2, "float32")}}
    >>> pt.restore("model.zarr", like, rename={"old": "new"}, cast=True)
    {'new': {'w': array([1., 1.], dtype=float32)}}
    """
    _check_order(source, like)
    request = Request(like, where, rename, strict, cast, to, verify, resize, process=process)
    return reading(source, lambda tree: _restore.restore(tree, request), storage_options)


def plan(
    source: object,
    like: object = None,
    *,
    where: Where = None,
    rename: Rename = None,
    strict: bool = True,
    cast: bool = False,
    resize: bool = False,
    to: str | None = None,
    verify: bool = True,
    process: int | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Plan:
    """What `restore` would do with the same arguments. No weights are read.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.save({"a": np.ones(2), "b": np.ones(2)}, "model.h5")
    >>> found = pt.plan("model.h5", {"a": np.zeros(2), "c": np.zeros(2)})
    >>> found.loaded, found.missing, found.unexpected
    (['a'], ['c'], ['b'])
    """
    _check_order(source, like)
    request = Request(like, where, rename, strict, cast, to, verify, resize, process=process)
    return _restore.plan(as_tree(source, storage_options), request)


def open(source: object, *, storage_options: Mapping[str, object] | None = None) -> Checkpoint:
    """A checkpoint as a mapping from paths to lazy arrays. Nothing is read until one is indexed.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.save({"dense": {"w": np.arange(10)}}, "model.h5", metadata={"run": "a"})
    >>> checkpoint = pt.open("model.h5")
    >>> checkpoint["dense/w"][2:4], checkpoint.metadata
    (array([2, 3]), {'run': 'a'})
    """
    return open_source(source, storage_options)._validated()


def verify(
    source: object,
    *,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Read every byte. Raises `CorruptCheckpointError`, whose `paths` are the damaged leaves.

    Of a whole run it reads every step, record and tag. The error then lists all the damage, and its
    `steps` has the damaged leaves of each step. `RUN@REF` is one step. Another tool's file has none
    of our checksums, so it is only read through.

    With an `executor`, its workers read the arrays.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.save({"w": np.ones(2)}, "model.h5")
    >>> pt.verify("model.h5")
    """
    verified(source, executor, storage_options)


def verified(
    source: object, executor: Executor | None = None, options: Mapping[str, object] | None = None
) -> Checkpoint | Verified:
    """`verify` for the magic and the command, which also say what was read."""

    def one(tree: object) -> Checkpoint:
        _verify.verify(checkpoint := open_source(tree), executor)
        return checkpoint

    run = run_of(source, options)
    return reading(source, one, options) if run is None else verify_run(run, executor)
