import collections
import copy
import functools
import gc
import math
import sys
import weakref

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

import pytree_nb as pt
from pytree_nb.core._analysis.diff import diff
from pytree_nb.core._state.selector import SelectorError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LARGEST = sys.float_info.max


def change(a, b, **options):
    return diff({"x": a}, {"x": b}, **options).changed.get("x")


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def test_each_kind_of_difference_is_told_apart():
    w = normal((3, 4))
    a = {"same": w + 1, "gone": w + 2, "shape": w, "type": np.ones(2), "old": w + 3, "moved": w}
    b = {"same": w + 1, "new": w + 4, "shape": w.T, "type": np.ones(2, "f4"), "young": w + 3}
    found = diff(a, b | {"moved": 2 * w})
    assert (found.added, found.removed) == (["new"], ["gone"])
    assert (found.reshaped, found.recast) == (["shape"], ["type"])
    assert (found.renamed, list(found.changed)) == ({"old": "young"}, ["moved"])
    frame = pd.DataFrame(found.records())
    assert list(frame["kind"]) == ["changed", "reshaped", "recast", "renamed", "added", "removed"]


@pytest.mark.parametrize("other", [{}, {"a": 1, "b": 1}, {"a": 1.0}, {"a": 2}, {"a": np.ones(2)}])
def test_any_difference_makes_it_truthy(other):
    assert diff({"a": 1}, other)
    assert not diff(other, dict(other))


@pytest.mark.parametrize("cell", [None, (100, 700)])
def test_figures_over_many_blocks_match_numpy(cell):
    a = normal((1100, 1000)).astype("f4")
    b = a.copy()
    b[900:] += normal((200, 1000), 1)
    found, x, y = change(Counted(a, cell=cell), b), a.astype("f8").ravel(), b.astype("f8").ravel()
    assert (found.max_abs, found.differing) == (np.abs(y - x).max(), (x != y).sum())
    norm = np.linalg.norm
    assert found.rel_l2 == pytest.approx(norm(y - x) / norm(x), rel=1e-12)
    assert found.cosine == pytest.approx(x @ y / norm(x) / norm(y), rel=1e-12)


def test_changes_are_ranked_with_new_nans_first_and_text_last():
    one = np.ones(2)
    a = {"text": "a", "small": one, "zero": 0 * one, "large": one, "bad": one}
    b = {"text": "b", "small": one * 1.1, "zero": one, "large": one * 9, "bad": one * np.nan}
    assert list(diff(a, b).changed) == ["bad", "zero", "large", "small", "text"]


INTEGERS = st.sampled_from(["?", "i1", "u1", "i4", "u4", "i8", "u8", ">i8"])


@given(hnp.arrays(INTEGERS, 4), hnp.arrays(INTEGERS, 4))
def test_integers_of_any_two_dtypes_never_wrap(a, b):
    gaps = [abs(y - x) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    found = change(a, b)
    assert (found.max_abs if found else 0) == max(gaps)


@pytest.mark.parametrize(
    ("a", "b", "gap"),
    [
        (np.uint8([0]), np.uint8([255]), 255),
        (np.uint8([5]), np.uint8([4]), 1),
        (np.int64([2**62 + 1]), np.int64([2**62]), 1),
        (np.int64([-(2**63)]), np.uint64([2**64 - 1]), 2**64 + 2**63 - 1),
        (np.int64([2**53 + 1]), np.float64([2**53]), 1),
        (np.int64([-1]), np.float64([-1 + 2**-50]), 2**-50),
        (np.array([-8], ml_dtypes.int4), np.array([7], ml_dtypes.int4), 15),
        (np.float16([65504]), np.float16([-65504]), 131008),
        (np.complex64([1 + 1j]), np.complex64([4 + 5j]), 5),
        (np.float32([3]), np.complex128([3 + 2j]), 2),
        (np.longdouble([1]), np.longdouble([1]) + 2.0**-52, 2**-52),
        (10**400, 10**400 + 3, 3),
        (3, jnp.int32(7), 4),
    ],
)
def test_the_largest_gap_is_exact(a, b, gap):
    assert change(a, b).max_abs == gap


@pytest.mark.parametrize("scale", [5e-324, 1e-200, 1e200, LARGEST / 4])
def test_relative_figures_hold_at_the_ends_of_float64(scale):
    found = change(np.array([3.0, 4.0]) * scale, np.array([-3.0, 4.0]) * scale)
    assert (found.rel_l2, found.cosine) == pytest.approx((6 / 5, 7 / 25))


def test_nan_equals_nan_and_an_infinity_equals_itself():
    values = np.array([np.nan, np.inf, -np.inf, 0.0, 2.0])
    assert change(values, np.array([-np.nan, np.inf, -np.inf, -0.0, 2.0], "f4")) is None
    assert change(math.nan, float("nan")) is None
    assert change(values, values + np.array([0, 0, 0, 0, 1])).rel_l2 == 0.5
    found = change(values, np.array([1, -np.inf, np.nan, 0, 2]), atol=math.inf)
    assert (found.nonfinite, found.max_abs, found.rel_l2) == (3, math.inf, math.inf)


@given(
    hnp.arrays("f8", (2, 5), elements=st.sampled_from([0, 1, 1.25, -2, 100, np.nan, np.inf])),
    st.sampled_from([0, 0.25, 3]),
    st.sampled_from([0, 0.2, 1]),
)
def test_tolerances_mean_what_they_do_in_numpy(pair, atol, rtol):
    far = ~np.isclose(*pair, atol=atol, rtol=rtol, equal_nan=True)
    found = change(*pair, atol=atol, rtol=rtol)
    assert (found.differing if found else 0) == far.sum()


@pytest.mark.parametrize("bad", [-1, math.nan, "0.1", None])
def test_a_senseless_tolerance_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="rtol must be"):
        diff({}, {}, rtol=bad)


