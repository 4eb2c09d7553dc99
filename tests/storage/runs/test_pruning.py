"""What a save may delete, against a plain model of the rule."""

import logging
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import pytree_nb as pt
from pytree_nb.storage._native import cache_file
from pytree_nb.storage._open import store_use
from pytree_nb.storage._runs import late_metrics

pytestmark = pytest.mark.filterwarnings("ignore:This save begins a new attempt")
TREE = {"w": np.ones(2)}
FROZEN = Path(__file__).parents[2] / "frozen" / "v1"


@dataclass
class Step:
    attempt: int
    time: int
    finite: bool
    metrics: dict = field(default_factory=dict)


class Pruning(RuleBasedStateMachine):
    """One store, and one program at a time that saves to it."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(cache_file, "FEW", 1)
        self.steps, self.pruned, self.records, self.tagged = {}, {}, [], None
        self.clock, self.rules = 0, []
        self.restart(keep_last=1, keep_every=None, best="a")

    def teardown(self):
        self.patch.undo()
        self.folder.cleanup()

    def now(self):
        self.clock += 1
        return self.clock

    @rule(
        keep_last=st.integers(1, 2),
        keep_every=st.sampled_from([None, 4]),
        best=st.sampled_from("ab"),
    )
    def restart(self, keep_last, keep_every, best):
        self.patch.setattr(store_use, "_USES", {})
        late_metrics._metrics_cache.cache_clear()
        self.attempt, self.best, self.last, self.every = None, best, keep_last, keep_every
        self.rules = self.rules or [best]
        options = {"keep_last": keep_last, "keep_every": keep_every, "best": (best, "min")}
        self.store = pt.Store(self.folder.name, format="hdf5", **options)

    def metrics_of(self, number):
        recorded = [values for step, _, values in self.records if step == number]
        own = [x[number].metrics for x in (self.steps, self.pruned) if number in x]
        return {k: x for values in [*recorded, *own] for k, x in values.items()}

    def best_by(self, name, numbers):
        scores = [(self.metrics_of(n)[name], n) for n in numbers if name in self.metrics_of(n)]
        return [min(scores)[1]] if scores else []

    @rule(
        gap=st.sampled_from([None, None, 1, 3]),
        finite=st.sampled_from([True, True, False]),
        metrics=st.dictionaries(st.sampled_from("ab"), st.integers(0, 5)),
        background=st.booleans(),
    )
    def save(self, gap, finite, metrics, background):
        highest = max(self.steps, default=-1)
        number = highest + (gap or 1)
        if self.attempt is None:
            self.attempt = self.steps[highest].attempt if gap and self.steps else self.now()
        tree = {"w": np.full(2, number if finite else np.nan)}
        with warnings.catch_warnings(action="ignore"):
            self.store.save(tree, gap and number, metrics=metrics, background=background)
            deleted = self.store.deleted
        self.steps[number] = Step(self.attempt, self.now(), finite, metrics)
        self.rules = list(dict.fromkeys([self.best, *self.rules]))

        own = [n for n, x in self.steps.items() if x.attempt == self.attempt]
        kept = {*own[-self.last :], self.tagged}
        kept.update(n for n in own if self.every and n % self.every == 0)
        kept.update([n for n in own if self.steps[n].finite][-1:])
        kept.update(n for name in self.rules for n in self.best_by(name, own))
        if not self.best_by(self.best, own):  # the name may be misspelt
            kept.update(n for n in own if self.steps[n].metrics or self.records)
        assert deleted == [n for n in own if n not in kept]
        self.pruned |= {n: x for n in deleted if (x := self.steps.pop(n)).metrics}

    @precondition(lambda self: self.steps)
    @rule(data=st.data())
    def restore(self, data):
        number = data.draw(st.sampled_from(list(self.steps)))
        step = self.steps[number]
        np.testing.assert_equal(self.store.restore(number)["w"], number if step.finite else np.nan)
        self.attempt = step.attempt if self.attempt in (None, step.attempt) else self.now()

    @rule(ahead=st.integers(0, 2), name=st.sampled_from("ab"), value=st.integers(0, 5))
    def record(self, ahead, name, value):
        number = max(self.steps, default=0) + ahead
        self.store.record({}, number, metrics={name: value})
        self.records.append((number, self.now(), {name: value}))

    @precondition(lambda self: self.steps)
    @rule(data=st.data())
    def tag(self, data):
        self.tagged = data.draw(st.sampled_from(list(self.steps)))
        self.store.tag(self.tagged, "mine")

    @precondition(lambda self: self.steps)
    @rule(data=st.data())
    def rewind(self, data):
        number = data.draw(st.sampled_from(list(self.steps)))
        self.store.rewind(number)
        time = self.steps[number].time
        self.steps = {n: x for n, x in self.steps.items() if n <= number}
        self.pruned = {n: x for n, x in self.pruned.items() if n <= number}
        self.records = [x for x in self.records if x[0] <= number or x[1] < time]
        self.tagged = self.tagged if self.tagged in self.steps else None

    @invariant()
    def agrees(self):
        assert self.store.steps() == list(self.steps)
        logged = {
            x["step"]: {k: x[k] for k in "ab" if x.get(k) is not None} for x in self.store.log()
        }
        steps = {*self.steps, *self.pruned, *(step for step, _, _ in self.records)}
        assert logged == {number: self.metrics_of(number) for number in steps}
        for number in self.best_by(self.best, self.steps):
            assert self.store.resolve("best") == number


TestPruning = Pruning.TestCase
TestPruning.settings = settings(
    max_examples=25, stateful_step_count=30, deadline=None, derandomize=True
)


def values(store):
    return [pt.open(f"{store}@{step}")["w"][0] for step in pt.Store(store).steps()]


@pytest.mark.slow
def test_programs_that_start_afresh_keep_earlier_work_and_those_that_resume_prune(tmp_path):
    script = """
