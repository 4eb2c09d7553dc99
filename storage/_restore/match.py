"""What each saved leaf is to become. No array is read here."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._remedies import message_of
from ...core._state.flat import Flat
from ...core._state.prune_rename import replace_leaves
from ...core._state.selector import Where
from .._errors import UsageError
from .._native.stored_array import StoredArray
from .holders import Holding
from .load_arrays import PendingArray
from .plan import Plan
from .target_spec import Targets, Unfit


@dataclass(frozen=True)
class Request:
    like: object = None
    where: Where = None
    rename: Mapping[str, str] | None = None
    strict: bool = True
    cast: bool = False
    to: str | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.cast, int | np.bool_ | None):
            raise UsageError(
                f"cast= is True or False; got {self.cast!r}. The dtypes are the template's. "
                "To choose one without a template, use pt.map."
            )


class Match:
    """`root` is the result to be, with a `PendingArray` for each array that is to be read.

    Attributes:
        fatal: Whether there is a problem that `strict=False` does not pass over.
        twins: Saved arrays that must be equal, since the template ties them.
        emptied: Where a saved `None` that may be a hole takes the place of a template's value.
        holdings: The objects to load in place.
    """

    def __init__(self, saved: Flat, targets: Targets) -> None:
        self._saved, self._targets = saved, targets
        self.plan, self.fatal = Plan(), False
        self.wants: dict[object, PendingArray] = {}
        self.twins: list[tuple[str, object, str, object]] = []
        self.emptied: list[str] = []
        self.holdings: list[Holding] = []
        self.root: object = None

    def _unfit(self, path: str, problem: Unfit) -> None:
        self.plan.mismatched.append(path)
        self.plan._reasons[path] = message_of(problem)
        self.fatal |= problem.fatal

    def _want(
        self,
        path: str,
        leaf: object,
        like: object = None,
        library: str | None = None,
        group: object = None,
    ) -> PendingArray:
        """Paths share a want if their saved arrays are tied and their `group` is the same."""
        spec = self._targets.spec(arrays.spec_of(leaf), like, library)
        tie = arrays.tie_key(leaf)
        key = path if tie is None else (tie, spec.library, spec.dtype, group)
        want = self.wants.setdefault(key, PendingArray(leaf, spec, [], like))
        want.paths.append(path)
        return want

    def _want_of_any_shape(self, path: str, leaf: object, like: Any) -> PendingArray:
        """For a module that sizes its tensor `like` itself. The dtype must fit as always."""
        shape = arrays.spec_of(leaf).shape
        blank = sys.modules["torch"].empty(shape, dtype=like.dtype, device="meta")
        want = self._want(path, leaf, blank, "torch", path)
        want.like = None
        return want

    def _as_saved(self, path: str, leaf: object, library: str | None = None) -> object:
        try:
            if arrays.is_array(leaf) and not isinstance(leaf, np.generic):
                leaf = self._want(path, leaf, None, library)
            self.plan.loaded.append(path)
        except Unfit as problem:
            self._unfit(path, problem)
        return leaf

    def _plain_or_as_saved(self, path: str, leaf: object) -> object:
        """A short cut for the NumPy arrays of a checkpoint, of which there may be a million."""
        if type(leaf) is not StoredArray:
            return self._as_saved(path, leaf)
        spec = leaf._entry.spec
        if spec.library != "numpy" or self._targets.to not in (None, "numpy"):
            return self._as_saved(path, leaf)
        tied = spec.shape and 0 not in spec.shape
        want = self.wants.setdefault(leaf._entry if tied else path, PendingArray(leaf, spec, []))
        want.paths.append(path)
        self.plan.loaded.append(path)
        return want

    def without_template(self) -> Match:
        taken = map(self._plain_or_as_saved, self._saved.paths, self._saved.leaves)
        self.root = replace_leaves(self._saved.root, lambda _: next(taken))
        return self
