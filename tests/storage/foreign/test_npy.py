"""NumPy's records: .npy, Equinox's rows of them, and the types that they cannot name."""

import collections
import dataclasses
import json
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from foreign_files import assert_same

import pytree_nb as pt

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
Pair = collections.namedtuple("Pair", "z a")


def mlp(seed, depth=2, width=3, **options):
    return eqx.nn.MLP(3, 3, width, depth, key=jax.random.key(seed), **options)


def mixed(n):
    """Leaves of one shape, so that only their order can pair them."""
    x = iter(np.arange(20, dtype=np.float32).reshape(10, 2) + 100 * n)
    return {
        "z": {10: next(x), 9: jnp.asarray(next(x))},
        "ordered": collections.OrderedDict(b=next(x), a=next(x)),
        "default": collections.defaultdict(list, b=next(x), a=next(x)),
        "pair": Pair(next(x), [None, "text", next(x), len]),
        "half": jnp.asarray(next(x), "bfloat16"),
        "numbers": (n, n + 0.1, bool(n), n * 1j, np.float16(n), jnp.bfloat16(n), jnp.int32(n)),
        "dropout": eqx.nn.Dropout(n / 4, inference=bool(n)),
        "model": mlp(n),
        "key": jax.random.PRNGKey(n),
    }


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        if eqx.is_array(theirs):
            assert_same(ours, theirs)
        else:
            assert ours == theirs


