"""Statistics that a store keeps without weights."""

import itertools
import os
import random
import shutil
import signal
import warnings
from dataclasses import replace

import frozen
import ml_dtypes
import numpy as np
import pytest
import torch
from changes import debris
from disk_calls import CHANGING, before_call
from environments import REPOSITORY
from forks import Died, forked, isolated

import pytree_nb as pt

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error::pytree_nb.PytreeWarning")


@pytest.fixture
def store(tmp_path):
    return pt.Store(tmp_path / "run")


def means(store, where=None):
    return {row["step"]: row["mean"] for row in store.history(where)}


def files(store):
    return sorted(x.path for x in os.scandir(f"{store.directory}/records"))


def test_a_record_has_the_exact_statistics_of_any_tree(store):
    import jax.numpy as jnp

    tree = {
        "many": [RNG.normal(size=(3, 50)) * 10.0**i for i in range(-35, 35)],
        "jax": jnp.arange(12, dtype=jnp.bfloat16),
        "torch": torch.nn.Linear(3, 4),
        "odd": np.array([np.nan, np.inf, 0, 1e308, -1e308]),
        "kinds": [np.arange(9) * x for x in (1, 1j)] + [np.ones(2, x) for x in (bool, ">i2")],
        "small": [np.ones(3, ml_dtypes.float8_e4m3fn), np.full(2, np.nan), np.empty((0, 2))],
        "name": "no array",
    }
    store.record(tree, 7)
    expected = pt.stats(tree)
    assert dict(pt.stats(f"{store.directory}/records@7")) == dict(expected)
    for row, (path, leaf) in zip(store.history(), expected.items(), strict=True):
        assert (row.pop("path"), row.pop("step")) == (path, 7)
        assert replace(leaf, **row) == leaf
        assert type(row["min"]) is type(leaf.min)
    (row,) = store.history("many/40")
    assert row["std"] == pytest.approx(tree["many"][40].std())
    with pytest.raises(ValueError, match="Only the statistics"):
        pt.restore(f"{store.directory}/records@7")


def test_a_record_is_one_file_of_under_400_bytes_a_leaf(store):
    tree = {f"model.layers.{i}.self_attn.{os.urandom(8).hex()}": RNG.random(99) for i in range(99)}
    store.record(tree, 1)
    assert [os.path.getsize(x) < 400 * len(tree) for x in files(store)] == [True]


def test_records_are_no_checkpoints_but_join_the_log_and_the_history(tmp_path):
    store = pt.Store(tmp_path, keep_last=1, best=("loss", "min"))
    for step in range(1, 6):
        store.record({"g": np.full(2, step)}, step, metrics={"loss": 1 / step})
        if step in (2, 4):
            store.save({"w": np.ones(2)}, step, metrics={"loss": 9 - step})
    assert (store.steps(), store.resolve("latest"), store.resolve("best")) == ([4], 4, 4)
    assert means(store, "g") == {step: step for step in range(1, 6)}
    assert [(x["kind"], x["loss"]) for x in store.log()][2:] == [
        *(("record", 1 / 3), ("checkpoint", 5), ("record", 0.2))
    ]
    with pytest.raises(ValueError, match="matches no path"):
        store.history("nothing")


def test_a_store_of_records_alone_says_how_to_open_them(store):
    store.record({"g": np.ones(2)}, 1)
    with pytest.raises(FileNotFoundError, match="records but no checkpoint") as raised:
        pt.open(store)
    assert "float64" in repr(pt.show(str(raised.value).split()[-1]))


def test_a_second_record_of_a_step_adds_to_the_first(store):
    store.record({"a": np.full(2, np.nan), "b": np.ones(2)}, 1, metrics={"x": 1, "y": 1})
    store.record({"a": np.zeros(2)}, 1, metrics={"x": 2})
    assert [(x["path"], x["mean"]) for x in store.history()] == [("a", 0), ("b", 1)]
    assert [(x["x"], x["y"]) for x in store.log()] == [(2, 1)]
    assert store.first_nonfinite() is None


@pytest.mark.parametrize("ref", [2, 3])
def test_a_rewind_to_a_checkpoint_or_a_record_drops_the_later_records(store, ref):
    store.save({}, 2)
    for step in range(1, 6):
        store.record({"g": np.ones(2)}, step)
    store.rewind(ref)
    assert list(means(store)) == [*range(1, ref + 1)]
    assert len(files(store)) == ref


def test_the_first_nan_is_that_of_a_record_or_a_checkpoint(store):
    store.save({"w": np.ones(2)}, 1)
    store.record({"grads": {"a": np.ones(2)}, "loss": float("nan")}, 2)
    store.save({"w": np.full(2, np.nan)}, 3)
    store.record({"grads": {"a": np.full(2, np.inf)}}, 4)
    assert store.first_nonfinite() == (2, ["loss"])
    assert store.first_nonfinite("!loss") == (3, ["w"])
    assert store.first_nonfinite(lambda path, x: x.shape == (2,) and "a" in path)[0] == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (({"a": "text"}, 1), "Nothing was recorded"),
        ((np.ones(2), -1), "step"),
        ((1.0, 1.5), "step"),
    ],
)
def test_what_cannot_be_recorded_is_refused(store, arguments, words):
    with pytest.raises(ValueError, match=words):
        store.record(*arguments)
    assert not os.path.exists(store.directory)


