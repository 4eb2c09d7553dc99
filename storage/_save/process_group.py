"""The processes of `jax.distributed` or `torch.distributed`, talking through the engine's store.

Collectives are not used: they hang when a peer dies, and may not be called from another thread.
"""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from ...core._libraries.jax_private import coordination_client
from ...core._libraries.torch_private import default_store
from ...core._runtime.text import printable
from ...core._runtime.threads import repeating
from .._errors import CheckpointError, ExistsError

_PIECE = 1 << 20  # characters; PyTorch's TCP store limits the size of one value
_LONGEST_REASON = 10_000
PARTING = 5.0  # seconds for which the first process, which may host the store, waits for the rest


class Board(Protocol):
    """The store of keys and values that a distributed runtime shares among its processes.

    Attributes:
        job: An object that lives until the runtime is shut down.
    """

    rank: int
    size: int
    job: object

    def put(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> str | None: ...
    def delete(self, key: str) -> None: ...

    def put_first(self, key: str, value: str) -> str:
        """Set a key unless it is set, atomically. Gives its value."""


class _JaxBoard:
    def __init__(self) -> None:
        jax = sys.modules["jax"]
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._client = coordination_client()
        self.job: object = jax

    def put(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(key))
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)

    def put_first(self, key: str, value: str) -> str:
        try:
            self._client.key_value_set(key, value)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
        return str(self._client.key_value_try_get(key))


class _TorchBoard:
    def __init__(self) -> None:
        group = sys.modules["torch.distributed"]
        self.rank, self.size = group.get_rank(), group.get_world_size()
        self._store: Any = default_store()
        self.job: object = group.group.WORLD

    def put(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return str(self._store.get(key).decode()) if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def put_first(self, key: str, value: str) -> str:
        return str(self._store.compare_set(key, "", value).decode())


def board_of(library: str) -> Board:
    return _JaxBoard() if library == "jax" else _TorchBoard()


class Failure(NamedTuple):
    """An error on its way to other processes."""

    message: str
    exists: bool = False


class PeerError(CheckpointError):
    """A failure that another process has reported, and that need not be passed on again."""


class PeerExistsError(PeerError, ExistsError):
    """Another process found that saving would replace something."""


def failure_of(rank: int, error: BaseException) -> Failure:
    message = printable(str(error) or repr(error))[:_LONGEST_REASON]
    if not isinstance(error, PeerError):
        message = f"The save failed in process {rank}: {message}"
    return Failure(message, isinstance(error, FileExistsError))


def error_of(failure: Failure) -> PeerError:
    return (PeerExistsError if failure.exists else PeerError)(failure.message)


def polls() -> Iterator[None]:
    """An endless iterator that pauses longer and longer between its items."""
    pause = 0.002
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)


class Team:
    """One save by several processes. Only those that agreed to it know its `token`."""

    def __init__(self, board: Board, token: str, timeout: float) -> None:
        self._board, self.timeout = board, timeout
        self.rank, self.size = board.rank, board.size
        self._prefix = f"pytree-nb/{token}/"
        self._used: set[str] = set()
        self._beats = itertools.count()

    def announce(self, name: str, value: object) -> None:
        """A long value goes in pieces. The first goes last, and says how many follow."""
        text = json.dumps(value)
        first, *more = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        for number, piece in enumerate(more):
            self._put(f"{name}-piece-{number}", piece)
        self._put(name, f"{len(more)} {first}")

    def _put(self, name: str, text: str) -> None:
        self._used.add(name)
        with reaching():
            self._board.put(self._prefix + name, text)

    def _get(self, name: str) -> str | None:
        with reaching():
            text = self._board.get(self._prefix + name)
        if text is not None:
            self._used.add(name)
        return text

    def _peek(self, name: str) -> list[Any] | None:
        """What was announced, in a list of one; None if nothing was."""
        if (text := self._get(name)) is None:
            return None
        count, _, first = text.partition(" ")
        more = (self._get(f"{name}-piece-{number}") or "" for number in range(int(count)))
        return [json.loads(first + "".join(more))]

    def hear(self, name: str, speaker: int = 0) -> Any:
        """Wait for as long as the speaker shows signs of life."""
        beat, heard, pauses = None, time.monotonic(), polls()
        while (found := self._peek(name)) is None:
            self.require_no_failure()
            if (now := self._peek(f"alive-{speaker}")) != beat:
                beat, heard = now, time.monotonic()
            if time.monotonic() - heard > self.timeout:
                raise CheckpointError(
                    f"The save was given up: process {speaker} gave no sign of life for "
                    f"{self.timeout:g} s."
                )
            next(pauses)
        return found[0]

    def require_no_failure(self) -> None:
        if failure := self._peek("failed"):
            raise error_of(Failure(*failure[0]))

    def give_up(self, error: BaseException) -> None:
        with suppress(CheckpointError):
            if not isinstance(error, PeerError):
                self.announce("failed", failure_of(self.rank, error))

    def _beat(self) -> None:
        with suppress(CheckpointError):
            self.announce(f"alive-{self.rank}", next(self._beats))

    @contextmanager
    def working(self) -> Iterator[None]:
        """All return once the first process has committed, and one's failure is raised in all."""
        try:
            with repeating(self._beat, min(self.timeout / 4, 5)):
                self._beat()
                yield
                if self.rank:
                    self.hear("done")
                else:
                    self.announce("done", True)
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            with suppress(CheckpointError):
                self._part()

    def _part(self) -> None:
        if self.rank:
            return self.announce(f"left-{self.rank}", True)
        deadline = time.monotonic() + min(PARTING, self.timeout)
        for rank in range(1, self.size):
            while not self._peek(f"left-{rank}"):
                if time.monotonic() > deadline:
                    return  # it may yet come, and must then find how the save ended
                time.sleep(0.002)
            self._used.add(f"alive-{rank}")
        with reaching():
            for name in self._used:
                self._board.delete(self._prefix + name)


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CheckpointError(f"The other processes cannot be reached: {error}") from error
