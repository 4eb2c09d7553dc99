"""TensorBoard's scalars, as real writers leave them, against TensorBoard's own reader."""

import pickle
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("error::pytree_nb.PytreeWarning")
TREE = {"w": np.ones(2)}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, points, tag="loss", **options):
    before = set(Path(folder).glob("events*"))
    with SummaryWriter(folder, **options) as writer:
        for step, value in dict(points).items():
            writer.add_scalar(tag, value, step)
    (file,) = set(Path(folder).glob("events*")) - before
    return file


def curve(run, name="loss"):
    rows = pt.open_run(run).log()
    return {row["step"]: row[name] for row in rows if row.get(name) is not None}


def test_every_scalar_is_what_tensorboard_reads(monkeypatch):
    from pytree_nb.storage._logs import event_file

    monkeypatch.setattr(event_file, "_BLOCK", 500)
    rng, steps = np.random.default_rng(0), [0, 1, 127, 128, 16_383, 16_384, 2**31, 2**40, 2**62]
    with SummaryWriter("run") as writer:
        for step in steps:
            for tag in ("a", "b", "train/é 损失", "long" * 50):
                writer.add_scalar(tag, rng.choice([rng.normal(), 0, np.inf, np.nan]), step)
            writer.add_histogram("weights", rng.normal(size=1000), step)
            writer.add_text("note", "text", step)
    theirs = EventAccumulator("run", {"scalars": 0}).Reload()
    tags = theirs.Tags()["scalars"]
    expected = {tag: {x.step: x.value for x in theirs.Scalars(tag)} for tag in tags}
    np.testing.assert_equal({tag: curve("run", tag) for tag in tags}, expected)
    assert (len(tags), list(expected["a"])) == (4, steps)
    assert not {"weights", "note/text_summary"} & pt.log("run")[0].keys()


@pytest.mark.parametrize("double", [False, True])
def test_a_scalar_that_is_written_as_a_tensor_is_read(double):
    with SummaryWriter("run") as writer:
        for step in range(3):
            writer.add_scalar("loss", step / 4, step, new_style=True, double_precision=double)
    assert curve("run") == {0: 0, 1: 0.25, 2: 0.5}


def test_a_half_written_last_event_is_left_for_later():
    file = write("run", {1: 1, 2: 2, 3: 3})
    whole, run = file.read_bytes(), pt.open_run("run")
    for cut in range(1, 40):
        file.write_bytes(whole[:-cut])
        assert curve("run") == curve(run) == {1: 1, 2: 2}
    file.write_bytes(whole + bytes(100))  # as a crash can leave it
    assert curve("run") == curve(run) == {1: 1, 2: 2, 3: 3}


def test_a_flipped_bit_never_gives_a_wrong_value():
    points = {step: step / 2 for step in range(1, 5)}
    whole = (file := write("run", points)).read_bytes()
    for at in range(len(whole) - 45):  # the last event may be half written
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        with pytest.warns(pt.PytreeWarning, match="tfevents.*damaged"):
            assert curve("run").items() <= points.items()
    assert "unreadable" in [x.kind for x in pt.check("run")]


def test_a_resumed_run_has_only_the_values_that_led_to_its_end():
    write("run", dict.fromkeys(range(1, 8), 1))
    write("run", {4: 2, 5: 2})
    assert curve("run") == {1: 1, 2: 1, 3: 1, 4: 2, 5: 2}
    write("run", {2: 9})  # an evaluation of an earlier checkpoint
    assert curve("run") == {1: 1, 2: 9, 3: 1, 4: 2, 5: 2}
    write("run", {}, purge_step=3)
    assert curve("run") == {1: 1, 2: 9}


def test_subfolders_give_prefixes_only_where_they_tell_curves_apart():
    write("one/tb/exp", {1: 1})
    write("two/logs/train", {1: 1}), write("two/logs/val", {1: 2})
    write("three/runs/Jan01_10-00-00_host", {1: 1}), write("three/runs/Jan01_11-00-00_host", {2: 2})
    for name in ("one", "two", "three"):
        torch.save({"w": torch.ones(2)}, f"{name}/ckpt-1.pt")
    assert (curve("one"), curve("three")) == ({1: 1}, {1: 1, 2: 2})
    assert (curve("two", "train/loss"), curve("two", "val/loss")) == ({1: 1}, {1: 2})


def test_the_summary_of_hyperparameters_replaces_no_value():
    with SummaryWriter("run") as writer:
        writer.add_scalar("loss", 3, 0)
        writer.add_hparams({"lr": 0.1}, {"loss": 1}, run_name=str(time.time()))
    assert (curve("run"), curve("run", "hparams/loss")) == ({0: 3}, {0: 1})


def test_a_plain_loops_files_get_their_metrics_and_a_best_step():
    write("run/tb", {5: 3, 10: 1, 15: 0.5, 20: 2, 25: np.nan})
    Path("run/checkpoints").mkdir()
    for step in (10, 20):
        torch.save({"w": torch.ones(2)}, f"run/checkpoints/model_{step}.pt")
    for folder in ("run", "run/checkpoints"):
        run = pt.open_run(folder, best=("loss", "min"))
        assert (run.resolve("best"), run.open(20).metrics) == (10, {"loss": 2})
        assert [(x.path, x.step) for x in pt.check(folder) if x.kind == "nan"] == [
            ("metrics/loss", 25)
        ]


def test_curves_by_batch_are_kept_apart_from_files_by_epoch():
    write("run", {step: 1 / step for step in range(1, 60)})
    write("run", {1: 3, 2: 1, 3: 2}, "val")
    for epoch in (1, 2, 3):
        torch.save({"w": torch.ones(2)}, f"run/epoch_{epoch}.pth")
    assert pt.open("run@2").metrics.keys() == {"val", "logger/loss"}


def test_a_store_prunes_by_a_logged_metric_and_keeps_the_steps_that_the_log_has_not_reached():
    store = pt.Store("run", keep_last=1, best=("val", "min"))
    write("run/tb", {1: 2, 2: 1, 3: 3}, "val")
    for step in range(1, 7):
        store.save(TREE, step)
    assert (store.steps(), store.resolve("best")) == ([2, 4, 5, 6], 2)
    assert pickle.loads(pickle.dumps(store)).steps() == [2, 4, 5, 6]


def test_without_the_extra_the_log_says_what_it_lacks(monkeypatch):
    from pytree_nb.storage._logs import tensorboard_logs

    write("run", {1: 1})
    pt.Store("run").save(TREE, 1)
    monkeypatch.setattr(tensorboard_logs, "find_spec", lambda name: None)
    assert "pytree-nb[tensorboard]" in repr(pt.log("run"))
    assert "pytree-nb[tensorboard]" in repr(pt.check("run"))


def test_logs_in_a_bucket_are_read(bucket):
    file = write("run", {1: 1, 2: 2})
    bucket.plain(bucket.prefix).put(f"run/tb/{file.name}", file.read_bytes())
    assert curve(pt.open_run(f"{bucket.url}/run", **bucket.direct)) == {1: 1, 2: 2}
