"""The handshake by which processes agree that their calls of `save` are one save.

Calls cannot be matched by counting them, since a process may skip one. Nor can a message be trusted
just because it exists, since the key-value store outlives a restarted job. So each call has a
random token. The other ranks echo the token of rank 0, rank 0 answers each of them under that
rank's own token, and the token of rank 0 then names the save.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

from ...core._runtime.text import listing, printable
from .._errors import CheckpointError
from .process_group import (
    EXIT_WAIT,
    Failure,
    JobStore,
    Team,
    error_of,
    failure_of,
    kv_errors,
    polls,
)

_LOCK = threading.RLock()  # a process takes part in one handshake at a time
_FAILED: deque[str] = deque(maxlen=16)  # this process's failed calls since its last good one


@dataclass(frozen=True)
class SaveCall:
    """One process's call of `save`.

    Attributes:
        path: The checkpoint or the store, as this process sees it.
        name: The part of `path` that all must have in common.
        structure: A checksum of the tree's structure.
        failure: Why this process cannot save.
        failed: The labels of its calls that failed since its last good one.
        echo: The token of the call of process 0 that this process has seen.
    """

    path: str
    name: str
    step: int | None
    structure: str = ""
    failure: Failure | None = None
    failed: list[str] = field(default_factory=lambda: list(_FAILED))
    token: str = field(default_factory=lambda: os.urandom(16).hex())
    echo: str = ""

    @property
    def label(self) -> str:
        return printable(self.path if self.step is None else f"{self.path}@{self.step}")

    def is_behind(self, other: SaveCall) -> bool:
        """Whether the other process has passed this save, and will not come back to it."""
        if self.name == other.name and self.step is not None and other.step is not None:
            return self.step < other.step
        return self.label != other.label and self.label in other.failed


def refusals(calls: Mapping[int, SaveCall]) -> dict[int, Failure]:
    """The calls that must fail, by rank. If only some are behind, the rest wait for them."""
    distinct = {(call.label, *call.failed): rank for rank, call in calls.items()}.values()
    behind = {
        rank: Failure(
            f"Nothing was saved as {call.label}: process {other} has gone on to "
            f"{calls[other].label}. Every process must make every save, with the same step."
        )
        for rank, call in calls.items()
        for other in distinct
        if call.is_behind(calls[other])
    }
    if 0 < len(behind) < len(calls):
        return behind
    failure = next((call.failure for call in calls.values() if call.failure), None)
    failure = failure or _disagreement(calls)
    return dict.fromkeys(calls, failure) if failure else {}


def _disagreement(calls: Mapping[int, SaveCall]) -> Failure | None:
    first = calls[0]
    for rank, call in calls.items():
        if (call.name, call.step) != (first.name, first.step):
            return Failure(
                f"Nothing was saved: process 0 saves {first.label}, and process {rank} saves "
                f"{call.label}. All must save to the same path, with the same step."
            )
        if call.structure != first.structure:
            return Failure(
                f"Nothing was saved: processes 0 and {rank} differ in their arrays' paths, "
                "shapes or dtypes, or in the keys beside them. All must save the same tree."
            )
        if call.step is None and call.failed.count(call.label) != first.failed.count(call.label):
            return Failure(
                f"Nothing was saved: only one of processes 0 and {rank} made an earlier call to "
                f"save {call.label}, so they may hold different moments of training. "
                "Give each save a path of its own, or a step in a store."
            )
    return None


class _Handshake:
    """One process's part in agreeing on a call.

    Keys are overwritten and never deleted, since PyTorch blocks on a key that is deleted between
    the check and the read.
    """

    def __init__(self, kv: JobStore, call: SaveCall, timeout: float) -> None:
        self._kv, self._call, self._timeout = kv, call, timeout
        self._present = {0: call}
        self._answered: dict[str, int] = {}

    def _put(self, name: str, value: object) -> None:
        with kv_errors():
            self._kv.put(f"pytree-nb/{name}", json.dumps(value))

    def _get(self, name: str) -> str:
        with kv_errors():
            return self._kv.get(f"pytree-nb/{name}") or "null"

    def _call_of(self, rank: int) -> SaveCall | None:
        found = json.loads(self._get(f"call-{rank}"))
        if found is None:
            return None
        return SaveCall(**found | {"failure": found["failure"] and Failure(*found["failure"])})

    def _polls_for(self, seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        for _ in polls():
            yield
            if time.monotonic() > deadline:
                return

    def _timeout_error(self, who: str) -> CheckpointError:
        return CheckpointError(
            f"Nothing was saved as {self._call.label}: {who} did not join within "
            f"{self._timeout:g} s. Every process must make every save, in the same order."
        )

    def run(self) -> Team:
        with _LOCK:
            try:
                return self._follow() if self._kv.rank else self._lead()
            finally:
                with suppress(CheckpointError):
                    self._put(f"call-{self._kv.rank}", None)

    def _follow(self) -> Team:
        call, rank = self._call, self._kv.rank
        try:
            for _ in self._polls_for(self._timeout):
                # Read the call before the answer. Otherwise this rank could echo a new call of
                # rank 0 after its own call was refused.
                first, answer = self._call_of(0), json.loads(self._get(f"answer-{rank}"))
                if answer and answer[0] == call.token:
                    break
                if first and first.token != call.echo:
                    call = replace(call, echo=first.token)
                    self._put(f"call-{rank}", asdict(call))
            else:
                raise self._timeout_error("another process")
        except BaseException as error:
            if call.echo:  # process 0 may be counting on this one
                Team(self._kv, call.echo, self._timeout).give_up(error)
            raise
        if answer[1]:
            raise error_of(Failure(*answer[1]))
        return Team(self._kv, call.echo, self._timeout)

    def _lead(self) -> Team:
        team = Team(self._kv, self._call.token, self._timeout)
        try:
            self._put("call-0", asdict(self._call))
            refusal = self._gather(team)
        except BaseException as error:
            with suppress(CheckpointError):
                self._answer(dict.fromkeys(self._present, failure_of(0, error)))
                self._wait_for_readers()
            raise
        if refusal:
            self._wait_for_readers()
            raise error_of(refusal)
        return team

    def _gather(self, team: Team) -> Failure | None:
        """Answer the others' calls, until there is an answer for this one."""
        present, everyone = self._present, range(self._kv.size)
        for _ in self._polls_for(self._timeout):
            team.require_no_failure()
            for rank in everyone:
                call = None if rank in present else self._call_of(rank)
                if call and call.echo == self._call.token and call.token not in self._answered:
                    present[rank] = call
            if len(present) == len(everyone):
                refused = refusals(present)
                self._answer(refused or dict.fromkeys(present))
                if 0 not in present:
                    return refused.get(0)
        absent = [str(rank) for rank in everyone if rank not in present]
        raise self._timeout_error(f"process {listing(absent)}")

    def _answer(self, answers: Mapping[int, Failure | None]) -> None:
        for rank, failure in answers.items():
            token = self._present.pop(rank).token
            if rank:
                self._answered[token] = rank
                self._put(f"answer-{rank}", [token, failure])

    def _wait_for_readers(self) -> None:
        """Let the others read their answers, since this process may host the key-value store."""
        waiting = self._answered
        for _ in self._polls_for(min(EXIT_WAIT, self._timeout)):
            waiting = {
                token: rank
                for token, rank in waiting.items()
                if (call := self._call_of(rank)) and call.token == token
            }
            if not waiting:
                return


@contextmanager
def together(kv: JobStore, call: SaveCall, timeout: float) -> Iterator[Team]:
    """Enter once all processes have made the same call. A failure in one is raised in all."""
    try:
        team = _Handshake(kv, call, timeout).run()
        with team.working():
            yield team
    except BaseException:
        _FAILED.append(call.label)
        raise
    _FAILED.clear()
