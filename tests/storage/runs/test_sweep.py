"""The table of the runs below a folder."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from reads import reading_weights_fails
from torch.utils.tensorboard import SummaryWriter

import pytree_nb as pt
from pytree_nb.storage._native.stored_array import StoredArray


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(path, losses, value=1.0, options=(), **metadata):
    for step, loss in enumerate(losses, 1):
        tree = {"body": np.arange(5000.0), "head": np.full(2, value * step)}
        given = {"step": step, "metrics": {"loss": loss}, "metadata": metadata, **dict(options)}
        pt.save(tree, path, best=("loss", "min"), **given)


def board(folder, values):
    with SummaryWriter(folder) as writer:
        for step, value in enumerate(values, 1):
            writer.add_scalar("val/loss", value, step)


def by_run(table):
    return {Path(row["run"]).as_posix(): row for row in table.records()}


def test_a_row_has_a_runs_metrics_health_and_the_settings_that_differ(monkeypatch):
    store("s/a", [3, 1, 2], optimizer={"lr": 0.1, "name": "adam"}, steps=3, hub_token="A")
    store("s/deep/b", [3, np.nan], optimizer={"lr": 0.2, "name": "adam"}, steps=2, hub_token="B")
    store("s/deep/c", [0.5], value=np.inf, optimizer={"lr": 0.2, "name": "adam"}, steps=1)
    monkeypatch.setattr(StoredArray, "_reader", lambda _: pytest.fail("weights were read"))
    rows = by_run(pt.runs("s"))
    assert rows["s/a"] | {"disk_bytes": 0} == {
        **{
            "run": str(Path("s/a")),
            "steps": 3,
            "last_step": 3,
            "disk_bytes": 0,
            "health": "finite",
        },
        **{"best_step": 2, "best_loss": 1, "loss": 2, "optimizer.lr": 0.1, "settings/steps": 3},
    }
    healths = [rows[f"s/deep/{x}"]["health"] for x in "bc"]
    assert healths == ["NaN in loss at step 2", "NaN or Inf in arrays at step 1"]
    assert list(by_run(pt.runs("s", best=("loss", "min")))) == ["s/deep/c", "s/a", "s/deep/b"]
    assert list(by_run(pt.runs("s/*/[bc]"))) == ["s/deep/b", "s/deep/c"]


@pytest.mark.slow
def test_a_runs_room_is_what_du_counts():
    store("s/a", [3, 2, 1])
    files = [str(x) for x in Path("s/a").rglob("*") if x.is_file()]
    total = subprocess.check_output(["du", "-bc", *files], text=True).split()[-2]
    assert pt.runs("s")[0]["disk_bytes"] == int(total) < 2 * 40_000


def test_each_run_is_listed_once_whatever_its_layout(monkeypatch):
    store("s/ours/checkpoints", [1])
    board("s/ours/tb", [4])
    board("s/plain/logs/first", [3, 2, 1])
    board("s/only_logs", [0.5, 0.25])
    torch.save({"w": torch.ones(2)}, "s/plain/ckpt-2.pt")
    for version in (0, 1):
        folder = Path(f"s/lightning_logs/version_{version}")
        (folder / "checkpoints").mkdir(parents=True)
        (folder / "hparams.yaml").write_text(
            f"betas: !!python/tuple [0.9, 0.{version}]\nx: !!python/object/apply:os.mkdir [made]\n"
        )
    torch.save({"global_step": 3, "state_dict": {}}, folder / "checkpoints/epoch=0-step=3.ckpt")
    pt.save({"w": np.ones(2)}, "s/no_run/model.safetensors")
    os.symlink("plain", "s/recent")
    reading_weights_fails(monkeypatch)
    rows = by_run(pt.runs("s"))
    assert {name: (x["steps"], x["health"], x["betas"]) for name, x in rows.items()} == {
        "s/lightning_logs/version_0": (0, "unchecked", [0.9, 0.0]),
        "s/lightning_logs/version_1": (1, "unchecked", [0.9, 0.1]),
        "s/only_logs": (0, "metrics finite", None),
        "s/ours/checkpoints": (1, "finite", None),
        "s/plain": (1, "metrics finite", None),
    }
    assert not Path("made").exists()
    ranked = pt.runs("s", best=("*val*", "min"))
    best = [(x["best_step"], x["best_val/loss"]) for x in ranked]
    assert best == [(None, 0.25), (2, 2), (1, 4), (None, None), (None, None)]
    with pytest.warns(pt.PytreeWarning, match="leaves out"):
        assert [line.get_ydata().tolist() for line in ranked.plot().lines] == [
            [0.5, 0.25],
            [3, 2, 1],
            [4],
        ]
    with pytest.raises(ValueError, match="matches several metrics"):
        pt.runs("s", best=("*loss", "min"))
    with pytest.raises(ValueError, match=r"no run has a number\. There are val/loss, loss"):
        pt.runs("s", best=("acc", "max"))


def test_a_run_below_another_is_listed_unless_that_one_reads_it():
    store("s/a", [1])
    store("s/a/probe", [2])
    for step in (1, 2):
        file = Path(f"s/b/checkpoints/epoch=0-step={step}-val/loss=0.5.ckpt")
        file.parent.mkdir(parents=True)
        torch.save({"global_step": step, "state_dict": {}}, file)
    shutil.copy(file, "s/b/checkpoints/last.ckpt")
    Path("s/notes.txt").touch()
    rows = by_run(pt.runs("s"))
    assert {name: x["steps"] for name, x in rows.items()} == {"s/a": 1, "s/a/probe": 1, "s/b": 2}
    assert rows["s/b"]["disk_bytes"] == sum(x.stat().st_size for x in Path("s/b").rglob("*.ckpt"))
    assert by_run(pt.runs(sorted(Path("s").iterdir()))) == rows
    with pytest.raises(pt.CheckpointError, match="`runs` lists them"):
        pt.check("s")


def test_of_several_names_for_a_metric_the_first_that_a_run_has_counts():
    store("s/a", [3, 2])
    board("s/a/tb", [0, 0])
    board("s/b", [1])
    ranked = pt.runs("s", best=("loss|val*", "min"))
    assert [(x["best_loss"], x["best_val/loss"]) for x in ranked] == [(None, 1), (2, None)]


def test_a_damaged_run_has_its_row_and_costs_no_other():
    for name in "abc":
        store(f"s/{name}", [2, 1])
    Path("s/a/store.json").write_text(json.dumps({"pytree_nb_store": 1}))
    Path("s/b/step-00000001.zarr/zarr.json").write_text("")
    table = pt.runs("s")
    assert [x["health"] for x in table] == ["unreadable", "partly unreadable", "finite"]
    assert "store.json is damaged" in repr(table)


def test_a_folder_without_runs_is_an_error():
    Path("empty").mkdir()
    for folder, said in {
        "empty": "no run in empty",
        "emty": "Did you mean",
        "e*/x": "no folder",
    }.items():
        with pytest.raises(FileNotFoundError, match=said):
            pt.runs(folder)


def test_a_sweep_in_a_bucket(bucket):
    for name, loss in {"a": 2, "deep/b": 1}.items():
        store(f"{bucket.url}/{name}", [loss], options=bucket.direct, lr=loss)
    rows = pt.runs(bucket.url, best=("loss", "min"), **bucket.direct)
    assert [(x["run"], x["lr"]) for x in rows] == [
        (f"{bucket.url}/deep/b", 1),
        (f"{bucket.url}/a", 2),
    ]
    listed = bucket.plain(f"{bucket.prefix}/a").list().collect()
    assert rows[1]["disk_bytes"] == sum(x["size"] for x in listed)
