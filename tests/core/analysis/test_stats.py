import json
import math
import sys
from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from lazy_arrays import Counted

from pytree_nb.core._analysis.block_summary import Summary, merge, stats_json, summarize
from pytree_nb.core._analysis.stats import leaf_stats, stats

LARGEST = sys.float_info.max
SIZES = [50, 20_000]  # sorted, and counted by bits


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def square_root(fraction):
    return float((Decimal(fraction.numerator) / fraction.denominator).sqrt())


def assert_exact(found, values):
    """Compare with rational arithmetic over the distinct values."""
    with np.errstate(all="ignore"):
        integers = values.dtype.kind in "biu" or "int" in values.dtype.name
        wide = values if values.dtype.kind in "iu" else values.astype(int if integers else float)
    wide = wide.ravel()
    assert (found.nan, found.inf) == (np.isnan(wide).sum(), np.isinf(wide).sum())
    assert found.zeros == (wide == 0).sum()
    finite = wide[np.isfinite(wide)]
    if not finite.size:
        assert (found.min, found.max, found.mean, found.std, found.histogram) == (None,) * 5
        assert found.l2 == 0
        return
    distinct, counts = (x.tolist() for x in np.unique(finite, return_counts=True))
    assert (found.min, found.max) == (distinct[0], distinct[-1])
    assert type(found.min) is type(found.max) is (int if integers else float)
    ratios = [x.as_integer_ratio() for x in distinct]
    unit = max(bottom for _, bottom in ratios)
    scaled = [top * (unit // bottom) for top, bottom in ratios]
    mean = Fraction(sum(x * n for x, n in zip(scaled, counts, strict=True)), unit * finite.size)
    squares = Fraction(sum(x * x * n for x, n in zip(scaled, counts, strict=True)), unit**2)
    std = square_root(squares / finite.size - mean**2)
    assert found.mean == pytest.approx(float(mean), rel=1e-15, abs=1e-14 * std + 5e-324)
    assert found.std == pytest.approx(std, rel=1e-12, abs=5e-324)
    assert found.l2 == pytest.approx(square_root(squares), rel=1e-13, abs=5e-324)
    assert_histogram(found.histogram, finite.astype(float))


def assert_histogram(histogram, finite):
    edges = np.array(histogram.edges)
    assert np.isfinite(edges).all() and (edges[:-1] <= edges[1:]).all()
    places = np.searchsorted(edges, finite, "right")
    places[(finite == LARGEST) & (edges[-1] == LARGEST)] -= 1
    expected = np.bincount(places, minlength=len(edges) + 1).tolist()
    assert [histogram.below, *histogram.counts, histogram.above] == expected


ML_DTYPES = [name for name, x in vars(ml_dtypes).items() if np.generic in getattr(x, "__mro__", ())]
REAL_ML_DTYPES = [name for name in ML_DTYPES if "complex" not in name]
PLAIN = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [*PLAIN, *REAL_ML_DTYPES])
def test_random_bits_of_every_dtype_give_exact_figures(dtype, size):
    dtype = np.dtype(dtype)
    pool = np.frombuffer(np.random.default_rng(1).bytes(3000 * dtype.itemsize), dtype)
    values = np.resize(pool, size)
    assert_exact(leaf_stats(values), values)


HARD = {
    "weights": lambda n: normal(n).astype("f4") * 0.02,
    "flags": lambda n: normal(n) > 1,
    "large offset": lambda n: 1e12 + normal(n),
    "large offset in float32": lambda n: (normal(n) - 1e4).astype("f4"),
    "offset with one far value": lambda n: np.append(1e9 + normal(n), -1.0),
    "timestamps": lambda n: 1_700_000_000_000_000_001 + np.arange(n),
    "top of uint64": lambda n: np.uint64(2**64 - 1) - np.arange(n, dtype="u8"),
    "bottom of int64": lambda n: np.iinfo("i8").min + np.arange(n) % 7,
    "near float16 overflow": lambda n: np.resize(np.array([65504, 65472, -65504], "f2"), n),
    "near float32 overflow": lambda n: (np.tanh(normal(n) * 3) * 3.4028e38).astype("f4"),
    "near float64 overflow": lambda n: np.append(np.tanh(normal(n)) * LARGEST, [LARGEST, -LARGEST]),
    "squares underflow": lambda n: normal(n) * 1e-200,
    "subnormal float32": lambda n: (normal(n) * 1e-41).astype("f4"),
    "partly subnormal float32": lambda n: (normal(n) * 1e-38).astype("f4"),
    "subnormal float64": lambda n: np.round(normal(n) * 9) * 5e-324,
    "on the edges of bins": lambda n: (np.round(normal(n) * 8) / 8).astype("f4"),
    "on the edges in float64": lambda n: np.round(normal(n) * 8) / 8,
    "token ids": lambda n: (normal(n) * 9000).astype("i4"),
    "constant": lambda n: np.full(n, 0.1, "f4"),
    "negative zeros": lambda n: np.full(n, -0.0),
    "sparse": lambda n: (normal(n) * (np.arange(n) % 49 == 0)).astype("f4"),
    "some NaN and Inf": lambda n: np.append(normal(n), [np.nan, np.inf, -np.inf]).astype("f4"),
    "nothing finite": lambda n: np.resize(np.array([np.nan, -np.inf], "f4"), n),
    "big-endian": lambda n: normal(n).astype(">f4"),
    "big-endian integers": lambda n: (normal(n) * 999).astype(">i2"),
    "reversed and transposed": lambda n: normal((n // 5, 10)).astype("f4")[::-1, ::2].T,
    "broadcast": lambda n: np.broadcast_to(normal(10), (n // 10, 10)),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", HARD)
@pytest.mark.filterwarnings("error")
def test_hard_cases_are_exact_whole_and_in_uneven_blocks(name, size):
    values = HARD[name](size)
    assert_exact(leaf_stats(values), values)
    cell = (len(values) * 3 // 7 + 1, *values.shape[1:])
    assert_exact(leaf_stats(Counted(values, cell=cell)), values)


@given(hnp.arrays(st.sampled_from(PLAIN), hnp.array_shapes(min_dims=0, min_side=0)), st.data())
def test_any_array_is_exact_after_its_parts_travel_as_json(values, data):
    cuts = data.draw(st.lists(st.integers(0, values.size), max_size=3))
    texts = [
        json.dumps(summarize(part).to_json(), allow_nan=False)
        for part in np.split(values.ravel(), sorted(cuts))
    ]
    merged = merge([Summary.from_json(json.loads(text)) for text in texts])
    leaf = Counted(values, recorded=json.loads(json.dumps(stats_json(merged), allow_nan=False)))
    assert_exact(leaf_stats(leaf), values)
    assert not leaf.reads


def test_merging_gives_the_same_record_in_any_order_and_grouping():
    blocks = [(normal(9000, i) * 10.0**i + i).astype("f4") for i in range(4)] + [np.ones(3, "f4")]
    a, b, c, d, e = map(summarize, blocks)
    far = Summary.from_json(json.loads(json.dumps(merge([e, b]).to_json())))
    assert stats_json(merge([a, b, c, d, e])) == stats_json(merge([merge([d, a]), far, c]))


def test_a_leaf_of_many_blocks_matches_numpy_in_float64():
    values = np.random.default_rng(0).standard_normal((2500, 1000), "f4")
    found, wide = leaf_stats(values), values.astype("f8")
    assert (found.min, found.max) == (wide.min(), wide.max())
    expected = wide.mean(), wide.std(), math.sqrt((wide**2).sum())
    assert (found.mean, found.std, found.l2) == pytest.approx(expected, rel=1e-12)
    assert_histogram(found.histogram, wide.ravel())
    assert stats_json(summarize(values))["histogram"]["counts"] == list(found.histogram.counts)


def test_huge_values_that_cancel_leave_the_small_one():
    assert leaf_stats(np.array([1e30, 1, -1e30])).mean == 1 / 3
    assert leaf_stats(np.array([2**62 + 1, -(2**62)])).mean == 0.5


@pytest.mark.parametrize("size", [12, 1000, 100_000])
@pytest.mark.parametrize("offset", [0, 1, -5000])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_histogram_shows_the_bulk_despite_outliers_and_nans(dtype, offset, size):
    bulk = normal(size) * 0.02 + offset
    histogram = leaf_stats(np.append(bulk, [1e30, -1e20, np.nan]).astype(dtype)).histogram
    assert offset - 0.15 < histogram.edges[0] < histogram.edges[-1] < offset + 0.15
    assert 20 <= len(histogram.counts) <= 41
    assert histogram.below >= 1 and histogram.above >= 1
    assert sum(histogram.counts) >= 0.99 * size


def test_an_exploded_block_does_not_hide_the_bulk_of_the_others():
    values = normal((30, 10_000)).astype("f4")
    values[3, :5000] *= 1e20
    histogram = leaf_stats(Counted(values, cell=(1, 10_000))).histogram
    assert -6 < histogram.edges[0] < -3 < 3 < histogram.edges[-1] < 6
    assert len(histogram.counts) >= 20
    assert_histogram(histogram, values.ravel().astype(float))


@pytest.mark.parametrize("dtype", ["c8", ">c16", "G", *(n for n in ML_DTYPES if "complex" in n)])
def test_complex_numbers_count_by_magnitude(dtype):
    values = np.array([3 + 4j, 0, -12j, complex(0, np.nan), complex(np.inf, 1)]).astype(dtype)
    found = leaf_stats(values)
    assert (found.nan, found.inf, found.zeros) == (1, 1, 1)
    assert (found.min, found.max, found.mean, found.l2) == (0, 12, 17 / 3, 13)


def test_big_endian_bfloat16_is_read_by_value():
    swapped = np.dtype(ml_dtypes.bfloat16).newbyteorder(">")
    found = leaf_stats(np.frombuffer(bytes.fromhex("3fc0 c000"), swapped))
    assert (found.min, found.max) == (-2, 1.5)


def test_a_record_is_small_strict_json():
    for make in HARD.values():
        assert len(json.dumps(stats_json(summarize(make(20_000))), allow_nan=False)) < 600


def test_what_holds_no_numbers_has_no_statistics():
    others = {
        "text": np.array(["a"]),
        "times": np.array([1], "m8[s]"),
        "records": np.zeros(2, "i4,f4"),
        "objects": np.array([None]),
        "key": jax.random.key(0),
        "abstract": jax.ShapeDtypeStruct((2,), "f4"),
        "meta": torch.empty(2, device="meta"),
        "scalar": 1.5,
        "function": print,
    }
    found = stats({**others, "w": np.ones(2)})
    assert list(found) == ["w"]
    assert "9 other leaves have no statistics" in repr(found)
    assert summarize(others["text"]) is summarize(others["records"]) is None


def test_jax_and_torch_leaves_agree_with_numpy():
    values = np.arange(-6, 6).reshape(3, 4)
    found = stats(
        [
            values.astype(ml_dtypes.bfloat16),
            jnp.asarray(values, jnp.bfloat16),
            torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        ]
    )
    assert found["0"] == found["1"] == found["2"]
    assert (found["0"].dtype, found["0"].nbytes, found["0"].mean) == ("bfloat16", 24, -0.5)


def test_a_tied_array_is_read_and_counted_once():
    shared = Counted(np.ones((4, 8), "f4"))
    found = stats({"embed": shared, "head": shared, "bias": np.zeros(8, "f4")})
    assert found["head"].l2 == pytest.approx(math.sqrt(32))
    assert (len(shared.reads), found.size, found.nbytes) == (1, 40, 160)
    assert [row["tied_to"] for row in found.records()] == [None, "embed", None]
    assert stats({"embed": shared, "head": shared}, "head").size == 32


SOUND = stats_json(summarize(np.array([1.0, 2.0])))


@pytest.mark.parametrize(
    "damaged",
    [
        [],
        "text",
        {},
        SOUND | {"nan": -1},
        SOUND | {"nan": 5},
        SOUND | {"zeros": True},
        SOUND | {"min": "<script>"},
        SOUND | {"max": 10**400},
        SOUND | {"std": math.nan},
        SOUND | {"histogram": None},
        SOUND | {"histogram": SOUND["histogram"] | {"power": 10**9}},
        SOUND | {"histogram": SOUND["histogram"] | {"counts": "ab"}},
        SOUND | {"histogram": SOUND["histogram"] | {"counts": {}, "below": 2}},
    ],
)
def test_a_record_that_makes_no_sense_is_ignored_for_the_values(damaged):
    assert leaf_stats(Counted([7.0, 9.0], recorded=damaged)).mean == 8


def test_the_record_of_format_version_1_keeps_its_meaning():
    saved = {
        "nan": 1,
        "inf": 0,
        "zeros": 1,
        "min": -9,
        "max": 0.5,
        "mean": -2,
        "std": 4,
        "l2": None,
    }
    saved["histogram"] = {"first": -1, "power": -1, "counts": [0, 2, 1], "below": 1, "above": 0}
    found = leaf_stats(Counted(np.zeros(5), recorded=saved))
    assert (found.nan, found.min, found.l2) == (1, -9, math.inf)
    assert found.histogram.edges == (-0.5, 0, 0.5, 1)


def test_records_make_a_data_frame():
    frame = pd.DataFrame(stats({"a": np.arange(3), "b": np.ones((2, 2))}).records())
    assert frame.set_index("path")["max"].to_dict() == {"a": 2, "b": 1}


def test_a_failure_names_the_leaf():
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(ValueError, match=r"Cannot read .params/w.: .* deleted"):
        stats({"params": {"w": gone}})
