"""Files that are not what they seem: mistakes, damage, and strangers' tricks."""

import gzip
import json
import os
import pickle
import random
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import foreign_files
import h5py
import numcodecs
import numpy as np
import pytest
import torch
import zarr
from foreign_files import assert_same

import pytree_nb as pt

W = np.arange(6, dtype=np.float32)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"


class Call:
    """Unpickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


# TensorStore's threads may still allocate while tracemalloc stops, which can crash CPython.
# So an Orbax folder is traced in a process that ends without stopping it.
PEAK_OF_ORBAX = """
import contextlib, os, sys, tensorstore, tracemalloc, pytree_nb as pt
tracemalloc.start()
with contextlib.suppress(pt.CheckpointError):
    pt.restore(sys.argv[1])
print(tracemalloc.get_traced_memory()[1], flush=True)
os._exit(0)
"""


def refused(path, match):
    """Restoring raises, and has not allocated much on the way."""
    if not (orbax := (path / "_METADATA").exists()):
        tracemalloc.start()
    try:
        with pytest.raises(pt.CheckpointError, match=match) as caught:
            pt.restore(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    if orbax:
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK_OF_ORBAX, path]))
    assert 0 < peak < 64 << 20
    assert path.name in str(caught.value)
    assert str(caught.value).isprintable()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (b"", "is empty"),
        (LFS, "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML.*Download it again"),
        (b"Entry not found", "text, starting with 'Entry not found'.*reads.*safetensors"),
        (b'{"model_type": "gpt2"}', "text, starting with.*model_type"),
        (b"\x1b[2J\x1b[31mhello", "unknown format.*1b 5b"),
        (pickle.dumps({"w": W}), "a pickle"),
        (gzip.compress(b"x"), "compressed.*Unpack"),
        (bytes(9000), "zeros"),
    ],
    ids=lambda x: x[:12] if isinstance(x, str) else "",
)
def test_a_wrong_file_is_named_for_what_it_is(content, match, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    refused(tmp_path / "model.safetensors", match)
    refused(tmp_path, match)


def test_other_things_that_users_bring_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model/config.json", "{}")
    refused(tmp_path / "model.zip", "zip archive of model/config.json. Unpack")
    with pytest.warns(DeprecationWarning):
        torch.jit.script(torch.nn.Identity()).save(tmp_path / "script.pt")
    refused(tmp_path / "script.pt", "TorchScript")


def test_a_folder_says_what_it_holds(tmp_path):
    refused(tmp_path, "an empty folder")
    (tmp_path / "config.json").write_text("{}")
    refused(tmp_path, "folder of config.json, with no model")
    for part in ("unet", "vae"):
        (tmp_path / part).mkdir()
        foreign_files.safetensors_file(tmp_path / part / "model.safetensors", {"w": W})
    refused(tmp_path, "holds unet, vae. Open one of them")
    for name in ("base", "tuned"):
        foreign_files.safetensors_file(tmp_path / f"{name}.safetensors", {"w": W})
    refused(tmp_path, "holds base.safetensors, tuned.safetensors")


@pytest.mark.parametrize("kept", [20, -1])
def test_a_truncated_safetensors_file_says_how_much_is_missing(kept, tmp_path):
    foreign_files.safetensors_file(tmp_path / "m", {"w": W})
    (tmp_path / "m").write_bytes(data := (tmp_path / "m").read_bytes()[:kept])
    refused(tmp_path / "m", f"has {len(data)} bytes where .* cut short")


def test_no_format_runs_a_pickle(tmp_path):
    payload = Call(os.mkdir, str(tmp_path / "ran"))
    np.savez(tmp_path / "m.npz", w=W, config=np.array([payload], object))
    refused(tmp_path / "m.npz", r"'config'.*pickled.*where=\['!config'\]")
    assert_same(pt.restore(tmp_path / "m.npz", where="!config")["w"], W)
    for zipped in (True, False):
        torch.save({"w": payload}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
        with pytest.warns(pt.PytreeWarning, match="stand-ins for .*mkdir") as said:
            assert type(pt.restore(tmp_path / "m.pt")["w"]) is pt.StandIn
        assert "import it" not in str(said[0].message)
    zarr.create_array(tmp_path / "z", data=W, zarr_format=2)
    (tmp_path / "z" / "0").write_bytes(pickle.dumps(payload))
    edit_json(tmp_path / "z" / ".zarray", compressor={"id": "pickle"})
    refused(tmp_path / "z", "codec 'pickle'")
    edit_json(tmp_path / "z" / ".zarray", compressor=None, filters=[{"id": "pickle"}])
    refused(tmp_path / "z", "codec 'pickle'")
    assert not (tmp_path / "ran").exists()


def doubled(levels):
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: torch.zeros(1).expand(10**10), "declares"),
        (lambda: doubled(40), "unpacks to more than"),
    ],
)
def test_a_small_pytorch_file_cannot_build_something_huge(make, match, tmp_path):
    torch.save({"x": make()}, tmp_path / "m.pt")
    refused(tmp_path / "m.pt", match)


def test_an_npz_member_must_hold_what_its_header_declares(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive, archive.open("w.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**10,)}
        np.lib.format.write_array_header_1_0(member, header)
    refused(tmp_path / "m.npz", "damaged at w .*shape does not fit")


def test_msgpack_is_held_to_its_size_and_to_a_depth(tmp_path):
    (tmp_path / "long").write_bytes(b"\x81\xa1k\xdd\xff\xff\xff\xff\x00")
    refused(tmp_path / "long", "ends early")
    (tmp_path / "deep").write_bytes(b"\x81\xa1k" * 5000 + b"\x00")
    refused(tmp_path / "deep", "limit of 200 levels")


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual", "growing virtual"])
def test_hdf5_reads_no_other_file(way, tmp_path):
    secret = str(tmp_path / "secret.h5")
    foreign_files.hdf5(secret, {"w": W})
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["own"] = W
        if way == "growing virtual":  # whose very shape the library would fetch from its source
            layout = h5py.VirtualLayout(W.shape, W.dtype, maxshape=(None,))
            source = h5py.VirtualSource(secret, "w", W.shape, maxshape=(None,))
            layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
            file.create_virtual_dataset("g/w", layout)
        elif way == "storage":
            file.create_dataset("g/w", (8,), "u1", external=[(secret, 0, 8)])
        elif way == "virtual":
            layout = h5py.VirtualLayout(W.shape, W.dtype)
            layout[:] = h5py.VirtualSource(secret, "w", W.shape)
            file.create_virtual_dataset("g/w", layout)
        else:
            file["g/w"] = h5py.ExternalLink(secret, "/")
        if way == "soft link":
            file.update({"a": h5py.SoftLink("/g/w/w"), "b": h5py.SoftLink("g/./c/w")})
            file["g/c"] = h5py.SoftLink("w")
    opened = pt.open(tmp_path / "m.h5")
    for name in {"g/w", *opened} - {"own"}:
        with pytest.raises(pt.CheckpointError, match=f"'{name}'.*points to another file"):
            opened[name][...]
    refused(tmp_path / "m.h5", "points to another file.*where=")
    assert_same(pt.restore(tmp_path / "m.h5", where="own")["own"], W)


def test_a_small_hdf5_file_cannot_build_something_huge(tmp_path):
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("w", (10**6, 10**6), "f4", chunks=(100, 100))
    refused(tmp_path / "hollow.h5", "'w'.*declares far more")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        below = file.create_group("0")
        for level in range(1, 40):
            group = file.create_group(str(level))
            group["a"] = group["b"] = below
            below = group
    refused(tmp_path / "links.h5", "repeats its groups")


@pytest.mark.timeout(20, method="thread")
def test_a_damaged_heap_of_hdf5_strings_does_not_hang(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs["note"] = "hi"
    data = bytearray((tmp_path / "m.h5").read_bytes())
    data[data.index(b"GCOL") + 24] ^= 64  # the string's length, which now skips the next header
    (tmp_path / "m.h5").write_bytes(data)
    refused(tmp_path / "m.h5", "heap of strings")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("place", ["dataset", "attribute", "one of many attributes"])
def test_an_hdf5_string_cannot_claim_gigabytes(libver, place, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", libver=libver) as file:
        file.attrs.update({f"n{i}": i for i in range(20 * ("many" in place))})
        (file if place == "dataset" else file.attrs)["note"] = "ten chars!"
    assert (
        "ten chars!"
        in (pt.open(tmp_path / "m.h5").metadata | pt.restore(tmp_path / "m.h5")).values()
    )
    data = bytearray((tmp_path / "m.h5").read_bytes())
    data[data.index(struct.pack("<IQ", 10, data.index(b"GCOL"))) + 3] = 0x40
    (tmp_path / "m.h5").write_bytes(data)
    refused(tmp_path / "m.h5", "string declares more bytes|checksum")


def test_hdf5_links_in_a_circle_or_to_nothing_leave_the_rest_readable(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.update(w=W, up=file["/"], lost=h5py.SoftLink("/gone"), loop=h5py.SoftLink("/loop"))
    refused(tmp_path / "m.h5", "is a link to")
    assert_same(pt.restore(tmp_path / "m.h5", where="w")["w"], W)


@pytest.mark.parametrize("name", ["blosc", "bz2", "gzip", "lz4", "zlib", "zstd"])
@pytest.mark.parametrize("size", [8, 1 << 20])
def test_a_zarr_chunk_must_unpack_to_its_own_size(name, size, tmp_path):
    zarr.create_array(tmp_path / "z", data=W, zarr_format=2, compressors={"id": name})
    (tmp_path / "z" / "0").write_bytes(numcodecs.get_codec({"id": name}).encode(bytes(size)))
    refused(tmp_path / "z", "does not unpack to the size")


def test_a_chunk_within_a_zarr_shard_must_too(tmp_path):
    zarr.create_array(tmp_path / "z", data=W, chunks=(6,), shards=(6,))
    zarr.create_array(tmp_path / "long", data=np.ones(10**6), chunks=(10**6,), shards=(10**6,))
    (tmp_path / "long" / "c" / "0").replace(tmp_path / "z" / "c" / "0")
    refused(tmp_path / "z", "does not unpack to the size")


@pytest.mark.parametrize(
    "change", [{"shape": [10**11]}, {"chunks": [10**11]}, {"shape": [10**7], "chunks": [1]}]
)
def test_a_small_zarr_folder_cannot_declare_something_huge(change, tmp_path):
    zarr.create_array(tmp_path / "z", data=W, zarr_format=2)
    edit_json(tmp_path / "z" / ".zarray", **change)
    refused(tmp_path / "z", "declares .* past the limit")


@pytest.mark.slow
def test_a_small_orbax_folder_cannot_declare_something_huge(tmp_path):
    foreign_files.orbax(tmp_path / "o", {"w": W}, use_ocdbt=False)
    edit_json(tmp_path / "o" / "w" / ".zarray", shape=[10**11])
    refused(tmp_path / "o", "declares .* past the limit")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "inner"),
    [
        ("zarr3", "w/c/0"),
        ("zarr3", "w"),
        ("zarr2", "w/.zarray"),
        ("orbax", "ocdbt.process_0"),
        ("safetensors_shards", "model-00001-of-00001.safetensors"),
    ],
)
def test_a_link_out_of_a_folder_is_not_followed(writer, inner, tmp_path):
    foreign_files.WRITERS[writer](tmp_path / "model", {"w": W})
    (tmp_path / "model" / inner).rename(tmp_path / "outside")
    (tmp_path / "model" / inner).symlink_to(tmp_path / "outside")
    refused(tmp_path / "model", "points outside its folder")


@pytest.mark.slow
@pytest.mark.parametrize("relative", [True, False])
def test_a_name_that_leaves_a_folder_is_not_followed(relative, tmp_path):
    foreign_files.safetensors_file(tmp_path / "secret", {"w": W})
    foreign_files.safetensors_shards(tmp_path / "model", {"w": W})
    name = "../secret" if relative else str(tmp_path / "secret")
    edit_json(tmp_path / "model" / "model.safetensors.index.json", weight_map={"w": name})
    refused(tmp_path / "model", "points outside its folder")

    foreign_files.orbax(tmp_path / "o", {"w": W}, use_ocdbt=False)
    (tmp_path / "secret").unlink()
    (tmp_path / "o" / "w").rename(tmp_path / "secret")
    index = tmp_path / "o" / "_METADATA"
    index.write_text(index.read_text().replace('"key": "w"', f'"key": "{name}"'))
    refused(tmp_path / "o", "points outside its folder")


@pytest.mark.slow
@pytest.mark.parametrize("writer", foreign_files.ALL_WRITERS)
def test_a_changed_byte_gives_a_tree_or_one_of_our_errors(writer, tmp_path):
    path, rng, errors = tmp_path / "model", random.Random(writer), 0
    foreign_files.ALL_WRITERS[writer](path, {"a": W, "b": W.reshape(2, 3).astype(np.int8)})
    files = [path] if path.is_file() else sorted(x for x in path.rglob("*") if x.is_file())
    for _ in range(40):
        file = rng.choice(files)
        sound = file.read_bytes()
        data = bytearray(sound)
        data[rng.choice([i for i, byte in enumerate(data) if byte])] ^= 1 << rng.randrange(8)
        file.write_bytes(data)
        try:
            pt.restore(path)
        except pt.CheckpointError:
            errors += 1
        file.write_bytes(sound)
    assert errors
