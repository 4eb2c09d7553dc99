"""Steps, tags, retention, shared chunks, background saves and averages."""

import os
import shutil
import tempfile
import threading

import ml_dtypes
import numpy as np
import pytest
from exact import assert_same
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

import pytree_nb as pt
from pytree_nb.storage._places import local_files


@pytest.fixture(params=["zarr", "hdf5"])
def store(request, tmp_path):
    return pt.Store(tmp_path / "run", format=request.param)


def state(value):
    return {"frozen": np.arange(5.0), "w": np.full(3, value, "f4"), "n": value}


class AgainstADict(RuleBasedStateMachine):
    @initialize(
        format=st.sampled_from(["zarr", "hdf5"]),
        last=st.sampled_from([None, 1, 2]),
        every=st.sampled_from([None, None, 3]),
        best=st.sampled_from([None, None, 2]),
    )
    def start(self, format, last, every, best):
        self.folder, self.keep = tempfile.mkdtemp(), (last, every, best)
        self.steps, self.tags, self.count = {}, {}, 0
        pt.Store(self.folder, format=format, best=("loss", "min"))
        self.reopen()

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    @rule()
    def reopen(self):
        last, every, best = self.keep
        self.store = pt.Store(self.folder, keep_last=last, keep_every=every, keep_best=best)

    def ranking(self):
        scored = [(loss, step) for step, (_, loss) in self.steps.items() if loss in (0, 1, 2)]
        return [step for _, step in sorted(scored)]

    def keep_only(self, steps):
        self.steps = {step: x for step, x in self.steps.items() if step in steps}
        self.tags = {name: step for name, step in self.tags.items() if step in self.steps}

    @rule(
        step=st.none() | st.integers(0, 9),
        loss=st.sampled_from([0, 1, 2, None, float("nan")]),
        tags=st.lists(st.sampled_from(["a", "A", "v1/é"]), max_size=1),
        overwrite=st.booleans(),
        background=st.booleans(),
    )
    def save(self, step, loss, tags, **options):
        self.count += 1
        options |= {"metrics": {} if loss is None else {"loss": loss}, "tags": tags}
        highest = max(self.steps, default=-1)
        number = highest + 1 if step is None else step
        if number <= highest and not (number in self.steps and options["overwrite"]):
            with pytest.raises(pt.CheckpointError, match="rewind"):
                self.store.save(state(self.count), step, **options)
            return
        assert self.store.save(state(self.count), step, **options) == number
        self.steps[number] = self.count, loss
        self.tags |= dict.fromkeys(tags, number)
        last, every, best = self.keep
        if any(self.keep):
            kept = [number, *sorted(self.steps)[-(last or 1) :], *self.ranking()[: best or 1]]
            kept += [n for n in self.steps if every and n % every == 0]
            self.keep_only({*kept, *self.tags.values()})

    @precondition(lambda self: self.steps)
    @rule(data=st.data(), action=st.sampled_from(["tag", "delete", "rewind", "by hand"]))
    def change(self, data, action):
        step = data.draw(st.sampled_from(sorted(self.steps)))
        if action == "tag":
            self.store.tag(step, "a")
            self.tags["a"] = step
        elif action == "rewind":
            self.store.rewind(step)
            self.keep_only(range(step + 1))
        else:
            if action == "delete":
                self.store.delete(step)
            else:
                os.rename(self.store.open(step).path, tempfile.mkdtemp(dir=self.folder) + "/moved")
            self.keep_only(set(self.steps) - {step})

    @invariant()
    def agrees(self):
        assert self.store.steps() == sorted(self.steps)
        assert self.store.tags() == self.tags
        refs = {step: step for step in self.steps} | self.tags
        refs |= {"latest": max(self.steps)} if self.steps else {}
        refs |= {"best": self.ranking()[0]} if self.ranking() else {}
        for ref, step in refs.items():
            assert_same(pt.restore(f"{self.folder}@{ref}"), state(self.steps[step][0]))
        for ref in {"latest", "best", "a"} - refs.keys():
            with pytest.raises(FileNotFoundError):
                self.store.open(ref)


TestAgainstADict = AgainstADict.TestCase
TestAgainstADict.settings = settings(max_examples=25, stateful_step_count=16)


def disk_use(folder):
    found = [os.stat(os.path.join(top, x)) for top, _, files in os.walk(folder) for x in files]
    return sum({info.st_ino: info.st_blocks * 512 for info in found}.values())


def test_ten_steps_of_a_fine_tune_take_little_more_than_one(tmp_path):
    random = np.random.default_rng(0)
    body = {f"layer{i}": random.random((1500, 1000), "f4") for i in range(4)}
    store = pt.Store(tmp_path)
    for _ in range(10):
        store.save({"body": body, "head": random.random(1000, "f4")})
    assert disk_use(tmp_path) <= 1.05 * 24_004_000
    assert [row["new_bytes"] for row in store.log()] == [24_004_000] + [4000] * 9
    pt.Store(tmp_path, dedupe=False).save({"body": body})
    assert disk_use(tmp_path) > 48_000_000


