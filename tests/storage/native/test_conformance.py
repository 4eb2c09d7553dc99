"""One suite for both formats, with plain h5py and zarr-python as the judges."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import os
import pathlib
import random
import re
import types
import uuid
import zoneinfo
from typing import NamedTuple

import h5py
import ml_dtypes
import numpy as np
import pytest
import zarr
from exact import assert_same
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from samples import random_array, round_trip

import pytree_nb as pt


@pytest.fixture(params=[".h5", ".zarr"])
def path(request, tmp_path):
    return tmp_path / f"checkpoint{request.param}"


def plain(path, key):
    """An array and its attributes, as the format's own library reads them."""
    if path.suffix == ".h5":
        with h5py.File(path, "r") as file:
            attributes = {name: value.decode() for name, value in file[key].attrs.items()}
            return np.asarray(file[key][...]), attributes
    array = zarr.open_group(path, mode="r")[key]
    return np.asarray(array[...]), dict(array.attrs)


def plain_names(path):
    if path.suffix == ".h5":
        with h5py.File(path, "r") as file:
            names = []
            file.visit(names.append)
            return [
                x for x in names if isinstance(file[x], h5py.Dataset) and x != "_pytree_manifest"
            ]
    members = zarr.open_group(path, mode="r").members(max_depth=None)
    return [name for name, node in members if isinstance(node, zarr.Array)]


class Adam(NamedTuple):
    count: int
    mu: dict


class Empty(NamedTuple):
    pass


class Mode(enum.Enum):
    TRAIN = "train"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int
    table: np.ndarray


ML_DTYPES = [
    np.dtype(cls)
    for cls in vars(ml_dtypes).values()
    if isinstance(cls, type) and issubclass(cls, np.generic)
]
PLAIN_DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 >f4 >i8 S5".split()  # noqa: SIM905
OTHER_DTYPES = [
    *("g", "U3", ">U2", "M8[ns]", "m8[s]", ">M8[D]", "V7"),
    np.dtype([("a", "i4"), ("b", "f8", (2,)), ("c", [("d", "S2")])]),
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    np.dtype([("h", ml_dtypes.bfloat16)]),
]


@pytest.mark.parametrize("compress", [False, True])
def test_every_dtype_keeps_its_bits(path, compress):
    dtypes = [*PLAIN_DTYPES, *OTHER_DTYPES, *ML_DTYPES]
    tree = [random_array(shape, dtype) for dtype in dtypes for shape in [(70, 61), ()]]
    assert_same(round_trip(tree, path, compress=compress), tree)
    assert len(plain_names(path)) == len(tree)


@pytest.mark.parametrize("compress", [False, True])
def test_plain_readers_get_the_array_by_its_keys(path, compress):
    tree = {"params": {f"x{i}": random_array((70, 61), d) for i, d in enumerate(PLAIN_DTYPES)}}
    tree["layers"] = [Adam(0, {"large": random_array((2501, 1000), "f4")})]
    tree["scalar"], tree["empty"] = np.array(2.5), np.zeros((0, 8), "f4")
    pt.save(tree, path, compress=compress)
    expected = {f"params/{name}": x for name, x in tree["params"].items()}
    expected |= {"layers/0/mu/large": tree["layers"][0].mu["large"]}
    for key, array in (expected | {name: tree[name] for name in ("scalar", "empty")}).items():
        found = plain(path, key)[0]
        assert_same(found.astype(array.dtype), array)
        assert found.dtype.newbyteorder("=") == array.dtype.newbyteorder("=")


def test_plain_readers_get_bfloat16_and_float8_as_documented(path):
    values = np.array([1.5, -0.375, 448], "f4")
    half, eight = values.astype(ml_dtypes.bfloat16), values.astype(ml_dtypes.float8_e4m3fn)
    pt.save({"half": half, "eight": eight}, path)
    found, attributes = plain(path, "half")
    assert_same(found, values if path.suffix == ".h5" else half.view("u2"))
    assert attributes == {"dtype": "bfloat16"}
    assert_same(plain(path, "eight"), (eight.view("u1"), {"dtype": "float8_e4m3fn"}))


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, OTHER_DTYPES[-2]], ids=str)
def test_large_arrays_in_any_order_of_axes_come_back_equal(path, dtype):
    cube = random_array((61, 70, 83), dtype)
    tree = [cube.T, cube.transpose(1, 2, 0)[::-1], cube.reshape(61, -1).T[:, ::2], cube[..., :1].T]
    assert_same(round_trip(tree, path), tree)


def test_compression_brings_bfloat16_weights_to_three_quarters(path):
    weights = np.random.default_rng(0).normal(0, 0.02, (1500, 2000)).astype(ml_dtypes.bfloat16)
    assert_same(round_trip(weights, path, compress=True), weights)
    files = [path] if path.is_file() else [x for x in path.rglob("*") if x.is_file()]
    assert sum(file.stat().st_size for file in files) <= 0.75 * weights.nbytes


