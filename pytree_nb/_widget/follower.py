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
        self._interrupted: tuple[list[Subject], LiveSubject] | None = None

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
        fresh = self._reloaded()
        may_differ = any(x.leaves.can_change and not x.notice for x in self._live)
        readable = not any(x.notice for x in self._live)
        # The cell that made it ends before any slow measuring begins.
        if fresh != explorer.subjects or (may_differ and readable and (first or self._is_quick())):
            self._show(fresh)
        elif may_differ:
            self.stale = self._may_differ = True
        self.stale |= self._cells > 1 and len(self._live) < len(fresh)

    def _reloaded(self) -> list[Subject]:
        """The subjects as they are now. While one of two variables is gone, the other is alone."""
        wanted = self._interrupted[0] if self._lacking() and self._interrupted else None
        subjects = wanted or self._explorer.subjects
        fresh = [x.reload() if isinstance(x, LiveSubject) else x for x in subjects]
        readable = [x for x in fresh if isinstance(x, LiveSubject) and not x.notice]
        is_live = all(isinstance(x, LiveSubject) for x in fresh)
        if len(fresh) == 2 and is_live and len(readable) == 1:
            self._interrupted = fresh, readable[0]
            return [*readable]
        self._interrupted = None
        return fresh

    def _lacking(self) -> list[LiveSubject]:
        """The variable that is gone from a comparison, unless the user has moved on since."""
        if self._interrupted is None:
            return []
        pair, alone = self._interrupted
        is_shown = self._explorer.other is None and self._explorer.main.code == alone.code
        return [x for x in pair if isinstance(x, LiveSubject) and x is not alone and is_shown]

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
        shown = self._explorer.main.title
        lacking = [
            f"{x.title} cannot be read now, so {shown} is shown alone." for x in self._lacking()
        ]
        return lacking + self._age_notices()

    def _age_notices(self) -> list[str]:
        names = " or ".join(x.title for x in self._live if x.leaves.can_change)
        if names and self._seen_to_differ:
            return [f"{names} has changed, so the table's figures are old. Click ↻ for new ones."]
        if names and self._may_differ:
            return [f"These figures are old if {names} has changed since. Click ↻ for new ones."]
        return []