def test_a_lossy_cast_is_both_recast_and_changed():
    found = diff([np.float32([1, 1 + 2**-10])], [np.ones(2, ml_dtypes.bfloat16)])
    assert (found.recast, found.changed["0"].max_abs) == (["0"], 2**-10)


@pytest.mark.parametrize("kind", ["M", "m"])
def test_a_time_in_another_unit_is_recast_but_unchanged(kind):
    found = diff([np.array([1], f"{kind}8[s]")], [np.array([1000], f"{kind}8[ms]")])
    assert (found.recast, found.changed) == (["0"], {})


class Opaque:
    pass


VALUES = {
    "text": lambda: "a",
    "other text": lambda: "b",
    "bytes": lambda: b"a",
    "none": lambda: None,
    "dict": dict,
    "list": list,
    "namedtuple": lambda: collections.namedtuple("Empty", "")(),
    "set": lambda: {1, 2},
    "function": lambda: math.sin,
    "class": lambda: Opaque,
    "generator": lambda: np.random.default_rng(0),
    "other generator": lambda: np.random.default_rng(1),
    "key": lambda: jax.random.key(0),
    "other key": lambda: jax.random.key(1),
    "strings": lambda: np.array("ab"),
    "other strings": lambda: np.array("abc"),
    "not a time": lambda: np.array("NaT", "M8[s]"),
    "time": lambda: np.array(5, "M8[s]"),
    "record": lambda: np.array((1, [np.nan, 2]), [("i", "i1"), ("x", "f8", 2)]),
    "other record": lambda: np.array((1, [np.nan, 3]), [("i", "i1"), ("x", "f8", 2)]),
    "objects": lambda: np.array([None, "a"]),
    "masked": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "unmasked": lambda: np.ma.array([1, 2]),
    "number": lambda: np.float32(1),
}


@pytest.mark.parametrize("name", VALUES)
def test_what_is_not_numbers_equals_its_copy_and_nothing_else(name):
    same = [k for k, make in VALUES.items() if not change(VALUES[name](), make(), atol=9)]
    assert same == [name]


def test_objects_without_equality_are_the_same_only_if_identical():
    thing = Opaque()
    assert change(thing, thing) is None
    assert change(thing, Opaque()).rel_l2 is None


def test_filling_a_container_adds_leaves_while_replacing_none_also_removes_it():
    found = diff({"state": {}, "ema": None}, {"state": {"m": 1}, "ema": {"w": 2}})
    assert (found.added, found.removed) == (["state/m", "ema/w"], ["ema"])


def test_the_keys_0_and_quoted_0_are_different_paths():
    found = diff({0: 1}, {"0": 2})
    assert (found.removed, found.added) == (["0"], ['"0"'])


def test_libraries_and_container_classes_do_not_count():
    values = np.arange(3, dtype="f4")
    pair = collections.namedtuple("Pair", "a b")
    assert not diff({"b": values, "a": [values]}, pair((torch.tensor(values),), jnp.array(values)))


def test_abstract_arrays_are_compared_by_shape_and_dtype():
    template = {"a": jax.ShapeDtypeStruct((2,), "f4"), "b": torch.empty(3, device="meta")}
    found = diff(template, {"a": np.ones(2, "f4"), "b": np.ones(4, "f4")})
    assert (found.reshaped, found.changed) == (["b"], {})
    assert "2 leaves are abstract" in repr(found)
    assert diff(template, {"c": np.ones(2, "f4")}).added == ["c"]


def test_the_same_files_mean_no_read_but_one_to_see_that_a_moved_array_varies():
    def tree(prefix):
        arrays = {name: Counted(np.arange(3.0), digest=name, files=name) for name in "abc"}
        return {"still": arrays.pop("a"), prefix: arrays}, arrays

    (a, olds), (b, news) = tree("old"), tree("new")
    found = diff(a, b)
    assert (found.changed, found.renamed) == ({}, {"old/b": "new/b", "old/c": "new/c"})
    leaves = [a["still"], b["still"], *olds.values(), *news.values()]
    assert [len(leaf.reads) for leaf in leaves] == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("files", [(None, None), ("one", "another")])
def test_equal_digests_of_other_files_prove_nothing(files):
    a, b = (Counted(np.arange(3.0) + i, digest="same", files=x) for i, x in enumerate(files))
    assert list(diff([a], [b]).changed) == ["0"]
    assert diff({"old": a}, {"new": b}).renamed == {}


