"""Rules on leaves of many blocks: how much is read and held, and that the bits are right."""

import contextlib
import gc
import math
import tempfile
import tracemalloc
import weakref

import einops
import numpy as np
import pytest
import torch
from lazy_arrays import Counted

import pytree_nb as pt
from pytree_nb.core._arrays import grid, scratch, tiles

BLOCK = 4096
TRANSPOSE = pt.Rules("w => v | a b -> b a")


@pytest.fixture(scope="module", autouse=True)
def imported_first(tmp_path_factory):
    """A module that is first imported while blocks are small would keep that size for good."""
    for name in ("a.h5", "a.zarr", "a.safetensors", "a.pt"):
        path = saved(bits(2, 2), tmp_path_factory.mktemp("first") / name)
        pt.stats(path), pt.diff(path, pt.restore(path))


@pytest.fixture(autouse=True)
def files(monkeypatch):
    """Makes blocks small, and gives a weak reference to each temporary file."""
    made = []

    def noted(*arguments):
        made.append(weakref.ref(file := scratch.ScratchFile(*arguments)))
        return file

    monkeypatch.setattr(grid, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(tiles, "ScratchFile", noted)
    return made


def bits(*shape):
    """Any bits, so NaNs of every kind are among them."""
    data = np.random.default_rng(0).bytes(4 * math.prod(shape))
    return np.frombuffer(data, "f4").reshape(shape).copy()


def bytes_read(leaf):
    return [leaf.values[box].nbytes for box in leaf.reads]


@pytest.mark.parametrize("use", ["m.h5", "m.zarr", "m.safetensors", "restore", "stats", "diff"])
@pytest.mark.parametrize(
    ("shape", "cell", "pattern", "sizes"),
    [
        ((300, 250), None, "a b -> b a", {}),
        ((300, 250), (300, 3), "a b -> b a", {}),
        ((300, 250), (300, 3), "a b -> (a b)", {}),
        ((25_000, 3), None, "a b -> (b a)", {}),
        ((75_000,), None, "(a b) -> b a", {"a": 300}),
        ((300, 250), None, "(h k) d -> d h k", {"h": 6}),
        ((300, 250), None, "(p a) d -> (a p) d", {"p": 2}),
        ((3, 150, 170), None, "e a b -> e b a", {}),
    ],
)
def test_each_value_is_read_once_in_blocks(shape, cell, pattern, sizes, use, tmp_path, files):
    leaf = Counted(bits(*shape), cell=cell)
    expected = einops.rearrange(leaf.values, pattern, **sizes)
    lengths = "".join(f", {name}={n}" for name, n in sizes.items())
    ported = pt.remap({"w": leaf}, pt.Rules(f"w => v | {pattern}{lengths}"))
    if use == "stats":
        pt.stats(ported)
    elif use == "diff":
        assert not pt.diff(ported, {"v": Counted(expected)})
    else:
        if use != "restore":
            pt.save(ported, ported := tmp_path / use)
        assert pt.restore(ported)["v"].tobytes() == expected.tobytes()
    assert sum(bytes_read(leaf)) == leaf.nbytes
    assert max(bytes_read(leaf)) <= BLOCK
    assert not any(file() for file in files)


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
def test_a_stack_along_the_last_axis_and_its_split_are_read_in_blocks(suffix, tmp_path):
    whole = bits(40, 50, 60)
    old = {f"w{i}": Counted(x) for i, x in enumerate(whole)}
    rules = pt.Rules("w{i} => w | a b -> b a i")
    pt.save(old, tmp_path / f"stack{suffix}", rename=rules)
    assert all(sum(bytes_read(leaf)) == leaf.nbytes for leaf in old.values())
    stack = Counted(pt.restore(tmp_path / f"stack{suffix}")["w"])
    assert stack.values.tobytes() == whole.T.tobytes()
    pt.save({"w": stack}, tmp_path / f"split{suffix}", rename=rules.inverse())
    assert max(bytes_read(stack)) <= BLOCK
    assert not pt.diff(tmp_path / f"split{suffix}", old)


def test_a_diff_reads_the_other_side_by_its_rows(monkeypatch):
    monkeypatch.setattr("pytree_nb.core._analysis.reduce._TASK_BYTES", 8 * BLOCK)
    leaf = Counted(bits(300, 250))
    other = Counted(leaf.values.T)
    assert not pt.diff(pt.remap({"w": leaf}, TRANSPOSE), {"v": other})
    assert all(box[1] == slice(0, 300) for box in other.reads)
    assert sum(bytes_read(leaf)) == leaf.nbytes


def saved(values, path):
    if path.suffix == ".pt":
        torch.save({"w": torch.from_numpy(values)}, path)
    else:
        pt.save({"w": values}, path, compress=path.stem == "compressed")
    return path


@pytest.mark.parametrize("destination", ["b.h5", "b.safetensors"])
@pytest.mark.parametrize(
    "source", ["a.h5", "compressed.h5", "compressed.zarr", "a.safetensors", "a.pt"]
)
def test_a_transposed_leaf_is_never_whole_in_memory(source, destination, tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "BLOCK_BYTES", 128 << 10)
    monkeypatch.setattr("pytree_nb.core._runtime.threads.core_count", lambda: 2)
    values = bits(2000, 2100)
    checkpoint = pt.open(saved(values, tmp_path / source))
    tracemalloc.start()
    try:
        pt.save(checkpoint, tmp_path / destination, rename=TRANSPOSE)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    assert np.asarray(pt.restore(tmp_path / destination)["v"]).tobytes() == values.T.tobytes()


@pytest.mark.parametrize("destination", ["b.h5", "b.zarr", "b.safetensors"])
@pytest.mark.parametrize("source", ["a.h5", "a.pt"])
def test_damage_is_found_and_nothing_is_left(source, destination, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    values = bits(300, 250)
    path = saved(values, tmp_path / source)
    path.write_bytes(path.read_bytes().replace(values[290].tobytes(), values[0].tobytes()))
    with pytest.raises(pt.CorruptCheckpointError):
        pt.save(pt.open(path), tmp_path / destination, rename=TRANSPOSE)
    assert list(tmp_path.iterdir()) == [path]


def test_only_a_pass_across_the_stored_rows_needs_a_temporary_file(tmp_path, files):
    values = bits(300, 250)
    lazy = {"w": Counted(values)}
    ported = pt.remap(lazy, TRANSPOSE)
    assert ported["v"][7, :100].tobytes() == values[:100, 7].tobytes()
    pt.restore(ported)
    pt.stats(ported)
    pt.save({"w": values}, tmp_path / "live.h5", rename=TRANSPOSE)
    pt.save(lazy, tmp_path / "heads.h5", rename=pt.Rules("w => v | (h k) d -> h k d, h=6"))
    assert not files
    pt.save(ported, tmp_path / "saved.h5")
    assert len(files) == 1


def test_a_save_lets_go_of_each_reader_once_its_leaf_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("pytree_nb.core._runtime.threads.core_count", lambda: 1)
    monkeypatch.setattr("pytree_nb.storage._save.write_chunks.BLOCK_BYTES", BLOCK)
    readers, alive = weakref.WeakSet(), []

    class Watched(Counted):
        def _reader(self):
            def read(box):
                alive.append(len(readers))
                return self.values[box]

            readers.add(read)
            return read

    pt.save({name: Watched(bits(600, 500)) for name in "abc"}, tmp_path / "m.zarr")
    assert (alive[0], alive[-1]) == (3, 1)


@pytest.mark.parametrize("destination", ["b.h5", "b.zarr", "b.safetensors"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError, MemoryError])
def test_the_temporary_file_goes_with_the_error(failure, destination, tmp_path, files, monkeypatch):
    def fail(self, start, size):
        raise failure

    monkeypatch.setattr(scratch.ScratchFile, "read", fail)
    ported = pt.remap({"w": Counted(bits(300, 250))}, TRANSPOSE)
    gc.disable()  # or a collection might hide a cycle
    try:
        with contextlib.suppress(failure):
            pt.save(ported, tmp_path / destination)
        assert [file() for file in files] == [None]
    finally:
        gc.enable()
    assert not list(tmp_path.iterdir())