def test_damage_costs_one_record_and_never_gives_a_wrong_figure(store):
    for step in (1, 2):
        store.record({f"w{i}": RNG.random(9) for i in range(40)}, step, metrics={"loss": 0.5})
    file, source, chance = files(store)[0], f"{store.directory}/records@1", random.Random(0)
    with open(file, "rb") as stream:
        sound, expected = stream.read(), store.history()
    for at in [*range(40), *chance.sample(range(len(sound)), 80)]:
        flipped = sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]
        for data in (flipped, sound[:at]):
            with open(file, "wb") as stream:
                stream.write(data)
            with pytest.raises(pt.CorruptCheckpointError):
                pt.stats(source)
            with warnings.catch_warnings(record=True, action="always") as said:
                found = store.history()
            assert found == [x for x in expected if x["step"] == 2 or not said]
    assert "unreadable" in {x.kind for x in pt.check(store)}


def _kill_at_each_call(folder, action):
    def act(number, store):
        before_call(number, CHANGING, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        store.rewind(1) if action == "rewind" else store.record(np.ones(2), 4)

    states = []
    for number in itertools.count():
        store = pt.Store(folder / str(number))
        for step in (1, 2, 3):
            store.record(np.ones(2), step)
        try:
            forked(act, number, store)
        except Died:
            states.append(list(means(store)))
            store.record(np.ones(2), 9)
            assert list(means(store)) == [*states[-1], 9]
            assert not debris(folder / str(number))
        else:
            return states


@pytest.mark.slow
@pytest.mark.parametrize(("action", "after"), [("record", [1, 2, 3, 4]), ("rewind", [1])])
def test_a_kill_before_any_call_leaves_the_old_records_or_the_new(tmp_path, action, after):
    states = isolated(_kill_at_each_call, tmp_path, action)
    assert [state for state, _ in itertools.groupby(states)] == [[1, 2, 3], after]


def test_records_work_in_a_bucket_with_a_few_requests_each(s3):
    store, counts = pt.Store(s3.url, **s3.watched), []
    for step in range(1, 5):
        s3.requests.clear()
        store.record({"g": np.full(2, step)}, step)
        counts.append(len(s3.requests))
    assert counts[1] == counts[3] <= 3
    store.rewind(3)
    assert means(store) == {1: 1, 2: 2, 3: 3}


def test_the_frozen_records_read_as_they_were_written(tmp_path):
    store = pt.Store(shutil.copytree(REPOSITORY / "tests/frozen/v1/store-records", tmp_path / "s"))
    assert (store.steps(), means(store, "grads/w")) == ([10], {5: 5.5, 10: 10.5, 15: 15.5})
    assert [(x["step"], x["loss"]) for x in store.log()] == [(5, 0.2), (10, 0.1), (15, 0.0625)]
    assert dict(pt.stats(f"{store.directory}/records@5")) == dict(pt.stats(frozen.recorded(5)))


def test_trouble_is_listed_from_where_it_began(store):
    for step in range(1, 21):
        growth = 3.0 ** max(step - 12, 0) if step < 20 else np.nan
        after = 1 if step < 20 else np.nan
        layers = {"first": 1, "second": growth, "third": after}
        tree = {"weights": {"w": np.full(4, after)}, "grads": {"w": RNG.random(4) * 9 * after}}
        tree["activations"] = {name: np.full(4, float(x)) for name, x in layers.items()}
        store.record(tree, step, metrics={"loss": after})
    found = pt.check(store)
    assert [(x.step, x.kind, x.path) for x in found] == [
        (14, "norm_jump", "activations/second"),
        *((20, "nan", f"activations/{name}") for name in ("second", "third")),
        *((20, "nan", x) for x in ("grads/w", "weights/w", "metrics/loss")),
    ]
    assert "first shows at step 14, in activations/second." in repr(found)
    store.rewind(12)
    assert not pt.check(store)


def test_a_lasting_jump_and_a_dead_gradient_are_found_and_a_spike_is_not(store):
    for step in range(1, 11):
        scales = {"spike": 1e4 if step == 6 else 1, "dead": step < 7, "up": 1e3 if step > 7 else 1}
        store.record({"grads": {k: np.full(4, float(x)) for k, x in scales.items()}}, step)
    found = [(x.step, x.kind, x.path) for x in pt.check(store)]
    assert found == [(8, "norm_jump", "grads/up"), (7, "all_zero", "grads/dead")]


def test_a_weight_that_compounds_is_found_and_one_that_grows_as_usual_is_not(store):
    for step in range(1, 61):
        scales = {"compound": 1.1**step, "linear": step, "root": step**0.5}
        store.record({"weights": {k: np.full(4, float(x)) for k, x in scales.items()}}, step)
    assert [(x.step, x.path) for x in pt.check(store)] == [(50, "weights/compound")]


def test_a_rise_that_levelled_off_is_not_blamed_for_a_later_nan(store):
    for step, scale in enumerate([1, 1, 1, 1, 5, 5, 5, 5, 5, 5, np.nan], 1):
        store.record({"activations": {"out": np.full(4, float(scale))}}, step)
    assert [(x.step, x.kind) for x in pt.check(store)] == [(11, "nan")]
