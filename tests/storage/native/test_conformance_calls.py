"""How save, open and restore behave, in both formats: laziness, refusals, overwriting and paths."""

import asyncio
import os
import pathlib
import threading

import h5py
import numpy as np
import pytest
import zarr
from exact import assert_same
from samples import random_array, round_trip

import pytree_nb as pt


@pytest.fixture(params=[".h5", ".zarr"])
def path(request, tmp_path):
    return tmp_path / f"checkpoint{request.param}"


def test_restored_arrays_are_writable_and_do_not_lean_on_the_file(path):
    found = round_trip({"w": np.ones(3), "large": np.ones(100_000)}, path)
    found["w"] += 1
    found["large"] += 1
    assert_same(round_trip(found, path), {"w": np.full(3, 2.0), "large": np.full(100_000, 2.0)})


@pytest.mark.parametrize("compress", [False, True])
def test_a_lazy_array_is_indexed_as_numpy_would(path, compress):
    array = random_array((3, 1100, 1000), "i4")
    pt.save({"a": {"w": array}, "n": 3}, path, compress=compress)
    checkpoint = pt.open(path)
    lazy = checkpoint["a/w"]
    assert (lazy.shape, lazy.dtype, checkpoint["n"], [*checkpoint]) == (
        (3, 1100, 1000), np.dtype("i4"), 3, ["a/w", "n"]
    )  # fmt: skip
    s = np.s_
    for index in [
        s[1],
        s[-1, 540:560, ::-7],
        s[..., 3],
        s[2, 5, 6],
        s[:0],
        s[None, 0],
        s[[2, 0], 1],
    ]:
        assert_same(lazy[index], array[index])
    assert_same(np.asarray(checkpoint["a"]["w"]), array)
    with pytest.raises(KeyError, match="Did you mean a/w"):
        checkpoint["a/ww"]


def test_an_open_checkpoint_that_was_replaced_says_so(path):
    pt.save({"w": np.ones(3)}, path)
    checkpoint = pt.open(path)
    pt.save({"w": np.ones(3)}, path, overwrite=True)
    with pytest.raises(pt.CheckpointError, match="replaced or deleted after it was opened"):
        checkpoint["w"][...]


def test_a_lazy_map_is_streamed_even_over_its_own_source(path):
    table, calls = random_array((1100, 1000), "i4"), []
    pt.save({"in": table, "out": table, "b": np.arange(3), "name": "x"}, path)
    halved = pt.map(lambda x: calls.append(1) or x // 2, pt.open(path), where="!b")
    assert not calls
    found = round_trip(halved, path)
    assert_same(found, {"in": table // 2, "out": table // 2, "b": np.arange(3), "name": "x"})
    assert found["in"] is found["out"]
    assert len(calls) == 1


def test_one_format_converts_to_the_other_with_its_metadata(path):
    tree, other = {"a": [np.arange(5), ()]}, path.with_name("other.HDF5")
    pt.save(tree, path, metadata={"run": 7})
    pt.save(path, other)
    assert_same(pt.restore(other), tree)
    assert pt.open(other).metadata == {"run": 7}


def test_where_saves_a_part(path):
    pt.save({"a": np.ones(2), "b": [np.ones(1), np.zeros(1)], "c": 1}, path, where=["a", "b/1"])
    assert_same(pt.restore(path), {"a": np.ones(2), "b": [None, np.zeros(1)]})


@pytest.mark.parametrize(
    "leaf",
    [
        object(),
        threading.Lock(),
        np.array([{}]),
        np.ma.array([1, 2], mask=[0, 1]),
        {np.ones: 1}.keys(),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_what_cannot_be_stored_is_refused_by_path_before_any_byte(path, leaf):
    with pytest.raises(pt.CheckpointError, match=r"'state/1': .* cannot be stored exactly"):
        pt.save({"w": np.ones(2), "state": [0, leaf]}, path.parent / "new" / path.name)
    assert os.listdir(path.parent) == []


def test_an_array_that_changes_during_the_save_leaves_the_old_checkpoint(path, monkeypatch):
    from pytree_nb.storage._places import local_files

    array, write = np.zeros(100_000), local_files.File.write
    pt.save(array, path)

    def write_while_training(file, data, offset):
        array[0] += 1
        write(file, data, offset)

    monkeypatch.setattr(local_files.File, "write", write_while_training)
    with pytest.raises(pt.CheckpointError, match="changed while it was being written"):
        pt.save(array, path, overwrite=True)
    assert_same(pt.restore(path), np.zeros(100_000))


def test_nothing_is_replaced_without_overwrite(path):
    pt.save(1, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pt.save(2, path)
    assert pt.restore(path) == 1


@pytest.mark.parametrize("case", ["other tool's", "added array", "added attribute"])
def test_overwrite_replaces_only_a_checkpoint_of_ours_with_nothing_foreign(path, case):
    if case != "other tool's":
        pt.save({"w": np.ones(2)}, path)
    group = h5py.File(path, "a") if path.suffix == ".h5" else zarr.open_group(path, mode="a")
    if case == "added attribute":
        group.attrs["notes"] = "mine"
    else:
        group["notes"] = np.arange(3)
    del group
    if case.startswith("added"):
        assert_same(pt.restore(path), {"w": np.ones(2)})
    before = {x: x.read_bytes() for x in path.parent.rglob("*") if x.is_file()}
    with pytest.raises(FileExistsError, match=r"notes|not a checkpoint of pytree-nb"):
        pt.save(2, path, overwrite=True)
    assert {x: x.read_bytes() for x in path.parent.rglob("*") if x.is_file()} == before


def test_overwrite_adds_to_a_store_that_has_a_checkpoints_name_and_replaces_nothing(path):
    pt.Store(path).save(1)
    assert pt.save(2, path, overwrite=True) == 1
    assert [pt.restore(f"{path}@{step}") for step in (0, 1)] == [1, 2]


def test_paths_work_as_people_type_them(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    name = f"new folder/é@1/Model{path.suffix.upper()}"
    pt.save({"w": np.ones(2)}, f"~/{name}")
    for typed in (name, pathlib.Path(name), f"./{name}/", (path.parent / name).as_uri()):
        assert_same(pt.restore(typed), {"w": np.ones(2)})
    os.symlink(name, path.name)
    pt.save(2, path.name, overwrite=True)
    assert path.is_symlink()
    os.rename(name, "renamed.bin")
    assert pt.restore("renamed.bin") == 2


def test_a_wrong_path_is_explained(path):
    with pytest.raises(pt.CheckpointError, match=r"name ends in \.h5"):
        pt.save(1, path.with_suffix(".pkl"))
    pt.save(1, path)
    with pytest.raises(FileNotFoundError, match=f"Did you mean '.*{path.name}'"):
        pt.restore(path.with_suffix(""))


def test_calls_work_inside_a_running_event_loop(path):
    async def main():
        return round_trip({"w": np.ones(2)}, path)

    assert_same(asyncio.run(main()), {"w": np.ones(2)})
