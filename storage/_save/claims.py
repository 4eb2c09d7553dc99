"""Which process of a distributed job may write what to a store: the first that asks.

Claims are numbered slots in the runtime's key-value store, each set once. So all processes
read the same order, and none waits for another.
"""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from .._errors import CheckpointError
from .._native.manifest import checksum
from .._native.store_files import SETTINGS
from .._places.protocol import Writable
from .._process.ranks import own_rank
from .process_group import Board, board_of, reaching
from .shard_assignment import name_of

_NAMES_PER_SLOT = 2000


class Conflict(NamedTuple):
    """A name that process `owner` has claimed, and this process, `rank`, has asked for."""

    name: str
    owner: int
    rank: int


class _Claims:
    """One store's claims, as far as this process has read them."""

    def __init__(self, key: str) -> None:
        self._key, self._slots, self._owners = key, 0, dict[str, int]()

    def take(self, board: Board, names: list[str]) -> Conflict | None:
        while True:
            for name in names:
                if (owner := self._owners.get(name, board.rank)) != board.rank:
                    return Conflict(name, owner, board.rank)
            if not (new := [x for x in names if x not in self._owners][:_NAMES_PER_SLOT]):
                return None
            asked = json.dumps([board.rank, new])
            owner, taken = json.loads(board.put_first(f"{self._key}/{self._slots}", asked))
            self._owners |= dict.fromkeys(taken, owner)
            self._slots += 1


_KNOWN = weakref.WeakKeyDictionary[object, dict[str, _Claims]]()
_LOCK = threading.RLock()


def claim(store: Writable, names: Iterable[str]) -> Conflict | None:
    """Claim these names in a store that exists. Gives the first that another process has."""
    if (own := own_rank()) is None:
        return None
    board = board_of(own.library)
    # Two hosts may mount one store at different paths, or each have its own at the same path.
    version = store.version(SETTINGS)
    key = checksum(ascii([name_of(store), version and version.tag]).encode())
    with _LOCK, suppress(CheckpointError), reaching():  # the others have ended
        claims = _KNOWN.setdefault(board.job, {})
        return claims.setdefault(key, _Claims(f"pytree-nb/claims/{key}")).take(board, [*names])
    return None
