import math
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import pytree_nb as pt


@pytest.fixture(params=["zarr", "hdf5"])
def store(request, tmp_path):
    return pt.Store(tmp_path / "run", format=request.param, best=("loss", "min"))


def weights(seed, shape=(40, 30)):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def spoil_weights(store):
    """Overwrite every stored array, so that reading any would fail its checksum."""
    for step in store.steps():
        path = Path(store.open(step).path)
        spans = [(file, 0, file.stat().st_size) for file in path.glob("params/*/c.*")]
        if path.is_file():
            with h5py.File(path) as file:
                spans = [(path, x.id.get_offset(), x.nbytes) for x in file["params"].values()]
        for file, start, size in spans:
            with open(file, "r+b") as stream:
                stream.seek(start)
                stream.write(b"\x55" * size)
        with pytest.raises(pt.CorruptCheckpointError) as caught:
            pt.verify(store.open(step))
        assert sorted(caught.value.paths) == sorted(pt.stats(store.open(step)))


def spoil_manifest(store, step):
    path = Path(store.open(step).path)
    file = path if path.is_file() else path / "zarr.json"
    file.write_bytes(file.read_bytes().replace(b"about", b"abuot"))


def findings(source, where=None):
    return [(found.kind, found.path, found.step) for found in pt.check(source, where)]


def test_a_divergence_is_traced_without_reading_any_weight(store):
    trees = {step: {"a": weights(step), "c": weights(step + 1)} for step in (10, 20, 30, 40)}
    trees[20]["a"] *= 100
    trees[30]["a"][3, 4] = np.inf
    trees[40]["a"][:2] = trees[40]["c"][0] = np.nan
    for step, tree in trees.items():
        store.save({"params": tree}, step, metrics={"loss": step / 10})
    sound = findings(store)
    spoil_weights(store)

    assert store.first_nonfinite() == (30, ["params/a"])
    assert store.first_nonfinite("*c") == (40, ["params/c"])
    assert [row["nonfinite"] for row in store.log()] == [0, 0, 1, 2]
    history = pd.DataFrame(store.history()).set_index(["path", "step"])
    assert len(history) == 8
    for (path, step), row in history.iterrows():
        values = trees[step][path.removeprefix("params/")].astype("f8")
        finite = values[np.isfinite(values)]
        assert (row["nan"], row["inf"]) == (np.isnan(values).sum(), np.isinf(values).sum())
        expected = [finite.min(), finite.max(), finite.mean(), finite.std(), np.linalg.norm(finite)]
        assert list(row[["min", "max", "mean", "std", "l2"]]) == pytest.approx(expected, rel=1e-12)
    assert sound == [
        ("norm_jump", "params/a", 20),
        ("nan", "params/a", 30),
        ("nan", "params/c", 40),
    ]
    assert findings(store)[-1] == ("unreadable", "", 40)


def test_check_does_not_pass_a_step_by_the_statistics_of_weights_that_are_gone(store):
    store.save({"params": {"a": weights(0)}}, 1)
    assert findings(store) == []
    spoil_weights(store)
    assert findings(store) == [("unreadable", "", 1)]
    with pytest.raises(pt.CorruptCheckpointError):
        pt.check(f"{store.directory}@1")


@pytest.mark.parametrize("rename", [None, {"params": "other"}])
def test_a_damaged_copy_is_not_called_the_same(store, tmp_path, rename):
    store.save({"params": {"a": weights(0)}}, 1)
    pt.save(store, copy := tmp_path / "copy.zarr", rename=rename)
    assert not pt.diff(store, copy, rename=rename)
    spoil_weights(store)
    for pair in [(store, copy), (copy, store)]:
        with pytest.raises(pt.CorruptCheckpointError):
            pt.diff(*pair)


def test_chunks_that_two_steps_share_are_compared_without_reading_them(tmp_path):
    store = pt.Store(tmp_path / "run")
    store.save({"params": {"a": weights(0), "c": weights(1)}}, 1)
    store.save({"params": {"a": weights(0), "d": weights(1)}}, 2)
    spoil_weights(store)
    found = pt.diff(f"{store.directory}@1", store)
    assert (found.changed, found.renamed) == ({}, {"params/c": "params/d"})


def test_the_log_has_a_record_for_each_step(store):
    start = time.time()
    store.save({"w": weights(0)}, 1, metrics={"loss": 0.5}, tags=["warm"])
    store.save({"w": weights(0)}, 2, metrics={"loss": math.nan, "accuracy": 0.75})
    frame = pd.DataFrame(store.log().records())
    assert list(frame["step"]) == [1, 2]
    assert list(frame["best"]) == [True, False]
    assert list(frame["tags"]) == [["warm"], []]
    assert list(frame["nbytes"]) == [4800, 4800]
    assert list(frame["new_bytes"]) == [4800, 0 if store.format == "zarr" else 4800]
    assert (frame["loss"][0], frame["accuracy"][1]) == (0.5, 0.75)
    assert start - 1 <= frame["time"][0].timestamp() <= time.time()
    header, first, second = (line.split() for line in repr(store.log()).splitlines()[1:])
    assert header[:4] == ["step", "time", "loss", "accuracy"]
    assert {"0.5", "best", "warm"} <= set(first) and "NaN" in second


