"""A small file cannot claim much memory or time. Each read runs under a cap on both."""

import collections
import functools
import os
import zlib

import h5py
import numpy as np
import pytest
from changes import FORMATS
from crafted import (
    READS,
    compact,
    crafted,
    keyed,
    listed,
    manifest_of,
    put_manifest,
    refusals,
    value,
)
from forks import cap, forked, isolated

import pytree_nb as pt
from pytree_nb.storage._save import size_limits

pytestmark = pytest.mark.slow
both_formats = pytest.mark.parametrize("format", FORMATS)
MIB = 1 << 20
SUM = "0" * 16


def _capped(path, reads=READS, megabytes=150, seconds=10):
    cap(megabytes=megabytes, seconds=seconds)
    return refusals(path, reads)


def _with_text(path, part, text):
    put_manifest(path, compact(manifest_of(path) | {part: "?"}).replace('"?"', text))


def _repeated(item, count):
    return "[" + f"{item}," * (count - 1) + f"{item}]"


PAST_A_LIMIT = {
    "32,000,000 items": lambda: ("metadata", _repeated(0, 32_000_001)),
    "1,000,000 arrays": lambda: ("arrays", _repeated(0, 1_000_001)),
    "4,000,000 nodes": lambda: ("tree", f'{{"type":"list","children":{_repeated(0, 4_000_001)}}}'),
    "deeper than the limit": lambda: ("tree", "[" * 1_000_000 + "]" * 1_000_000),
}


def _past_a_limit(folder, format, limit):
    path = crafted(folder, format)
    forked(lambda: _with_text(path, *PAST_A_LIMIT[limit]()))
    return _capped(path, ["open"], 400)


@both_formats
@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_manifest_past_a_limit_is_refused_by_that_limit(limit, format, tmp_path):
    assert limit in isolated(_past_a_limit, tmp_path, format, limit)["open"]


def test_an_oversized_zarr_manifest_is_refused_unread(tmp_path):
    path = crafted(tmp_path)
    os.truncate(path / "zarr.json", 1025 * MIB)
    assert "past the limit" in isolated(_capped, path)["open"]


@pytest.mark.parametrize(
    ("stored", "reason"), [(True, "past the limit of 536,870,912"), (False, "far more bytes")]
)
def test_an_oversized_hdf5_manifest_is_refused_unread(stored, reason, tmp_path):
    with h5py.File(tmp_path / "large.h5", "w") as file:
        dataset = file.create_dataset("_pytree_manifest", (514 * MIB,), "uint8")
        if stored:
            dataset[-1] = 1
    assert reason in isolated(_capped, tmp_path / "large.h5")["open"]


def nested(depth, wrap, inner=0):
    return functools.reduce(lambda x, _: wrap(x), range(depth), inner)


@both_formats
def test_200_levels_are_saved_and_read_and_201_are_not_saved(format, tmp_path):
    path = crafted(tmp_path, format)
    pt.save(nested(200, lambda x: [x]), path, overwrite=True)
    with pytest.raises((pt.CheckpointError, ValueError), match="limit of 200 levels"):
        pt.save(nested(201, lambda x: [x]), path, overwrite=True)
    assert refusals(path) == {}
    assert pt.restore(path) == nested(200, lambda x: [x])


