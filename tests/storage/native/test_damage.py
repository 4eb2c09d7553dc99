"""Damage gives the right tree or a CheckpointError: never wrong data, a hang or a crash."""

import collections
import itertools
import os
import shutil
import subprocess

import h5py
import numpy as np
import pytest
from changes import FORMATS, store_in
from damage import files_of, flip, flip_at_random, frozen, outcome, sample, saved, small_chunks
from forks import cap, isolated
from programs import program

import pytree_nb as pt

plain_and_compressed = pytest.mark.parametrize("compress", [False, True], ids=["plain", "packed"])
both_formats = pytest.mark.parametrize("format", FORMATS)


def _flips(folder, format, compress, in_store):
    small_chunks()
    cap(megabytes=500, seconds=60)
    return flip_at_random(*saved(folder, format, compress, in_store), 50, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("in_store", [False, True], ids=["checkpoint", "store"])
@plain_and_compressed
@both_formats
def test_a_flipped_bit_is_reported_or_harmless(format, compress, in_store, tmp_path):
    outcomes = isolated(_flips, tmp_path, format, compress, in_store)
    assert outcomes.keys() <= {"harmless", "reported"}
    assert outcomes["reported"] >= 20


def _flips_in_the_head(folder):
    source, path = saved(folder, "hdf5")
    outcomes = collections.Counter()
    end = path.read_bytes().index(b"pytree-nb manifest") + 70
    for offset in [*range(12), *range(12, end, 3)]:
        flip(path, offset, offset % 8)
        outcomes[outcome(source)] += 1
        flip(path, offset, offset % 8)
    return outcomes


@pytest.mark.slow
def test_a_flip_in_hdf5_s_superblock_or_root_group_is_reported(tmp_path):
    assert isolated(_flips_in_the_head, tmp_path).keys() == {"reported"}


def _cuts(folder, format, compress):
    small_chunks()
    source, path = saved(folder, format, compress)
    outcomes = collections.Counter()
    for file in files_of(path):
        data = file.read_bytes()
        last = len(data) - 1 - (file == path / "zarr.json")  # its last brace holds nothing
        ends = {0, last, len(data) // 2, *range(7, len(data) * (format == "hdf5"), 997)}
        for changed in (*(data[:end] for end in ends), bytes(len(data))):
            file.write_bytes(changed)
            outcomes[outcome(source), file.parent.name, file.name] += 1
        file.unlink()
        outcomes[outcome(source), file.parent.name, file.name] += 1
        file.write_bytes(data)
    return {key for key in outcomes if key[0] != "reported"}


@pytest.mark.slow
@plain_and_compressed
@both_formats
def test_a_file_cut_short_zeroed_or_deleted_is_reported(format, compress, tmp_path):
    assert isolated(_cuts, tmp_path, format, compress) == set()


def _swaps(folder, format, compress):
    small_chunks()
    source, path = saved(folder, format, compress)
    if format == "zarr":
        chunks = [(file, 0, file.stat().st_size) for file in sorted(path.rglob("c.*"))]
    else:
        with h5py.File(path) as file:
            big = file["big"].id
            stored = map(big.get_chunk_info, range(3)) if compress else ()
            chunks = [(path, x.byte_offset, x.size) for x in stored] or [
                (path, big.get_offset() + 1680 * i, 1440) for i in range(3)
            ]
    outcomes = []
    for (a, at_a, size_a), (b, at_b, size_b) in itertools.combinations(chunks, 2):
        before = {file: file.read_bytes() for file in (a, b)}
        if format == "zarr":
            a.write_bytes(before[b])
            b.write_bytes(before[a])
        else:
            data, size = bytearray(before[a]), min(size_a, size_b)
            first, second = slice(at_a, at_a + size), slice(at_b, at_b + size)
            data[first], data[second] = data[second], data[first]
            a.write_bytes(data)
        outcomes.append(outcome(source))
        for file, data in before.items():
            file.write_bytes(data)
    return outcomes


@plain_and_compressed
@both_formats
def test_swapped_chunks_are_reported(format, compress, tmp_path):
    outcomes = isolated(_swaps, tmp_path, format, compress)
    assert len(outcomes) >= 3 and set(outcomes) == {"reported"}


def _spoil(path, name, chunk=0):
    """Flip a bit in one chunk of an array, found with the format's own library or layout."""
    if path.is_dir():
        file = sorted((path / name).glob("c.*"))[chunk]
        return flip(file, file.stat().st_size // 2, 3)
    with h5py.File(path) as file:
        dataset = file[name]
        if dataset.chunks:
            info = dataset.id.get_chunk_info(chunk)
            offset = info.byte_offset + info.size // 2
        else:
            offset = dataset.id.get_offset() + chunk * (dataset.nbytes - 2)
    flip(path, offset, 3)


@plain_and_compressed
@both_formats
def test_the_error_names_every_damaged_leaf_and_the_rest_can_be_restored(
    format, compress, tmp_path
):
    source, path = saved(tmp_path, format, compress)
    _spoil(path, "big")
    _spoil(path, "layer/bias")
    for read in (pt.restore, pt.verify):
        with pytest.raises(pt.CorruptCheckpointError, match="layer/bias") as caught:
            read(source)
        assert sorted(caught.value.paths) == ["big", "layer/bias", "tied"]
    rest = pt.restore(source, where=lambda path, _: path not in caught.value.paths)
    expected = {"layer": {"half": sample()["layer"]["half"]}, "step": 12, "name": "run"}
    assert frozen(rest) == frozen(expected)


@plain_and_compressed
@both_formats
def test_slices_of_a_damaged_array_are_read_where_their_chunks_are_sound(
    format, compress, tmp_path
):
    path, array = tmp_path / ("a.h5" if format == "hdf5" else "a.zarr"), np.arange(600_000)
    pt.save({"w": array}, path, compress=compress)
    _spoil(path, "w", chunk=1)
    assert pt.open(path)["w"][5:8].tolist() == [5, 6, 7]
    with pytest.raises(pt.CorruptCheckpointError, match="w "):
        pt.open(path)["w"][300_001]


@both_formats
def test_verify_false_gives_the_damaged_bytes_as_they_are(format, tmp_path):
    source, path = saved(tmp_path, format)
    _spoil(path, "big")
    assert (pt.restore(source, verify=False)["big"] != sample()["big"]).sum() == 1


def test_the_early_arrays_of_a_truncated_hdf5_file_can_be_restored(tmp_path):
    path = tmp_path / "cut.h5"
    pt.save({name: np.full(50_000, i) for i, name in enumerate("abcd")}, path)
    os.truncate(path, path.stat().st_size * 6 // 10)
    with pytest.raises(pt.CorruptCheckpointError, match="cut short") as caught:
        pt.restore(path)
    assert caught.value.paths == ["c", "d"]
    assert pt.restore(path, where=["a", "b"])["b"].sum() == 50_000


@both_formats
def test_a_damaged_checkpoint_can_be_overwritten(format, tmp_path):
    source, path = saved(tmp_path, format)
    file = path / "zarr.json" if format == "zarr" else path
    flip(file, file.read_bytes().index(b"checksums"), 0)
    assert outcome(source) == "reported"
    pt.save(sample(), path, overwrite=True)
    assert outcome(source) == "harmless"


def test_a_new_step_does_not_inherit_a_damaged_chunk(tmp_path):
    store = store_in(tmp_path, "zarr")
    store.save(sample(), 1)
    _spoil(tmp_path / "runs/store/step-00000001.zarr", "big")
    store.save(sample(), 2)
    assert [outcome(f"{store.directory}@{step}") for step in (1, 2)] == ["reported", "harmless"]


@both_formats
def test_retention_deletes_no_step_whose_manifest_or_tag_it_cannot_read(format, tmp_path):
    store = store_in(tmp_path, format, best=("loss", "min"))
    for step, loss in enumerate([0.1, 0.5, 0.6]):
        store.save({"w": np.ones(2)}, step, metrics={"loss": loss}, tags=["keep"] * (step == 1))
    first = next(tmp_path.rglob("step-00000000*"))
    file = first / "zarr.json" if format == "zarr" else first
    flip(file, file.read_bytes().index(b"loss"), 0)
    with pytest.raises(pt.CorruptCheckpointError, match="step 0 cannot be read"):
        store.restore("best")
    pruning = store_in(tmp_path, keep_last=1)
    pruning.save({"w": np.ones(2)}, 3)
    assert store.steps() == [0, 1, 3]
    flip(next(tmp_path.rglob("keep.*")), 30, 0)
    with pytest.warns(UserWarning, match="Step 4 is saved, but"):
        pruning.save({"w": np.ones(2)}, 4)
    assert store.steps() == [0, 1, 3, 4]


REPACKINGS = {
    "as it is": [],
    "newest layout": ["--latest"],
    "compressed": ["-m", "1", "-f", "SHUF", "-f", "GZIP=4", "-f", "FLET"],
    "contiguous": ["-m", "1", "-f", "NONE", "-l", "CONTI"],
    "other chunks": ["-m", "1", "-l", "big:CHUNK=7x11"],
    "aligned": ["--threshold=1", "--alignment=512"],
}


@pytest.mark.slow
@plain_and_compressed
@pytest.mark.parametrize("options", REPACKINGS.values(), ids=list(REPACKINGS))
def test_a_file_repacked_by_h5repack_restores(options, compress, tmp_path):
    source, _ = saved(tmp_path, "hdf5", compress)
    subprocess.run([program("h5repack"), *options, source, tmp_path / "new.h5"], check=True)
    assert outcome(tmp_path / "new.h5") == "harmless"
    tree = pt.restore(tmp_path / "new.h5", verify=False)
    assert frozen(tree) == frozen(sample()) and tree["tied"] is tree["big"]


def _repacked_flips(source):
    cap(megabytes=1000, seconds=60)
    return flip_at_random(source, source, 40, seed=2)


@pytest.mark.slow
def test_a_flip_in_a_repacked_file_is_reported_or_harmless(tmp_path):
    source, _ = saved(tmp_path, "hdf5")
    subprocess.run([program("h5repack"), "--latest", source, tmp_path / "new.h5"], check=True)
    assert isolated(_repacked_flips, tmp_path / "new.h5").keys() <= {"harmless", "reported"}


@pytest.mark.slow
@plain_and_compressed
def test_a_file_copied_object_by_object_with_h5copy_restores(compress, tmp_path):
    source, _ = saved(tmp_path, "hdf5", compress)
    with h5py.File(source) as file:
        names = sorted(file, reverse=True)
    for name in names:
        copy = ["-i", source, "-o", tmp_path / "new.h5", "-s", name, "-d", name]
        subprocess.run([program("h5copy"), *copy], check=True)
    assert outcome(tmp_path / "new.h5") == "harmless"


@pytest.mark.slow
def test_a_file_behind_a_user_block_restores(tmp_path):
    source, _ = saved(tmp_path, "hdf5")
    (tmp_path / "notes").write_text("Trained on Tuesday.")
    jam = ["-i", source, "-u", tmp_path / "notes", "-o", tmp_path / "new.h5"]
    subprocess.run([program("h5jam"), *jam], check=True)
    assert outcome(tmp_path / "new.h5") == "harmless"


@plain_and_compressed
@pytest.mark.parametrize("edit", ["in place", "replaced"])
def test_verify_reports_a_dataset_that_was_edited_with_h5py(edit, compress, tmp_path):
    source, _ = saved(tmp_path, "hdf5", compress)
    with h5py.File(source, "r+") as file:
        if edit == "in place":
            file["layer/half"][:] = np.random.default_rng(1).normal(size=2100)
        else:
            file["other"] = np.ones(2100, "float16")
            del file["layer/half"]
            file.move("other", "layer/half")
    with pytest.raises(pt.CorruptCheckpointError) as caught:
        pt.verify(source)
    assert caught.value.paths == ["layer/half"]


@both_formats
def test_a_copy_of_a_store_and_a_step_copied_out_of_it_restore(format, tmp_path):
    _, path = saved(tmp_path, format, in_store=True)
    copy = shutil.copytree(path, tmp_path / "copy")
    shutil.rmtree(path)
    assert outcome(f"{copy}@good") == outcome(f"{copy}@best") == "harmless"
    assert outcome(shutil.move(next(copy.glob("step-*")), tmp_path)) == "harmless"
