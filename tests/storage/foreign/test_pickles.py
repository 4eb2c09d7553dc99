"""What research checkpoints of PyTorch hold besides tensors."""

import argparse
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import assert_same

import pytree_nb as pt

RECONSTRUCT, START, _ = np.zeros(1).__reduce__()


@dataclasses.dataclass
class Config:
    scale: object


class Pickled:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("zipped", [True, pytest.param(False, marks=pytest.mark.dropped)])
def test_arguments_paths_and_numpy_values_come_back_and_tensors_stay_unread(zipped, tmp_path):
    values = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), sizes=[np.int64(3)]),
        "best": np.float64(0.75),
        "flags": {np.int32(2): np.True_, "name": np.str_("é"), "nothing": b""},
        "rng": np.random.RandomState(0).get_state(),
        "arrays": [np.arange(6, dtype="f2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["a"])],
        "type": np.dtype(">i4"),
    }
    allowed = set(torch.serialization.get_safe_globals())
    tree = values | {"w": torch.ones(3)}
    torch.save(tree, tmp_path / "m.pth", _use_new_zipfile_serialization=zipped)
    assert_same(pt.restore(tmp_path / "m.pth"), tree)
    assert not torch.is_tensor(pt.open(tmp_path / "m.pth")["w"])
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_the_older_format_is_read_if_pytorch_reads_it_and_is_named_otherwise(tmp_path):
    tree, path = {"w": torch.ones(3)}, tmp_path / "m.pt"
    torch.save(tree, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(pt.CheckpointError, match=r"older format, which torch .* no longer"):
            pt.open(path)
    else:
        assert_same(pt.restore(path), tree)


def test_a_class_that_the_user_allowed_in_pytorch_is_allowed_here(tmp_path):
    torch.save(argparse.Namespace(config=Config(torch.ones(2))), tmp_path / "m.pt")
    with pytest.raises(pt.CheckpointError, match=r"Config.*add_safe_globals"):
        pt.open(tmp_path / "m.pt")
    with torch.serialization.safe_globals([Config, argparse.Namespace]):
        assert_same(pt.restore(tmp_path / "m.pt").config.scale, torch.ones(2))
        assert argparse.Namespace in torch.serialization.get_safe_globals()


def test_a_user_s_class_is_never_handed_a_stand_in_for_an_array(tmp_path):
    torch.save(Config(np.ones(2)), tmp_path / "m.pt")
    refused = pytest.raises(pt.CheckpointError, match=r"numpy.*add_safe_globals")
    with torch.serialization.safe_globals([Config]), refused:
        pt.open(tmp_path / "m.pt")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([None]), "other than numbers or text"),
        (np.zeros(2, [("a", "i4")]), "other than numbers or text"),
        (Pickled(RECONSTRUCT, START, (1, (10**12,), np.dtype("f8"), False, b"1")), "another size"),
        (Pickled(RECONSTRUCT, START, (1, (1,), "O", False, b"12345678")), "not as NumPy writes"),
        (Pickled(np.ndarray, ((10**12,),)), "not as NumPy writes"),
        (Pickled(bytes, (10**12,)), "does not load here"),
    ],
)
def test_numpy_s_names_build_nothing_but_plain_values(value, message, tmp_path):
    torch.save({"x": value}, tmp_path / "m.pt")
    with pytest.raises(pt.CheckpointError, match=message):
        pt.open(tmp_path / "m.pt")


def test_allowing_a_class_that_is_allowed_anyway_changes_nothing(tmp_path):
    tree = {"args": argparse.Namespace(lr=np.float32(0.5))}
    torch.save(tree, tmp_path / "m.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same(pt.restore(tmp_path / "m.pt"), tree)


def test_diff_sees_the_empty_nodes_and_key_types_that_pytorch_keeps(tmp_path):
    torch.save({0: 1, "ema": None}, tmp_path / "m.pt")
    found = pt.diff(tmp_path / "m.pt", {"0": 1})
    assert {*found.removed, *found.renamed} == {"0", "ema"}
