"""Folders of older Orbax.

`old_orbax.zip` holds `expected()` as the releases that name its folders saved it. In "agg" every
leaf has `SaveArgs(aggregate=True)`, and in "mixed" all but JAX's arrays. "nometa" was saved with
`write_tree_metadata=False`, and "mgr" and "mgr2" by a `CheckpointManager` at step 3.
"""

import zipfile
from pathlib import Path

import flax.serialization
import foreign_files
import ml_dtypes
import msgpack
import numpy as np
import pytest

import pytree_nb as pt

TREES = [
    *("0.1.6/plain", "0.2.6/mixed", "0.2.6/mgr/3", "0.4.4/agg", "0.4.4/mixed", "0.4.4/nometa"),
    *("0.4.4/mgr/3", "0.5.10/mixed", "0.5.10/z3nometa", "0.5.10/mgr2/3/state"),
]


def expected(name):
    w, h = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(2, ml_dtypes.bfloat16)
    tree = {
        "params": {"w": w, "h": h, "a.b": np.arange(3)},
        "opt": [{"mu": np.ones(2), "nu": np.zeros(2)}, None, {}],
        "l": [np.ones(1), np.ones(2)],
    }
    unlisted = name in ("0.1.6/plain", "0.2.6/mgr/3") or "nometa" in name
    tree |= {k: np.array(x) if unlisted else x for k, x in {"step": 7, "lr": 0.5}.items()}
    return tree | ({"name": "run"} if name > "0.3" else {})


@pytest.fixture
def old(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("old_orbax.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", TREES)
def test_what_an_old_release_saved_comes_back(name, old):
    assert pt.open(old / name).format == "orbax"
    assert not pt.diff(pt.restore(old / name, to="numpy"), expected(name))


def test_an_old_managers_step_has_its_metrics_and_items(old):
    (old / "0.2.6/mgr/3").rename(old / "best")
    assert pt.open(old / "best").metadata == {"metrics": {"loss": 0.5}}
    items = {"state": expected("0.5.10"), "cfg": {"d": 2}}
    assert not pt.diff(pt.restore(old / "0.5.10/mgr2/3", to="numpy"), items)


def test_a_folder_of_several_checkpoints_is_no_step(old):
    with pytest.raises(pt.CheckpointError, match="folder of"):
        pt.open(old / "0.4.4")


def test_a_lost_array_or_msgpack_file_costs_only_its_leaves(old):
    (old / "0.1.6/plain/params.w/.zarray").unlink()
    with pytest.raises(pt.CorruptCheckpointError, match="damaged at params/w"):
        pt.restore(old / "0.1.6/plain")
    (old / "0.4.4/mixed/checkpoint").unlink()
    with pytest.raises(pt.CheckpointError, match="belongs in a file 'checkpoint'"):
        pt.restore(old / "0.4.4/mixed")
    assert pt.open(old / "0.4.4/mixed")["params/w"][1].tolist() == [3, 4, 5]


def test_tuples_and_the_earliest_marks_are_read(old):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": "l.0"}}
    pair = msgpack.ExtType(4, msgpack.packb(["AGGREGATED://l.1", 2]))
    (old / "0.1.6/plain/checkpoint").write_bytes(msgpack.packb({"a": spec, "b": pair}))
    assert not pt.diff(pt.restore(old / "0.1.6/plain"), {"a": np.ones(1), "b": (np.ones(2), 2)})


def test_a_mark_cannot_leave_its_folder(old):
    (old / "checkpoint").write_bytes(msgpack.packb({"w": "PLACEHOLDER://../plain/l.0"}))
    (old / "0.1.6/other").mkdir()
    (old / "checkpoint").rename(old / "0.1.6/other/checkpoint")
    with pytest.raises(pt.CheckpointError, match="points outside its folder"):
        pt.open(old / "0.1.6/other")


def test_another_file_named_checkpoint_does_not_hide_a_model(tmp_path):
    foreign_files.safetensors_file(tmp_path / "model.safetensors", {"w": np.ones(2)})
    for data in (b'model_checkpoint_path: "x"', flax.serialization.to_bytes({"step": 1})):
        (tmp_path / "checkpoint").write_bytes(data)
        assert pt.open(tmp_path).format == "safetensors"
