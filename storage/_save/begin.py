"""The start of a save: which leaves it takes, and whether other processes take part."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._state.prune import prune
from ...core._state.selector import Where
from ...core._tree.branch import Branch
from .._errors import CheckpointError, UsageError
from .._native.manifest import checksum
from .._open.each_process import process_trees
from .._places.protocol import Writable
from .agree_on_call import SaveCall, together
from .prepare import Draft, prepare
from .process_group import Team, failure_of, kv_store_of
from .shard_assignment import common_name, copy_own_values
from .size_limits import refuse_surely_too_large

ModelsText = Callable[[Flat], str]
"""Gives the JSON text of a tree's models, for its manifest."""

_JOINT: ContextVar[str | None] = ContextVar("joint", default=None)


@contextmanager
def saving_jointly(library: str | None) -> Iterator[None]:
    """In this block the processes of `library` save together, even if no array spans them."""
    token = _JOINT.set(library)
    try:
        yield
    finally:
        _JOINT.reset(token)


def selected(flat: Flat, where: Where, target: Writable) -> Flat:
    """The leaves to save. Raises if `where` takes none."""
    taken = prune(flat, where)
    if flat.leaves and not taken.leaves:
        paths = listing([path or "(root)" for path in flat.paths], 5)
        raise UsageError(
            f"Nothing was saved to {target}: the selection takes none of the tree's leaves, "
            f"which are {paths}. Change the selection, or leave it out."
        )
    return taken


class PendingSave:
    """A save that has not yet begun to write. It is collective if an array spans processes."""

    def __init__(self, tree: object, target: Writable, timeout: float, where: Where) -> None:
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise UsageError(f"timeout= is a number of seconds above 0; got {timeout!r}.")
        if where is None:
            refuse_surely_too_large(tree)
        self._flat, *self._others = process_trees(tree) or [Flat.of(tree)]
        self._target, self._timeout, self._where = target, timeout, where
        self.step: int | None = None

    def draft(self, metadata: object, models: ModelsText | None) -> Draft:
        """Prepare the selected leaves. A copied checkpoint keeps the values of each process."""
        where = self._where
        whole, self._flat = self._flat, selected(self._flat, where, self._target)
        draft = prepare(self._flat, metadata, where)
        draft.models = models(whole) if models else ""
        if self._others:
            copy_own_values(draft, (prepare(prune(x, where), None, where) for x in self._others))
        return draft

    @property
    def is_collective(self) -> bool:
        return self._library() is not None

    def _library(self) -> str | None:
        """The library whose processes take part, if any do."""
        for library, adapter in arrays.ADAPTERS.items():
            if library in sys.modules and any(map(adapter.spans_processes, self._flat.leaves)):
                return library
        return _JOINT.get()

    def _call(self) -> SaveCall:
        return SaveCall(self._target.path, common_name(self._target), self.step)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Raise a failure of this block in the other processes too, waiting for them if need be.

        If this process went on alone, its next save could be taken for their present one.
        """
        try:
            yield
        except Exception as error:
            if library := self._library():
                kv = kv_store_of(library)
                call = replace(self._call(), failure=failure_of(kv.rank, error))
                with suppress(CheckpointError), together(kv, call, self._timeout):
                    pass
            raise

    def team(self, draft: Draft) -> AbstractContextManager[Team | None]:
        """Join the other processes. The context gives None if this process saves alone."""
        if (library := self._library()) is None:
            return nullcontext()
        specs = [
            (item.name, item.aliases, item.entry and item.entry.spec[:2]) for item in draft.items
        ]
        structure = json.dumps([ascii(specs), _outline(self._flat.root)], sort_keys=True)
        call = replace(self._call(), structure=checksum(structure.encode()))
        return together(kv_store_of(library), call, self._timeout)


def _outline(node: object) -> object:
    """The structure that all processes must share: the keys of containers with arrays below."""
    if type(node) is not Branch:
        return arrays.is_array(node) and not isinstance(node, np.generic)
    inner = {text: _outline(child) for text, child in node.named()}
    return inner if any(inner.values()) else False
