"""Claims on the steps and record names of a store: the first rank to ask gets each.

Claims go into numbered slots of the runtime's key-value store, and each slot is set once. So all
processes read the same order, and none waits for another.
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
from .._native.store_files import StoreFiles
from .._places.protocol import Writable
from .._process.ranks import own_rank
from .process_group import JobStore, kv_errors, kv_store_of
from .shard_assignment import common_name

_NAMES_PER_SLOT = 2000


class ClaimConflict(NamedTuple):
    """A name that process `owner` has claimed, and this process, `rank`, has asked for."""

    name: str
    owner: int
    rank: int


class _Claims:
    """One store's claims, as far as this process has read them."""

    def __init__(self, key: str) -> None:
        self._key, self._slots, self._owners = key, 0, dict[str, int]()

    def take(self, kv: JobStore, names: list[str]) -> ClaimConflict | None:
        while True:
            for name in names:
                if (owner := self._owners.get(name, kv.rank)) != kv.rank:
                    return ClaimConflict(name, owner, kv.rank)
            if not (new := [x for x in names if x not in self._owners][:_NAMES_PER_SLOT]):
                return None
            asked = json.dumps([kv.rank, new])
            owner, taken = json.loads(kv.put_first(f"{self._key}/{self._slots}", asked))
            self._owners |= dict.fromkeys(taken, owner)
            self._slots += 1


_CLAIMS = weakref.WeakKeyDictionary[object, dict[str, _Claims]]()
_LOCK = threading.RLock()


def claim(store: Writable, names: Iterable[str]) -> ClaimConflict | None:
    """Claim these names in an existing store. Gives the first that another process owns."""
    if (own := own_rank()) is None:
        return None
    kv = kv_store_of(own.library)
    # Two hosts may mount one store at different paths, or each have its own at the same path.
    key = checksum(ascii([common_name(store), StoreFiles(store).fingerprint()]).encode())
    with _LOCK, suppress(CheckpointError), kv_errors():  # the job has ended
        claims = _CLAIMS.setdefault(kv.job, {})
        return claims.setdefault(key, _Claims(f"pytree-nb/claims/{key}")).take(kv, [*names])
    return None
