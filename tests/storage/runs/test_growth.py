"""What a call reads does not grow with the run, and what spares the reading is never trusted."""

import os
from collections import Counter

import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb.storage._native import cache_file, manifest, store_files
from pytree_nb.storage._places import local
from pytree_nb.storage._places.local_read import ReadableLocal
from pytree_nb.storage._runs import late_metrics, step_index
from pytree_nb.storage._save import write_checkpoint, write_chunks

pytestmark = pytest.mark.slow
TREE = {"w": np.ones(2)}
BEST = ("loss", "min")


@pytest.fixture
def calls(monkeypatch):
    found = Counter()

    def count(owner, name, weight=lambda *_: 1):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: found.update({name: weight(*x)}) or real(*x))

    count(ReadableLocal, "read")
    count(os, "listdir")
    count(manifest, "_entries", len)

    def during(action):
        found.clear()
        action()
        return dict(found)

    return during


@pytest.fixture
def short_runs_count_as_long(monkeypatch):
    monkeypatch.setattr(cache_file, "FEW", 0)


@pytest.fixture
def exact_clock(monkeypatch):
    monkeypatch.setattr(local, "_COARSEST_CLOCK", 0)


@pytest.mark.usefixtures("short_runs_count_as_long", "exact_clock")
def test_a_save_reads_as_much_in_a_long_run_as_in_a_short_one(tmp_path, calls):
    store, counts = pt.Store(tmp_path, keep_every=2, best=BEST), []
    for step in range(30):
        tags = [f"epoch-{step}"] * (step % 2 == 0)
        counts.append(calls(lambda x=tags, n=step: store.save(TREE, metrics={"loss": n}, tags=x)))
    assert counts[28:] == counts[8:10]


def test_a_save_to_a_bucket_sends_as_many_requests_in_a_long_run(s3, short_runs_count_as_long):
    store, counts = pt.Store(s3.url, keep_every=2, best=BEST, **s3.watched), []
    for step in range(14):
        s3.requests.clear()
        store.save(TREE, metrics={"loss": step}, tags=[f"epoch-{step}"] * (step % 2 == 0))
        counts.append(len(s3.requests))
    assert counts[12:] == counts[4:6]


@pytest.mark.parametrize("arrives", ["with the save", "just after", "at the end"])
def test_a_new_process_finds_the_best_and_saves_with_as_many_requests_in_a_long_run(
    s3, monkeypatch, arrives
):
    monkeypatch.setattr(cache_file, "FEW", 1)

    def requests_of(action, url):
        late_metrics._metrics_cache.cache_clear()
        store_files._tag_cache.cache_clear()
        s3.requests.clear()
        return action(pt.Store(url, **s3.watched)), len(s3.requests)

    found = []
    for count in (4, 12):
        store = pt.Store(url := f"{s3.url}/{count}", format="hdf5", best=BEST, **s3.direct)
        losses = {step: {"loss": abs(step - 2)} for step in range(count)}
        for step, loss in losses.items():
            store.save(
                TREE, step, metrics=loss if arrives == "with the save" else {}, tags=f"t{step}"
            )
            if arrives == "just after":
                store.record({}, step, metrics=loss)
        for step, loss in losses.items() if arrives == "at the end" else ():
            store.record({}, step, metrics=loss)
        best = requests_of(lambda x: x.resolve("best"), url)
        found.append([best, requests_of(lambda x: x.save(TREE, 99, metrics={"loss": 9}), url)])
    assert found[0] == found[1]
    assert found[0][0][0] == 2


@pytest.mark.usefixtures("short_runs_count_as_long")
def test_the_best_step_follows_an_overwrite_a_delete_and_a_rewind_in_a_bucket(s3):
    store = pt.Store(s3.url, format="hdf5", best=BEST, **s3.direct)
    for step in range(4):
        store.save(TREE, step, metrics={"loss": step})
    store.save(TREE, 2, metrics={"loss": -1}, overwrite=True)
    assert store.resolve("best") == 2
    store.delete(3)
    store.save(TREE, 3, metrics={"loss": -2})
    assert store.resolve("best") == 3
    store.rewind(0)
    store.save(TREE, 1, metrics={"loss": -3})
    assert store.resolve("best") == 1


@pytest.mark.usefixtures("short_runs_count_as_long")
def test_the_best_step_follows_a_step_that_was_replaced_by_hand(tmp_path):
    for name, loss in {"run": 5, "other": -1}.items():
        for step in range(3):
            own = {"loss": loss if step == 1 else step}
            pt.save(TREE, tmp_path / name, step=step, metrics=own, best=BEST, format="hdf5")
    (tmp_path / "other/step-00000001.h5").replace(tmp_path / "run/step-00000001.h5")
    assert pt.Store(tmp_path / "run").resolve("best") == 1


def test_a_tag_that_another_writer_moves_keeps_its_new_step(tmp_path, exact_clock):
    store = pt.Store(tmp_path, keep_last=2)
    store.save(TREE, 1, tags="keep")
    store.save(TREE, 2)
    pt.Store(tmp_path).tag(2, "keep")
    for step in (3, 4):
        store.save(TREE, step)
    assert store.steps() == [2, 3, 4]