import sys, numpy as np, pytree_nb as pt
store = pt.Store(sys.argv[1], keep_last=2)
state = store.restore(3) if sys.argv[2] == "resume" else {"w": np.zeros(2)}
for gain in sys.argv[3:]:
    store.save(state := {"w": state["w"] + int(gain)})
"""

    def run(words):
        command = [sys.executable, "-c", script, tmp_path, *words.split()]
        return subprocess.run(command, check=True, capture_output=True, text=True).stderr

    assert run("afresh 1 1 1 597") == ""
    assert run("afresh 1 1 1").count("call store.restore(3)") == 1
    assert values(tmp_path) == [3, 600, 2, 3]
    assert run("resume 1 1") == ""
    assert values(tmp_path) == [2, 3, 601, 602]
    assert [row["attempt"] for row in pt.Store(tmp_path).log()] == [1, 1, 2, 2]


@pytest.mark.parametrize("how", ["by its path", "through a link", "in part", "a node of it"])
def test_any_restore_of_a_step_continues_its_attempt(tmp_path, how):
    store = pt.Store(tmp_path / "run", keep_last=1)
    store.save({"model": TREE})
    (tmp_path / "link").symlink_to("run")
    store_use.leave_attempts()
    if how == "a node of it":
        pt.restore(store.open()["model"])
    else:
        name = {"by its path": "run/step-00000000.zarr", "through a link": "link"}.get(how, "run")
        pt.restore(tmp_path / name, where="model/w" if how == "in part" else None)
    store.save({"model": TREE})
    assert store.steps() == [1]


def test_a_restore_from_a_bucket_continues_its_attempt(s3):
    store = pt.Store(s3.url, keep_last=1, **s3.watched)
    for restores in (False, False, True):
        store_use.leave_attempts()
        store.save(store.restore() if restores else TREE)
    assert store.steps() == [0, 2]


def test_looking_at_a_store_continues_no_attempt(tmp_path):
    store = pt.Store(tmp_path, keep_last=1)
    store.save(TREE)
    store_use.leave_attempts()
    store.open()["w"][...], pt.plan(store, TREE), pt.diff(store, TREE), pt.verify(store)
    pt.save(store.open(), tmp_path / "copy.h5")
    store.save(TREE)
    assert store.steps() == [0, 1]


@pytest.mark.parametrize("step, left", [(None, [10, 20, 30, 31]), (40, [10, 20, 40])])
def test_the_steps_of_a_store_without_attempts_are_one(tmp_path, step, left):
    store = pt.Store(shutil.copytree(FROZEN / "store-hdf5", tmp_path / "run"), keep_last=1)
    assert (store.tags(), store.resolve("best")) == ({"first": 10}, 20)
    store.save(TREE, step)
    assert store.steps() == left


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_last_finite_step_stays_only_while_the_latest_is_not(tmp_path, bad):
    store, found = pt.Store(tmp_path, keep_last=2), []
    for value in (1, 2, bad, bad, bad, 3):
        store.save({"w": np.full(2, float(value)), "best_loss": np.inf})
        found.append(store.steps())
    assert found[-2:] == [[1, 3, 4], [4, 5]]


def test_a_leaf_that_is_always_infinite_does_not_hide_a_divergence(tmp_path):
    store = pt.Store(tmp_path, keep_last=1)
    for value in (1, 2, np.nan, np.nan):
        store.save({"w": np.full(2, float(value)), "bounds": np.array([0, np.inf])})
    assert store.steps() == [1, 3]


def test_a_damaged_record_keeps_the_step_whose_metric_it_may_hold(tmp_path):
    store = pt.Store(tmp_path, keep_last=1, best=("val", "min"))
    store.save(TREE, 1)
    store.record({}, 1, metrics={"val": 0.1})
    next((tmp_path / "records").iterdir()).write_bytes(b"damaged")
    late_metrics._metrics_cache.cache_clear()  # as in another process
    for step in (2, 3, 4):
        store.save(TREE, step, metrics={"val": step})
    assert store.steps() == [1, 2, 4]
    with pytest.raises(pt.CorruptCheckpointError, match="a record cannot be read"):
        store.resolve("best")


def test_what_was_deleted_is_logged(tmp_path, caplog):
    store = pt.Store(tmp_path, keep_last=1)
    with caplog.at_level(logging.INFO, "pytree_nb"):
        store.save(TREE), store.save(TREE)
    assert caplog.messages == [f"Saving step 1 of {tmp_path} deleted the steps [0]."]


@pytest.mark.parametrize("source", ["open", "restored", "mapped"])
def test_a_step_that_is_saved_over_itself_keeps_all_but_its_values(tmp_path, source):
    store = pt.Store(tmp_path, keep_last=2, best=("loss", "min"))
    for step, loss in [(1, 0.1), (2, 0.9)]:
        store.save(TREE | {"opt": 1}, step, metrics={"loss": loss}, metadata={"lr": step})
        store.record(TREE, step + 5)
    tree = store.restore(1) if source == "restored" else store.open(1)
    tree = pt.map(lambda x: x.astype("f2"), tree) if source == "mapped" else tree
    store.save(tree, 1, where="w", metrics={"size": 2}, overwrite=True)
    store.save(TREE, 3), store.save(TREE, 4)
    step = store.open("best")
    assert (list(step), step.metrics, step.metadata) == (["w"], {"loss": 0.1, "size": 2}, {"lr": 1})
    store.rewind(1)
    assert [row["step"] for row in store.log()] == [1]
    store.save(TREE, 1, metrics={}, metadata={}, overwrite=True)
    assert (store.open(1).metrics, store.open(1).metadata) == ({}, {})


def test_a_rewind_to_a_record_keeps_the_checkpoints_that_were_there_before_it(tmp_path):
    store = pt.Store(tmp_path)
    store.save(TREE, 100)
    store.record(TREE, 50)
    store.save(TREE, 200), store.record(TREE, 60)
    store.rewind(50)
    assert [row["step"] for row in store.log()] == [50, 100]
