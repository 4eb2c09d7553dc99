"""Keeping an explorer's figures true while cells change the trees that it shows."""

from __future__ import annotations

from collections.abc import Callable

from .._explorer import replies
from .._explorer.explorer import Explorer
from .._explorer.messages import LeafReply, LeafRequest
from .._explorer.subjects import Subject
from .live_subject import LiveSubject

QUICK_BYTES = 256 << 20
QUICK_LEAVES = 10_000
"""Up to both of these, a tree that can change in place is measured again after each cell."""


class Follower:
    """Reloads the live subjects after cells have run, or else says that their figures are old.

    Attributes:
        stale: Whether a cell has run since the sources were read.
    """

    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self.stale = self._may_differ = self._seen_to_differ = False
        self._cells = self._checked = 0

    @property
    def _live(self) -> list[LiveSubject]:
        return [x for x in self._explorer.subjects if isinstance(x, LiveSubject)]

    def code_ran(self) -> None:
        """Count a cell. It must be cheap: it runs after each, whether or not anybody is looking."""
        self._cells += 1

    def catch_up(self) -> None:
        if self._checked == self._cells:
            return
        explorer, first = self._explorer, self._checked == 0
        self._checked = self._cells
        fresh = [x.reload() if isinstance(x, LiveSubject) else x for x in explorer.subjects]
        may_differ = any(x.leaves.can_change and not x.notice for x in self._live)
        readable = not any(x.notice for x in self._live)
        # The cell that made it ends before any slow measuring begins.
        if fresh != explorer.subjects or (may_differ and readable and (first or self._is_quick())):
            self._show(fresh)
        elif may_differ:
            self.stale = self._may_differ = True
        self.stale |= self._cells > 1 and len(self._live) < len(fresh)

    def _is_quick(self) -> bool:
        table = self._explorer.table
        return len(table.paths) <= QUICK_LEAVES and table.columns["bytes"].sum() <= QUICK_BYTES

    def reload(self, changed: Callable[[Subject], bool]) -> None:
        """Reload the subjects for which `changed` is true, and measure everything again."""
        subjects = self._explorer.subjects
        if any(map(changed, subjects)):
            self._show([x.reload() if changed(x) else x for x in subjects])

    def _show(self, subjects: list[Subject]) -> None:
        self._explorer.show(subjects[0], subjects[1] if len(subjects) > 1 else None)
        self.mark_fresh()

    def mark_fresh(self) -> None:
        """Note that every figure is up to date."""
        self.stale = self._may_differ = self._seen_to_differ = False

    def leaf(self, request: LeafRequest) -> LeafReply:
        """The pane of a leaf. Its heatmap is of the values now, so its figures have to be too."""
        table = self._explorer.table
        entry = table.find(request["path"])
        measured = entry is not None and table.stats[entry] is not None
        reply = self._explorer.leaf(request)
        if entry is None or not measured or "error" in (shown := reply["sides"][-1]):
            return reply
        _, leaves, index = table.sides(entry)[-1]
        if leaves.can_change:
            now = replies.side_of(leaves.get([index])[0])
            if any(now.get(key) != shown.get(key) for key in ("stats", "histogram")):
                shown.pop("histogram", None)
                shown.update(now)
                reply["detail"] = None
                self.stale = self._seen_to_differ = True
        return reply

    @property
    def notices(self) -> list[str]:
        """The messages that say which live subjects are gone or may have changed."""
        if gone := [x.notice for x in self._live if x.notice]:
            return gone
        names = " or ".join(x.title for x in self._live if x.leaves.can_change)
        if names and self._seen_to_differ:
            return [f"{names} has changed, so the table's figures are old. Click ↻ for new ones."]
        if names and self._may_differ:
            return [f"These figures are old if {names} has changed since. Click ↻ for new ones."]
        return []
