"""What is particular to each of the other tools' formats."""

import argparse
import json
import subprocess
import sys
import warnings
import zipfile

import flax
import foreign_files
import h5py
import jax
import jax.numpy as jnp
import ml_dtypes
import numcodecs
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import zarr
from flax.training.train_state import TrainState
from foreign_files import assert_same, bytes_read

import pytree_nb as pt

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]


def train_state(seed):
    params = flax.linen.Dense(3).init(jax.random.key(seed), np.ones(2, np.float32))
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    return state.apply_gradients(grads=params)


def assert_same_leaves(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_same(ours, theirs)


@pytest.mark.slow
def test_small_floats_in_safetensors_need_no_framework(tmp_path):
    values = torch.tensor([0.5, 2.0, 8.0])
    tensors = {name: values.to(getattr(torch, name)) for name in SMALL_FLOATS}
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors", {"note": "ü"})
    code = (
        "import sys, json; sys.modules.update(torch=None, jax=None); import pytree_nb as pt\n"
        "tree = pt.restore(sys.argv[1])\n"
        "print(json.dumps({str(x.dtype): x.astype(float).tolist() for x in tree.values()}))"
    )
    out = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.safetensors"])
    assert json.loads(out) == {name: [0.5, 2.0, 8.0] for name in SMALL_FLOATS}
    assert pt.open(tmp_path / "m.safetensors").metadata == {"note": "ü"}


@pytest.mark.recent
def test_packed_four_bit_floats_come_back_as_pytorch_saved_them(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    safetensors.torch.save_file({"w": packed.view(torch.float4_e2m1fn_x2)}, tmp_path / "m")
    found = pt.restore(tmp_path / "m", to="torch")["w"]
    assert found.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(found.view(torch.uint8), packed)


def test_layers_are_listed_by_number(tmp_path):
    foreign_files.safetensors_file(tmp_path / "m", {f"h.{i}.w": GRID for i in (10, 2, 1)})
    assert list(pt.open(tmp_path / "m")) == ["h.1.w", "h.2.w", "h.10.w"]


@pytest.fixture
def snapshot(tmp_path):
    """A sharded model, laid out as Hugging Face's cache does it."""
    repository = tmp_path / "models--someone--model"
    folder = repository / "snapshots" / "abc123"
    folder.mkdir(parents=True)
    foreign_files.safetensors_shards(repository / "blobs", {"a": GRID, "b": -GRID})
    (repository / "blobs" / "config.json").write_text("{}")
    for i, blob in enumerate(list((repository / "blobs").iterdir())):
        blob.rename(blob.with_name(f"hash{i}"))
        (folder / blob.name).symlink_to(f"../../blobs/hash{i}")
    return folder


@pytest.mark.parametrize("entry", ["", "model.safetensors.index.json"])
def test_a_cached_model_opens_by_its_folder_or_its_index(snapshot, entry, monkeypatch):
    monkeypatch.chdir(snapshot)
    assert not pt.diff(snapshot / entry, {"a": GRID, "b": -GRID})
    assert pt.open(entry or ".").metadata == {"total_size": 1}


def test_shards_need_no_index_but_must_all_be_there(snapshot):
    (snapshot / "model.safetensors.index.json").unlink()
    assert list(pt.open(snapshot)) == ["a", "b"]
    (snapshot / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(pt.CheckpointError, match="lacks 1 of its 2 shards: model-00002-of-00002"):
        pt.open(snapshot)


def test_a_key_that_the_index_lists_must_be_in_its_shard(snapshot):
    foreign_files.safetensors_file(snapshot / "model-00002-of-00002.safetensors", {"c": GRID})
    with pytest.raises(pt.CorruptCheckpointError, match="index lists b"):
        pt.open(snapshot)


def test_a_model_in_several_formats_opens_as_safetensors(tmp_path):
    foreign_files.torch_zip(tmp_path / "pytorch_model.bin", {"w": GRID})
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    assert pt.open(tmp_path).format == "torch"
    foreign_files.safetensors_file(tmp_path / "model.safetensors", {"w": GRID})
    (tmp_path / "._model.safetensors").write_bytes(b"left by macOS")
    assert pt.open(tmp_path).format == "safetensors"


def test_sharded_pytorch_files_open_through_their_index(tmp_path):
    homes = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    for key, name in homes.items():
        foreign_files.torch_zip(tmp_path / name, {key: GRID + ord(key)})
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert not pt.diff(tmp_path, {"a": GRID + 97, "b": GRID + 98})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npz_keeps_orders_dtypes_and_names(save, tmp_path):
    arrays = {
        "fortran": np.asfortranarray(np.arange(24).reshape(2, 3, 4)),
        "big-endian": GRID.astype(">f8"),
        "layer/w": np.array(["a", "bcd"]),
        "when": np.array(["2020-02-03"], "datetime64[D]"),
        "fields": np.array([(1, 2.5)], [("權", "i2"), ("é", "f8")]),
        "empty": np.zeros((0, 8)),
    }
    save(tmp_path / "a.npz", **arrays)
    found = pt.restore(tmp_path / "a.npz")
    assert list(found) == list(arrays)
    assert_same_leaves(found, arrays)
    assert_same(pt.open(tmp_path / "a.npz")["fortran"][1, 1:, ::2], arrays["fortran"][1, 1:, ::2])


def test_a_large_transposed_tensor_is_read_once(tmp_path):
    wide = torch.arange(3_000_000, dtype=torch.int32).reshape(1500, 2000).T
    torch.save({"w": wide}, tmp_path / "m.pt")
    opened, start = pt.open(tmp_path / "m.pt"), bytes_read()
    assert_same(opened["w"][5], wide[5])
    assert_same(opened["w"][:, 5], wide[:, 5])
    start = bytes_read()
    assert torch.equal(pt.restore(opened)["w"], wide)
    assert bytes_read() - start < 1.2 * wide.nbytes


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_views_ties_and_values_come_back(zipped, tmp_path):
    base, complex_ = torch.arange(24.0).reshape(4, 6), torch.tensor([1 + 2j, 3 - 4j])
    tensors = {
        **{"base": base, "tied": base.detach(), "strided": base[1:, ::2], "empty": base[:0]},
        **{"wide": base[0].expand(3, 6), "conj": complex_.conj(), "neg": (-complex_).conj().imag},
        **{"bf16": base.bfloat16(), "p": torch.nn.Parameter(-base), "none": torch.zeros(0, 8)},
    }
    values = {"step": 7, 3: (None, b"\xff", {1, 2}), "kind": torch.float16, "list": [0.5, "x"]}
    torch.save(tensors | values, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    found = pt.restore(tmp_path / "m.pt")
    assert list(found) == [*tensors, *values]
    assert {key: found[key] for key in values} == values
    for key, expected in tensors.items():
        assert (type(found[key]), found[key].dtype) == (type(expected), expected.dtype)
        assert torch.equal(found[key], expected), key
    assert found["tied"] is found["base"]
    assert found["p"].requires_grad


def test_a_pytorch_checkpoint_loads_into_a_model_and_its_optimizer(tmp_path):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, fresh = make(), make()
    saved["model"](torch.randn(4, 2)).pow(3).sum().backward()
    saved["optimizer"].step()
    torch.save({key: x.state_dict() for key, x in saved.items()}, tmp_path / "run.pth")
    pt.restore(tmp_path / "run.pth", like=fresh)
    torch.testing.assert_close(fresh["model"].state_dict(), saved["model"].state_dict())
    states = [x["optimizer"].state_dict()["state"] for x in (fresh, saved)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_tensors_that_are_no_plain_leaves_keep_their_values(tmp_path):
    dense = torch.arange(1000.0) + 0.25
    torch.save({"sparse": dense.to_sparse(), "dense": dense}, tmp_path / "a.pt")
    torch.save({dense: 1}, tmp_path / "b.pt")
    torch.save({"set": {dense}}, tmp_path / "c.pt")
    torch.save({"storage": dense.untyped_storage()}, tmp_path / "d.pt")
    assert torch.equal(pt.restore(tmp_path / "a.pt")["sparse"].to_dense(), dense)
    assert torch.equal(next(iter(pt.restore(tmp_path / "b.pt"))), dense)
    assert torch.equal(pt.restore(tmp_path / "c.pt")["set"].pop(), dense)
    assert bytes(pt.open(tmp_path / "d.pt")["storage"].untyped()) == dense.numpy().tobytes()


def test_a_pytorch_file_reads_without_checksums_or_zipped_again(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        foreign_files.torch_zip(tmp_path / "bare.pt", {"w": GRID})
    finally:
        torch.serialization.set_crc32_options(True)
    foreign_files.torch_zip(tmp_path / "m.pt", {"w": GRID})
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for name in ("bare.pt", "packed.pt"):
        assert_same(pt.restore(tmp_path / name)["w"], GRID)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras", "legacy.h5"])
def test_keras_weights_come_back_with_their_dtypes(name, tmp_path):
    import keras

    layer = keras.layers.Dense(2, dtype="bfloat16", name="dense", kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), layer], name="net")
    layer.set_weights([GRID[:3, :2], GRID[3, :2]])
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    key = "model_weights/dense/net/dense/kernel" if "legacy" in name else "layers/dense/vars/0"
    assert_same(pt.open(tmp_path / name)[key], GRID[:3, :2].astype(ml_dtypes.bfloat16))


def test_hdf5_gives_what_h5py_gives(tmp_path):
    arrays = {
        "flags": np.array([True, False]),
        "big-endian": GRID.astype(">f4"),
        "complex": GRID * 1j,
        "fields": np.array([(1, b"ab")], [("a", "i2"), ("b", "S2")]),
        "empty": np.zeros((0, 3)),
    }
    with h5py.File(tmp_path / "m.h5", "w", userblock_size=512) as file:
        file.create_group("group").update(arrays)
        file.create_dataset("packed", data=GRID, compression="gzip", shuffle=True, fletcher32=True)
        file.create_dataset("unwritten", (3,), "i4", fillvalue=7)
        file.update(name="café", words=["a", "bc"], hard=file["packed"])
        file["soft"] = h5py.SoftLink("/packed")
        file.attrs.update(epoch=3, note="hi", sizes=[1, 2])
    found = pt.restore(tmp_path / "m.h5")
    assert_same_leaves(found["group"], arrays)
    assert_same(found["packed"], GRID)
    assert found["packed"] is found["hard"] is found["soft"]
    assert found["unwritten"].tolist() == [7, 7, 7]
    assert (found["name"], found["words"]) == ("café", ["a", "bc"])
    assert pt.open(tmp_path / "m.h5").metadata == {"epoch": 3, "note": "hi", "sizes": [1, 2]}


ZARR_OPTIONS = [
    *(
        {"zarr_format": 2, "compressors": {"id": name}}
        for name in ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")
    ),
    {"zarr_format": 2, "compressors": None, "order": "F"},
    {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    {"zarr_format": 2, "filters": [numcodecs.Delta("<f4", "<f8")]},
    {"compressors": [zarr.codecs.BloscCodec(), zarr.codecs.Crc32cCodec()]},
    {"compressors": [zarr.codecs.Crc32cCodec(), zarr.codecs.GzipCodec()]},
    {"filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
    {"serializer": zarr.codecs.BytesCodec(endian="big")},
    {"shards": (6, 4)},
]


@pytest.mark.parametrize("options", ZARR_OPTIONS)
@pytest.mark.filterwarnings("error")
def test_zarr_codecs_and_layouts_are_read(options, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        about = {"shape": GRID.shape, "dtype": GRID.dtype, "chunks": (3, 2)}
        zarr.create_array(tmp_path / "a", **about, **options)[...] = GRID
    assert_same(pt.restore(tmp_path / "a"), GRID)
    assert_same(pt.open(tmp_path / "a")[""][1, 3:], GRID[1, 3:])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:The data type")
def test_zarr_groups_nest_and_unwritten_chunks_hold_the_fill_value(version, tmp_path):
    root = zarr.open_group(tmp_path / "g", mode="w", zarr_format=version, attributes={"epoch": 3})
    root.create_array("a/b/sparse", shape=(4,), chunks=(2,), dtype="i4", fill_value=9)[:2] = 1
    others = {"text": np.array(["a", "bc"]), "day": np.array(["2020-02-03"], "datetime64[D]")}
    for key, x in others.items():
        root.create_array(key, data=x)
    root.create_group("hollow")
    found = pt.restore(tmp_path / "g")
    assert found["a"]["b"]["sparse"].tolist() == [1, 1, 9, 9]
    assert found["hollow"] == {}
    assert_same_leaves({key: found[key] for key in others}, others)
    opened = pt.open(tmp_path / "g")
    assert opened.metadata == {"epoch": 3}
    root["a/b/sparse"][3] = 5
    with pytest.raises(pt.CheckpointError, match="changed after it was opened"):
        opened["a/b/sparse"][...]


@pytest.mark.parametrize("zarr3", [False, True])
def test_bfloat16_that_tensorstore_wrote_as_zarr_is_read(zarr3, tmp_path):
    half = GRID.astype(ml_dtypes.bfloat16)
    foreign_files.orbax(tmp_path / "o", {"w": half}, use_ocdbt=False, use_zarr3=zarr3)
    assert_same(pt.restore(tmp_path / "o" / "w"), half)
    assert_same(pt.restore(tmp_path / "o")["w"], half)
    next(x for x in (tmp_path / "o" / "w").rglob("*0") if x.is_file()).unlink()
    with pytest.raises(pt.CorruptCheckpointError, match="damaged at w"):
        pt.restore(tmp_path / "o")


def test_msgpack_gives_what_flax_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 40)  # in place of 1 GiB
    values = {"step": 3, "z": 1j, "name": "x" * 300, "none": None, "empty": {}, "s": np.int8(4)}
    arrays = {"pieces": GRID, "half": GRID[0].astype(ml_dtypes.bfloat16), "no": np.zeros((0, 2))}
    foreign_files.flax_msgpack(tmp_path / "m", {"values": values, "arrays": arrays})
    found = pt.restore(tmp_path / "m")
    assert found["values"] == values
    assert type(found["values"]["s"]) is np.int8
    assert_same_leaves(found["arrays"], arrays)
    assert_same(pt.open(tmp_path / "m")["arrays/pieces"][1:3], GRID[1:3])


@pytest.mark.parametrize("write", [foreign_files.flax_msgpack, foreign_files.orbax])
def test_a_train_state_restores_into_its_template(write, tmp_path):
    saved = train_state(0)
    write(tmp_path / "state", saved)
    found = pt.restore(tmp_path / "state", like=train_state(1))
    assert type(found.opt_state[0]) is optax.ScaleByAdamState
    assert_same_leaves(found, saved)


@pytest.mark.recent
def test_orbax_gives_containers_values_and_random_keys(tmp_path):
    values = {"step": 3, "rate": 0.5, "name": "run", "none": None, "list": [{}, [], ()]}
    tree = {"key": jax.random.key(5), "w": jnp.asarray(GRID), "a.b": GRID, **values}
    foreign_files.orbax(tmp_path / "o", tree)
    found = pt.restore(tmp_path / "o")
    assert {key: found[key] for key in values} == values
    assert (type(found["w"]), type(found["a.b"])) == (type(tree["w"]), np.ndarray)
    assert_same(found["w"], GRID)
    assert found["key"] == tree["key"]


def test_an_orbax_managers_steps_open_one_at_a_time(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": GRID + step}))
    assert not pt.diff(tmp_path / "run", {"w": GRID + 10})
    assert not pt.diff(tmp_path / "run" / "9", {"w": GRID + 9})


@pytest.mark.recent
def test_orbaxs_newer_interface_gives_the_tree_that_was_saved(tmp_path):
    from orbax.checkpoint import v1

    v1.save(tmp_path / "o", {"w": GRID, "step": 3})
    assert not pt.diff(tmp_path / "o", {"w": GRID, "step": 3})


def test_an_orbax_step_of_several_items_is_a_dict_of_them(tmp_path):
    items = {"state": ocp.args.StandardSave({"w": GRID}), "config": ocp.args.JsonSave({"d": 2})}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**items), custom_metadata={"by": "test"})
    assert not pt.diff(tmp_path / "run" / "1", {"state": {"w": GRID}, "config": {"d": 2}})
    assert pt.open(tmp_path / "run" / "1").metadata == {"by": "test"}


@pytest.mark.parametrize(
    ("writer", "module", "extra"),
    [
        ("torch_zip", "torch", "torch"),
        ("torch_legacy", "torch", "torch"),
        ("flax_msgpack", "msgpack", "flax"),
        ("orbax", "tensorstore", "orbax"),
        ("orbax_older", "msgpack", "orbax"),
    ],
)
def test_a_missing_library_names_its_extra(writer, module, extra, tmp_path, monkeypatch):
    foreign_files.ALL_WRITERS[writer](tmp_path / "m", {"w": GRID})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pt.CheckpointError, match=rf"pip install 'pytree-nb\[{extra}\]'"):
        pt.open(tmp_path / "m")