def test_a_metric_named_like_a_column_hides_nothing(store):
    store.save({}, 7, metrics={"step": 1.5, "metrics/step": 2.5})
    (row,) = store.log()
    assert (row["step"], row["metrics/metrics/step"], row["metrics/step"]) == (7, 1.5, 2.5)


def test_an_empty_store_has_empty_answers(store):
    assert store.log() == store.history() == []
    assert findings(store) == [("unchecked", "", None)]
    assert store.first_nonfinite() is None


def test_history_follows_a_tree_that_grows(store):
    store.save({"body": weights(0)}, 1)
    store.save({"body": weights(1), "head": weights(2), "name": "run"}, 2)
    rows = [(row["path"], row["step"]) for row in store.history()]
    assert rows == [("body", 1), ("body", 2), ("head", 2)]
    assert [row["step"] for row in store.history("head")] == [2]
    for ask in (store.history, store.first_nonfinite):
        with pytest.raises(ValueError, match="Did you mean head"):
            ask("haed")


def test_an_unreadable_step_is_named_and_the_others_still_answer(store):
    for step in (1, 2, 3):
        store.save({"w": weights(step) * (np.nan if step == 3 else 1)}, step)
    spoil_manifest(store, 2)
    assert [row["error"] is None for row in store.log()] == [True, False, True]
    with pytest.warns(UserWarning, match="Step 2 cannot be read") as caught:
        assert [row["step"] for row in store.history()] == [1, 3]
    assert [warning.filename for warning in caught] == [__file__]
    assert findings(store) == [("nan", "w", 3), ("unreadable", "", 2)]


@pytest.mark.parametrize("where", [None, "w"])
@pytest.mark.parametrize("nan_at", [None, 1, 3])
def test_the_first_nan_is_told_only_if_no_unreadable_step_may_have_an_earlier(store, nan_at, where):
    for step in (1, 2, 3):
        store.save({"w": weights(step) * (np.nan if step == nan_at else 1)}, step)
    spoil_manifest(store, 2)
    if nan_at == 1:
        assert store.first_nonfinite(where) == (1, ["w"])
    else:
        with pytest.raises(pt.CheckpointError, match=r"(?s)cannot be told.*Step 2 cannot be read"):
            store.first_nonfinite(where)


@pytest.mark.parametrize("where", ["!*", lambda path, leaf: False])
def test_a_selection_of_nothing_is_no_all_clear(store, where):
    store.save({"w": weights(0) * np.nan}, 1)
    assert findings(store, where) == [("unchecked", "", None)]
    with pytest.raises(ValueError, match="takes no leaf"):
        store.first_nonfinite(where)


def test_a_nan_in_a_structured_array_is_found(store):
    for step, value in enumerate([1, np.nan]):
        store.save({"w": weights(step), "buffer": np.array([(1, value)], "i4, f4")}, step)
    assert store.first_nonfinite() == (1, ["buffer"])
    assert findings(store) == [("nan", "buffer", 1)]


def test_a_leaf_that_stops_changing_is_found_but_a_frozen_one_is_not(store):
    for step in range(5):
        tree = {"live": weights(step), "stuck": weights(min(step, 2)), "frozen": weights(9)}
        store.save(tree | {"epoch": np.full(2, min(step, 1))}, step)
        assert findings(store) == ([("stopped_changing", "stuck", 2)] if step == 4 else [])
    assert findings(store.directory) == findings(store)
    assert findings(store, "live") == findings(f"{store.directory}@latest") == []


def test_a_collapsed_norm_is_a_jump_but_growth_from_zero_and_moments_are_not(store):
    for step, scale in enumerate([0, 1e-4, 1e-2]):
        grown = weights(step) * scale
        tree = {"lora_B": grown, "bias": grown[0] + 1e-6, "mu": {"w": weights(step) * 100.0**step}}
        store.save(tree | {"w": weights(step) / (1 + 50 * (step == 2))}, step)
    assert findings(store) == [("norm_jump", "w", 2)]


def test_a_nan_that_went_away_is_a_finding_beside_the_one_that_stayed(store):
    for step, scale in enumerate([np.nan, 1, np.nan, np.nan]):
        store.save({"w": weights(step) * scale}, step)
    assert findings(store) == [("nan", "w", 0), ("nan", "w", 2)]
    assert pt.check(store)[0].message == "it holds NaN until step 1"
    assert store.first_nonfinite() == (0, ["w"])


def test_a_healthy_training_run_is_quiet(tmp_path):
    import torch

    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    store = pt.Store(tmp_path / "run", format="hdf5")
    for step in range(101):
        if step % 20 == 0:
            store.save({"model": model, "optimizer": optimizer}, step)
        x = torch.randn(64, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1].sin()).backward()
        optimizer.step()
    assert findings(store) == []
