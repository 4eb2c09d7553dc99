"""Arrays that span two real processes, of jax.distributed and of torch.distributed."""

import json
import shutil
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import zarr
from exact import assert_same
from host_scenarios import LARGE, large, own_state, two_layers, weights
from s3 import Server
from two_hosts import run_together

import pytree_nb as pt

pytestmark = pytest.mark.slow
OWN = {"jax": [], "torch": ["uneven", "sharded_model", "empty_share", "monitors"]}
SHARED = [
    *("round_trip", "from_elsewhere", "traffic", "store", "bucket", "taken_path", "as_hdf5"),
    *("unstorable_in_one", "differing_shapes", "differing_paths", "differing_values", "overwrite"),
    *("differing_keys", "differing_ties", "differing_history", "step_in_one", "lost_chunk"),
    *("nothing_selected_in_one", "bad_metric", "bad_metric_in_background", "skipped_steps"),
    *("skipped_file", "skipped_folder", "skipped_by_0", "skipped_by_1", "failure_seen_by_one"),
    *("live_shards", "step_in_none", "other_count", "every_rank_saves", "every_rank_records"),
    *("abandoned_calls", "late_chunk", "death"),
]


class Run:
    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder
        other = torch.from_numpy if engine == "jax" else jnp.asarray
        pt.save(pt.map(other, weights()), folder / "elsewhere.zarr")
        self.outcomes = run_together(engine, folder, OWN[engine] + SHARED)

    def __getitem__(self, scenario):
        return [outcomes.get(scenario) for outcomes in self.outcomes]

    def values(self, scenario):
        assert all("value" in outcome for outcome in self[scenario]), self[scenario]
        return [outcome["value"] for outcome in self[scenario]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    done = {}
    with closing(Server(tmp_path_factory.mktemp("minio"))) as server:
        for engine in OWN:
            folder = tmp_path_factory.mktemp(engine)
            options = {k: v for k, v in server.options().items() if k != "retry_config"}
            (folder / "bucket.json").write_text(json.dumps([f"s3://bucket/{engine}.zarr", options]))
            done[engine] = Run(engine, folder)
    return done


@pytest.fixture(params=OWN)
def run(request, runs):
    return runs[request.param]


def test_each_process_gets_its_shards_back_on_the_same_layout_or_another(run):
    assert run.values("round_trip") == [[True, True]] * 2


def test_the_checkpoint_opens_in_one_process_and_in_plain_zarr(run):
    path = run.folder / "model.zarr"
    found = pt.restore(path, to="numpy")
    assert_same(found, weights() | {"tied": weights()["grid"], "plain": np.arange(3), "step": 7})
    assert found["tied"] is found["grid"]
    pt.verify(path)
    for name, values in weights().items():
        assert_same(zarr.open_group(path, mode="r")[name][...], values)
    native = jnp.asarray if run.engine == "jax" else torch.from_numpy
    assert_same(pt.restore(path)["grid"], native(weights()["grid"]))


def test_a_checkpoint_of_one_process_of_the_other_framework_is_restored_in_shards(run):
    assert run.values("from_elsewhere") == [True, True]


def test_uneven_and_empty_shards(runs):
    run = runs["torch"]
    assert run.values("uneven") == [[True] * 6] * 2
    for name, values in weights((7, 5)).items():
        assert_same(zarr.open_group(run.folder / "uneven-7.zarr", mode="r")[name][...], values)


def test_a_fully_sharded_model_and_its_optimizer_train_on_as_if_unbroken(runs):
    for unbroken, resumed in runs["torch"].values("sharded_model"):
        assert resumed == unbroken
        assert len(set(unbroken)) == 3


@pytest.mark.parametrize("engine", OWN)
def test_a_live_sharded_tree_is_refused_with_its_path_and_a_way_on_that_works(runs, engine):
    start = "Cannot read 'w': part of it is on other hosts. Call pt.save"
    for errors in runs[engine].values("live_shards"):
        assert [text[: len(start)] for text in errors[:3]] == [start] * 3
        assert "parts of 'w' are in other processes. Have every process call pt.save" in errors[3]


def test_a_model_sharded_over_tensor_parallelism_is_saved_in_its_true_order(tmp_path):
    outcomes = run_together("torch", tmp_path, ["sharded_twice"], size=4)
    assert outcomes == [{"sharded_twice": {"value": True}}] * 4
    assert_same(pt.restore(tmp_path / "twice.zarr"), two_layers(torch, 0).state_dict())


def test_each_process_writes_and_reads_half_and_a_replica_is_written_once(run):
    half = np.prod(LARGE) * 4 / 2
    for counts in run.values("traffic"):
        assert counts == pytest.approx([half] * 3, rel=0.02)
    for name in ("columns", "replicated"):
        assert_same(pt.restore(run.folder / f"{name}.zarr", to="numpy")["w"], large())


def test_a_store_gets_one_step_from_both_with_statistics_of_the_whole(run):
    assert run.values("store") == [[[0, 1, 2], [1, 2], {"bad": 2}, [2, ["rows"]]]] * 2
    store = pt.Store(run.folder / "run")
    (record, _) = store.history("grid")
    assert record["mean"] == pytest.approx(weights()["grid"].mean(dtype="f8"))
    assert record["max"] == weights()["grid"].max()
    assert [row["new_bytes"] for row in store.log() if row["step"] == 1] == [0]


def test_both_save_to_a_bucket(run):
    assert run.values("bucket") == [True, True]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("taken_path", "Pass overwrite=True"),
        ("as_hdf5", "need Zarr"),
        ("unstorable_in_one", "'step': an object cannot be stored"),
        ("differing_shapes", "differ in their arrays' paths, shapes"),
        ("differing_paths", "All must save to the same path"),
        ("differing_keys", "or in the keys beside them"),
        ("differing_ties", "All must save the same tree"),
        ("step_in_one", "needs the step's number"),
        ("step_in_none", "needs the step's number"),
        ("nothing_selected_in_one", "takes none of the tree's leaves"),
        ("lost_chunk", "that another process wrote are not there"),
    ],
)
def test_a_failure_in_one_process_is_raised_in_both(run, scenario, message):
    assert all(message in outcome.get("error", "") for outcome in run[scenario]), run[scenario]
    assert not list(run.folder.glob("refused*"))


