"""Making each call of a change fail, or be interrupted, in turn."""

import errno
import os
import signal
import threading
import time
import warnings
from contextlib import contextmanager

from changes import CHANGES, debris, fresh_copies, write_again
from disk_calls import CHANGING, SYNCING, become, fail, intercept, open_files, single_threaded
from forks import memory_folder

import pytree_nb as pt


@contextmanager
def leaking_nothing():
    before = open_files(), threading.enumerate()
    yield
    after = open_files(), threading.enumerate()
    assert after == before, f"{before} became {after}"


def ctrl_c():
    """Interrupt the main thread. From another, give it time to notice while this one is busy."""
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.002)


_CALLS = {
    "full": {"create", "mkdir", "link", "pwrite", "ftruncate", "rename", "replace", "renameat2"},
    "sync": SYNCING,
    "ctrl-c": (CHANGING - {"unlink", "rmdir"}) | SYNCING | {"flock"},
}


class _Fault:
    """Strikes at call `number`. A full disk stays full; the others strike once."""

    def __init__(self, kind):
        self.kind, self.number, self.count, self.failed_file = kind, None, 0, None

    def __call__(self, name, function, args, options):
        if self.number is not None and name in _CALLS[self.kind]:
            self.count += 1
            if self.kind == "full" and self.count > self.number:
                fail(errno.ENOSPC)
            elif self.kind == "ctrl-c" and self.count == self.number + 1:
                ctrl_c()
            elif self.kind == "sync":
                assert os.fstat(args[0]).st_ino != self.failed_file, "a failed sync was repeated"
                if self.count == self.number + 1:
                    self.failed_file = os.fstat(args[0]).st_ino
                    fail(errno.EIO)
        return function(*args, **options)


def fault_at_each_call(name, format, system, kind):
    """Checks what each fault leaves. Gives the messages of the errors and the warnings."""
    change, fault, messages = CHANGES[name], _Fault(kind), []
    expected = KeyboardInterrupt if kind == "ctrl-c" else pt.CheckpointError
    become(system)
    single_threaded()
    intercept(fault)
    with memory_folder() as parent:
        for number, folder in enumerate(fresh_copies(change, format, parent)):
            fault.number, fault.count, fault.failed_file, error = number, 0, None, None
            with leaking_nothing(), warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    change.act(folder, format)
                except expected as caught:
                    error = caught  # its traceback stays alive, as a notebook's last one does
            fault.number = None
            state = change.look(folder, format)
            told = [str(x.message) for x in warned] + [str(error)] * (error is not None)
            if fault.count <= number:
                assert (state, told) == (change.states[-1], [])
                return messages
            assert state in (change.states if told else change.states[-1:]), (number, state)
            assert told or kind == "full", f"the fault at call {number} went unreported"
            write_again(change, folder, format, state)
            assert debris(folder) == [], number
            messages += told
