"""SIGKILL at any moment leaves the old state or the new one, and the next write clears up."""

import os
import signal
import time
from pathlib import Path

import pytest
from changes import (
    CHANGES,
    FORMATS,
    debris,
    model_in,
    model_state,
    store_in,
    store_state,
    version_of,
    weights,
)
from disk_calls import become, before_call
from forks import Child, Died, isolated
from kills import kill_at_each_call, kill_at_random

import pytree_nb as pt

pytestmark = pytest.mark.slow
SWAPS = ("overwrite", "overwrite step")
CASES = [
    *((name, format, "native") for name in CHANGES for format in FORMATS),
    *((name, "zarr", "no exchange") for name in SWAPS),
    ("save", "hdf5", "no exchange"),
    *((name, "zarr", "gcsfuse") for name in ("first step", "prune", "rewind")),
]


@pytest.mark.parametrize(("name", "format", "system"), CASES)
def test_a_kill_before_any_call_leaves_a_whole_state_and_no_lasting_debris(name, format, system):
    states, last, left = isolated(kill_at_each_call, name, format, system)
    allowed = CHANGES[name].states
    order = [allowed.index(state) for state in states]
    assert order == sorted(order)
    assert set(order) == set(range(len(allowed)))
    assert last == allowed[-1]
    assert left == []


@pytest.mark.parametrize("system", ["bare", "portable"])
def test_a_kill_during_an_overwrite_loses_nothing_without_locks_or_posix(system):
    states, last, _ = isolated(kill_at_each_call, "overwrite", "zarr", system)
    assert states == sorted(states)
    assert (set(states), last) == ({1, 2}, 2)


@pytest.mark.parametrize("in_store", [False, True], ids=["checkpoint", "store"])
@pytest.mark.parametrize("format", FORMATS)
def test_kills_at_random_times_lose_no_save_that_returned(format, in_store, tmp_path):
    lost, _ = isolated(kill_at_random, tmp_path, format, in_store, "native", 4, 600_000)
    assert lost == []


def _stopped_writer(folder, format, number, names):
    """A process that has stopped in the middle of an overwrite."""

    def write():
        before_call(number, names, lambda _: signal.raise_signal(signal.SIGSTOP))
        pt.save(weights(2), model_in(folder, format), overwrite=True)

    pt.save(weights(1), model_in(folder, format))
    child = Child(write)
    assert child.stops(), child.result()
    return child


def _write_beside_a_live_writer(folder, format, system, number, names):
    become(system)
    child = _stopped_writer(folder, format, number, names)
    before = debris(folder)
    pt.save(weights(5), model_in(folder, format).with_stem("other"))
    after, meanwhile = debris(folder), model_state(folder, format)
    os.kill(child.pid, signal.SIGCONT)
    child.result()
    return before, after, meanwhile, model_state(folder, format)


@pytest.mark.parametrize(
    "pause",
    [
        ("hdf5", "native", 0, {"fsync"}),
        ("zarr", "native", 0, {"fsync"}),
        ("zarr", "bare", 0, {"fsync"}),
        ("zarr", "portable", 0, {"fsync"}),
        ("zarr", "portable", 0, {"flock"}),  # its folder is made, but not locked yet
        ("zarr", "no exchange", 1, {"rename"}),  # between the two renames
    ],
    ids=str,
)
def test_clearing_debris_leaves_a_live_writer_alone(pause, tmp_path):
    before, after, meanwhile, end = isolated(_write_beside_a_live_writer, tmp_path, *pause)
    assert before and after == before
    assert (meanwhile, end) == (1, 2)


def _kill(child):
    child.kill()
    with pytest.raises(Died):
        child.result()


def _write_beside_a_broken_swap(folder):
    become("no exchange")
    _kill(_stopped_writer(folder, "zarr", 1, {"rename"}))
    assert not model_in(folder, "zarr").exists()
    pt.save(weights(5), model_in(folder, "hdf5"))


def test_any_write_in_the_folder_puts_back_what_a_killed_swap_moved_aside(tmp_path):
    isolated(_write_beside_a_broken_swap, tmp_path)
    assert sorted(os.listdir(tmp_path / "runs")) == ["model.h5", "model.zarr"]
    assert model_state(tmp_path, "zarr") == 1


def _debris_by_age(folder, system, call):
    become(system)
    _kill(_stopped_writer(folder, "hdf5", 0, {call}))
    counts, now = [], time.time()
    for days in (6, 8):
        time.time = lambda days=days: now + days * 86400
        pt.save(weights(3), model_in(folder, "hdf5"), overwrite=True)
        counts.append(len(debris(folder)))
    return counts


@pytest.mark.parametrize(
    ("system", "call", "counts"),
    [("bare", "fsync", [1, 0]), ("portable", "flock", [1, 0]), ("portable", "fsync", [0, 0])],
)
def test_debris_waits_a_week_only_where_no_lock_can_tell(system, call, counts, tmp_path):
    assert isolated(_debris_by_age, tmp_path, system, call) == counts


def _orphan_a_loader(folder):
    reading, writing = os.pipe()

    def fork_and_die(_):
        if os.fork() == 0:
            os.close(writing)
            for fd in range(3, 256):  # all but the locks, as multiprocessing would leave them
                if fd != reading and Path(f"/dev/fd/{fd}").is_fifo():
                    os.close(fd)
            os.read(reading, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    def train():
        before_call(0, {"fsync"}, fork_and_die)
        store_in(folder).save(weights(2), 2)

    store_in(folder).save(weights(1), 1)
    with pytest.raises(Died):
        Child(train).result()
    Child(lambda: store_in(folder).save(weights(3), 3), seconds=20).result()


def test_a_forked_loader_does_not_keep_the_lock_of_its_killed_parent(tmp_path):
    isolated(_orphan_a_loader, tmp_path)
    assert store_state(tmp_path, "zarr") == {1: 1, 3: 3}
    assert version_of(store_in(tmp_path).restore()) == 3
    assert debris(tmp_path) == []
