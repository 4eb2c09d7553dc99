"""What holds for every other tool's format."""

import os
import pickle
import shutil
import subprocess
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
from foreign_files import ALL_WRITERS, WRITERS, assert_same, bytes_read, key_in, orbax
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

import pytree_nb as pt

RNG = np.random.default_rng(0)
SMALL = {
    "cube": RNG.integers(-99, 99, (5, 6, 7), np.int16),
    "flags": np.array([True, False, True]),
    "half.weight": RNG.normal(size=(3, 4)).astype(np.float16),
    "scalar": np.array(2.5),
}
ARRAYS = {"big": RNG.integers(0, 256, (2300, 4000), np.uint8), **SMALL}  # three blocks of 4 MiB
FORMATS = {"flax": "flax", "hdf5": "hdf5", "zarr2": "zarr", "zarr3": "zarr"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """With no suffix, since reading goes by content."""
    folder = tmp_path_factory.mktemp("foreign")
    for name, write in ALL_WRITERS.items():
        write(folder / name, ARRAYS)
    yield {name: folder / name for name in ALL_WRITERS}
    shutil.rmtree(folder)


@pytest.fixture(params=WRITERS)
def path(request, files):
    return files[request.param]


@pytest.fixture(params=ALL_WRITERS)
def any_path(request, files):
    return files[request.param]


def lazy(path, key):
    return pt.open(path)[key_in(path.name, key, ARRAYS)]


def test_restore_gives_every_array_in_the_library_that_saved_it(path):
    tree = pt.restore(path)
    tool = path.name.partition("_")[0]
    assert pt.open(path).format == FORMATS.get(tool, tool)
    assert sorted(tree) == sorted(ARRAYS)
    for key, expected in ARRAYS.items():
        assert type(tree[key]).__module__ == ("torch" if tool == "torch" else "numpy")
        assert_same(tree[key], expected)


def test_restored_arrays_are_writable_and_share_nothing_with_the_file(path):
    pt.restore(path, where="cube", to="numpy")["cube"][...] = 0
    assert_same(pt.open(path)["cube"], SMALL["cube"])


def test_like_gives_the_templates_library_and_names_a_mismatch(path):
    import jax

    like = {"cube": jax.ShapeDtypeStruct((5, 6, 7), np.int16)}
    cube = pt.restore(path, like=like, where="cube")["cube"]
    assert isinstance(cube, jax.Array)
    assert_same(cube, SMALL["cube"])
    with pytest.raises(pt.MismatchError, match="cube"):
        pt.restore(path, like={"cube": np.zeros(3, np.int16)}, where="cube")


def test_diff_show_and_save_take_it_as_a_source(path, tmp_path):
    changed = pt.diff(path, ARRAYS | {"cube": SMALL["cube"] + np.int16(3)})
    assert {key: change.max_abs for key, change in changed.changed.items()} == {"cube": 3}
    assert not (changed.added or changed.removed or changed.recast or changed.reshaped)
    assert "float16" in str(pt.show(path, where="half"))
    pt.save(pt.open(path), tmp_path / "ours.h5")
    assert not pt.diff(tmp_path / "ours.h5", ARRAYS)


def test_opening_reads_no_weights_and_a_slice_reads_about_the_slice(any_path):
    lazy(any_path, "big")[0]  # imports read files too
    start = bytes_read()
    big = lazy(any_path, "big")
    assert bytes_read() - start < 200_000
    if any_path.name != "npz_compressed":  # which unpacks only from its start
        assert_same(big[2000:2003, :50], ARRAYS["big"][2000:2003, :50])
        assert bytes_read() - start < 1_500_000


def test_restore_reads_the_file_about_once(path):
    pt.restore(path, where="cube")
    start = bytes_read()
    pt.restore(path)
    assert bytes_read() - start < 1.3 * ARRAYS["big"].nbytes


@settings(max_examples=15)
@given(index=basic_indices((5, 6, 7), allow_newaxis=True))
def test_any_index_picks_what_numpy_picks(any_path, index):
    assert_same(lazy(any_path, "cube")[index], SMALL["cube"][index])


def test_columns_and_backward_steps_cross_blocks(any_path):
    big = lazy(any_path, "big")
    assert_same(big[::-7, 3990:], ARRAYS["big"][::-7, 3990:])


def test_no_file_stays_open_or_mapped(path):
    leaves = list(pt.open(path).values())
    leaves[0][0]
    process = psutil.Process()
    for _ in range(200):  # TensorStore's thread closes a file just after it delivers the bytes
        held = [x.path for x in (*process.open_files(), *process.memory_maps())]
        if not (held := [name for name in held if str(path.parent) in name]):
            break
        time.sleep(0.05)
    assert held == []


@pytest.mark.slow
def test_lazy_arrays_read_in_another_process_that_imports_no_framework(files):
    leaves = {name: lazy(path, "cube") for name, path in files.items()}
    code = (
        "import pickle, sys; leaves = pickle.load(sys.stdin.buffer)\n"
        "print([int(x[4].sum()) for x in leaves.values()], {'jax', 'torch'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(leaves))
    assert out.decode().strip() == f"{[int(SMALL['cube'][4].sum())] * len(files)} set()"


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_a_replaced_or_deleted_file_says_so(name, tmp_path):
    path = tmp_path / "model"
    ALL_WRITERS[name](path, SMALL)
    for file in (path, *path.rglob("*")):  # file times are too coarse for two writes in a row
        os.utime(file, (1e9, 1e9))
    cube = pt.open(path)[key_in(name, "cube", SMALL)]
    ALL_WRITERS[name](path, SMALL | {"cube": -SMALL["cube"]})
    with pytest.raises(pt.CheckpointError, match=r"model.* was replaced"):
        cube[0]
    cube = pt.open(path)[key_in(name, "cube", SMALL)]
    assert_same(cube, -SMALL["cube"])
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(pt.CheckpointError, match="replaced or deleted"):
        cube[0]


@pytest.mark.parametrize("name", ["npz", "npz_compressed", "torch_zip"])
def test_a_flipped_bit_in_a_zip_archive_names_its_leaf(name, files, tmp_path):
    data = bytearray(files[name].read_bytes())
    data[5_000_000] ^= 4
    (tmp_path / "hurt").write_bytes(data)
    with pytest.raises(pt.CorruptCheckpointError, match=r"hurt is damaged at big") as caught:
        pt.restore(tmp_path / "hurt")
    assert caught.value.paths == ["big"]
    assert not pt.diff(pt.restore(tmp_path / "hurt", where="!big"), SMALL)


@pytest.mark.parametrize("name", ["npz", "npz_compressed"])
@pytest.mark.parametrize("rows", [(2000, 0, 1000), (1000, 2000, 0)])
def test_parts_read_in_any_order_are_right(name, rows, files):
    read = pt.open(files[name])["big"]._reader()
    for row in (*rows, *rows):
        box = slice(row, min(row + 1000, 2300)), slice(0, 4000)
        assert_same(read(box), ARRAYS["big"][box])


@pytest.mark.parametrize(
    "name", [x for x in ALL_WRITERS if x.startswith(("npz", "t", "h", "f", "on", "e"))]
)
@pytest.mark.parametrize("lost", [1, 4_000_000])
def test_a_truncated_download_is_refused_on_opening(name, lost, files, tmp_path):
    (tmp_path / "cut").write_bytes(files[name].read_bytes()[:-lost])
    with pytest.raises(pt.CorruptCheckpointError, match=r"cut.*(cut short|truncated)"):
        pt.open(tmp_path / "cut")


@pytest.mark.parametrize(
    ("prefix", "mark"), [("", "_CHECKPOINT_METADATA"), ("checkpoint-", "trainer_state.json")]
)
def test_another_tools_run_is_not_taken_for_an_empty_store(tmp_path, prefix, mark):
    run = tmp_path / "run"
    for step in (2, 10, 11):
        (run / f"{prefix}{step}").mkdir(parents=True)
    assert pt.Store(run).steps() == []
    for step in (2, 10):
        (run / f"{prefix}{step}" / mark).write_text("{}")
    advice = r"not a store's steps. Read them with pt.open_run\('.*run'\)"
    assert pt.open_run(run).steps() == [2, 10]
    with pytest.warns(UserWarning, match=advice):
        store = pt.Store(run)
    store.save({"w": np.ones(2)}, 12)
    assert pt.Store(run).steps() == [12]


@pytest.mark.parametrize("name", ["m.msgpack", "m.safetensors", "m.npz", "orbax"])
def test_a_tree_does_not_differ_from_its_copy_in_another_format(name, tmp_path):
    import flax.serialization
    import optax

    def tree(value):
        layers = [{"w": np.full(2, value, "f4")}, {"w": np.ones(2, "f4")}]
        return {"layers": layers, "opt": (optax.EmptyState(), np.zeros(2, "f4"))}

    path = tmp_path / name
    if name == "orbax":
        orbax(path, tree(1))
    elif name == "m.msgpack":
        path.write_bytes(flax.serialization.to_bytes(tree(1)))
    else:
        with warnings.catch_warnings(action="ignore"):
            pt.save(tree(1), path)
    assert not pt.diff(tree(1), path) and not pt.diff(path, tree(1))
    for found in (pt.diff(tree(2), path), pt.diff(path, tree(2), "layers/0")):
        assert [(x["kind"], x["path"]) for x in found.records()] == [("changed", "layers/0/w")]
