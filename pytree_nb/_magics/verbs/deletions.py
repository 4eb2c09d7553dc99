"""Telling which steps a save has pruned, also once a save in the background has ended."""

from __future__ import annotations

from ..._display.messages import pruned
from ...storage._runs.background import under_way
from ...storage._save.receipt import Receipt

_WAITING: list[Receipt] = []


def deletions(receipt: Receipt) -> list[str]:
    """A sentence, if the save deleted anything. For one in the background, see `due`."""
    if receipt.in_background:
        _WAITING.append(receipt)
        return []
    return [f"Deleted {pruned(receipt)}."] if receipt.deleted else []


def due() -> list[str]:
    """A sentence for each background save that has deleted steps since the last call."""
    is_writing = bool(under_way())
    ended = [x for x in _WAITING if not (x.unpruned and is_writing)]
    _WAITING[:] = [x for x in _WAITING if not any(x is other for other in ended)]
    return [
        f"pytree: the save of {x.destination.rstrip('/')}@{x.step} deleted {pruned(x)}."
        for x in ended
        if x.deleted
    ]
