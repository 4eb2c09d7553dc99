"""Strings, checksums and extensions in plain HDF5 and Zarr."""

import json
import random
import struct
import tracemalloc
import zlib

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
import zarr.dtype
from foreign_files import assert_same

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("ignore:The data type", "ignore:Numcodecs codecs")

W = np.arange(24, dtype=np.float32)
WORDS = [["café", "", "x" * 5000], ["a", "b", "權"], ["c", "d", "e"]]
CHECKSUMS = ["crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"]
TEXT = h5py.string_dtype()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def only_fails(path, name, match):
    """That entry raises, with little memory taken, and the array `w` beside it reads."""
    tracemalloc.start()
    try:
        opened = pt.open(path)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(pt.CheckpointError, match=match):
        opened[name][...]
    assert_same(opened["w"], W)


def group(path, version=3):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("w", data=W)
    return root


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (2, 2)},
        {"maxshape": (None, 3), "compression": "gzip", "shuffle": True},
        {"chunks": (50, 3), "maxshape": (None, None), "compression": "lzf"},
    ],
)
def test_hdf5_strings_are_read_in_any_layout(options, libver, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", libver=libver, userblock_size=512) as file:
        file.create_dataset("words", data=WORDS, dtype=TEXT, **options)
        file.create_dataset("unwritten", (1, 3), TEXT, **options and {"chunks": (1, 1)})
        file.create_dataset("none", (2, 0), TEXT)
    expected = {"words": WORDS, "unwritten": [["", "", ""]], "none": [[], []]}
    assert pt.restore(tmp_path / "m.h5") == expected


def test_hdf5_strings_are_read_from_a_file_with_short_addresses(tmp_path):
    settings = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    settings.set_sizes(4, 8)
    with h5py.File(h5py.h5f.create(bytes(tmp_path / "m.h5"), fcpl=settings)) as file:
        file.create_dataset("plain", data=WORDS, dtype=TEXT)
        file.create_dataset("packed", data=WORDS, dtype=TEXT, compression="gzip")
    assert pt.restore(tmp_path / "m.h5") == {"plain": WORDS, "packed": WORDS}


def test_many_hdf5_strings_are_read_and_too_many_cost_no_other_entry(tmp_path):
    labels = [str(i) for i in range(12_000)]
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("labels", data=labels, dtype=TEXT, compression="gzip")
    assert pt.restore(tmp_path / "m.h5") == {"labels": labels}
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.update(w=W)
        file.create_dataset("labels", (10**7,), TEXT, chunks=True)
    only_fails(tmp_path / "m.h5", "labels", "limit of 100,000 strings")


@pytest.mark.parametrize(
    ("length", "match"), [(1 << 30, "declares more bytes"), (100_000, "256 MiB of text")]
)
def test_compressed_hdf5_strings_cannot_claim_gigabytes(length, match, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.update(w=W)
        words = file.create_dataset("words", (5000,), TEXT, chunks=(5000,), compression="gzip")
        words[0] = "x" * 100_000
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        first = zlib.decompress(file["words"].id.read_direct_chunk((0,))[1])[:16]
        chunk = (struct.pack("<I", length) + first[4:]) * 5000
        file["words"].id.write_direct_chunk((0,), zlib.compress(chunk))
    only_fails(tmp_path / "m.h5", "words", match)


def test_soft_links_within_an_hdf5_file_lead_where_h5py_goes(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("g/h/w", data=W, compression="gzip")
        file.update({"g/near": h5py.SoftLink("./h"), "far": h5py.SoftLink("g//near/w")})
        file["past"] = h5py.SoftLink("/g/h/w/more")
    assert_same(pt.open(tmp_path / "m.h5")["far"], W)
    with pytest.raises(pt.CheckpointError, match="link to nothing"):
        pt.open(tmp_path / "m.h5")["past"][...]


@pytest.mark.parametrize(
    "options",
    [
        *({"zarr_format": 2, "compressors": {"id": x}} for x in ("blosc", "bz2", "lzma", "zlib")),
        {"zarr_format": 2, "compressors": None, "order": "F"},
        {"zarr_format": 2, "compressors": {"id": "crc32"}},
        {},
        {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]},
        {"shards": (4, 4)},
    ],
)
@pytest.mark.parametrize("kind", [str, bytes])
def test_zarr_strings_of_variable_length_are_read(kind, options, tmp_path):
    words = [[x.encode() + b"\0" if kind is bytes else x for x in row] for row in WORDS]
    dtype = zarr.dtype.VariableLengthBytes() if kind is bytes else zarr.dtype.VariableLengthUTF8()
    array = zarr.create_array(tmp_path / "z", shape=(5, 3), dtype=dtype, chunks=(2, 2), **options)
    array[:3] = np.array(words, object)
    assert pt.restore(tmp_path / "z") == [*words, *[[kind()] * 3] * 2]


def test_one_zarr_string_and_the_fill_value_of_zarr_2_are_read(tmp_path):
    root = group(tmp_path / "z", 2)
    root.create_array("one", shape=(), dtype=str)[...] = "hello"
    root.create_array("few", shape=(2,), chunks=(1,), dtype=str)[0] = "a"
    edit_json(tmp_path / "z/few/.zarray", fill_value=0)
    assert pt.restore(tmp_path / "z", where="!w") == {"one": "hello", "few": ["a", ""]}


@pytest.mark.parametrize(
    ("change", "chunk", "match"),
    [
        ({"shape": [10**9, 0], "chunks": [1, 1]}, None, "limit of 100,000 strings"),
        ({"chunks": [10**10]}, None, "256 MiB of text"),
        ({"shape": [10**5], "chunks": [10**5], "fill_value": "x" * 9000}, None, "256 MiB of text"),
        ({}, struct.pack("<III", 1 << 30, 0, 0), "does not unpack to the size"),
        ({}, struct.pack("<III", 2, 1 << 30, 0), "damaged at words"),
        ({"compressor": {"id": "lz4"}}, struct.pack("<II", 1 << 30, 0), "256 MiB of text"),
        ({"compressor": {"id": "zlib"}}, zlib.compress(bytes(99))[:-6], "ends early"),
        ({"filters": [{"id": "pickle"}]}, None, "no fixed size"),
        ({"filters": [{"id": "vlen-utf8"}, {"id": "pickle"}]}, None, "codec 'pickle'"),
    ],
    ids=range(9),
)
def test_zarr_strings_are_held_to_their_limits(change, chunk, match, tmp_path):
    group(tmp_path / "z", 2).create_array("words", shape=(2,), dtype=str, compressors=None)
    edit_json(tmp_path / "z/words/.zarray", **change)
    if chunk:
        (tmp_path / "z/words/0").write_bytes(chunk)
    only_fails(tmp_path / "z", "words", match)


def checked_array(path, name, place):
    """Uncompressed where it can be, so that only the checksum can notice a change."""
    codec, about = numcodecs.get_codec({"id": name}), {"data": W, "chunks": (24,)}
    if place == "filter":
        zarr.create_array(path, **about, zarr_format=2, filters=[codec], compressors=None)
    elif place == "compressor":
        zarr.create_array(path, **about, zarr_format=2, compressors=codec)
    elif place == "after a compressor":
        filters = [numcodecs.Delta("<f4"), numcodecs.Zlib()]
        zarr.create_array(path, **about, zarr_format=2, filters=filters, compressors=codec)
    elif place == "before a compressor":
        zarr.create_array(path, **about, zarr_format=2, filters=[codec], compressors={"id": "zlib"})
    else:
        shards = (24,) if place == "in a shard" else None
        codecs = [{"name": f"numcodecs.{name}", "configuration": {}}]
        zarr.create_array(path, **about, compressors=codecs, shards=shards)
    return next(x for x in path.rglob("0"))


@pytest.mark.parametrize(
    "place",
    [
        "filter",
        "compressor",
        "after a compressor",
        "before a compressor",
        "version 3",
        "in a shard",
    ],
)
@pytest.mark.parametrize("name", CHECKSUMS)
def test_zarr_checksums_are_read_and_notice_damage(name, place, tmp_path):
    chunk = checked_array(tmp_path / "z", name, place)
    assert_same(pt.restore(tmp_path / "z"), W)
    packed = place == "before a compressor"
    data = bytearray(zlib.decompress(chunk.read_bytes()) if packed else chunk.read_bytes())
    data[10] ^= 1
    chunk.write_bytes(zlib.compress(data) if packed else data)
    with pytest.raises(pt.CorruptCheckpointError, match=f"{name} checksum of a chunk"):
        pt.restore(tmp_path / "z")
    chunk.write_bytes(b"1")
    with pytest.raises(pt.CorruptCheckpointError):
        pt.restore(tmp_path / "z")


@pytest.mark.parametrize(
    "codec", [numcodecs.CRC32(location="end"), numcodecs.JenkinsLookup3(initval=7)]
)
def test_the_options_of_a_checksum_are_heeded(codec, tmp_path):
    zarr.create_array(tmp_path / "z", data=W, zarr_format=2, compressors=codec)
    assert_same(pt.restore(tmp_path / "z"), W)


UNKNOWN = [
    ({"zarr_format": 4}, "version 4"),
    ({"zarr_format": "https://purl.org/zarr/spec/protocol/core/3.0"}, "version 'https"),
    ({"node_type": "table"}, "unknown kind 'table'"),
    ({"mask": {"name": "mask", "must_understand": True}}, "extension 'mask'"),
]
OF_ARRAYS = [
    ({"mask": {"name": "mask"}}, "extension 'mask'"),
    ({"storage_transformers": [{"name": "offset"}]}, "extension 'offset'"),
    ({"chunk_grid": {"name": "rectilinear", "configuration": {}}}, "extension 'rectilinear'"),
    ({"chunk_key_encoding": {"name": "fanout"}}, "extension 'fanout'"),
    ({"data_type": {"name": "posit8"}}, "posit8.* is unknown"),
]


@pytest.mark.parametrize(("change", "match"), UNKNOWN)
def test_an_unknown_zarr_group_is_never_read_as_empty(change, match, tmp_path):
    group(tmp_path / "z").create_group("odd").create_array("inner", data=W)
    edit_json(tmp_path / "z/odd/zarr.json", **change)
    only_fails(tmp_path / "z", "odd", match)
    with pytest.raises(pt.CheckpointError, match=match) as caught:
        pt.open(tmp_path / "z/odd")
    assert not isinstance(caught.value, pt.CorruptCheckpointError)


@pytest.mark.parametrize(("change", "match"), UNKNOWN + OF_ARRAYS)
def test_an_unknown_zarr_array_costs_no_other(change, match, tmp_path):
    group(tmp_path / "z").create_array("odd", data=W)
    edit_json(tmp_path / "z/odd/zarr.json", **change)
    only_fails(tmp_path / "z", "odd", match)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_extension_that_need_not_be_understood_is_passed_over(tmp_path):
    group(tmp_path / "z")
    zarr.consolidate_metadata(tmp_path / "z")
    for node in ("z", "z/w"):
        edit_json(tmp_path / node / "zarr.json", note={"name": "note", "must_understand": False})
    edit_json(tmp_path / "z/zarr.json", made_by="a tool")
    assert_same(pt.restore(tmp_path / "z")["w"], W)


@pytest.mark.parametrize("version", ["hdf5", 2, 3])
def test_a_changed_byte_among_strings_gives_a_tree_or_one_of_our_errors(version, tmp_path):
    path, rng, errors = tmp_path / "m", random.Random(version), 0
    if version == "hdf5":
        with h5py.File(path, "w") as file:
            file.create_dataset("s", data=WORDS[1:], dtype=TEXT, compression="gzip")
    else:
        array = zarr.create_array(path, shape=(2, 3), dtype=str, zarr_format=version)
        array[...] = np.array(WORDS[1:], object)
    files = [path] if path.is_file() else sorted(x for x in path.rglob("*") if x.is_file())
    for _ in range(60):
        file = rng.choice(files)
        data = bytearray(sound := file.read_bytes())
        data[rng.choice([i for i, byte in enumerate(data) if byte])] ^= 1 << rng.randrange(8)
        file.write_bytes(data)
        try:
            pt.restore(path)
        except pt.CheckpointError:
            errors += 1
        file.write_bytes(sound)
    assert errors
