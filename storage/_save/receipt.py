"""How far a save has come, for a front end to report after its end or an interrupt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from .._places.protocol import Staging

_WAITING: ContextVar[list[Receipt] | None] = ContextVar("receipt", default=None)


@dataclass
class Receipt:
    """What one save has done so far. It holds no arrays.

    Attributes:
        destination: The file or the store, as the user named it.
        step: In a store, the number that the save has claimed.
        in_background: Whether a thread of its own has taken over.
        untagged: The tags that the step may still lack.
        unpruned: Whether steps that retention does not keep may still be there.
        deleted: The steps that retention has deleted.
        earlier: If the save begins a new attempt in a store that has steps, the highest of them.
        is_watched: Whether a front end reads this receipt, and tells the user.
    """

    destination: str = ""
    staging: Staging | None = None
    step: int | None = None
    in_background: bool = False
    untagged: list[str] = field(default_factory=list)
    unpruned: bool = False
    deleted: list[int] = field(default_factory=list)
    earlier: int | None = None
    is_watched: bool = False

    @property
    def committed(self) -> bool | None:
        """Whether readers see the new checkpoint. None if a server has yet to say."""
        return self.staging is not None and self.staging.committed

    @contextmanager
    def of_save_to(self, destination: str) -> Iterator[None]:
        """The first save that starts in this block fills in this receipt."""
        self.destination, self.is_watched = destination, True
        token = _WAITING.set([self])
        try:
            yield
        finally:
            _WAITING.reset(token)


def take_receipt() -> Receipt:
    """The receipt for a save that is starting. A save nested in it gets a new one."""
    waiting = _WAITING.get()
    return waiting.pop() if waiting else Receipt()
