"""What each saved leaf is to become. No array is read here."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.lazy import is_lazy
from ...core._arrays.spec import Spec
from ...core._remedies import Mention, Message, Remedy, message_of
from ...core._state.flat import Flat
from ...core._state.nameless import described
from ...core._state.prune import replace_leaves
from ...core._state.rename import Rename
from ...core._state.selector import Where
from .._errors import UsageError
from .holders import MatchedHolder
from .load_arrays import PendingArray
from .plan import Plan
from .target_spec import LeafMismatch, Resize, Targets


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `restore`, except for the source."""

    like: object = None
    where: Where = None
    rename: Rename = None
    strict: bool = True
    cast: bool = False
    to: str | None = None
    verify: bool = True
    resize: bool = False
    process: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cast, int | np.bool_ | None):
            raise UsageError(
                f"cast= is True or False; got {self.cast!r}. The dtypes are the template's. "
                "To choose one without a template, use pt.map."
            )
        if not isinstance(self.resize, int | np.bool_ | None):
            raise UsageError(
                f"resize= is True or False; got {self.resize!r}. The shapes are the template's."
            )
        if isinstance(self.process, bool) or not isinstance(self.process, int | None):
            raise UsageError(
                Message(Mention("process"), f" is the number of a process; got {self.process!r}.")
            )
        if self.resize and self.like is None:
            raise UsageError(
                Message(Mention("resize", True), " needs the shapes of ", Remedy("like"), ".")
            )

    def targets(self) -> Targets:
        return Targets(self.to, self.cast, self.resize)


class Match:
    """What a restore is going to build, worked out before any array is read.

    Attributes:
        root: The result's nodes, with a `PendingArray` for each array that is to be read.
        fatal: Whether there is a problem that `strict=False` does not pass over.
        tied_pairs: Saved arrays that must be equal, since the template ties them.
        matched_holders: The objects to load in place.
        resizes: The arrays whose saved shape differs, and that `resize=True` can load in part.
        abstract: The paths at which the saved array has no values.
    """

    def __init__(self, saved: Flat, targets: Targets) -> None:
        self._saved, self._targets = saved, targets
        self.plan, self.fatal = Plan(), False
        self.pending_arrays: dict[object, PendingArray] = {}
        self.tied_pairs: list[tuple[str, object, str, object]] = []
        self.matched_holders: list[MatchedHolder] = []
        self.resizes: dict[str, Resize] = {}
        self.abstract: list[str] = []
        self.root: object = None

    def saved_path(self, path: str) -> str:
        """How the checkpoint spells a path of the plan."""
        return path

    def _add_mismatch(self, path: str, reason: str, *, fatal: bool = True) -> None:
        self.plan.mismatched.append(path)
        self.plan._reasons[path] = message_of(reason)
        self.fatal |= fatal

    def refuse(self, reason: str) -> None:
        """Note a problem that is no single leaf's, and that `strict=False` does not pass over."""
        self.fatal = True
        self.plan._objections.append(reason)

    def _pending(
        self,
        path: str,
        leaf: object,
        like: object = None,
        library: str | None = None,
        group: object = None,
    ) -> PendingArray:
        """The pending array for a path. Tied saved arrays with the same `group` share one."""
        spec = self._spec(path, leaf, like, library)
        tie = arrays.tie_key(leaf)
        key = path if tie is None else (tie, spec.library, spec.dtype, spec.shape, group)
        pending = self.pending_arrays.setdefault(key, PendingArray(leaf, spec, [], like))
        pending.paths.append(path)
        if spec.shape != arrays.spec_of(leaf).shape:
            pending.rest = like
        return pending

    def _spec(self, path: str, leaf: object, like: object, library: str | None = None) -> Spec:
        """What the saved array at `path` becomes. Raises `LeafMismatch` if it does not fit."""
        if arrays.is_abstract(leaf):
            self.abstract.append(path)
            raise LeafMismatch(
                "the saved array is abstract, or on the meta device: it has no values", False
            )
        saved = arrays.spec_of(leaf)
        if like is None or (resize := Resize.of(saved, like)) is None:
            return self._targets.spec(saved, like, library)
        self.resizes[path] = resize
        if self._targets.resize and not resize.is_possible:
            both = f"saved {described(leaf)}, template {described(like)}"
            reason = f"{both}; it would grow, and the template has no values for the rest"
            raise LeafMismatch(reason, True)
        return self._targets.spec(saved, like, library, resize=self._targets.resize)

    def _pending_of_any_shape(self, path: str, leaf: object, like: Any) -> PendingArray:
        """A pending array in its saved shape, for a module that resizes `like` itself."""
        shape = arrays.spec_of(leaf).shape
        blank = sys.modules["torch"].empty(shape, dtype=like.dtype, device="meta")
        pending = self._pending(path, leaf, blank, "torch", path)
        pending.like = None
        return pending

    def _as_saved(self, path: str, leaf: object, library: str | None = None) -> object:
        try:
            if arrays.is_array(leaf) and not isinstance(leaf, np.generic):
                leaf = self._pending(path, leaf, None, library)
            self.plan.loaded.append(path)
        except LeafMismatch as problem:
            self._add_mismatch(path, message_of(problem), fatal=problem.fatal)
        return leaf

    def _plain_or_as_saved(self, path: str, leaf: object) -> object:
        """`_as_saved`, with a fast path for NumPy arrays, of which there may be a million."""
        if not is_lazy(leaf) or leaf._deferred or self._targets.to not in (None, "numpy"):
            return self._as_saved(path, leaf)
        if (spec := leaf._spec).library != "numpy":
            return self._as_saved(path, leaf)
        key = id(leaf) if spec.shape and 0 not in spec.shape else path
        pending = self.pending_arrays.setdefault(key, PendingArray(leaf, spec, []))
        pending.paths.append(path)
        self.plan.loaded.append(path)
        return pending

    def without_template(self) -> Match:
        taken = map(self._plain_or_as_saved, self._saved.paths, self._saved.leaves)
        self.root = replace_leaves(self._saved.root, functools.partial(next, taken))
        return self
