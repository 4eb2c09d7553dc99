"""Writers and readers at once: no lost step, no torn read, no deadlock."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from changes import (
    FORMATS,
    debris,
    model_in,
    model_state,
    store_in,
    store_state,
    version_of,
    weights,
)
from disk_calls import become, before_call, intercept, single_threaded
from forks import Child, forked, isolated, memory_folder

import pytree_nb as pt

pytestmark = pytest.mark.slow
SAVES = 6


def _crowd(folder, write, read):
    """Four processes call `write` some times each, while four call `read` over and over."""
    stop = Path(folder, "stop")

    def writer(number):
        return [write(100 * number + i) for i in range(SAVES)]

    def reader():
        seen = [read()]
        while not stop.exists():
            seen.append(read())
        return seen

    readers = [Child(reader, seconds=120) for _ in range(4)]
    try:
        writers = [Child(writer, number, seconds=120) for number in range(1, 5)]
        written = [result for child in writers for result in child.result()]
    finally:
        stop.touch()
    return written, [child.result() for child in readers]


def _crowded_store(format, system, keep_last):
    def write(version):
        with store_in(folder, format, keep_last=keep_last) as store:
            return store.save(weights(version), background=version % 2 == 1), version

    def read():
        store = store_in(folder)
        assert [row["error"] for row in store.log() if row["error"]] == []
        return store.latest_step(), version_of(store.restore())

    become(system)
    with memory_folder() as folder:
        store_in(folder, format).save(weights(0))
        written, seen = _crowd(folder, write, read)
        return written, seen, store_state(folder, format), debris(folder)


@pytest.mark.parametrize(
    ("format", "system", "keep_last"),
    [
        ("zarr", "native", None),
        ("zarr", "native", 1),
        ("hdf5", "native", 2),
        ("hdf5", "portable", None),
    ],
)
def test_four_writers_and_four_readers_share_a_store(format, system, keep_last):
    written, seen, state, left = isolated(_crowded_store, format, system, keep_last)
    every = sorted([(0, 0), *written])
    assert [step for step, _ in every] == list(range(4 * SAVES + 1))
    assert state == dict(every[-(keep_last or len(every)) :])
    assert left == []
    step_of = {version: step for step, version in every}
    for looks in seen:
        steps = [step for latest, version in looks for step in (latest, step_of[version])]
        assert steps == sorted(steps), "a reader went back in time"


def _crowded_path(format, system):
    def write(version):
        pt.save(weights(version), model_in(folder, format), overwrite=True)
        return version

    become(system)
    with memory_folder() as folder:
        write(0)
        written, seen = _crowd(folder, write, lambda: model_state(folder, format))
        return written, seen, model_state(folder, format), debris(folder)


@pytest.mark.parametrize(
    ("format", "system"), [("hdf5", "native"), ("zarr", "native"), ("zarr", "no exchange")]
)
def test_four_writers_overwrite_one_path_while_four_read_it(format, system):
    written, seen, last, left = isolated(_crowded_path, format, system)
    assert {version for looks in seen for version in looks} <= {0, *written}
    assert last % 100 == SAVES - 1  # the last save of one of them
    assert left == []


def _race_for_a_new_path(format, system):
    def save(version):
        before_call(0, {"fsync"}, lambda _: signal.raise_signal(signal.SIGSTOP))
        try:
            pt.save(weights(version), model_in(folder, format))
        except FileExistsError:
            return None
        return version

    become(system)
    with memory_folder() as folder:
        model_in(folder, format).parent.mkdir()
        children = [Child(save, version) for version in range(4)]
        stopped = [child for child in children if child.stops()]
        for child in stopped:
            os.kill(child.pid, signal.SIGCONT)
        results = [child.result() for child in children]
        assert stopped == children
        return results, model_state(folder, format)


@pytest.mark.parametrize("system", ["native", "no exchange", "portable"])
@pytest.mark.parametrize("format", FORMATS)
def test_of_four_writers_that_found_a_path_free_exactly_one_gets_it(format, system):
    results, version = isolated(_race_for_a_new_path, format, system)
    assert [result for result in results if result is not None] == [version]


@pytest.mark.parametrize("format", FORMATS)
def test_threads_that_share_one_store_object_lose_no_step(format, tmp_path):
    store, together = store_in(tmp_path, format), threading.Barrier(4)

    def write(number):
        together.wait()
        versions = range(10 * number, 10 * number + 2)
        return {store.save(weights(x), background=number % 2 == 0): x for x in versions}

    with ThreadPoolExecutor(4) as pool:
        written = {step: x for part in pool.map(write, range(4)) for step, x in part.items()}
    assert sorted(written) == list(range(8))
    assert store_state(tmp_path, format) == written


def _change_at_each_read(format, system, how):
    """Another process changes the checkpoint just before each call of a read in turn."""

    def change():
        if how == "overwrite":
            pt.save(weights(version + 1), model_in(folder, format), overwrite=True)
        else:
            store_in(folder, format, keep_last=1).save(weights(version + 1))

    def hook(name, function, args, options):
        nonlocal countdown
        countdown -= 1
        if countdown == -1:
            forked(change)
        return function(*args, **options)

    become(system)
    single_threaded()
    found, countdown, version = [], -1, 0
    intercept(hook, ["open", "preadv", "stat", "lstat", "listdir"])
    with memory_folder() as folder:
        source = model_in(folder, format) if how == "overwrite" else store_in(folder).directory
        change()
        while True:
            version, countdown = version + 1, len(found)
            tree = pt.restore(source)
            if countdown >= 0:
                countdown = -1
                return found
            found.append(version_of(tree) - version)


@pytest.mark.parametrize("how", ["overwrite", "prune"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_change_at_any_point_of_a_restore_gives_the_old_tree_or_the_new(format, how):
    found = isolated(_change_at_each_read, format, "native", how)
    assert len(found) >= 10 and set(found) <= {0, 1}


@pytest.mark.parametrize("how", ["overwrite", "prune"])
@pytest.mark.parametrize("format", FORMATS)
def test_an_open_checkpoint_that_was_replaced_or_pruned_says_so(format, how, tmp_path):
    store = store_in(tmp_path, format, keep_last=1)
    store.save(weights(1), 1)
    opened = store.open()
    assert opened["w"][:2].tolist() == [1, 4]
    store.save(weights(2), 1 if how == "overwrite" else 2, overwrite=True)
    for read in (lambda: opened["w"][:2], lambda: pt.restore(opened), lambda: pt.verify(opened)):
        with pytest.raises(pt.CheckpointError, match="replaced or deleted after it was opened"):
            read()


def test_a_replacement_with_the_same_inode_size_and_time_is_not_called_damage(tmp_path):
    path, other = tmp_path / "a.h5", tmp_path / "b.h5"
    pt.save(weights(1), path)
    pt.save(weights(2), other)
    opened, info = pt.open(path), path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
    assert path.stat().st_size == info.st_size
    with pytest.raises(pt.CheckpointError, match="replaced or deleted"):
        np.asarray(opened["w"])
