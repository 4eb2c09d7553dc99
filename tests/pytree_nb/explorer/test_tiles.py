"""The cells of a heatmap."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from widget_page import Page, RefusedError

import pytree_nb as pt


def page_of(*arrays):
    return Page(pt.browse(*({"w": array} for array in arrays)))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """An array of several chunks, which no grid of bins lines up with."""
    array = np.random.default_rng(0).normal(size=(3, 1100, 701))
    path = tmp_path_factory.mktemp("tiles") / "w.zarr"
    pt.save({"w": array}, path)
    return array, Page(pt.browse(path))


@given(st.data())
def test_each_cell_pools_the_values_that_it_covers(stored, data):
    array, page = stored
    *axes, fixed = data.draw(st.permutations([0, 1, 2]))
    index = [data.draw(st.integers(0, n - 1)) for n in array.shape]
    start = [data.draw(st.integers(0, array.shape[axis] - 1)) for axis in axes]
    size = [array.shape[axis] - at for axis, at in zip(axes, start, strict=True)]
    bins = data.draw(st.tuples(st.integers(1, 7), st.integers(1, 7)))
    view = {"axes": axes, "index": index, "start": start}
    means = page.tile("w", size, bins, pooling="mean", **view)
    extremes = page.tile("w", size, bins, **view)["values"]
    plane = array.transpose(fixed, *axes)[index[fixed], start[0] :, start[1] :]
    tall, wide = means["step"]
    assert means["shape"] == [-(-size[0] // tall), -(-size[1] // wide)] <= list(bins)
    for i, j in np.ndindex(*means["shape"]):
        block = plane[i * tall : (i + 1) * tall, j * wide : (j + 1) * wide]
        assert means["values"][i, j] == pytest.approx(block.mean())
        assert extremes[i, j] in (block.min(), block.max())


def test_one_nan_inf_or_outlier_among_millions_shows_and_spares_the_colours():
    w = np.random.default_rng(0).normal(size=(2000, 1000)).astype("float32")
    w[1234, 567], w[10, 10], w[1999, 999] = np.nan, -np.inf, -1e6
    tile = page_of(w).tile("w", w.shape, (100, 100))
    assert np.argwhere(np.isnan(tile["values"])).tolist() == [[61, 56]]
    assert (tile["values"][0, 1], tile["values"][99, 99]) == (-np.inf, -1e6)
    assert 3 < tile["high"] == -tile["low"] < 10


def test_a_zero_among_ones_shows():
    w = np.ones(100_000, "float32")
    w[77_777] = 0
    tile = page_of(w).tile("w", (1, w.size), (50, 100), axes=[None, 0], index=[0])
    assert np.flatnonzero(tile["values"] == 0).tolist() == [77]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_view_sends_less_than_a_megabyte_whatever_the_screen(dtype):
    page = page_of(np.zeros((1500, 1500), dtype))
    tile = page.tile("w", (1500, 1500), (4000, 4000))
    assert tile["values"].size > 50_000 and page.sent_bytes < 1_000_000


@pytest.mark.parametrize(
    ("array", "texts"),
    [
        (np.array([[0.1, np.nan], [-np.inf, 3]], "float32"), ["0.1", "NaN", "-Inf", "3.0"]),
        (np.array([[2**63 - 1, -1]]), ["9223372036854775807", "-1"]),
        (np.array([[1.0078125]], ml_dtypes.bfloat16), ["1.0078125"]),
        (np.array([[True, False]]), ["True", "False"]),
        (np.array([[3 + 4j]]), ["(3+4j)"]),
        (np.array([[1.5, 2]], ">f8"), ["1.5", "2.0"]),
        (np.array([[-3]], ml_dtypes.int4), ["-3"]),
    ],
)
def test_zoomed_in_cells_have_their_exact_values(array, texts):
    page = page_of(array)
    assert page.tile("w", array.shape)["texts"] == texts
    turned = page.tile("w", array.shape[::-1], axes=[1, 0])["texts"]
    assert turned == np.array(texts).reshape(array.shape).T.ravel().tolist()


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([1.0, np.nan, np.inf, 1], [1.5, np.nan, np.inf, np.nan], [0.5, 0, 0, np.nan]),
        (np.array([5], "uint8"), np.array([3], "uint8"), [-2]),
        ([2**62], [2**62 + 1], [1]),
        ([True], [False], [-1]),
    ],
)
def test_the_difference_is_after_less_before(before, after, expected):
    page = page_of(np.array([before]), np.array([after]))
    assert page.ask("leaf", path="w")["views"][0][0] == "difference"
    tile = page.tile("w", (1, len(expected)), side="difference")
    np.testing.assert_array_equal(tile["values"][0], expected)


def test_a_reshaped_leaf_has_a_heatmap_of_each_side():
    views = page_of(np.ones((2, 3)), np.ones(5)).ask("leaf", path="w")["views"]
    assert views == [["before", "Before", [2, 3]], ["after", "After", [5]]]


def test_the_worst_value_is_the_first_nan_then_inf_then_the_largest():
    w = np.zeros((3, 1000, 500))
    page = page_of(w)
    for index, value in [((1, 2, 3), -9), ((2, 9, 9), np.inf), ((2, 999, 0), np.nan)]:
        w[0, 0, 0], w[index] = 5, value
        assert page.ask("locate", path="w", side="values")["index"] == list(index)


def test_a_view_of_another_shape_is_refused():
    with pytest.raises(RefusedError, match="another shape"):
        page_of(np.ones((2, 2))).tile("w", (3, 2))
