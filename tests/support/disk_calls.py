"""Seeing, and tampering with, each call that this process makes to the file system.

Nothing here is undone, so use it only in a process from `forks`.
"""

import ctypes
import errno
import fcntl
import os
import threading

from patches import patch

from pytree_nb.core._runtime import threads
from pytree_nb.storage._places import local_files, local_lock, posix_calls

CHANGING = {"create", "mkdir", "rename", "replace", "link", "unlink", "rmdir", "chmod"} | {
    *("pwrite", "write", "ftruncate", "renameat2")
}
SYNCING = {"fsync", "syncfs"}
_OS_CALLS = (CHANGING | {"fsync", "open", "close", "preadv", "read"}) - {"create", "renameat2"}

SYSTEMS = ("native", "no exchange", "bare", "portable")
"""As it is; as NFS; as a mounted drive with no exchange, links or locks; with no POSIX calls."""


def fail(code):
    raise OSError(code, os.strerror(code))


class _Libc:
    """The C library, with its errors as exceptions on the way through the hook."""

    def __init__(self, real, hook):
        self._real, self._hook = real, hook

    def __getattr__(self, name):
        function = getattr(self._real, name)
        if name not in ("renameat2", "syncfs"):
            return function

        def raising(*args):
            return fail(ctypes.get_errno()) if function(*args) else 0

        def call(*args):
            try:
                return self._hook(name, raising, args, {})
            except OSError as error:
                ctypes.set_errno(error.errno)
                return -1

        return call


def single_threaded():
    """So that a change makes its calls in the same order each time."""
    patch(threads, "_MOST_THREADS", 1)


def intercept(hook, names=_OS_CALLS):
    """From now on each call is `hook(name, function, args, options)`, one at a time."""
    turn = [threading.RLock()]
    os.register_at_fork(after_in_child=lambda: turn.append(threading.RLock()))

    def in_turn(name, function, args, options):
        if name == "open" and args[1] & os.O_CREAT:
            name = "create"
        with turn[-1]:
            return hook(name, function, args, options)

    def wrap(name, function):
        return lambda *args, **options: in_turn(name, function, args, options)

    for name in names:
        setattr(os, name, wrap(name, getattr(os, name)))
    fcntl.flock = wrap("flock", fcntl.flock)
    patch(posix_calls, "_libc", _Libc(posix_calls._libc, in_turn))


def before_call(number, names, action):
    """Run `action(name)` before the call of that number among those named. Gives their log."""
    log = []

    def hook(name, function, args, options):
        if name in names:
            log.append(name)
            if len(log) == number + 1:
                action(name)
        return function(*args, **options)

    intercept(hook)
    return log


def refuse(**codes):
    """Make every call of each name fail with its code."""
    intercept(lambda name, call, a, k: fail(codes[name]) if name in codes else call(*a, **k))


def _renaming_only_files(name, function, args, options):
    refused = name == "rename" and os.path.isdir(args[0])
    return fail(errno.EMFILE) if refused else function(*args, **options)


def become(system):
    if system == "no exchange":
        refuse(renameat2=errno.EINVAL)
    elif system == "bare":
        refuse(renameat2=errno.EINVAL, link=errno.EPERM, flock=errno.ENOLCK)
    elif system == "gcsfuse":
        refuse(renameat2=errno.EINVAL, link=errno.ENOSYS)
        patch(local_lock, "_mount_of", lambda folder: ("fuse.gcsfuse", set()))
        intercept(_renaming_only_files)
    elif system == "portable":
        for owner, name in [
            (local_files, "posix"),
            (posix_calls, "_libc"),
            (os, "pwrite"),
            (os, "preadv"),
        ]:
            patch(owner, name, None)
    else:
        assert system == "native"


def open_files():
    return sorted(os.listdir("/dev/fd"))
