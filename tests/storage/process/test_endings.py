"""A program that ends finishes its background save, or says why not and exits with a failure."""

import gc
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from exact import assert_same
from forks import forked, isolated

import pytree_nb as pt

pytestmark = pytest.mark.slow
PROGRAM = """
import atexit, json, multiprocessing, resource, sys, threading
import numpy as np, pytree_nb as pt

def store():
    return pt.Store(sys.argv[1], storage_options=json.loads(sys.argv[3]))

def save():
    if sys.argv[2] == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    store().save(np.arange(500_000), background=True)

def save_and_catch():
    try:
        save()
        store().wait()
    except pt.CheckpointError:
        pass

def in_worker(method, target):
    worker = multiprocessing.get_context(method).Process(target=target)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)

def in_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(save)

def after_main():
    threading.main_thread().join()
    save()

if __name__ == "__main__":
"""
ENDINGS = {
    "last line": "save()",
    "sys.exit": "save(); sys.exit(0)",
    "atexit before the first store": "atexit.register(save); store()",
    "atexit after the first store": "store(); atexit.register(save)",
    "wait in atexit": "save(); atexit.register(store().wait)",
    "thread that outlives main": "store(); threading.Thread(target=after_main).start()",
    "forked worker": "in_worker('fork', save)",
    "spawned worker": "in_worker('spawn', save)",
    "pool": "in_pool()",
}


def end(folder, line, disk, store="run", options=None):
    (folder / "program.py").write_text(f"{PROGRAM}    {line}\n")
    command = [sys.executable, "program.py", store, disk, json.dumps(options)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_background_save_is_finished(ending, tmp_path):
    done = end(tmp_path, ENDINGS[ending], "roomy")
    assert (done.returncode, done.stderr) == (0, "")
    assert_same(pt.restore(tmp_path / "run"), np.arange(500_000))


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_failure_of_the_last_background_save_is_printed_and_fails_the_program(ending, tmp_path):
    done = end(tmp_path, ENDINGS[ending], "full")
    assert "run@0 failed" in done.stderr
    assert "File too large" in done.stderr
    assert done.returncode == (1 if "worker" in ending or ending == "pool" else 120)


@pytest.mark.parametrize("line", ["save_and_catch()", "in_worker('fork', save_and_catch)"])
def test_a_failure_that_the_program_handled_does_not_fail_it(line, tmp_path):
    done = end(tmp_path, line, "full")
    assert (done.returncode, done.stderr, pt.Store(tmp_path / "run").steps()) == (0, "", [])


def test_a_program_that_fails_so_still_runs_its_handlers_and_flushes_its_files(tmp_path):
    line = "log = open('log', 'w'); atexit.register(log.write, 'last words'); save()"
    assert end(tmp_path, line, "full").returncode == 120
    assert (tmp_path / "log").read_text() == "last words"


def test_a_save_from_atexit_reaches_a_bucket(s3, tmp_path):
    options = {k: v for k, v in s3.options().items() if k != "retry_config"}
    done = end(tmp_path, "store(); atexit.register(save)", "roomy", s3.url, options)
    assert (done.returncode, done.stderr) == (0, "")
    assert_same(pt.restore(s3.url, **s3.direct), np.arange(500_000))


class Probe:
    """A leaf that calls a function when a save encodes it, which is with the collector paused."""

    def __init__(self, action):
        self.action = action


def _save_probing(folder, action, *, on_thread=False):
    def encode(probe):
        seen.append(probe.action())
        return 0

    seen = []
    pt.register_leaf(Probe, "probe", encode, lambda _: None)
    arguments = {"probe": Probe(action)}, os.path.join(folder, "probe.h5")
    if on_thread:
        thread = threading.Thread(target=pt.save, args=arguments)
        thread.start()
        thread.join()
    else:
        pt.save(*arguments)
    return set(seen), gc.isenabled()


def _fork_during_a_save(folder, enabled):
    gc.enable() if enabled else gc.disable()
    return _save_probing(folder, lambda: (gc.isenabled(), forked(gc.isenabled)))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_child_forked_during_a_save_has_the_collector_as_the_program_set_it(enabled, tmp_path):
    assert isolated(_fork_during_a_save, tmp_path, enabled) == ({(False, enabled)}, enabled)


def _disable_during_a_save(folder):
    return _save_probing(folder, lambda: (gc.isenabled(), gc.disable())[0], on_thread=True)


def test_a_save_on_another_thread_leaves_the_collector_to_the_program(tmp_path):
    seen, afterwards = isolated(_disable_during_a_save, tmp_path)
    assert True in seen
    assert not afterwards
