"""Every logged value belongs to the run, and every step of it is found."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("error::pytree_nb.PytreeWarning")
TREE = {"w": np.ones(2)}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def curve(run, name="loss"):
    return {x["step"]: x[name] for x in pt.open_run(run).log() if x.get(name) is not None}


def trainer_step(step, history, moment=1.0, **state):
    folder = Path(f"out/checkpoint-{step}")
    pt.save({"w": np.eye(3, dtype="f4") * step}, folder / "model.safetensors")
    torch.save({"state": {0: {"exp_avg": torch.full((3,), moment)}}}, folder / "optimizer.pt")
    (folder / "config.json").write_text('{"model_type": "x"}')
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history, **state}))
    return folder


def lightning_step(name, step, batches=None, **more):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    loops = {"fit_loop": {"epoch_loop.state_dict": {"_batches_that_stepped": batches or step}}}
    state = {"global_step": step, "state_dict": {"w": torch.ones(2)}, "loops": loops}
    torch.save(state | more, name)


def test_pruning_changes_no_curve_and_a_rewind_or_a_new_start_takes_its_part():
    store = pt.Store("run", keep_last=2)
    for step in range(1, 7):
        store.save(TREE, step, metrics={"loss": step}, tags=["three"] * (step == 3))
    assert (store.steps(), curve(store)) == ([3, 5, 6], {n: n for n in range(1, 7)})
    pt.verify(store)
    store.rewind(3)
    assert curve(store) == {1: 1, 2: 2, 3: 3}
    store.delete(3)
    store.save(TREE, 2, metrics={"loss": 9})
    assert curve(store) == {1: 1, 2: 9}


def test_a_long_log_prints_its_checkpoints_and_what_happened_between_them():
    history = [{"step": n, "loss": {700: 500.0, 801: np.nan}.get(n, 1.0)} for n in range(1, 3001)]
    for step in (1000, 2000, 3000):
        trainer_step(step, history[:step])
    log = pt.log("out")
    lines = repr(log).splitlines()
    assert len(log.records()) == 3000
    assert [line.split()[0] for line in lines[1:5]] == ["step", "1000", "2000", "3000"]
    assert "highest 500 at step 700" in lines[5] and "first NaN at step 801" in lines[5]
    assert "checkpoint-2000" in log._repr_html_()
    (found,) = [x for x in pt.check("out") if x.kind == "nan"]
    assert (found.path, found.step, found.message) == (
        "metrics/loss",
        801,
        "it is NaN until step 802",
    )


def test_a_plot_of_a_long_log_is_thinned_and_shows_its_spike_and_its_nan():
    values = {12_345: 500.0, 23_456: np.nan}
    trainer_step(50_000, [{"step": n, "loss": values.get(n, 1 / n)} for n in range(1, 50_001)])
    axes = pt.log("out").plot("loss")
    steps, drawn = axes.lines[0].get_data()
    assert len(steps) < 10_000 and drawn[list(steps).index(12_345)] == 500
    assert axes.collections[0].get_offsets()[:, 0].tolist() == [23_456]


def test_the_zero_that_a_trainer_logs_for_a_loss_of_nan_is_not_its_best():
    lines = [(1, 2.0, 1.0), (2, 0.0, np.nan), (3, 0.0, np.nan)]
    history = [{"step": n, "loss": loss, "grad_norm": norm} for n, loss, norm in lines]
    for step in (1, 3):
        trainer_step(step, history[:step])
    np.testing.assert_equal(curve("out"), {1: 2, 2: np.nan, 3: np.nan})
    assert pt.runs("out", best=("loss", "min"))[0]["best_step"] == 1


def test_a_trainers_step_is_all_its_files():
    folders = [trainer_step(n, [], moment) for n, moment in {1: 1.0, 2: np.nan, 3: np.nan}.items()]
    sizes = [sum(x.stat().st_size for x in folder.iterdir()) for folder in folders]
    assert [row["nbytes"] for row in pt.log("out")] == sizes
    (folders[0] / "scheduler.pt").write_bytes(b"PK\3\4 cut off")
    found = [(x.kind, x.path, x.step) for x in pt.check("out")]
    assert found == [("nan", "optimizer.pt/state/0/exp_avg", 2), ("unreadable", "", 1)]


def test_a_trainer_whose_checkpoints_were_deleted_keeps_the_log_that_it_saved_at_the_end():
    folder = trainer_step(2, [{"step": 1, "loss": 0.5}])
    shutil.copy(folder / "trainer_state.json", "out")
    shutil.rmtree(folder)
    assert (pt.open_run("out").steps(), curve("out")) == ([], {1: 0.5})


CSV = "acc,loss,step\n,0.5,0\n0.9,0.25,1\n0.75,,2\n"
SAME = {
    "byte order mark": "\ufeff" + CSV,
    "no last newline": CSV[:-1],
    "Windows": CSV.replace("\n", "\r\n"),
    "old Mac": CSV.replace("\n", "\r"),
    "NA": CSV.replace("\n,", "\nNA,").replace(",,", ",#N/A,"),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "steps as floats": CSV.replace(",1\n", ",1.0\n"),
    "spaces": CSV.replace(",", " , "),
    "quotes": "".join('"' + x.replace(",", '","') + '"\n' for x in CSV.split()),
    "a title": "My run\n\n" + CSV,
    "a hint for Excel": "sep=,\n" + CSV,
    "empty rows": CSV.replace("\n", "\n\n,,\n"),
    "empty columns": CSV.replace("\n", ",,\n"),
    "row numbers": "".join(f"{i or ''},{x}\n" for i, x in enumerate(CSV.split())),
    "a repeated header": CSV.replace("0.75", "acc,loss,step\n0.75"),
    "another order": "\n".join([CSV.split()[0], *CSV.split()[:0:-1]]),
    "a column of remarks": CSV.replace("step", "step,remark").replace(",1\n", ",1,good\n"),
}
REFUSED = {
    "UTF-16": (CSV.encode("utf-16"), "not UTF-8"),
    "no step": (CSV.replace("step", "iteration").encode(), "no column called step"),
    "percent": (CSV.replace("0.25", "25%").encode(), "line 3 has '25%' for loss"),
    "unquoted decimal comma": (CSV.replace("0.25", "0,25").encode(), "line 3 has 4 cells"),
    "half a step": (CSV.replace(",1\n", ",1.5\n").encode(), "line 3 has no whole number"),
    "thousands": (b"loss;step\n0,5;1.000\n", "line 2 has '1.000' for step"),
    "NaN for empty": (b"acc,loss,step\nNaN,0.5,0\n0.9,NaN,0\n", "empty cells were saved as NaN"),
    "one name twice": (CSV.replace("acc", "loss").encode(), "two columns are called 'loss'"),
}


@pytest.fixture
def metrics_file():
    for step in (1, 2):
        lightning_step(f"run/checkpoints/epoch=0-step={step}.ckpt", step)
    return Path("run/metrics.csv")


@pytest.mark.parametrize("form", SAME)
def test_a_metrics_file_that_was_saved_again_reads_the_same(metrics_file, form):
    metrics_file.write_bytes(SAME[form].encode())
    assert (curve("run"), curve("run", "acc")) == ({1: 0.5, 2: 0.25}, {2: 0.9, 3: 0.75})
    assert pt.open_run("run", best=("loss", "min")).resolve("best") == 2


@pytest.mark.parametrize("form", REFUSED)
def test_a_metrics_file_that_cannot_be_read_names_the_cause_and_no_best_step(metrics_file, form):
    data, cause = REFUSED[form]
    metrics_file.write_bytes(data)
    with pytest.warns(pt.PytreeWarning) as warned:
        pt.log("run")
    assert cause in str(warned[0].message)
    with pytest.raises(pt.CheckpointError, match=cause):
        pt.open_run("run", best=("loss", "min")).resolve("best")
    assert pt.restore("run@2")["global_step"] == 2


def test_a_line_that_is_being_written_is_left_out_and_said_to_be(metrics_file):
    metrics_file.write_text(CSV + "0.1,0.")
    assert curve("run", "acc") == {2: 0.9, 3: 0.75}
    assert "last line, 5, is incomplete" in repr(pt.log("run"))


def test_a_logger_that_counts_batches_is_kept_apart_from_two_optimizers_steps():
    lightning_step("run/checkpoints/epoch=0-step=4.ckpt", 4, batches=2, epoch=0)
    Path("run/metrics.csv").write_text("epoch,loss,step\n0,4,0\n0,3,1\n1,2,2\n1,1,3\n")
    assert "loss" not in pt.open("run@4").metrics
    assert curve("run", "logger/loss") == {1: 4, 2: 3, 3: 2, 4: 1}


@pytest.mark.parametrize("start", ["epoch={}-val/", "val/", "epoch={}-val/acc=1-val/"])
@pytest.mark.every_case
def test_the_subfolders_that_a_slash_in_a_metrics_name_makes_hold_steps(start):
    names = [f"{start.format(epoch)}loss=0.{9 - epoch}.ckpt" for epoch in range(3)]
    callback = {"monitor": "val/loss", "best_model_path": f"/old/place/{names[1]}"}
    for epoch, name in enumerate(names):
        lightning_step(f"run/checkpoints/{name}", 2 * epoch + 2, callbacks={"a": callback})
    assert (pt.open_run("run").steps(), pt.open("run@best").step) == ([2, 4, 6], 4)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_lightnings_sharded_folder_is_a_step_once_it_has_its_last_file():
    for step in (10, 20):
        folder = f"run/checkpoints/epoch=0-step={step}.ckpt"
        dcp.save({"state_dict": {"w": torch.full((2,), step)}}, checkpoint_id=folder, no_dist=True)
    torch.save({"epoch": 0, "global_step": 10}, "run/checkpoints/epoch=0-step=10.ckpt/meta.pt")
    assert pt.open_run("run").steps() == [10]
    assert pt.open("run")["state_dict/w"][0] == 10


def files(*names):
    Path("run").mkdir(exist_ok=True)
    for name in names:
        torch.save({"w": torch.ones(2)}, f"run/{name}")


@pytest.mark.parametrize(
    "name", ["ckpt-{}.pt", "{}.pt", "gpt2_step{}.pth", "epoch_{}.pth.tar", "model{:04}.ckpt"]
)
def test_a_folder_of_numbered_files_is_a_run(name):
    files(name.format(9), name.format(10), "optimizer-9.pt")
    Path("run/optimizer-10.pt").write_bytes(b"PK\3\4 cut off")
    assert (pt.open_run("run").steps(), pt.open("run").step) == ([9, 10], 10)
    with pytest.raises(pt.CheckpointError, match=r"optimizer-10\.pt"):
        pt.verify("run")


@pytest.mark.parametrize("name", ["seed{}.pt", "consolidated.0{}.pth", "rank_{}.pt", "{}.npy"])
def test_numbers_that_are_no_steps_make_no_run(name):
    files(name.format(0), name.format(1))
    with pytest.raises(pt.CheckpointError, match="not a store or another run"):
        pt.open_run("run")


def test_two_series_of_files_are_not_chosen_between_and_a_later_unnumbered_one_is_named():
    files("model-1.pt", "model-2.pt", "ema-1.pt")
    with pytest.raises(pt.CheckpointError, match="Give a pattern") as raised:
        pt.open("run")
    assert pt.open_run(str(raised.value).split("'")[1]).steps() == [1]
    Path("run/ema-1.pt").rename("run/last.pt")
    for step in (1, 2):
        os.utime(f"run/model-{step}.pt", (step, step))
    with pytest.warns(pt.PytreeWarning, match=r"last\.pt was written later"):
        assert pt.open("run").step == 2


def test_a_pattern_of_whole_runs_is_not_one_run():
    for seed in (1, 2):
        pt.Store(f"runs/seed{seed}").save(TREE, 5)
    with pytest.raises(pt.CheckpointError, match="matches whole runs"):
        pt.open_run("runs/*")