def test_each_process_gets_its_own_values_back_unless_it_asks_for_anothers(run):
    assert run.values("differing_values") == [[0, 0, 0], [1, 1, 0]]
    assert run.values("differing_history") == [[0.5], []]
    assert run.values("overwrite") == [None, None]
    assert pt.open(run.folder / "differing.zarr")["step"] == 8


def test_a_single_process_reads_the_values_of_process_0_or_of_the_one_it_names(run):
    store = pt.Store(run.folder / "differing")
    for rank, options in enumerate([{}, {"process": 1}]):
        found = store.restore(where="own/large", **options)
        assert_same(found["own"]["large"], own_state(rank)["large"])
    with pytest.raises(pt.CheckpointError, match=r"process= is from 0 to 1"):
        store.restore(process=2)
    assert store.log()[0]["nonfinite"] == 2
    assert store.first_nonfinite()[0] == 1 and "own/large" in str(pt.check(store.open()))
    assert store.open()._contents.manifest.about.nbytes == 2 * 4_400_000 + 16 + 24


def test_a_save_by_one_process_does_not_drop_the_values_of_the_others(run, tmp_path):
    store = pt.Store(shutil.copytree(run.folder / "differing", tmp_path / "run"))
    with pytest.raises(pt.CheckpointError, match="would lose the others'"):
        store.save(pt.map(np.copy, store.open()), 1, overwrite=True)
    store.save(store.open(), 1, overwrite=True)
    pt.save(store, tmp_path / "copy.h5", where="own")
    for copy in (store, tmp_path / "copy.h5"):
        own = pt.restore(copy, where=["own/large", "own/seen"], process=1)["own"]
        assert_same(own, {name: own_state(1)[name] for name in ("large", "seen")})
    next(tmp_path.glob("run/step-*/_pytree_process/1/*/c.0")).unlink()
    with pytest.raises(pt.CorruptCheckpointError, match="own/large"):
        pt.verify(store)
    store.save(store.open(), 1, where="w", overwrite=True)
    pt.verify(store)


def test_another_count_of_processes_is_refused_only_the_values_that_differed(run):
    for refusal, shared, chosen in run.values("other_count"):
        assert "saved by 3 processes, and this job has 2" in refusal
        assert "own/generator" in refusal and "pass process=0" in refusal
        assert (shared, chosen) == (["w", "own"], 0)


def test_the_second_rank_that_saves_the_same_step_alone_is_refused(run):
    (*refusals, later, own), first = run.values("every_rank_saves")
    assert all("by rank 0: rank 1 saves" in refusal for refusal in refusals), refusals
    assert (first, later, own) == ([0, 5, 6, 0], 7, 0)
    store = pt.Store(run.folder / "every_rank")
    assert [store.restore(step)["rank"] for step in store.steps()] == [1, 1, 1, 0]


