"""Small arrays of other tools' files are read together, with every check that one alone gets."""

import gc
import json

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import pytree_nb as pt
from pytree_nb.core._runtime.text import natural_key, naturally_sorted
from pytree_nb.storage._places.local_files import File

COUNT = 2100
WRITERS = {
    "m.safetensors": save_file,
    "m.npz": lambda tree, path: np.savez(path, **tree),
    "m.pt": lambda tree, path: torch.save({k: torch.from_numpy(x) for k, x in tree.items()}, path),
}


def experts(count=COUNT, dtypes=("f4",)):
    random = np.random.default_rng(0)
    return {
        f"e.{n}.w": (100 * random.random((3, 5))).astype(dtypes[n % len(dtypes)])
        for n in range(count)
    }


@pytest.mark.parametrize("name", WRITERS)
def test_every_verb_gives_the_values_that_were_written(name, tmp_path):
    tree = experts(dtypes=("f4", "u1", "f8", "i2")) | {"big": np.arange(30_000.0)}
    WRITERS[name](tree, path := tmp_path / name)
    restored = pt.restore(path, to="numpy")
    assert restored.keys() == tree.keys() and not pt.diff(path, tree)
    for key, x in restored.items():
        assert x.tobytes() == tree[key].tobytes() and x.flags.writeable and x.flags.aligned
    for row in pt.show(path).records():
        values = tree[row["path"]].astype("f8")
        assert (row["min"], row["max"]) == (values.min(), values.max())
        assert (row["mean"], row["std"]) == pytest.approx((values.mean(), values.std()))
    pt.save(path, tmp_path / "out.safetensors")
    assert not pt.diff(load_file(tmp_path / "out.safetensors"), tree)


@pytest.mark.parametrize("verb", ["restore", "show", "diff", "export", "stack"])
def test_neighbours_share_their_reads(verb, tmp_path, monkeypatch):
    save_file(tree := experts(), path := tmp_path / "m.safetensors")
    reads, read = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *args: reads.append(1) or read(*args))
    if verb == "stack":
        stacked = pt.restore(path, rename=pt.Rules("e.{n}.w => w | a b -> b n a"))["w"]
        assert (stacked == np.stack([x.T for x in tree.values()], 1)).all()
    elif verb == "export":
        pt.export(path, tmp_path / "out", config={"model_type": "mine"}, dtype="bfloat16")
        found = pt.restore(tmp_path / "out")
        assert all((found[k] == x.astype(ml_dtypes.bfloat16)).all() for k, x in tree.items())
    else:
        getattr(pt, verb)(path, *[tree][: verb == "diff"])
    assert 0 < len(reads) < COUNT / 10


@pytest.mark.parametrize("name", ["m.npz", "m.pt"])
@pytest.mark.parametrize("verb", [pt.restore, pt.stats, pt.verify])
def test_one_flipped_bit_among_many_names_its_leaf(name, verb, tmp_path):
    WRITERS[name](tree := experts(20), path := tmp_path / name)
    data = bytearray(path.read_bytes())
    data[data.index(tree["e.7.w"].tobytes()) + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(pt.CorruptCheckpointError, match="CRC") as caught:
        verb(path)
    assert list(caught.value.paths) == ["e.7.w"]


@pytest.mark.parametrize("name", ["m.npz", "m.pt", "m.h5"])
def test_damage_in_a_stack_names_the_saved_leaf(name, tmp_path):
    WRITERS.get(name, pt.save)(tree := experts(20), path := tmp_path / name)
    path.write_bytes(path.read_bytes().replace(tree["e.7.w"].tobytes(), tree["e.8.w"].tobytes()))
    with pytest.raises(pt.CorruptCheckpointError, match=r"at stack \(from .?e\.7\.w.?: "):
        pt.restore(path, rename=pt.Rules("e.{n}.w => stack"))


def test_experts_of_two_shapes_are_not_stacked():
    tree = {"e.0": np.ones((6, 4)), "e.1": np.ones((7, 4))}
    with pytest.raises(ValueError, match=r"\[7, 4\] does not fit \.\.\.; "):
        pt.remap(tree, pt.Rules("e.{n} => stack"))


def test_a_shard_that_lacks_its_many_keys_is_named(tmp_path):
    save_file({"head": np.ones(2)}, tmp_path / "a.safetensors")
    homes = {f"model.layers.0.mlp.{key}": "a.safetensors" for key in experts()}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(pt.CorruptCheckpointError, match=r"2098 more, not found in a\.safetensors"):
        pt.open(tmp_path / "model.safetensors.index.json")


def test_advice_for_scattered_damage_asks_for_a_selector(tmp_path):
    pt.save(tree := experts(100), path := tmp_path / "m.h5")
    data = path.read_bytes()
    for x in list(tree.values())[::2]:
        data = data.replace(x.tobytes(), bytes(x.nbytes))
    path.write_bytes(data)
    with pytest.raises(pt.CorruptCheckpointError, match=r"rest with a where= of your own\.$"):
        pt.restore(path)


def test_a_file_that_has_changed_since_it_was_opened_is_not_read(tmp_path):
    save_file(experts(20), path := tmp_path / "m.safetensors")
    opened = pt.open(path)
    save_file(experts(21), path)
    with pytest.raises(pt.CheckpointError, match=r"replaced|changed"):
        pt.restore(opened)


@pytest.mark.parametrize("shape", [[1.0], [True], "1", [-1], [1, 1.0]])
def test_an_entry_that_only_equals_a_sound_one_is_still_refused(shape, tmp_path):
    entries = {
        name: {"dtype": "U8", "shape": x, "data_offsets": [n, n + 1]}
        for n, (name, x) in enumerate({"a": [1], "b": [1, 1], "c": shape}.items())
    }
    header = json.dumps(entries).encode()
    (path := tmp_path / "m.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + b"abc"
    )
    with pytest.raises(pt.CorruptCheckpointError, match="'c' are malformed"):
        pt.open(path)


@given(st.lists(st.text("0019a.-_\0", max_size=8), unique=True))
def test_sorting_all_names_at_once_gives_the_natural_order(names):
    assert naturally_sorted(names) == sorted(names, key=natural_key)


@pytest.mark.parametrize("verb", ["restore", "show", "diff", "export"])
def test_a_mapped_function_runs_with_the_garbage_collector_on(verb, tmp_path):
    save_file(tree := experts(1), path := tmp_path / "m.safetensors")
    seen = []
    mapped = pt.map(lambda x: seen.append(gc.isenabled()) or x, pt.open(path))
    more = {"diff": [tree], "export": [tmp_path / "out"]}.get(verb, [])
    getattr(pt, verb)(mapped, *more, **({"config": {"a": 1}} if verb == "export" else {}))
    assert seen and all(seen) and gc.isenabled()
