"""Background saves, at most one for each store, and their failures."""

from __future__ import annotations

import atexit
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from ...core._remedies import Message, message_of
from ...core._runtime.threads import Worker, uninterrupted
from .._errors import CheckpointError
from .._process import exit_status
from .._process.signals import signals_deferred
from .._save.receipt import Receipt


@dataclass(eq=False)
class _BackgroundSave:
    worker: Worker
    what: str
    ended: bool = False
    failure: CheckpointError | None = None
    reported: bool = False


_SAVES: dict[str, _BackgroundSave] = {}
_LOCKS: dict[str, threading.RLock] = {}


def lock(directory: str) -> threading.RLock:
    """A store's lock, held from the wait for one save until the next has started."""
    return _LOCKS.setdefault(directory, threading.RLock())


def start(directory: str, what: str, work: Callable[[], object], receipt: Receipt) -> None:
    """Run `work` on a thread. `what` names the step in messages."""
    waiting = [work]

    def run() -> None:
        try:
            waiting.pop()()  # so that a failure's traceback does not keep it
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            cls = type(error) if isinstance(error, CheckpointError) else CheckpointError
            cause = message_of(error) or repr(error)
            failure = cls(Message(f"The background save of {what} failed. ", cause))
            failure.__cause__ = error
            if isinstance(error, OSError) and isinstance(failure, OSError):
                failure.errno = error.errno
            save.failure = failure
            exit_status.at_worker_exit(_report_at_exit, lambda: _SAVES.get(directory) is save)
        save.ended = True

    def launch() -> None:
        _SAVES[directory], receipt.in_background = save, True
        save.worker.start()

    save = _BackgroundSave(Worker(run, "pytree-nb save"), what)
    uninterrupted(launch)
    if not exit_status.waits_for_threads():
        wait(directory)


def join(directory: str) -> _BackgroundSave | None:
    """Wait for the store's save. Its failure is left for `wait`."""
    save = _SAVES.get(directory)
    if save is None or save.worker.is_current:
        return None
    with signals_deferred():
        save.worker.wait()
    return save


def wait(directory: str) -> None:
    """Wait for the store's save, and raise its failure, once."""
    if (save := join(directory)) is None:
        return
    with lock(directory):
        if _SAVES.get(directory) is not save:
            return
        del _SAVES[directory]
    if save.failure is not None:
        if exit_status.is_ending():  # at exit, an exception would leave the status at 0
            exit_status.fail([str(save.failure)])
        raise save.failure


def under_way() -> list[str]:
    """The steps that are being written now, such as `runs/exp@5`."""
    return [save.what for save in list(_SAVES.values()) if not save.ended]


def take_failures() -> list[BaseException]:
    """The failures that nobody has been shown. The store's next call still raises each."""
    found: list[BaseException] = []
    for save in list(_SAVES.values()):
        if save.failure is not None and not save.reported:
            save.reported = True
            found.append(save.failure)
    return found


@atexit.register
@signals_deferred()
def _report_at_exit() -> None:
    saves = [save for save in map(join, list(_SAVES)) if save]
    if messages := [str(save.failure) for save in saves if save.failure is not None]:
        exit_status.fail(messages)


def _forget() -> None:
    _SAVES.clear()
    _LOCKS.clear()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget)