def test_an_overwritten_step_counts_what_it_adds_to_the_step_before(tmp_path):
    store, rows = pt.Store(tmp_path), np.random.default_rng(0).random((4, 100_000))
    for step, row in [(0, 1), (1, 2), (2, 2), (0, 1), (1, 2), (2, 2)]:
        store.save({"frozen": rows[0], "w": rows[row]}, step, overwrite=True)
    assert [row["new_bytes"] for row in store.log()] == [1_600_000, 800_000, 0]
    assert disk_use(tmp_path) < 1.1 * 2_400_000
    for row, added in [(3, 800_000), (2, 0)]:
        store.save({"frozen": rows[0], "w": rows[row]}, 2, overwrite=True)
        assert store.log().records()[2]["new_bytes"] == added
        assert_same(store.restore(2)["w"], rows[row])


def test_a_step_is_an_ordinary_checkpoint_that_outlives_the_others(store, tmp_path):
    for n in range(3):
        store.save(state(n), n * 100, metrics={"loss": np.float32(0.5)}, metadata={"n": n})
    os.rename(store.open(100).path, tmp_path / "copied away")
    shutil.rmtree(store.directory)
    checkpoint = pt.open(tmp_path / "copied away")
    assert (checkpoint.step, checkpoint.metrics, checkpoint.metadata) == (
        100,
        {"loss": 0.5},
        {"n": 1},
    )
    assert_same(pt.restore(checkpoint), state(1))


@pytest.mark.parametrize("compress", [False, True])
def test_a_new_step_never_inherits_damage(tmp_path, compress):
    tree, store = {"w": np.random.default_rng(0).random(2000)}, pt.Store(tmp_path)
    store.save(tree, compress=compress)
    store.save(tree, compress=compress)
    chunk = tmp_path / "step-00000001.zarr/w/c.0"
    assert chunk.stat().st_nlink == 2
    chunk.write_bytes(chunk.read_bytes()[::-1])
    store.save(tree, compress=compress)
    assert_same(store.restore(2), tree)


def test_recorded_statistics_follow_a_change_in_one_chunk(store):
    w = np.random.default_rng(0).normal(size=(3000, 1000)).astype("f4")
    for change in (0, 0, 1000):
        w[-1, -1] += change
        store.save({"w": w})
        found = pt.stats(store)["w"]
        assert (found.max, found.size) == (w.max(), w.size)
        assert found.mean == pytest.approx(w.mean(dtype="f8"), rel=1e-9)


def test_the_store_remembers_format_and_best_but_not_what_to_keep(tmp_path):
    first = pt.Store(tmp_path, format="hdf5", best=("accuracy", "max"), keep_last=1)
    first.save(state(0), metrics={"accuracy": 0.9})
    again = pt.Store(tmp_path)
    for n in (1, 2):
        again.save(state(n), metrics={"accuracy": 0.1})
    assert (again.format, again.resolve("best"), again.steps()) == ("hdf5", 0, [0, 1, 2])
    with pytest.raises(ValueError, match="is a store of hdf5, not zarr"):
        pt.Store(tmp_path, format="zarr")


def test_files_that_are_not_ours_are_left_alone(tmp_path):
    mine = ["notes.txt", "step-5", "step-00000001.zarr.bak", "tags/todo.json"]
    (tmp_path / "tags").mkdir()
    for name in mine:
        (tmp_path / name).write_text("mine")
    store = pt.Store(tmp_path, keep_last=1)
    for n in range(3):
        store.save(state(n))
    store.rewind("latest")
    assert store.steps() == [2]
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 4


def test_an_empty_store_is_read_without_being_made(tmp_path):
    store = pt.Store(tmp_path / "typo")
    assert (store.steps(), store.latest_step(), len(store.log())) == ([], None, 0)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        store.restore()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"tags": [name]}, "cannot be a tag") for name in ("latest", "best", "12", "a@b")),
        ({"step": -1}, "step must be from 0"),
        ({"step": 1.5}, "whole number"),
        ({"metrics": {"loss": "low"}}, "one real number"),
        ({"metrics": {"loss": np.ones(3)}}, "one real number"),
        ({"metadata": {"f": object()}}, "in the metadata, 'f'"),
    ],
)
def test_a_bad_option_is_refused_and_saves_nothing(store, options, message):
    with pytest.raises(pt.CheckpointError, match=message):
        store.save(state(0), **options)
    assert store.steps() == []


def test_a_wrong_ref_names_what_there_is(store):
    store.save(state(0), np.int64(10), tags="warm")
    for ref, message in [(11, "nearest are 10"), ("wram", "latest, warm"), ("best", "best=")]:
        with pytest.raises(FileNotFoundError, match=message):
            pt.restore(f"{store.directory}@{ref}")
    store.untag("warm")
    assert (store.tags(), store.steps()) == ({}, [10])