VALUES = [
    *(None, True, 0, -(2**53) - 1, 10**5000, 1.5, -0.0, float("nan"), float("-inf"), 1 - 2j),
    *("", "é\0\n", "\ud800", b"\0\xff", bytearray(b"a"), {1, "a"}, frozenset({(1, 2)}), ...),
    *(range(1, 9, 2), slice(1, None), pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/x")),
    *(Mode.TRAIN, Access.READ | Access.WRITE, decimal.Decimal("1.10"), fractions.Fraction(1, 3)),
    *(dt.date(2020, 2, 29), dt.timedelta(-1, 5), dt.time(1, 2), uuid.UUID(int=5)),
    *(dt.datetime(2020, 1, 1, tzinfo=zone) for zone in (dt.UTC, zoneinfo.ZoneInfo("UTC"))),
    *(np.float32(0.1), np.int8(-3), np.bool_(True), np.str_("a"), np.datetime64("2020-01-01")),
    *(ml_dtypes.bfloat16(1.5), np.dtype("f4"), np.float32, int, re.compile("a+", re.IGNORECASE)),
    np.array(["a", "bc"], np.dtypes.StringDType()),
]  # fmt: skip


def test_ordinary_values_keep_their_type_and_value(path):
    assert_same(round_trip(VALUES, path, metadata={"all": VALUES}), VALUES)
    assert_same(pt.open(path).metadata, {"all": VALUES})


def test_random_generators_go_on_with_the_same_stream(path):
    tree = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    [generator.random() for generator in tree]
    assert [x.random() for x in round_trip(tree, path)] == [x.random() for x in tree]


def test_containers_keep_their_classes_fields_and_order(path):
    w = np.arange(3.0)
    tree = {
        "z": (Adam(3, {"w": w + 1}), Empty(), Adam(0, {})),
        "empty": [{}, [], (), None],
        "ordered": collections.OrderedDict(b=1, a=w + 2),
        "default": collections.defaultdict(list, k=[w + 3]),
        "counter": collections.Counter("aab"),
        "deque": collections.deque([1, w + 4], maxlen=5),
        "config": Config(4, w + 5),
        "spaces": [types.SimpleNamespace(lr=0.1), argparse.Namespace(seed=1)],
        "proxy": types.MappingProxyType({"a": 1}),
        "user": collections.UserDict(a=w + 6),
    }
    found = round_trip(tree, path)
    assert_same(found, tree)
    assert (found["default"].default_factory, found["deque"].maxlen) == (list, 5)


@pytest.mark.parametrize("tree", [np.arange(4), np.array(1.0), {}, (), None, 3], ids=repr)
def test_the_whole_tree_may_be_one_leaf_or_empty(path, tree):
    assert_same(round_trip(tree, path), tree)


ODD_KEYS = [
    *(0, "0", None, "None", (1, "a"), 1.5, True + 1, b"x", Mode.TRAIN, "a/b", "mlp/~/linear"),
    *("", ".", "..", "../escape", "/abs", "zarr.json", "__x", "c", "W", "w", "é", "e\u0301"),
    "重み",
    *("x" * 1000, "x" * 1001, "a\\b", "nul", "tab\t\0", "%41", "A", "_pytree_manifest", "end. "),
]  # fmt: skip


def test_any_keys_come_back_and_nothing_is_written_outside(path):
    tree = {key: {key: np.full(2, i)} for i, key in enumerate(ODD_KEYS)}
    assert_same(round_trip(tree, path), tree)
    assert os.listdir(path.parent) == [path.name]
    names = plain_names(path)
    assert sorted(plain(path, name)[0][0] for name in names) == list(range(len(ODD_KEYS)))
    assert len({name.casefold() for name in names}) == len(names)


@pytest.mark.slow
def test_thousands_of_names_and_deep_nesting_are_saved(path):
    deep = np.ones(2)
    for _ in range(190):
        deep = {"a-rather-long-name": deep}
    tree = {f"transformer.block.{i}.attention.weight": np.full(1, i) for i in range(2000)}
    assert_same(round_trip(tree | deep, path), tree | deep)


def test_any_strides_give_equal_values(path):
    base = random_array((1200, 1000), "f4")
    tree = [
        *(np.asfortranarray(base), base.T, base[::-1, ::-3], base[:, 5]),
        *(np.broadcast_to(base[0], (1100, 1000)), np.ones((1,) * 40), base.reshape(2, -1)),
    ]
    assert_same(round_trip(tree, path), tree)


def test_a_slice_of_a_large_array_is_stored_alone(path):
    pt.save(np.ones(10_000_000)[:10], path)
    assert sum(x.stat().st_size for x in path.parent.rglob("*") if x.is_file()) < 20_000


def test_ties_are_stored_once_and_stay_tied(path):
    table, empty = random_array((1000, 250), "f4"), np.zeros(0)
    found = round_trip(
        {"in": table, "out": {"w": table}, "copy": table[:2] + 0, "e": [empty] * 2}, path
    )
    assert found["in"] is found["out"]["w"]
    assert found["e"][0] is not found["e"][1]
    assert sum(x.stat().st_size for x in path.parent.rglob("*") if x.is_file()) < 1.1 * table.nbytes


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from([*PLAIN_DTYPES, *OTHER_DTYPES, *ML_DTYPES]))
    shape = draw(npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
    array = random_array(shape, dtype, draw(st.integers(0, 99)))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return array[(*(slice(None, None, draw(st.sampled_from([1, -1, 2]))) for _ in shape), ...)]


_scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.binary(max_size=4)
_keys = _scalars | st.sampled_from(ODD_KEYS) | st.tuples(_scalars, _scalars)
trees = st.recursive(
    arrays() | _scalars | st.floats() | st.complex_numbers(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(_keys, inner, max_size=4)
        | st.dictionaries(_keys, inner, max_size=3).map(collections.OrderedDict)
        | st.builds(Adam, inner, inner)
        | st.builds(Config, inner, inner)
    ),
    max_leaves=12,
)


@given(tree=trees, compress=st.booleans())
def test_any_tree_comes_back_exactly(path, tree, compress):
    if isinstance(tree, str):  # on its own, text is a path
        tree = [tree]
    assert_same(round_trip(tree, path, compress=compress), tree)
    assert_same(pt.restore(path, like=tree), tree)