@pytest.mark.parametrize("depth", [201, 230, 260, 300])
@pytest.mark.parametrize("where", ["children", "keys", "values"])
def test_a_deeper_manifest_is_refused_or_read_without_running_out_of_stack(where, depth, tmp_path):
    tree = {
        "children": lambda: nested(depth, listed),
        "keys": lambda: keyed([nested(depth, lambda x: listed(x, type="tuple"))], [0]),
        "values": lambda: nested(depth // 3, lambda x: value("slice", listed(x))),
    }[where]()
    refused = refusals(crafted(tmp_path, tree=tree))
    assert all("deeper than the limit" in message for message in refused.values())
    if depth == 300 and where != "values":
        assert refused.keys() == READS.keys()


def chunked(shape, chunks, count, **more):
    return {"shape": shape, "chunks": chunks, "checksums": [SUM] * count, **more}


CLAIMS = {
    "one chunk": chunked([2**37], [2**37], 1),
    "many chunks": chunked([2**32], [2**19], 2**13),
    "too few checksums": chunked([2**40], [1], 1),
    "past 64 bits": chunked([2**61, 2**61], [2**61, 2**61], 1),
    "a wide dtype": chunked([4], [4], 1, dtype="|V999999999"),
    "a chunk larger than its array": chunked([4], [2**40], 1),
    "compressed": chunked([2**37], [2**37], 1, codec="?", extents=[[2048, 32]]),
    "no bytes past 64 bits": chunked([2**61, 2**61], [2**61, 2**61], 0, dtype="|V0"),
}


@both_formats
@pytest.mark.parametrize("claim", CLAIMS)
def test_an_array_far_larger_than_its_file_is_refused(claim, format, tmp_path):
    array = CLAIMS[claim]
    if "codec" in array:
        array = array | {"codec": {"zarr": "blosc", "hdf5": "deflate"}[format]}
    refused = isolated(_capped, crafted(tmp_path, format, array=array))
    assert {"restore", "verify"} <= refused.keys()


@both_formats
@pytest.mark.parametrize(
    "array",
    [chunked([0, 2**50], [1, 1], 0), chunked([2**50], [1], 0, dtype="<U0")],
    ids=["no elements", "no bytes"],
)
def test_a_huge_shape_that_holds_nothing_costs_nothing(array, format, tmp_path):
    assert isolated(_capped, crafted(tmp_path, format, array=array)).keys() <= {"verify"}


@both_formats
@pytest.mark.parametrize("apart", [True, False], ids=["past the end", "in the same place"])
def test_many_arrays_cannot_add_up_to_far_more_than_the_file(apart, format, tmp_path):
    entry = manifest_of(crafted(tmp_path, format))["arrays"][0] | chunked([2**19], [2**19], 1)
    entries = [entry | {"name": f"w{i}", "offset": 1 + apart * i * 4 * MIB} for i in range(500)]
    tree = listed(*({"type": "array", "index": i} for i in range(500)))
    refused = isolated(_capped, crafted(tmp_path, format, arrays=entries, tree=tree))
    assert {"restore", "verify"} <= refused.keys()


def _restore_ties(path):
    cap(megabytes=150, seconds=10)
    tree = pt.restore(path)
    return len(tree), len(set(map(id, tree)))


def test_an_array_at_many_paths_is_allocated_once(tmp_path):
    path = tmp_path / "tied.h5"
    pt.save(np.ones(MIB), path)
    _with_text(path, "tree", compact(listed(*[{"type": "array", "index": 0}] * 5000)))
    assert isolated(_restore_ties, path) == (5000, 1)


def test_a_chunk_is_unpacked_no_further_than_its_shape(tmp_path):
    path = crafted(tmp_path, "hdf5")
    packer = zlib.compressobj(1)
    start, more = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    with h5py.File(path, "r+") as file:
        bomb = file.create_dataset("bomb", data=np.frombuffer(start + more * 400, np.uint8))
        extents = [[bomb.id.get_offset(), bomb.size]]
    document = manifest_of(path)
    document["arrays"][0] |= chunked([MIB], [MIB], 1, codec="deflate", extents=extents)
    put_manifest(path, document)
    assert "checksum does not match" in isolated(_capped, path)["restore"]


def structured(formats, itemsize):
    count = len(formats)
    fields = {"names": [f"f{i}" for i in range(count)], "formats": formats, "offsets": [0] * count}
    return fields | {"titles": [None] * count, "itemsize": itemsize, "aligned": False}


def colliding(count):
    return [value("int", hex(i * (2**61 - 1))) for i in range(count)]


ENDLESS = value("range", listed(0, 2**53, 1))
HOLLOW = structured(["int8", {"base": "int8", "shape": [2**30, 0]}], 1)
COSTLY = {
    "a long key above many leaves": lambda: keyed(["k" * 100_000], [listed(*[0] * 50_000)]),
    "keys with one hash": lambda: keyed(colliding(5000), [0] * 5000),
    "members with one hash": lambda: value("set", listed(*colliding(5000))),
    "a huge integer": lambda: value("int", "f" * 300_000),
    "a key with no text": lambda: keyed([value("range", listed(value("int", "f" * 5000)))], [0]),
    "a member with no text": lambda: value("set", listed(value("int", "f" * 5000))),
    "a count for bytes": lambda: value("bytearray", 2**40),
    "a range for a set": lambda: value("set", ENDLESS),
    "a range for text": lambda: value("str", ENDLESS),
    "a range for a shape": lambda: value(
        "numpy.dtype", keyed(["base", "shape"], ["bool", ENDLESS])
    ),
    "a range for a seed": lambda: value("numpy.SeedSequence", listed(ENDLESS, listed(), 4, 0)),
    "a pool of seeds": lambda: value("numpy.SeedSequence", listed(0, listed(), 2**31, 0)),
    "a byte with many fields": lambda: {"type": "scalar", "dtype": HOLLOW, "data": "AA=="},
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_value_that_would_cost_far_more_than_its_text_is_refused(name, tmp_path):
    assert isolated(_capped, crafted(tmp_path, tree=COSTLY[name]())).keys() == READS.keys()


AWKWARD = {
    "a key of digits": lambda: keyed(["1" * 200_000 + "x"], [0]),
    "a long range": lambda: listed(value("range", listed(value("int", "f" * 5000)))),
    "a long fraction": lambda: listed(value("Fraction", listed(value("int", "f" * 5000), 7))),
    "a large exponent": lambda: listed(value("Decimal", "1e999999999999")),
    "a signalling NaN": lambda: listed(value("Decimal", "sNaN")),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_value_that_is_only_awkward_is_read_in_every_way(name, tmp_path):
    record = AWKWARD[name]()
    assert isolated(_capped, crafted(tmp_path, tree=record, metadata=record)) == {}


@pytest.mark.parametrize(
    ("tree", "reason"),
    [
        ({"k" * 100_000: [0] * 200}, "paths are longer than the limit"),
        ({i * (2**61 - 1): 0 for i in range(1001)}, "the same hash"),
        ([np.zeros(1, [("a", "int8"), ("b", "int8", (2**30, 0))])], "far larger than its items"),
    ],
    ids=["paths", "hashes", "fields"],
)
def test_what_a_reader_would_refuse_is_not_saved(tree, reason, tmp_path):
    with pytest.raises(pt.CheckpointError, match=reason):
        pt.save(tree, tmp_path / "never.h5")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("hold", [dict, collections.OrderedDict])
def test_too_many_arrays_are_refused_unless_they_are_tied_or_left_out(hold, tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_ARRAYS", 3)
    tree = hold(a=[np.ones(1), np.ones(1)], b=(np.ones(1), {"c": np.ones(1), "n": np.float32(1)}))
    for place in "m.h5", "run":
        with pytest.raises(pt.CheckpointError, match="4 arrays or more, past the limit of 3"):
            pt.save(tree, tmp_path / place)
    assert not [*tmp_path.glob("m.h5")]
    pt.save(tree, tmp_path / "part.h5", where="a")
    tree["a"][1] = tree["a"][0]
    pt.save(tree, tmp_path / "m.h5")
    assert not pt.diff(tree, tmp_path / "m.h5")