def test_no_rank_replaces_the_record_of_another(run):
    (leaves, metrics, named), first = run.values("every_rank_records")
    assert "by rank 0: rank 1 records the leaf x" in leaves
    assert "by rank 0: rank 1 records the metric loss" in metrics
    assert '{f"rank{rank}": tree}' in leaves and [named, *first] == [None] * 4
    store = pt.Store(run.folder / "every_rank_records")
    nans = {row["path"]: row["nan"] for row in store.history()}
    assert nans == {"x": 2, "y1": 0, "rank0/x": 0, "rank1/x": 2}


def test_a_store_gets_the_records_of_the_first_rank_that_monitors_into_it(runs):
    run = runs["torch"]
    assert run["monitors"] == [{"value": None}] * 2
    for name, rank in [("monitored", 0), ("monitored-0", 0), ("monitored-1", 1)]:
        store = pt.Store(run.folder / name)
        assert [row["rank"] for row in store.log()] == [rank]
        assert [row["mean"] for row in store.history("grads")] == [1, 1]


def moments(path):
    """For each step, the different numbers in its shards."""
    store = pt.Store(path)
    return {step: set(store.restore(step, to="numpy")["w"]) for step in store.steps()}


@pytest.mark.parametrize("scenario", ["bad_metric", "bad_metric_in_background"])
def test_a_bad_metric_in_one_process_fails_that_save_in_both_and_no_other(run, scenario):
    for first, failure, last in run.values(scenario):
        assert [first, last] == [1, 3]
        assert "A metric is a name and one real number" in failure
    assert moments(run.folder / scenario) == {1: {1}, 3: {3}}


def test_a_step_that_one_process_skips_fails_and_the_next_is_saved(run):
    first, second = run.values("skipped_steps")
    assert "process 1 has gone on to" in first.pop(1)
    assert "process 0 has gone on to" in second.pop(2)
    assert first == second == [1, 3, 5]
    assert moments(run.folder / "skipped_steps") == {1: {1}, 3: {3}, 5: {5}}


@pytest.mark.parametrize("scenario", ["skipped_file", "skipped_folder"])
def test_after_one_process_skips_a_path_both_fall_into_step_again(run, scenario):
    for outcomes in run.values(scenario):
        assert outcomes[-2:] == [None, None]
        assert all("process" in failure for failure in outcomes[:-2])
    paths = sorted((run.folder / scenario).rglob("*.zarr"))
    assert [set(pt.restore(path, to="numpy")["w"]) for path in paths] == [{3}, {4}]


@pytest.mark.parametrize("skipper", [0, 1])
def test_a_save_that_nobody_joined_is_not_taken_for_the_next(run, skipper):
    scenario = f"skipped_by_{skipper}"
    outcomes = run.values(scenario)
    assert "did not join within 0.3 s" in outcomes[1 - skipper].pop(0)
    for refusal, next_save in outcomes:
        assert "may hold different moments" in refusal and next_save is None
    assert not (run.folder / f"{scenario}.zarr").exists()


def test_the_call_of_a_process_that_has_gone_is_not_believed(run):
    assert run.values("abandoned_calls") == [None, None]
    assert moments(run.folder / "abandoned_calls") == {0: {0}, 1: {1}}


def test_a_background_failure_that_one_process_raises_late_keeps_both_in_step(run):
    for failure, step in run.values("failure_seen_by_one"):
        assert "No space left" in failure
        assert step == 3
    assert moments(run.folder / "failure_seen_by_one") == {3: {3}}


def test_a_chunk_that_reaches_a_bucket_after_its_save_failed_is_no_step(run):
    for failure, left, retried in run.values("late_chunk"):
        assert "Input/output error" in failure
        assert (left, retried) == ([1], [3] * 4)


def test_a_selection_of_which_one_process_holds_nothing_is_saved(runs):
    assert runs["torch"].values("empty_share") == [weights((1, 3))["rows"].tolist()] * 2


def test_when_a_process_dies_nothing_is_committed_and_the_other_fails(run):
    survivor, dead = run["death"]
    assert dead is None
    assert "process 1 gave no sign of life for 3 s" in survivor["error"]
    assert pt.open(run.folder / "model.zarr")["step"] == 7
    assert not list(run.folder.glob(".pytree-*"))
