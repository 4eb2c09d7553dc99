"""A kill at any system call or request of `prune`, `slim` or `copy` loses nothing."""

import itertools
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from changes import FORMATS, debris
from disk_calls import CHANGING, become, before_call, single_threaded
from forks import Died, forked, isolated, memory_folder

import pytree_nb as pt
from pytree_nb.storage._native import cache_file

pytestmark = pytest.mark.slow
LOSSES = {1: 1, 2: 3, 3: 4, 4: 2}
CHORES = {
    "prune": lambda run, _: run.prune(keep_last=1),
    "slim": lambda run, _: run.slim([2, 3], "w"),
    "copy": lambda run, copy: pt.copy(run, copy, steps=[1, 4]),
}
DONE = {
    "prune": {1: 2, 4: 2},
    "slim": {1: 2, 2: 1, 3: 1, 4: 2},
    "copy": {1: 2, 4: 2},
}


def _prepare(path, format, options):
    store = pt.Store(path, format=format, best=("loss", "min"), **options)
    for step, loss in LOSSES.items():
        tree = {"w": np.full(2, step), "moment": np.ones(2)}
        store.save(tree, step, metrics={"loss": loss}, tags=["last"] * (step == 4))
    store.record({"g": np.ones(2)}, 4)


def _leaf_counts(store):
    """By step. It fails unless each step is whole, and right."""
    for step in store.steps():
        pt.verify(store.open(step))
        assert (store.open(step)["w"][0], store.open(step).metrics) == (
            step,
            {"loss": LOSSES[step]},
        )
    return {step: len(store.open(step)) for step in store.steps()}


def _require_whole(store):
    assert {x["step"]: x["loss"] for x in store.log()} == LOSSES
    assert (store.resolve("best"), store.tags(), len(store.history("g"))) == (1, {"last": 4}, 1)


def _after_a_kill(name, run, copy):
    """Check what is left, and that doing the chore again finishes it. Gives what was left."""
    _require_whole(run)
    changed = copy if name == "copy" else run
    left = _leaf_counts(changed)
    assert all(count in (2, DONE[name].get(step)) for step, count in left.items())
    assert name == "copy" or DONE[name].keys() <= left.keys()
    CHORES[name](run, copy)
    assert _leaf_counts(changed) == DONE[name]
    _require_whole(changed)
    return tuple(left.items())


def _killed_at(number, name, run, copy):
    before_call(number, CHANGING, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    CHORES[name](pt.Store(run), pt.Store(copy))


def _kill_at_each_call(name, format, system):
    become(system)
    single_threaded()
    cache_file.FEW, states = 1, set()
    with memory_folder() as parent:
        _prepare(Path(parent, "before"), format, {})
        run, copy = Path(parent, "work/run"), Path(parent, "work/copy")
        for number in itertools.count():
            shutil.rmtree(run.parent, ignore_errors=True)
            shutil.copytree(Path(parent, "before"), run)
            try:
                forked(_killed_at, number, name, run, copy)
                return number, len(states)
            except Died as death:
                assert death.signal == signal.SIGKILL
            states.add(_after_a_kill(name, pt.Store(run), pt.Store(copy)))
            (changed := pt.Store(copy if name == "copy" else run)).save({"w": np.ones(2)}, 9)
            assert [x for x in debris(changed.directory) if not x.endswith(".json")] == []


@pytest.mark.parametrize(
    ("name", "format", "system"),
    [*itertools.product(CHORES, FORMATS, ["native"]), ("slim", "zarr", "no exchange")],
)
def test_a_kill_before_any_system_call_loses_nothing(name, format, system):
    kills, states = isolated(_kill_at_each_call, name, format, system)
    assert kills > 20 and states == 3  # before each of its two steps, and after both


@pytest.mark.parametrize("name", CHORES)
def test_a_writer_that_falls_silent_before_any_change_in_a_bucket_loses_nothing(s3, tmp_path, name):
    """From some request on, the server hears nothing more, as after a kill."""
    _prepare(tmp_path / "run", "zarr", {})
    files = {x.relative_to(tmp_path).as_posix(): x for x in tmp_path.rglob("*") if x.is_file()}
    states = set()
    for number in itertools.count():
        folder, changes = s3.plain(f"{s3.prefix}/{number}"), itertools.count()
        for key, file in files.items() if name != "copy" else ():
            folder.put(key, file.read_bytes())

        def stores(options, url=f"{s3.url}/{number}"):
            run = (
                pt.Store(tmp_path / "run") if name == "copy" else pt.Store(f"{url}/run", **options)
            )
            return run, pt.Store(f"{url}/copy", **options)

        def answer(method, *_, number=number, changes=changes):
            is_silent = method not in ("GET", "HEAD") and next(changes) >= number
            return (403, {}, b"") if is_silent else None

        s3.answer = answer
        with suppress(pt.CheckpointError):
            CHORES[name](*stores(s3.watched))
        if next(changes) <= number:
            break
        for store in ("run", "copy"):
            folder.put(f"{store}/.pytree-lock", b"")  # its lease has run out
        states.add(_after_a_kill(name, *stores(s3.direct)))
    assert number > 8 and len(states) == 3
