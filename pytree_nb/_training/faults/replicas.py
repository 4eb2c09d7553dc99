"""The check that processes agree on the parameters that they should share.

Each process leaves digests in the job's key-value store, and the first compares them with its own.
None waits for another, since a program may have a monitor in some processes only.
"""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from ...storage._errors import CheckpointError
from ...storage._native.manifest import checksum
from ...storage._save.process_group import kv_errors, kv_store_of
from ..samples import digest, is_plain, sample
from .view import STEPS, Check, View, instances, nn

_INTERVAL = 50
_MONITORS = Counter[str]()
"""How many monitors this process has had, for each list of parameters and any store."""

Digests = dict[str, list[str]]
"""For each parameter, a name for the processes that should share it, and its digest."""


def _groups_of_wrappers() -> dict[int, str]:
    """By the id of each parameter in a DistributedDataParallel, the first rank that has it."""
    found: dict[int, str] = {}
    for wrapper in instances(nn().parallel.DistributedDataParallel):
        with suppress(AttributeError, KeyError, ValueError):  # it is half made, or of an ended job
            ranks = sys.modules["torch.distributed"].get_process_group_ranks(wrapper.process_group)
            named = wrapper.module.named_parameters()
            found |= {
                id(x): str(min(ranks)) for k, x in named if k not in wrapper.parameters_to_ignore
            }
    return found


def _group_of_shard(tensor: Any) -> str:
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
    return str([int(mesh.mesh.min()), *(i for i, x in places if not x.is_replicate())])


class Replicas:
    """Compares this process's parameters with the others', at the same steps of their monitors."""

    def __init__(self, view: View, store: str) -> None:
        self._view, self._store, self._kv = view, store, kv_store_of("torch")
        self._own: dict[str, Digests] = {}
        self._steps: dict[str, int] = {}
        self._keys: list[str] = []

    def replicas_differ(self, _: View) -> Check:
        wrapped, count = _groups_of_wrappers(), 0
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        # Ranks may have stores of different names, or may have had different numbers of monitors.
        for store in (self._store, ""):
            _MONITORS[name := checksum(ascii([store, *self._view.named]).encode())] += 1
            self._keys.append(f"pytree-nb/replicas/{restarts}/{name}/{_MONITORS[name]}")
        while True:
            if count % _INTERVAL == 0 or count < STEPS:
                self._publish(count, wrapped)
            if count % _INTERVAL == 2 * STEPS or count == STEPS:  # the others have had some time
                self.compare()
            count += 1
            yield

    def _publish(self, count: int, wrapped: dict[int, str]) -> None:
        named = {k: x for k, x in self._view.named.items() if is_plain(x)}
        self._steps[str(count)] = self._view.step
        self._own[str(count)] = {
            name: [
                _group_of_shard(x) if hasattr(x, "placements") else wrapped.get(id(x), ""),
                digest(sample(x)),
            ]
            for name, x in named.items()
        }
        if count > 2 * _INTERVAL:  # the first ones stay, for processes that run far apart
            del self._own[old := str(count - 2 * _INTERVAL)], self._steps[old]
        if self._kv.rank:
            with suppress(CheckpointError), kv_errors():  # the job has ended
                for key in self._keys:
                    self._kv.put(f"{key}/{self._kv.rank}", json.dumps([self._store, self._own]))

    def compare(self) -> None:
        if self._kv.rank:
            return
        with suppress(CheckpointError), kv_errors():
            for rank in range(1, self._kv.size):
                if text := next(
                    filter(None, (self._kv.get(f"{x}/{rank}") for x in self._keys)), ""
                ):
                    self._compare_with(rank, *json.loads(text))

    def _compare_with(self, rank: int, store: str, theirs: dict[str, Digests]) -> None:
        # Without a wrapper, only a shared store and an equal start show that they are one model.
        began_alike = store == self._store and self._own["0"] == theirs["0"]
        firsts: dict[str, int] = {}
        for count in (x for x in self._own if x in theirs):
            for name, own in self._own[count].items():
                other = theirs[count].get(name, own)
                if own[0] == other[0] and own != other and (own[0] or began_alike):
                    firsts.setdefault(name, self._steps[count])
        if firsts and self._view.reporter.wants("replicas_differ"):
            seen = f"its values differ between the processes 0 and {rank}"
            self._view.report("replicas_differ", seen, min(firsts.values()), firsts)
