"""A disk that fails gives a clear error or a right result. Nothing is lost, and nothing leaks."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from changes import (
    CHANGES,
    FORMATS,
    debris,
    fresh_copies,
    model_in,
    model_state,
    store_in,
    store_state,
    version_of,
    weights,
    write_again,
)
from disk_calls import SYNCING, become, before_call, fail, intercept, refuse
from faults import fault_at_each_call, leaking_nothing
from forks import isolated, memory_folder
from patches import patch

import pytree_nb as pt
from pytree_nb.storage._places import local

pytestmark = pytest.mark.slow
FAULTY = [(name, format, "native") for name in ("overwrite", "prune") for format in FORMATS] + [
    ("overwrite", "zarr", "no exchange"),
    ("rewind", "hdf5", "native"),
    ("background step", "hdf5", "native"),
]


@pytest.mark.parametrize(("name", "format", "system"), FAULTY)
def test_a_disk_that_fills_up_at_any_call_gives_a_clear_error_and_loses_nothing(
    name, format, system
):
    errors = isolated(fault_at_each_call, name, format, system, "full")
    assert len(errors) >= 5
    assert all("No space left on device" in error for error in errors)


@pytest.mark.parametrize(("name", "format", "system"), FAULTY)
def test_every_failed_sync_is_reported_and_none_is_tried_again(name, format, system):
    errors = isolated(fault_at_each_call, name, format, system, "sync")
    assert len(errors) >= 2
    assert all("Input/output error" in error for error in errors)


def _refused(format, folder, tamper, size=6):
    """The message of an overwrite that fails after `tamper()`, and leaves all as it was."""
    pt.save(weights(1), model_in(folder, format))
    tamper()
    with leaking_nothing(), pytest.raises(pt.CheckpointError) as caught:
        pt.save(weights(2, size), model_in(folder, format), overwrite=True)
    assert isinstance(caught.value, OSError)
    assert (model_state(folder, format), debris(folder)) == (1, [])
    assert str(model_in(folder, format)) in str(caught.value)
    return str(caught.value)


def _past_the_size_limit(format, folder):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    return _refused(format, folder, limit, size=2_000_000)


@pytest.mark.parametrize("format", FORMATS)
def test_a_write_that_the_kernel_refuses_keeps_the_old_checkpoint(format, tmp_path):
    assert "File too large" in isolated(_past_the_size_limit, format, tmp_path)


def _full_at_close(format, folder):
    def hook(name, function, args, options):
        written = name == "close" and args[0] in dirty
        if name == "pwrite":
            dirty.add(args[0])
        result = function(*args, **options)
        if written:
            dirty.remove(args[0])
            fail(errno.EDQUOT)
        return result

    dirty = set()
    return _refused(format, folder, lambda: intercept(hook))


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_quota_that_shows_only_at_close_fails_the_save(format, tmp_path):
    assert "Free some of your quota" in isolated(_full_at_close, format, tmp_path)


def _failing_syncfs(folder):
    patch(local, "_MANY_FILES", 0)
    return _refused("zarr", folder, lambda: before_call(0, SYNCING, lambda _: fail(errno.EIO)))


def test_a_failed_sync_of_the_whole_file_system_fails_the_save(tmp_path):
    assert "Input/output error" in isolated(_failing_syncfs, tmp_path)


def _in_a_read_only_folder(format, how):
    def attempt(action):
        with leaking_nothing(), pytest.raises(pt.CheckpointError) as caught:
            action()
        return str(caught.value)

    if os.getuid() == 0:  # root may write anywhere
        os.seteuid(65534)
    with memory_folder() as folder:
        CHANGES["overwrite"].prepare(folder, format)
        CHANGES["prune"].prepare(folder, format)
        for path in Path(folder).rglob("*"):
            path.chmod(0o555 if path.is_dir() else 0o444)
        if how == "mount":
            refuse(create=errno.EROFS, mkdir=errno.EROFS)
        names = ("overwrite", "prune", "tag", "delete", "rewind")
        errors = [attempt(lambda x=x: CHANGES[x].act(folder, format)) for x in names]
        assert model_state(folder, format) == 1
        assert store_state(folder, format) == CHANGES["prune"].states[0]
        assert store_in(folder, best=("loss", "min")).steps() == [1, 2, 3]
        return errors


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("how", "reason"), [("bits", "Permission denied"), ("mount", "Read-only file system")]
)
def test_a_read_only_folder_refuses_each_change_and_can_still_be_read(format, how, reason):
    assert all(reason in error for error in isolated(_in_a_read_only_folder, format, how))


def _after_a_write_protected_step():
    if os.getuid() == 0:
        os.seteuid(65534)
    with memory_folder() as folder:
        store_in(folder).save(weights(1), 1)
        for path in Path(folder).rglob("c.0"):
            path.chmod(0o444)
        store_in(folder).save(weights(2), 2)
        return store_state(folder, "zarr")


def test_a_step_can_share_chunks_with_a_write_protected_one():
    assert isolated(_after_a_write_protected_step) == {1: 1, 2: 2}


def _with_short_transfers(format, system, folder):
    def hook(name, function, args, options):
        if name in ("pwrite", "write"):
            args = (args[0], args[1][:333], *args[2:])
        elif name == "preadv":
            args = (args[0], [args[1][0][:333]], args[2])
        elif name == "read":
            args = (args[0], min(args[1], 333))
        return function(*args, **options)

    intercept(hook)
    become(system)
    for step, compress in enumerate((False, False, True)):
        store_in(folder, format).save(weights(step, 2000), compress=compress)
    return store_state(folder, format)


@pytest.mark.parametrize("system", ["native", "portable"])
@pytest.mark.parametrize("format", FORMATS)
def test_short_reads_and_writes_are_continued(format, system, tmp_path):
    assert isolated(_with_short_transfers, format, system, tmp_path) == {0: 0, 1: 1, 2: 2}


def _with_failing_reads(format, folder):
    def hook(name, function, args, options):
        nonlocal countdown
        countdown -= name == "preadv"
        return fail(errno.EIO) if name == "preadv" and countdown < 0 else function(*args, **options)

    pt.save(weights(1), model_in(folder, format))
    errors, countdown = [], 0
    intercept(hook)
    while True:
        countdown = len(errors)
        with leaking_nothing():
            try:
                return errors, version_of(pt.restore(model_in(folder, format)))
            except pt.CheckpointError as error:
                errors.append(str(error))


@pytest.mark.parametrize("format", FORMATS)
def test_a_disk_that_fails_at_any_read_gives_a_clear_error(format, tmp_path):
    errors, version = isolated(_with_failing_reads, format, tmp_path)
    assert len(errors) >= 3 and version == 1
    assert all("Input/output error" in error for error in errors)


def _each_change(format, system):
    become(system)
    found = {}
    for name, change in CHANGES.items():
        with memory_folder() as parent, leaking_nothing():
            folder = next(fresh_copies(change, format, parent))
            change.act(folder, format)
            found[name] = change.look(folder, format)
            write_again(change, folder, format, found[name])
            assert [
                path for path in debris(folder) if system != "portable" or "lck" not in path
            ] == []
    return found


@pytest.mark.parametrize("system", ["bare", "portable"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_change_works_without_exchange_links_and_locks_or_without_posix(format, system):
    expected = {name: change.states[-1] for name, change in CHANGES.items()}
    assert isolated(_each_change, format, system) == expected


def _with_no_threads_left(format, folder):
    def start(_):
        raise RuntimeError("can't start new thread")

    threading.Thread.start = start
    store_in(folder, format).save(weights(1, 1_200_000), 1, background=True)
    return store_state(folder, format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_save_goes_on_alone_when_no_thread_can_be_started(format, tmp_path):
    assert isolated(_with_no_threads_left, format, tmp_path) == {1: 1}


def _file_dropped_in_meanwhile(folder):
    target = model_in(folder, "zarr")
    pt.save(weights(1), target)
    os.utime(target, (0, 0))
    before_call(0, {"fsync"}, lambda _: (target / "notes.txt").write_text("mine"))
    with pytest.raises(pt.CheckpointError, match=r"notes\.txt"):
        pt.save(weights(2), target, overwrite=True)


def test_a_file_put_into_a_checkpoint_while_it_is_being_overwritten_is_kept(tmp_path):
    isolated(_file_dropped_in_meanwhile, tmp_path)
    assert (model_in(tmp_path, "zarr") / "notes.txt").read_text() == "mine"
    assert model_state(tmp_path, "zarr") == 1


def test_overwriting_keeps_the_permissions_unless_a_folder_takes_a_file_s_place(tmp_path):
    path = tmp_path / "model.h5"
    pt.save(np.ones(2), path)
    path.chmod(0o600)
    pt.save(np.ones(2), path, overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o600
    path = path.rename(tmp_path / "model.zarr")
    pt.save(np.ones(2), path, overwrite=True)
    assert path.stat().st_mode & 0o700 == 0o700


def test_at_exit_a_background_save_is_finished_and_a_failed_one_is_reported(tmp_path):
    script = """if True:
        import errno, os, sys, time, numpy as np, pytree_nb as pt
        good, bad = (pt.Store(f"{sys.argv[1]}/{name}", format="zarr") for name in ("good", "bad"))
        def mkdir(path, real=os.mkdir):
            time.sleep(0.05)
            if "/bad/" in path:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(path)
        os.mkdir = mkdir
        for store in (good, bad):
            store.save({"w": np.ones(3)}, 5, background=True)
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "bad@5 failed" in done.stderr and "No space left on device" in done.stderr
    assert pt.restore(tmp_path / "good")["w"].tolist() == [1, 1, 1]