@pytest.fixture
def held_writes(monkeypatch):
    """Chunks are written only once this is set."""
    go, write = threading.Event(), local_files.File.write

    def waiting(file, data, offset):
        if len(data) == 4000:
            assert go.wait(60)
            if go.failure:
                raise go.failure
        write(file, data, offset)

    go.failure = None
    monkeypatch.setattr(local_files.File, "write", waiting)
    return go


def test_a_background_save_returns_first_and_holds_the_values_at_the_call(store, held_writes):
    tree = {"w": np.ones(500), "seen": [1]}
    assert store.save(tree, background=True) == 0
    tree["w"] += 1
    tree["seen"].append(2)
    held_writes.set()
    assert_same(pt.restore(store.directory), {"w": np.ones(500), "seen": [1]})


def test_a_background_failure_is_raised_once_by_the_next_call(store, held_writes):
    store.save(state(0))
    store.save({"w": np.ones(500)}, background=True)
    held_writes.failure = OSError(28, "No space left on device")
    held_writes.set()
    with pytest.raises(pt.CheckpointError, match=r"background save of .*@1 failed.*No space"):
        store.steps()
    assert store.save(state(1)) == 1


def test_an_average_sums_in_higher_precision_and_keeps_the_last_counters(store, tmp_path):
    for n, half in enumerate([60000, 60000, 30000]):
        w = np.full((1100, 1000), 256 + 2 * n * n, ml_dtypes.bfloat16)
        tree = {"w": w, "tied": w, "half": np.float16([half]), "count": np.array([n]), "n": n}
        store.save(tree | {"adam": {"step": np.array(float(n))}})
    w = np.full((1100, 1000), (256 + 258 + 264) / 3).astype(ml_dtypes.bfloat16)
    expected = {"w": w, "tied": w, "half": np.float16([50000]), "count": np.array([2]), "n": 2}
    pt.save(store.average(["latest", 0, 1]), tmp_path / "mean.h5")
    found = pt.restore(tmp_path / "mean.h5")
    assert_same(found, expected | {"adam": {"step": np.array(2.0)}})
    assert found["w"] is found["tied"]


def test_steps_that_differ_in_shape_cannot_be_averaged(store):
    store.save({"w": np.ones(2)})
    store.save({"w": np.ones(3)})
    with pytest.raises(pt.MismatchError, match=r"differ at w.*float64\[2\] and float64\[3\]"):
        store.average([0, 1])


def test_opening_with_another_best_changes_the_store_only_by_a_save(tmp_path):
    job = pt.Store(tmp_path, best=("loss", "min"))
    job.save(state(0), metrics={"loss": 0.1, "accuracy": 0.2})
    job.save(state(1), metrics={"loss": 0.5, "accuracy": 0.9})
    onlooker = pt.Store(tmp_path, best=("accuracy", "max"))
    onlooker.tag("best", "accurate")
    with pytest.raises(FileExistsError):
        onlooker.save(state(1), 1)
    assert (job.tags(), pt.Store(tmp_path).resolve("best")) == ({"accurate": 1}, 0)
    with pytest.warns(UserWarning, match="now goes by .*accuracy.*best by .*loss.* is kept"):
        onlooker.save(state(2))
    assert pt.Store(tmp_path).resolve("best") == 1


def test_a_store_that_had_no_best_remembers_one_on_opening(tmp_path):
    for loss in (0.1, 0.5):
        pt.Store(tmp_path).save(state(0), metrics={"loss": loss})
    pt.Store(tmp_path, best=("loss", "min"))
    assert pt.Store(tmp_path).resolve("best") == 0


def test_a_misspelt_best_deletes_no_step_that_may_be_the_best(tmp_path):
    store = pt.Store(tmp_path, best=("val_loss", "min"), keep_last=1)
    store.save(state(0))
    store.save(state(1), metrics={"val/loss": 0.1})
    with pytest.warns(UserWarning, match="has the metric 'val_loss'.* only 'val/loss'"):
        store.save(state(2), metrics={"val/loss": 0.5})
    assert store.steps() == [1, 2]
    store.save(state(3), metrics={"val_loss": 0.5})
    assert store.steps() == [3]


def test_restore_names_an_option_that_it_lacks(store):
    with pytest.raises(TypeError, match=r"Store.restore\(\) has no option step=.*first argument"):
        store.restore(step=5)


def test_a_step_from_a_later_release_is_not_called_damaged_in_finding_the_best(
    tmp_path, monkeypatch
):
    store = pt.Store(tmp_path, best=("loss", "min"))
    store.save({"w": np.ones(2)}, metrics={"loss": 1})
    monkeypatch.setattr("pytree_nb.storage._native.manifest.VERSION", 0)
    with pytest.raises(pt.CheckpointError, match="Upgrade pytree-nb") as raised:
        store.restore("best")
    assert not isinstance(raised.value, pt.CorruptCheckpointError)


def test_a_slash_after_a_step_changes_nothing(tmp_path):
    pt.Store(tmp_path / "run").save({"w": 3}, 1)
    assert pt.restore(f"{tmp_path}/run@1/") == {"w": 3}