def test_a_weight_without_values_among_loaded_ones_is_a_change():
    loaded = {"a": torch.ones(2), "b": torch.ones(2)}
    partly = loaded | {"b": torch.ones(2, device="meta")}
    for found in (diff(loaded, partly), diff(partly, loaded)):
        assert list(found.changed) == ["b"]
        assert "float32[2], abstract" in repr(found)
    assert not diff(partly, dict(partly))


@pytest.mark.parametrize("where", ["!*", lambda path, leaf: False])
def test_a_selection_of_nothing_is_not_called_the_same(where):
    with pytest.raises(ValueError, match="takes no leaf"):
        diff({"w": np.ones(2)}, {"w": np.zeros(2)}, where)


def scaling(factor):
    def scale(x):
        return x * factor if x else scale(1)

    return scale


def test_live_functions_of_one_name_are_compared_by_their_code_and_what_they_captured():
    def made(x):
        return [scaling(np.full(2, x)), functools.partial(max, x), functools.cache(scaling(x))]

    assert not diff(made(1), made(1))
    assert list(diff(made(1), made(2)).changed) == ["0", "1", "2"]
    assert diff([lambda x: x + 1], [lambda x: x + 2])


def test_a_deep_copy_of_a_compiled_function_can_be_compared():
    import jax

    a, b = (copy.deepcopy({"act": jax.jit(abs), "w": np.full(2, x)}) for x in (1, 2))
    assert "w" in diff(a, b).changed


def test_the_text_entries_of_a_tensordict_are_compared_and_never_dropped(tmp_path):
    from tensordict import TensorDict

    a, b, c = ({"td": TensorDict({"x": torch.ones(2), "name": x})} for x in "aab")
    assert not diff(a, b)
    assert list(diff(a, c).changed) == ["td/name"]
    with pytest.raises(pt.CheckpointError, match="cannot hold name"):
        pt.save(a["td"], tmp_path / "a.npz")
    pt.save(a["td"].exclude("name"), tmp_path / "a.npz")
    assert pt.diff(a["td"], tmp_path / "a.npz").removed == ["name"]


def test_unequal_digests_prove_nothing():
    w = np.arange(4.0)
    a, b = Counted(w, digest="a", cell=(2,)), Counted(w, digest="b", cell=(3,))
    assert not diff([a], [b])
    assert diff({"old": a}, {"new": b}).renamed == {"old": "new"}


def test_arrays_sharded_along_different_axes_are_read_in_whole_chunks_of_both():
    a, b = Counted(np.ones((8, 4)), cell=(1, 4)), Counted(np.zeros((8, 4)), cell=(4, 1))
    assert change(a, b).differing == 32
    assert sorted(a.reads) == sorted(b.reads) == [np.s_[0:4, 0:4], np.s_[4:8, 0:4]]


def test_a_tied_pair_is_read_once_and_reported_at_both_paths():
    a, b = Counted(np.ones(3)), Counted(np.zeros(3))
    assert list(diff([a, a], [b, b]).changed) == ["0", "1"]
    assert len(a.reads) == len(b.reads) == 1


def test_a_prefix_rename_pairs_identical_leaves_by_their_names():
    old = {f"{i}.{name}": np.zeros(4) for i in range(3) for name in ("bias", "mean")}
    old |= {"steps": 0, "0.count": np.int64(0), "empty": None}
    new = {f"module.{path}": leaf for path, leaf in reversed(old.items())}
    found = diff(old, new)
    assert found.renamed == {path: f"module.{path}" for path in old}
    assert not found.added and not found.removed


def test_chance_equality_and_shuffled_values_are_no_rename():
    w = normal(600_000)
    swapped = np.concatenate([w[300_000:], w[:300_000]])
    a = {"epoch": 0, "count": np.int32(0), "z": np.zeros(2), "w": w}
    b = {"seed": 0, "step": np.int32(0), "p": np.zeros(2), "q": np.zeros(2), "v": swapped}
    assert diff(a, b).renamed == {}


def test_a_selector_need_match_on_one_side_only():
    a, b = {"x": 1, "y": np.ones(2)}, {"x": 2, "y": np.ones((2, 2)), "head": np.ones(3)}
    found = diff(a, b, "head")
    assert (found.added, found.changed) == (["head"], {})
    found = diff(a, b, lambda path, leaf: np.ndim(leaf) == 2)
    assert (found.reshaped, found.added) == (["y"], [])
    with pytest.raises(SelectorError, match="Did you mean head"):
        diff(a, b, "haed")


def test_a_diff_keeps_no_array_alive():
    arrays = [normal(3), normal(3, 1), normal(4)]
    watched = [weakref.ref(array) for array in arrays]
    gc.disable()
    try:
        found = diff(arrays[:1], arrays[1:])
        del arrays
        assert found and all(ref() is None for ref in watched)
    finally:
        gc.enable()


def test_empty_nodes_are_not_counted_as_leaves():
    tree = {"w": np.ones(2), "none": None, "empty": {}}
    assert repr(diff(tree, tree)) == "No differences: 1 leaf the same"
