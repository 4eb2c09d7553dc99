"""Pruning and slimming a store on request."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from reads import state_of

import pytree_nb as pt

FROZEN = np.arange(20_000.0)
both = pytest.mark.parametrize("format", ["zarr", "hdf5"])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def state(step):
    return {"params": {"body": FROZEN, "head": np.full(9, step)}, "optimizer": [FROZEN * step]}


def trained(losses=(5, 1, 4, 3, 2), compress=False, **options):
    store = pt.Store("run", **options)
    for step, loss in enumerate(losses, 2):
        given = {"metrics": {"loss": loss}, "metadata": {"lr": 0.1}, "compress": compress}
        store.save(state(step), step, **given)
    return store


def room():
    files = (x.stat() for x in Path("run").glob("step*/**/*") if x.is_file())
    files = (*files, *(x.stat() for x in Path("run").glob("*.h5")))
    return sum({x.st_ino: x.st_size for x in files}.values())


@both
def test_a_plan_changes_nothing_and_names_the_steps_and_the_room_that_pruning_then_frees(format):
    store = trained(format=format, best=("loss", "min"))
    store.tag(4, "mine")
    before, files = room(), state_of(Path("run"))
    plan = store.prune(keep_last=1, dry_run=True)
    assert (plan, state_of(Path("run"))) == ([2, 5], files)
    assert store.prune(keep_last=1) == [2, 5]
    assert (store.steps(), before - room()) == ([3, 4, 6], plan.freed_bytes)
    assert [row["loss"] for row in store.log()] == [5, 1, 4, 3, 2]


def test_a_plan_deletes_no_step_that_it_did_not_show_or_that_was_tagged_since():
    plan = (store := trained()).prune(keep_last=2, dry_run=True)
    store.save(state(7), 7)
    store.tag(3, "mine")
    assert (plan, plan.apply(), store.steps()) == ([2, 3, 4], [2, 4], [3, 5, 6, 7])


def test_each_attempt_keeps_its_last_finite_step():
    from pytree_nb.storage._open.store_use import leave_attempts

    for values in ([1, 2, 3], [1, 2, np.nan, np.nan]):
        leave_attempts()
        for value in values:
            pt.Store("run").save({"w": np.full(2, float(value))})
    assert pt.prune("run", keep_last=1) == [0, 1, 3, 5]


def test_a_prune_needs_a_rule_and_a_store():
    with pytest.raises(FileNotFoundError, match="does not exist"):
        pt.Store("run").prune(keep_last=1)
    assert not os.listdir()
    store = trained()
    with pytest.raises(ValueError, match="Say which steps to keep"):
        store.prune()
    with pytest.raises(ValueError, match="keep_best= needs best="):
        store.prune(keep_best=1)
    files = state_of(Path("run"))
    assert pt.prune("run", keep_best=2, best=("loss", "max"), dry_run=True) == [3, 5]
    assert state_of(Path("run")) == files
    assert pt.Store("run", keep_last=4).prune() == [2]


@both
@pytest.mark.parametrize("compress", [False, True])
def test_a_slim_step_keeps_all_but_the_other_leaves(format, compress):
    store = trained(compress=compress, format=format, best=("loss", "min"))
    store.tag(2, "first")
    store.record({"g": np.ones(2)}, 3)

    def all_else():
        rows = [{k: x for k, x in row.items() if "bytes" not in k} for row in store.log()]
        return rows, [store.open(step).metadata for step in store.steps()]

    before, size = all_else(), room()
    plan = store.slim(["first", "3..5"], "params", dry_run=True)
    assert (plan, room(), plan.records()[0]["drops"]) == ([2, 3, 4, 5], size, ["optimizer"])
    assert store.slim("..5", "params") == plan
    assert size - room() == pytest.approx(plan.freed_bytes, abs=12_000)
    assert size - room() >= plan.freed_bytes and "frees at least" in repr(plan)
    assert all_else() == before
    assert not pt.diff("run@4", {"params": state(4)["params"]}) and not pt.diff("run@6", state(6))
    assert store.slim("..5", "params") == []
    pt.verify(store)
    store.rewind(2)
    assert [row["step"] for row in store.log()] == [2]


def test_a_slip_in_a_slim_changes_no_step():
    store = trained()
    store.save({"other": np.ones(2)}, 7)
    files = state_of(Path("run"))
    for refs, where, said in [
        ("all", "params", "matches no path"),
        ([2, 99], "params", "has no step 99"),
        ("50..60", "params", "has no step in 50..60"),
        (2, None, "Say which leaves to keep"),
        (2, "!*", "takes none"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=said):
            store.slim(refs, where)
    with pytest.raises(ValueError, match="Say which steps"):
        pt.slim("run", "params")
    assert state_of(Path("run")) == files


def test_slimming_does_not_give_damaged_bytes_a_sound_checksum():
    store = trained()
    (chunk,) = Path("run/step-00000003.zarr/params/head").glob("c*")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    with pytest.raises(pt.CorruptCheckpointError):
        store.slim(3, "params")
    assert "optimizer/0" in store.open(3)


def test_a_step_that_was_overwritten_since_the_plan_is_not_slimmed():
    plan = (store := trained()).slim([2, 3], "params", dry_run=True)
    store.save(state(9), 3, overwrite=True)
    assert plan.apply() == [2] and "optimizer/0" in store.open(3)


def test_the_step_from_which_a_live_loop_would_resume_is_not_slimmed():
    values = {"w": np.zeros(2), "moment": np.zeros(2)}
    with pt.resume("run", values, every=1) as loop:
        for batch in loop.batches(range(5)):
            values["w"] += 1
            if batch == 3:
                with pytest.raises(pt.CheckpointError, match="a loop is training"):
                    pt.slim("run", "w", steps="all")
                assert pt.slim("run@1", "w") == [1]
    assert list(pt.open("run@1")) == ["w"] and pt.restore("run@5")["w"][0] == 5


def test_another_tools_folder_is_never_changed():
    for step in (1, 2):
        pt.save({"w": np.ones(2)}, f"run/ckpt-{step}.npz")
    files = state_of(Path("run"))
    for call in (
        lambda: pt.prune("run", keep_last=1),
        lambda: pt.slim("run@1", "w"),
        lambda: pt.tag("run@1", "a"),
    ):
        with pytest.raises(ValueError, match=r"never changed.*pt\.copy"):
            call()
    assert state_of(Path("run")) == files


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_all_three_chores_beside_a_live_writer_lose_nothing(place, request):
    s3 = request.getfixturevalue("s3") if place == "bucket" else None
    path, options = (s3.url, s3.direct) if s3 else ("run", {})
    last = 8 if s3 else 30

    def train(steps):
        store = pt.Store(path, keep_last=3, best=("loss", "min"), **options)
        for step in steps:
            store.save(state(step), step, metrics={"loss": abs(step - 2)})

    train([1, 2])
    (writer := threading.Thread(target=train, args=[range(3, last + 1)])).start()
    store = pt.Store(path, **options)
    while writer.is_alive():
        pt.copy(store, "copy", where="params")
        store.slim("all", "params")
        store.prune(keep_last=2)
    pt.copy(store, "copy", where="params")
    for run in (store, pt.Store("copy")):
        pt.verify(run)
        assert [x["loss"] for x in run.log()] == [abs(n - 2) for n in range(1, last + 1)]
        assert {2, last - 1, last} <= set(run.steps())
        assert all(run.open(step)["params/head"][0] == step for step in run.steps())


def test_slim_passes_over_a_step_that_is_pruned_while_it_plans():
    store = pt.Store("run")
    for step in (1, 2):
        store.save(state(step), step)

    def where(path, _):
        if 2 in store.steps():
            store.delete(2)
        return path.startswith("params")

    done = store.slim("all", where)
    assert done == [1] and "another writer has changed them: 2" in repr(done)
