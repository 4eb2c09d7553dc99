"""Exports, read back by the formats' own libraries."""

import re
import tracemalloc

import foreign_files
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from foreign_files import assert_same

import pytree_nb as pt

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["safetensors", "npz"])
def path(request, tmp_path):
    return tmp_path / f"model.{request.param}"


def load(path):
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    with np.load(path) as archive:
        return dict(archive)


def test_a_flat_dict_keeps_its_keys_and_values_with_no_warning(path):
    keys = ["h.0.weight", "a/b", "0", "", "file", 'say "hi"', "權重", "w.npy", "a\\n", "tab\t"]
    tree = {key: GRID + i for i, key in enumerate(keys)} | {
        **{"flags": GRID > 3, "odd": np.arange(3, dtype=np.int8), "scalar": np.float64(2)},
        **{"transposed": GRID.T, "reversed": GRID[::-1], "empty": np.zeros((0, 8), np.int16)},
        **{"jax": jnp.asarray(GRID), "torch": torch.from_numpy(GRID)[:, ::2]},
    }
    pt.save(tree, path)
    found = load(path)
    assert sorted(found) == sorted(tree)
    for key, expected in tree.items():
        if key != "w.npy" or path.suffix != ".npz":
            assert_same(found[key], expected)
    assert not pt.diff(path, tree)


def test_a_pytorch_model_loads_its_export(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16()

    saved, fresh, path = make(), make(), tmp_path / "MODEL.SafeTensors"
    pt.save(saved, path, metadata={"note": "é"})
    fresh.load_state_dict(safetensors.torch.load_file(path))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"note": "é", "format": "pt"}


PACKED = pytest.param("float4_e2m1fn_x2", marks=pytest.mark.recent)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", PACKED, "uint16"])
def test_safetensors_holds_pytorchs_small_types(name, tmp_path):
    bits = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    pt.save({"w": bits.view(getattr(torch, name))}, tmp_path / "m.safetensors")
    found = safetensors.torch.load_file(tmp_path / "m.safetensors")["w"]
    assert found.dtype == getattr(torch, name)
    assert torch.equal(found.view(torch.uint8), bits)


def test_npz_holds_numpys_own_types(tmp_path):
    tree = {
        "text": np.array(["a", "bc"]),
        "day": np.array(["2020-02-03"], "datetime64[D]"),
        "fields": np.array([(1, 2.5)], [("a", "i2"), ("b", ">f8")]),
        "complex": GRID.astype(np.complex128),
    }
    pt.save(tree, tmp_path / "m.npz")
    for key, found in load(tmp_path / "m.npz").items():
        assert_same(found, tree.pop(key))
    assert not tree


def test_one_warning_lists_all_that_is_lost(path):
    tree = {"layers": [{"w": GRID}], "head": GRID, "none": None}
    pt.save(tree, source := path.with_suffix(".h5"), metadata={"step": 3})
    with pytest.warns(UserWarning) as caught:
        pt.save(source, path)
    (warning,) = caught
    assert warning.filename == __file__
    for part in ("flat keys such as 'layers/0/w'", "copies (head)", "left out (none)", "metadata"):
        assert part in str(warning.message)
    assert {key: x.tolist() for key, x in load(path).items()} == {
        "layers/0/w": GRID.tolist(),
        "head": GRID.tolist(),
    }


def test_metadata_that_would_be_nowhere_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot hold metadata"):
        pt.save({"w": GRID}, tmp_path / "m.npz", metadata={"step": 3})
    assert not list(tmp_path.iterdir())


def test_an_export_restores_into_the_tree_that_it_came_from(path):
    with pytest.warns(UserWarning, match="flat keys"):
        pt.save({"layers": [{"w": GRID}]}, path)
    assert_same(pt.restore(path, like={"layers": [{"w": 0 * GRID}]})["layers"][0]["w"], GRID)


def test_a_bare_array_gets_a_key(path):
    with pytest.warns(UserWarning, match="key 'array'"):
        pt.save(GRID, path)
    assert_same(load(path)["array"], GRID)


def test_big_endian_values_survive_safetensors(tmp_path):
    with pytest.warns(UserWarning, match="little-endian"):
        pt.save({"w": GRID.astype(">f4")}, tmp_path / "m.safetensors")
    assert_same(load(tmp_path / "m.safetensors")["w"], GRID)


def test_what_cannot_be_held_is_listed_and_the_remedy_works(path):
    odd = np.zeros(2, ml_dtypes.bfloat16 if path.suffix == ".npz" else np.complex128)
    tree = {"w": GRID, "step": 3, "key": jax.random.key(0), "odd": odd}
    tree["shape"] = jax.ShapeDtypeStruct((2,), np.float32)
    with pytest.raises(pt.CheckpointError, match=r"\.h5") as caught:
        pt.save(tree, path)
    where = ["!step", "!key", "!odd", "!shape"]
    for part in ("step (int", "key (dtype key<", f"odd (dtype {odd.dtype})", f"where={where}"):
        assert part in str(caught.value)
    assert list(path.parent.iterdir()) == []
    pt.save(tree, path, where=where)
    assert list(load(path)) == ["w"]


@pytest.mark.parametrize("tree", [{"a/b": GRID, "a": {"b": -GRID}}, {0: GRID, "0": -GRID}])
def test_two_leaves_never_share_a_key(tree, path):
    with pytest.raises(pt.CheckpointError, match="same key as"):
        pt.save(tree, path)


def test_a_donated_array_is_named(path):
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(pt.CheckpointError, match=r"w \(deleted or donated\)"):
        pt.save({"w": gone}, path)


def test_a_key_that_the_format_would_mangle_is_refused(path):
    for key in ("\ud800", "a\0b" if path.suffix == ".npz" else "__metadata__"):
        with pytest.raises(pt.CheckpointError, match="key is not allowed"):
            pt.save({key: GRID}, path)


def test_an_open_file_is_exported_in_blocks_even_over_itself(path):
    big = np.arange(8_000_000, dtype=np.int32).reshape(2000, 4000)
    (foreign_files.npz if path.suffix == ".npz" else foreign_files.safetensors_file)(
        path, {"w": big}
    )
    opened = pt.open(path)
    tracemalloc.start()
    try:
        pt.save(opened, path, overwrite=True)
        assert tracemalloc.get_traced_memory()[1] < big.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_same(load(path)["w"], big)


def test_a_refusal_offers_whole_branches_and_never_drops_an_array(tmp_path):
    path, w = tmp_path / "a.npz", np.ones(2)
    tree = {"w": w, "opt": {"mu": w + 1, "groups": [{"params": list(range(50))}]}, "epoch": 3}
    with pytest.raises(pt.CheckpointError, match=r"with where=\['!opt/groups', '!epoch'\],"):
        pt.save(tree, path)
    with pytest.warns(UserWarning, match="flat keys"):
        pt.save(tree, path, where=["!opt/groups", "!epoch"])
    assert sorted(np.load(path)) == ["opt/mu", "w"]
    with pytest.raises(
        pt.CheckpointError, match=re.escape("where=['!re:^head$']")
    ):  # '!head' takes two
        pt.save({"head": "linear", "head.weight": w}, tmp_path / "b.npz")
