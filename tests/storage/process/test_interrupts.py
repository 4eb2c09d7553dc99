"""Ctrl-C stops a call, loses nothing, and leaves no thread, open file or lock behind."""

import threading
import time

import pytest
from changes import FORMATS, debris, model_in, model_state, store_in, store_state, weights
from disk_calls import before_call, intercept
from faults import ctrl_c, fault_at_each_call, leaking_nothing
from forks import isolated
from real_kernel import open_kernel

import pytree_nb as pt
from pytree_nb.core._runtime.threads import run_all, uninterrupted

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "format", "system"),
    [
        ("overwrite", "hdf5", "native"),
        ("overwrite", "zarr", "no exchange"),
        ("prune", "zarr", "native"),
        ("rewind", "hdf5", "native"),
    ],
)
def test_ctrl_c_at_any_call_is_raised_and_leaves_a_whole_state(name, format, system):
    assert len(isolated(fault_at_each_call, name, format, system, "ctrl-c")) >= 8


def _work_that_is_interrupted(runner):
    ended = []

    def work():
        if threading.current_thread() is threading.main_thread():
            started.wait()
            return
        started.set()
        for _ in range(3):
            time.sleep(0.02)
            ctrl_c()
        time.sleep(0.02)
        ended.append(True)

    started = threading.Event()
    with leaking_nothing(), pytest.raises(KeyboardInterrupt):
        uninterrupted(work) if runner == "uninterrupted" else run_all([work, work], 2)
    return ended


@pytest.mark.parametrize("runner", ["uninterrupted", "run_all"])
def test_ctrl_c_again_and_again_is_raised_only_when_the_threads_have_ended(runner):
    assert isolated(_work_that_is_interrupted, runner) == [True]


def _interrupted_wait(folder):
    def pause(_):
        time.sleep(0.05)
        ctrl_c()
        time.sleep(0.1)

    store = store_in(folder, "zarr")
    before_call(0, {"fsync"}, pause)
    with leaking_nothing():
        with pytest.raises(KeyboardInterrupt):
            store.save(weights(1), 1, background=True)
            store.wait()
        return store.steps()


def test_ctrl_c_while_waiting_for_a_background_save_ends_only_the_waiting(tmp_path):
    assert isolated(_interrupted_wait, tmp_path) == [1]


def _interrupted_reads(folder, format):
    def hook(name, function, args, options):
        nonlocal countdown
        countdown -= name == "preadv"
        if name == "preadv" and countdown == -1:
            ctrl_c()
        return function(*args, **options)

    pt.save(weights(1, 1_200_000), model_in(folder, format))
    errors, countdown = [], 0
    intercept(hook, ["preadv"])
    while True:
        countdown = len(errors)
        with leaking_nothing():
            try:
                pt.restore(model_in(folder, format))
                return len(errors), countdown
            except KeyboardInterrupt as error:
                errors.append(error)


@pytest.mark.parametrize("format", FORMATS)
def test_ctrl_c_at_any_read_of_a_restore_leaks_nothing(format, tmp_path):
    interrupted, calls_to_spare = isolated(_interrupted_reads, tmp_path, format)
    assert interrupted >= 6 and calls_to_spare == 0


SET_UP = """
import os, threading, time, numpy as np, pytree_nb as pt
%load_ext pytree_nb
state = {"w": np.arange(2e6)}
def slow_write(*args, real=os.pwrite):
    open("writing", "w").close()
    time.sleep(0.2)
    return real(*args)
def leftovers():
    links = [os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")]
    files = [path for path in links if path.startswith(os.getcwd())]
    return files + [x for x in threading.enumerate() if x.name.startswith("pytree-nb")]
fast_write = os.pwrite
"""


def test_the_stop_button_of_a_real_kernel_keeps_the_old_checkpoint_and_says_so(tmp_path):
    folder = tmp_path / "notebook"
    pt.save(weights(1), model_in(folder, "hdf5"))
    store_in(folder).save(weights(1), 1)
    with open_kernel(folder) as kernel:
        kernel.run(SET_UP)
        for path, option in (("runs/model.h5", "--overwrite"), ("runs/store", "--step 2")):
            kernel.run("os.pwrite = slow_write")
            kernel.client.execute(f"%pytree save state {path} {option}", stop_on_error=False)
            deadline = time.monotonic() + 60
            while not (folder / "writing").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            kernel.manager.interrupt_kernel()
            reply = kernel.client.get_shell_msg(timeout=60)["content"]
            assert reply["ename"] == "KeyboardInterrupt"
            assert reply["traceback"] == [
                f"Interrupted. Nothing was saved, and nothing in {path} was replaced or deleted."
            ]
            kernel.run("os.pwrite = fast_write; os.remove('writing'); assert leftovers() == []")
        assert (model_state(folder, "hdf5"), store_state(folder, "zarr")) == (1, {1: 1})
        assert debris(folder) == []
        kernel.run("%pytree save state runs/store --step 2")
        assert store_in(folder).steps() == [1, 2]