@pytest.mark.usefixtures("short_runs_count_as_long")
@pytest.mark.parametrize("fate", ["kept", "deleted", "damaged", "stale"])
def test_the_best_steps_are_kept_whatever_becomes_of_the_note_of_them(tmp_path, fate):
    store = pt.Store(tmp_path, keep_every=4, keep_best=2, best=BEST)
    rng, losses, note, old = np.random.default_rng(0), {}, tmp_path / step_index._KEY, None
    for step in range(24):
        if step == 10:  # a writer that prunes nothing makes the best step the worst
            losses[worst := min(losses, key=losses.get)] = 9
            pt.Store(tmp_path).save(TREE, worst, metrics={"loss": 9}, overwrite=True)
        losses[step] = rng.random()
        store.save(TREE, step, metrics={"loss": losses[step]})
        wanted = {step, *range(0, step, 4), *sorted(losses, key=losses.get)[:2]}
        assert set(store.steps()) == wanted
        losses = {x: losses[x] for x in wanted}
        if fate == "deleted":
            note.unlink(missing_ok=True)
        elif fate != "kept" and note.exists():
            old = old or note.read_bytes()
            note.write_bytes(old if fate == "stale" else old[:-9])


def test_a_rewind_lists_the_store_no_more_often_for_more_steps(tmp_path, calls):
    counts = []
    for count in (3, 12):
        store = pt.Store(tmp_path / str(count))
        for step in range(count):
            store.save(TREE, step, tags=f"t{step}")
            store.record(TREE, step)
        counts.append(calls(lambda store=store: store.rewind(0))["listdir"])
        assert (store.steps(), store.tags(), len(store.log())) == ([0], {"t0": 0}, 1)
    assert counts[0] == counts[1]


def test_history_and_check_list_once_and_one_leafs_history_parses_only_it(tmp_path, calls):
    store, counts = pt.Store(tmp_path), []
    for step in range(8):
        store.save({f"w{i}": np.full(2, step) for i in range(5)} | {"step": step})
        counts.append([calls(lambda: store.history("w3")), calls(lambda: pt.check(store))])
    assert counts[7][0]["_entries"] == 8
    assert [x["listdir"] for x in counts[7]] == [x["listdir"] for x in counts[1]]


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_a_selected_history_is_that_part_of_the_whole_one(tmp_path, format):
    store, trap = (
        pt.Store(tmp_path, format=format),
        {"path": "a/w", "arrays": [], "tree": '{"path":'},
    )
    for step in range(6):
        shared = np.full(2, step + 0.5)
        own = {"w": np.full(3, step), "tied": shared, "note": '{"path":"a/w"'}
        own |= {"late": np.ones(1), "scalar": np.float32(step)} if step > 2 else {}
        store.save({"z": shared, "a": own}, metadata=trap)
    whole = store.history().records()
    for where in ("a/w", "a/tied", "a/late", "a/scalar", "a"):
        assert store.history(where).records() == [x for x in whole if x["path"].startswith(where)]
    with pytest.raises(ValueError, match="a/w"):
        store.history("a/ww")


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_a_step_with_no_room_for_statistics_is_saved_without(tmp_path, monkeypatch, format):
    for module in (manifest, write_checkpoint):
        monkeypatch.setattr(module, "MAX_ITEMS", 30_000)
    store, tree = pt.Store(tmp_path, format=format), [np.full(2, x) for x in [*range(999), np.nan]]
    with pytest.warns(pt.PytreeWarning, match="no room for the statistics of its 1,000 arrays"):
        store.save(tree, 1)
    assert (store.first_nonfinite(), store.history("5")[0]["mean"]) == ((1, ["999"]), 5)
    monkeypatch.setattr(
        write_chunks.WriteEngine, "write", lambda *_: pytest.fail("it began to write")
    )
    with pytest.raises(pt.CheckpointError, match="limit of 30,000 items"):
        store.save([np.ones(1) for _ in range(3000)], 2)


def test_a_tag_file_that_is_replaced_with_the_same_time_and_inode_is_read_again(
    tmp_path, exact_clock
):
    store = pt.Store(tmp_path, keep_last=2)
    store.save(TREE, 1)
    store.save(TREE, 2, tags="keep")
    (file,) = (tmp_path / "tags").iterdir()
    at_two = file.read_bytes()
    store.tag(1, "keep")
    store.save(TREE, 3)
    seen = file.stat()
    file.write_bytes(at_two)
    os.utime(file, ns=(seen.st_atime_ns, seen.st_mtime_ns))
    store.save(TREE, 4)
    assert store.steps() == [2, 3, 4]


@pytest.mark.usefixtures("short_runs_count_as_long")
def test_a_step_that_another_writer_makes_the_best_is_ranked(tmp_path):
    store = pt.Store(tmp_path, keep_every=2, best=BEST)
    for step in range(6):
        store.save(TREE, step, metrics={"loss": abs(step - 1)})
    pt.Store(tmp_path).save(TREE, 2, metrics={"loss": -1}, overwrite=True)
    store.save(TREE, 6, metrics={"loss": 9})
    assert store.steps() == [0, 2, 4, 6]