@pytest.mark.parametrize(
    "array",
    [GRID.T, GRID.astype(">f8"), np.array(3), np.zeros((0, 2)), np.array(["a", "bc"])],
    ids=["fortran", "big-endian", "scalar", "empty", "text"],
)
def test_a_npy_file_is_one_array(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    assert_same(pt.restore(tmp_path / "a.npy"), array)
    assert pt.open(tmp_path / "a.npy").format == "npy"
    assert not pt.diff(tmp_path / "a.npy", array)


def test_a_npy_file_fills_a_tensor(tmp_path):
    np.save(tmp_path / "a.npy", GRID)
    assert torch.equal(pt.restore(tmp_path / "a.npy", torch.zeros(4, 6)), torch.tensor(GRID))


def test_pickles_and_other_bytes_among_records_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(pt.CheckpointError, match="pickled Python objects"):
        pt.open(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", GRID)
    with open(tmp_path / "a.npy", "ab") as file:
        file.write(b"written by a filter")
    with pytest.raises(pt.CheckpointError, match=r"no \.npy record after its first 1"):
        pt.open(tmp_path / "a.npy")


@pytest.mark.filterwarnings("error")
def test_an_equinox_file_restores_as_equinox_restores_it(tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", mixed(1))
    expected = eqx.tree_deserialise_leaves(path, mixed(0))
    assert_same_tree(pt.restore(path, like=mixed(0)), expected)
    saved = [x for x in jax.tree.leaves(expected) if eqx.is_array_like(x)]
    assert len(pt.plan(path, mixed(0)).loaded) == len(pt.open(path)) == len(saved)


def test_an_abstract_model_and_its_state_are_filled(tmp_path):
    def make(n):
        model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
        return mlp(n), model, jax.tree.map(lambda x: x + n, state)

    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", make(1))
    like = eqx.filter_eval_shape(make, 0)
    assert_same_tree(pt.restore(path, like), eqx.tree_deserialise_leaves(path, like))


def test_diff_with_the_live_model_names_what_changed(tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", mixed(1))
    assert not pt.diff(path, mixed(1)) and not pt.diff(mixed(1), path)
    assert not pt.diff(path, path)
    other = eqx.tree_at(lambda x: x["model"].layers[1].bias, mixed(1), replace_fn=lambda x: x + 2)
    other["half"] += 4
    found = pt.diff(path, other)
    changes = {path: round(x.max_abs) for path, x in found.changed.items()}
    assert changes == {"model/layers/1/bias": 2, "half": 4}
    assert not (found.added or found.removed or found.recast)


def test_a_copy_without_the_order_of_leaves_is_not_paired_by_position(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "m.eqx", Pair(GRID, -GRID))
    np.savez(tmp_path / "m.npz", z=GRID, a=-GRID)
    assert not pt.diff(tmp_path / "m.eqx", tmp_path / "m.npz").changed
    pt.save(Pair(GRID, -GRID), tmp_path / "m.h5")
    assert not pt.diff(tmp_path / "m.eqx", tmp_path / "m.h5")


@pytest.mark.parametrize("length", [1, 9000])
def test_without_a_template_it_is_a_list_with_its_hyperparameters(length, tmp_path):
    about, model = {"depth": 2, "note": "x" * length}, mlp(1)
    with open(tmp_path / "m", "wb") as file:
        file.write((json.dumps(about) + "\n").encode())
        eqx.tree_serialise_leaves(file, model)
    assert pt.open(tmp_path / "m").metadata == about
    expected = [np.asarray(x) for x in jax.tree.leaves(eqx.filter(model, eqx.is_array))]
    assert_same_tree(pt.restore(tmp_path / "m"), expected)
    assert_same_tree(pt.restore(tmp_path / "m", mlp(0)), model)


@pytest.mark.parametrize("name", ["m.eqx", "m.bin"])
def test_a_file_of_one_leaf_fills_a_model_of_one_leaf(name, tmp_path):
    saved, fresh = (eqx.nn.Linear(2, 3, use_bias=False, key=jax.random.key(n)) for n in (1, 0))
    eqx.tree_serialise_leaves(tmp_path / name, saved)
    assert_same_tree(pt.restore(tmp_path / name, fresh), saved)
    assert_same(pt.restore(tmp_path / name, fresh.weight), saved.weight)
    assert not pt.diff(tmp_path / name, saved)
    assert type(pt.restore(tmp_path / name)) is (list if name == "m.eqx" else np.ndarray)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("like", "match"),
    [
        ({"depth": 1}, "holds 6 leaves without names.* has 4 to pair"),
        ({"depth": 3}, "holds 6 leaves without names.* has 8 to pair"),
        ({"use_bias": False}, r"first differ at 'layers/1/weight'.*leaf 1 .* float32\[3\]"),
    ],
)
def test_another_count_of_leaves_is_refused(like, match, strict, tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", mlp(1))
    with pytest.raises(pt.MismatchError, match=match):
        pt.restore(path, mlp(0, **like), strict=strict)
    with pytest.raises(pt.MismatchError, match=match):
        pt.diff(path, mlp(0, **like))
    assert "would fail" in str(pt.plan(path, mlp(0, **like), strict=strict))


def test_another_shape_dtype_or_kind_of_number_is_refused_by_path(tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", mlp(1))
    with pytest.raises(
        pt.MismatchError, match=r"layers/\{i:0,1\}/bias ×2: saved float32\[3\], .*\[5\]"
    ):
        pt.restore(path, eqx.filter_eval_shape(mlp, 0, width=5))
    with pytest.raises(pt.MismatchError, match=r"layers/.*/bias.*float16.*cast=True"):
        pt.restore(path, eqx.filter_eval_shape(mlp, 0, dtype=jnp.float16))
    eqx.tree_serialise_leaves(path, {"a": 0.5, "b": GRID, "c": 0.5})
    found = pt.plan(path, {"a": False, "b": 0, "c": 0})
    assert (sorted(found.mismatched), found.loaded) == (["a", "b"], ["c"])
    assert pt.restore(path, {"a": 0.0, "b": GRID, "c": 0})["c"] == 0.5


def test_where_takes_the_templates_paths(tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", mlp(1))
    found = pt.restore(path, mlp(0), where="layers/1")
    assert_same_tree(found.layers, (mlp(0).layers[0], mlp(1).layers[1], mlp(0).layers[2]))


def test_an_array_that_equinox_never_saved_is_reported_missing(tmp_path):
    @dataclasses.dataclass
    class Hidden:
        table: np.ndarray
        size: int

    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", [Hidden(GRID, 1), -GRID])
    found = pt.plan(path, [Hidden(GRID, 1), GRID])
    assert (found.loaded, found.missing) == (["1"], ["0/table"])
    assert pt.diff(path, [Hidden(GRID, 1), -GRID])


def test_the_data_of_a_random_key_and_a_python_step_fill_their_arrays(tmp_path):
    key = jax.random.key(5)
    eqx.tree_serialise_leaves(tmp_path / "m.eqx", (jax.random.key_data(key), 7))
    found = pt.restore(tmp_path / "m.eqx", (jax.random.key(0), jnp.int32(0)))
    assert found[0] == key
    assert_same(found[1], np.int32(7))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_fill_a_template_of_their_type(name, save, tmp_path):
    values = np.array([[0.5, -3], [7, 2]], getattr(ml_dtypes, name)).T
    save(tmp_path / "m.npz", w=values)
    np.save(tmp_path / "m.npy", values)
    assert_same(pt.restore(tmp_path / "m.npz", {"w": jnp.zeros((2, 2), name)})["w"], values)
    tensor = pt.restore(tmp_path / "m.npy", torch.zeros(2, 2).to(getattr(torch, name)))
    assert tensor.float().tolist() == [[0.5, 7], [-3, 2]]
    assert not pt.diff(tmp_path / "m.npz", {"w": values})


def test_a_type_that_was_not_saved_is_never_guessed(tmp_path):
    values = GRID.astype(ml_dtypes.bfloat16)
    np.savez(tmp_path / "m.npz", w=values, raw=np.zeros(2, "V2"))
    with pytest.warns(UserWarning, match=r"plain bytes: w\. .*like=.*\.view\(dtype\)"):
        found = pt.restore(tmp_path / "m.npz")["w"]
    assert found.dtype == "V2"
    assert_same(found.view(ml_dtypes.bfloat16), values)
    with warnings.catch_warnings(action="error"):
        pt.restore(tmp_path / "m.npz", where="raw")
    for dtype in (np.float16, np.float32, ml_dtypes.float8_e4m3fn):
        with pytest.raises(pt.MismatchError, match="Give the template the dtype that was saved"):
            pt.restore(tmp_path / "m.npz", {"w": GRID.astype(dtype)}, where="w", cast=True)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "other-formats.md").read_text()
    code = page.partition("### Equinox")[2].partition("```python")[2].partition("```")[0]
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert_same_tree(names["restored"], names["trained"])


def test_check_says_that_it_cannot_judge_plain_bytes(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.full(3, np.nan, ml_dtypes.bfloat16))
    (found,) = pt.check(tmp_path / "w.npz")
    assert found.kind == "unchecked" and "saved as plain bytes" in found.message
