"""A library that is broken, too old or too new is never taken for damage to a file."""

import json
import re
import sys
import tomllib

import numpy as np
import pytest
import torch
from environments import REPOSITORY
from exact import assert_same
from flax import serialization

import pytree_nb as pt
from pytree_nb.core._json import decode
from pytree_nb.storage._foreign.formats import torch_save

W = np.arange(5000.0, dtype="f4")
FAULTS = ["ImportError", "AttributeError", "RuntimeError", "ValueError", "OSError"]


@pytest.fixture
def break_import(monkeypatch, tmp_path):
    """Puts a module that raises, as one built for another NumPy does, in a library's place."""

    def install(name, fault):
        (tmp_path / f"{name}.py").write_text(f"raise {fault}('built for another NumPy')")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)

    return install


def assert_blames_no_file(action, message):
    with pytest.raises(pt.CheckpointError, match=message) as caught:
        action()
    assert not isinstance(caught.value, pt.CorruptCheckpointError)
    assert "damaged" not in str(caught.value)


WRITERS = {
    "torch": lambda path: torch.save({"w": torch.ones(2)}, path),
    "msgpack": lambda path: path.write_bytes(serialization.msgpack_serialize({"w": W})),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("library", WRITERS)
def test_a_reader_that_fails_to_import_is_named(library, fault, break_import, tmp_path):
    WRITERS[library](path := tmp_path / "weights")
    break_import(library, fault)
    assert_blames_no_file(lambda: pt.verify(path), f"{fault}: built for another NumPy")


@pytest.mark.parametrize("fault", [ImportError, ValueError])
def test_a_codec_that_fails_to_import_spoils_no_chunk(fault, break_import, tmp_path):
    pt.save({"w": W}, tmp_path / "a.zarr", compress=True)
    break_import("numcodecs", fault.__name__)
    with pytest.raises(fault, match="built for another NumPy"):
        pt.verify(tmp_path / "a.zarr")


@pytest.mark.parametrize("fault", FAULTS)
def test_arrays_are_read_beside_a_value_of_a_broken_framework(fault, break_import, tmp_path):
    pt.save({"w": W, "dtype": torch.float16}, tmp_path / "a.h5")
    break_import("torch", fault)
    with pytest.warns(UserWarning) as warned:
        assert_same(pt.restore(tmp_path / "a.h5")["w"], W)
    assert any("built for another NumPy" in str(x.message) for x in warned)


def test_a_call_that_a_framework_has_lost_costs_only_that_value(monkeypatch, tmp_path):
    pt.save({"w": W, "size": torch.Size([2])}, tmp_path / "a.h5")
    monkeypatch.delattr(torch, "Size")
    with pytest.warns(UserWarning) as warned:
        assert_same(pt.restore(tmp_path / "a.h5")["w"], W)
    assert any("has no attribute 'Size'" in str(x.message) for x in warned)


def test_a_missing_attribute_is_no_fault_of_a_manifest_or_a_file(monkeypatch, tmp_path):
    pt.save({"w": W, "z": 1j}, tmp_path / "a.h5")
    torch.save({"w": torch.ones(2)}, tmp_path / "a.pt")
    monkeypatch.delattr(torch.serialization, "get_safe_globals")
    monkeypatch.setattr(decode, "FORMS_BY_NAME", None)
    assert_blames_no_file(lambda: pt.restore(tmp_path / "a.pt"), "AttributeError.*safe_globals")
    assert_blames_no_file(lambda: pt.restore(tmp_path / "a.h5"), "AttributeError")


def test_a_pytorch_below_the_declared_bound_is_named(monkeypatch, tmp_path):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"] == [f"torch>={torch_save._OLDEST}"]
    torch.save({"w": torch.ones(2)}, tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    assert_blames_no_file(lambda: pt.open(tmp_path / "a.pt"), r"needs torch 2\.7 or later")


def test_a_dtype_of_a_later_safetensors_is_named(tmp_path):
    header = json.dumps({"w": {"dtype": "F2", "shape": [4], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    assert_blames_no_file(lambda: pt.open(tmp_path / "a"), "the dtype F2, which pytree-nb")


class Wrapper(torch.Tensor):
    """A tensor that holds another, as the quantized weights of torchao do."""

    @staticmethod
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_with_a_wrapper_subclass_is_read(zipped, tmp_path):
    codes, bias = torch.arange(6, dtype=torch.int8), torch.tensor([1.5, 2.5])
    tree = {"weight": Wrapper(codes), "bias": bias, "best": 2.0}
    torch.save(tree, tmp_path / "q.pt", _use_new_zipfile_serialization=zipped)
    with torch.serialization.safe_globals([Wrapper]):
        found = pt.restore(tmp_path / "q.pt")
    assert type(found["weight"]) is Wrapper
    assert_same([found["weight"].codes, found["bias"], found["best"]], [codes, bias, tree["best"]])


def test_a_flipped_bit_beside_a_wrapper_subclass_is_still_damage(tmp_path):
    torch.save(Wrapper(torch.full((64,), 65, dtype=torch.int8)), path := tmp_path / "q.pt")
    path.write_bytes(re.sub(b"A{64}", b"C" + b"A" * 63, path.read_bytes()))
    damage = pytest.raises(pt.CorruptCheckpointError, match="CRC")
    with torch.serialization.safe_globals([Wrapper]), damage:
        pt.open(path)


class Fussy:
    def __init__(self):
        self.version = 1

    def __setstate__(self, state):
        raise RuntimeError("this version is no longer read")


def test_an_allowed_class_that_rejects_its_state_costs_no_other_leaf(tmp_path):
    torch.save({"odd": Fussy(), "w": torch.ones(2)}, tmp_path / "a.pt")
    warned = pytest.warns(UserWarning, match="Fussy failed.*no longer read; it is a stand-in")
    with torch.serialization.safe_globals([Fussy]), warned:
        found = pt.restore(tmp_path / "a.pt")
    assert (type(found["odd"]), found["odd"].version) == (pt.StandIn, 1)
    assert_same(found["w"], torch.ones(2))
