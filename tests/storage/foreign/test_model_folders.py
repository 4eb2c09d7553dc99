"""Which file a model's folder stands for, and saying so."""

import os
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file

import pytree_nb as pt
from pytree_nb._explorer.subjects import open_saved


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"w": np.zeros(2)}, tmp_path / "model.safetensors")
    return tmp_path


def test_views_name_the_file(folder):
    assert repr(pt.show(folder)).split("\n")[1] == open_saved(folder).kind == "model.safetensors"


@pytest.mark.parametrize("newer", ["pytorch_model.bin", "model-00001-of-00001.safetensors"])
def test_a_newer_file_beside_it_gets_a_warning_that_names_it(folder, newer):
    save_file({"w": np.ones(2)}, folder / newer)
    os.utime(folder / "model.safetensors", (1e9, 1e9))
    with pytest.warns(pt.PytreeWarning, match=f"from model.safetensors, though {newer}") as said:
        assert pt.restore(folder)["w"][0] == 0
    assert pt.restore(str(said[0].message).split("'")[-2])["w"][0] == 1


def test_older_files_a_trainers_own_and_exports_get_none(folder):
    os.utime(folder / "model.safetensors", (1e9, 1e9))
    for name in ("pytorch_model.bin", "optimizer.pt", "training_args.bin", "model.onnx"):
        (folder / name).touch()
    os.utime(folder / "pytorch_model.bin", (1e8, 1e8))
    with warnings.catch_warnings(action="error"):
        assert list(pt.open(folder)) == ["w"]


def test_data_beside_a_model_is_no_rival_to_it(folder):
    (folder / "config.json").unlink()
    np.save(folder / "mean.npy", np.ones(2))
    assert list(pt.open(folder)) == ["w"]
