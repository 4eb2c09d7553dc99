"""The total of a diff, its pools and its slices, and spectra, each against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb.core._analysis import singular_values

RANDOM = np.random.default_rng(0)


def model(layers=3):
    shapes = {"attn.weight": (6, 6), "mlp.weight": (6, 12), "ln_1.bias": (6,)}
    found = {f"h.{i}.{k}": shape for i in range(layers) for k, shape in shapes.items()}
    found |= {"embed.weight": (300, 600)}  # not small, so it takes the other way
    return {k: RANDOM.normal(size=shape).astype("float32") for k, shape in found.items()}


def tuned(base, unchanged=()):
    noisy = {k: x + RANDOM.normal(0, 1 / x.size, x.shape).astype(x.dtype) for k, x in base.items()}
    return noisy | {k: base[k] for k in unchanged}


def figures(a, b):
    a, b = (np.concatenate([np.ravel(x).astype(float) for x in side]) for side in (a, b))
    norm = np.linalg.norm
    found = {"max_abs": abs(b - a).max(), "rel_l2": norm(b - a) / norm(a)}
    found |= {"cosine": a @ b / norm(a) / norm(b), "differing": (a != b).sum()}
    return found, norm(b - a) ** 2


def agrees(row, a, b):
    expected, _ = figures(a, b)
    return {k: row[k] for k in expected} == pytest.approx(expected, rel=1e-7)


def as_row(change):
    return {k: getattr(change, k) for k in change.__slots__}


@pytest.mark.parametrize("held", ["the same object", "a copy", "shared by two steps", "in files"])
@pytest.mark.every_case
def test_the_total_counts_the_arrays_that_are_the_same(tmp_path, held):
    a = model()
    b = tuned(a, ["embed.weight", "h.1.mlp.weight"])
    sources = [a | {"step": 1}, b | {"step": 9000}]
    if held == "a copy":
        sources[1] = {k: np.copy(x) for k, x in b.items()}
    elif held == "shared by two steps":
        store = pt.Store(tmp_path)
        sources = [store.open(store.save(x)) for x in sources]
    elif held == "in files":
        sources = [tmp_path / "a.safetensors", tmp_path / "b.npz"]
        pt.save(a, sources[0]), pt.save(b, sources[1])
    assert agrees(as_row(pt.diff(*sources).total), a.values(), b.values())


def test_the_total_counts_a_tie_once_and_a_change_within_the_tolerance():
    a, b = np.ones(4), np.full(4, 1.5)
    total = pt.diff([a, a, np.ones(4) * 2], [b, b, np.ones(4) * 2], atol=1).total
    assert (total.rel_l2, total.differing) == (pytest.approx(20**-0.5), 0)


def test_the_total_of_no_change_and_of_a_nan():
    a = model()
    assert pt.diff(a, a).total == pt.Change(0, 0, 1, 0)
    broken = pt.diff(a, tuned(a) | {"h.2.ln_1.bias": np.full(6, np.nan)})
    assert (broken.total.nonfinite, broken.total.rel_l2) == (6, np.inf)
    assert broken.by("layer")[0]["path"] == "h.2"


def test_the_total_takes_any_array_that_both_trees_share():
    shared = [
        np.ones(0),
        np.ones(3, bool),
        np.array(["a"]),
        np.full(1, np.nan),
        np.ones(1, complex),
    ]
    total = pt.diff([*shared, np.zeros(1)], [*shared, np.ones(1)]).total
    assert total.rel_l2 == pytest.approx(0.5)


def test_the_total_does_not_overflow():
    total = pt.diff([np.full(3, 1e300), np.ones(1)], [np.full(3, 2e300), np.ones(1)]).total
    assert total.rel_l2 == pytest.approx(1)


@pytest.mark.parametrize(
    ("key", "groups"),
    [
        (
            "role",
            {
                "h.*.attn.weight": "attn",
                "h.*.mlp.weight": "mlp",
                "h.*.ln_1.bias": "ln_1",
                "embed.weight": "embed",
            },
        ),
        ("layer", {name: name for name in ("h.0", "h.1", "h.2", "embed")}),
    ],
)
def test_a_change_is_pooled_with_shares_that_fall_and_add_up(key, groups):
    a = model()
    b = tuned(a, ["h.0.attn.weight"])
    rows, whole = pt.diff(a, b).by(key), figures(a.values(), b.values())[1]
    assert {x["path"] for x in rows} == groups.keys()
    for row in rows:
        own = [[x for k, x in side.items() if groups[row["path"]] in k] for side in (a, b)]
        assert agrees(row, *own) and row["share"] == pytest.approx(figures(*own)[1] / whole)
    assert [x["share"] for x in rows] == sorted((x["share"] for x in rows), reverse=True)


def test_a_diff_of_models_leads_with_the_whole_and_a_small_grid():
    a = {f"h.{i}.<b>{n}.weight": np.ones(1) for i in range(24) for n in range(10)}
    found = pt.diff(a, {k: x + (3 if k == "h.5.<b>7.weight" else 0.1) for k, x in a.items()})
    title, total, header, first, *rest = repr(found).split("\n\n")[0].split("\n")
    assert title.startswith("240 changed") and total.startswith("In all: rel_l2 0.2178,")
    assert header.split() == ["role", "rel_l2", "share", *(f"{i}-{i + 1}" for i in range(0, 24, 2))]
    assert first.split()[:6] == ["h.*.<b>7.weight", "0.6201", "81.0%", "0.2", "0.2", "79.1"]
    assert len(rest) == 9 and rest[-2].startswith("(2 more)")
    assert "background:rgba" in found._repr_html_() and "<b>7" not in found._repr_html_()


def test_a_diff_of_activations_leads_with_the_first():
    a = {name: np.ones(2) for name in ("embed", "h.0.mlp", "h.0", "h.1.mlp", "h.1")}
    b = {name: x * max(n, 1) for n, (name, x) in enumerate(a.items())}
    assert repr(pt.diff(a, b)).split("\n")[1] == "They first differ at h.0."


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("center", [False, True])
def test_each_index_that_changed_has_a_row(tmp_path, axis, saved, center):
    a = RANDOM.normal(size=(40, 30, 1000)).astype("float32")  # several blocks
    b = a.copy()
    b[3:9, 4:7, 10:20] += RANDOM.normal(size=(6, 3, 10)).astype("float32")
    labels = [f"unit {i}" for i in range(a.shape[axis])]
    if saved:
        pt.save({"w": b}, tmp_path / "b.h5")
    found = pt.diff(
        {"w": a}, tmp_path / "b.h5" if saved else {"w": b}, axis=axis, labels=labels, center=center
    )
    b = b - (b.astype(float) - a).mean(axis, keepdims=True) * center
    pairs = {i: [np.take(x, [i], axis) for x in (a, b)] for i in range(a.shape[axis])}
    squares = {i: x for i, pair in pairs.items() if (x := figures(*pair)[1])}
    order = sorted(squares, key=squares.get, reverse=True)
    assert len(found.changed) == len(order) and agrees(as_row(found.total), [a], [b])
    for i, row in zip(order[:3], found.records(), strict=False):
        assert (row["path"], row["label"]) == (f"w[{i}]", f"unit {i}") and agrees(row, *pairs[i])
        assert row["share"] == pytest.approx(squares[i] / sum(squares.values()))


def test_a_new_nan_comes_first_and_an_array_without_the_axis_stays_whole():
    a = {"w": np.array([[1, np.nan], [1, 1], [1, 1]]), "b": np.ones(1), "name": "x"}
    b = {"w": np.array([[1, np.nan], [9, 9], [1, np.inf]]), "b": np.zeros(1), "name": "x"}
    assert [*pt.diff(a, b, "w", axis=0).changed] == ["w[2]", "w[1]"]
    assert [*pt.diff(a, b, axis=1).changed] == ["w[1]", "w[0]", "b"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"axis": 0, "labels": ["a"]}, "axis 0 of length 1, as the labels have"),
        ({"axis": 2}, "has an axis 2"),
        ({"labels": ["a", "b"]}, "needs axis"),
        ({"axis": 0, "labels": 3}, "takes a list"),
        ({"heads": True}, "is known to have heads"),
    ],
)
@pytest.mark.every_case
def test_an_option_that_fits_no_array_is_an_error(options, words):
    with pytest.raises(ValueError, match=words):
        pt.diff({"w": np.ones((2, 2))}, {"w": np.zeros((2, 2))}, **options)


@pytest.mark.parametrize("shape", [(7, 20), (20, 7), (1, 5), (9, 1, 4, 1)])
@pytest.mark.parametrize("dtype", ["float64", "float32", ml_dtypes.bfloat16])
def test_a_spectrum_is_numpys(shape, dtype):
    a, b = (RANDOM.normal(size=shape).astype(dtype) for _ in range(2))
    for base, matrix in ((None, b.astype(float)), ({"w": a}, b.astype(float) - a.astype(float))):
        (row,) = pt.spectrum({"w": b, "bias": np.ones(3), "ids": np.ones((2, 2), int)}, base=base)
        values = np.linalg.svd(np.atleast_2d(matrix.squeeze()), compute_uv=False)
        shares = values / values.sum()
        assert row["singular_values"] == pytest.approx(values.tolist(), rel=1e-5)
        assert row["effective_rank"] == pytest.approx(np.exp(-shares @ np.log(shares)), rel=1e-5)
        assert row["stable_rank"] == pytest.approx(values @ values / values[0] ** 2, rel=1e-5)


def test_a_spectrum_says_what_it_has_left_out():
    tree = {"bad": np.full((2, 2), np.nan), "zero": np.zeros((2, 2)), "stack": np.ones((3, 2, 2))}
    found = pt.spectrum(tree | {"huge": np.eye(2) * 1e300})
    assert [x["singular_values"] for x in found] == [None, [0, 0], [1e300, 1e300]]
    assert "NaN or Inf: bad." in repr(found) and "can cut one: stack." in repr(found)
    assert [x["path"] for x in pt.spectrum(tree, "stack", axis=0)] == [
        "stack[0]",
        "stack[1]",
        "stack[2]",
    ]
    assert "no such array of floats: bad" in repr(pt.spectrum(tree, base={"zero": np.eye(2)}))
    with pytest.raises(ValueError, match="no matrix"):
        pt.spectrum({"b": np.ones(2)})


def test_quantized_codes_have_no_spectrum():
    codes = {
        "fc.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn),
        "fc.weight_scale": np.ones((2, 1), "f4"),
    }
    with pytest.raises(ValueError, match="quantized codes"):
        pt.spectrum(codes)


SPECTRA = {
    "noise": None,
    "power law": np.arange(1, 1201) ** -1.0,
    "flat": np.ones(1200),
    "rank 5": np.r_[np.ones(5), np.zeros(1195)],
    "steps": np.repeat([1, 0.9, 0.1], 400),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_the_randomized_method_has_its_stated_accuracy(monkeypatch, name):
    monkeypatch.setattr(singular_values, "EXACT_SIDE", 1000)
    monkeypatch.setattr(singular_values.Matrix, "_gram", None)  # so that it cannot fall back
    matrix = np.random.default_rng(1).normal(size=(1300, 1200))
    if SPECTRA[name] is not None:
        matrix = np.linalg.qr(matrix)[0] * SPECTRA[name]
    exact = np.sqrt(np.linalg.eigvalsh(matrix.T @ matrix).clip(0))[::-1]
    held = singular_values.Matrix(matrix.astype("float32"), None, matrix.shape)
    values, is_whole = held.values(16)
    assert values == pytest.approx(exact[:16], abs=1e-3 * exact[0]) and is_whole == (
        name == "rank 5"
    )
    left, right, captured = held.factors(16)
    assert captured == pytest.approx((exact[:16] ** 2).sum() / (exact**2).sum(), rel=1e-3)
    assert ((matrix - left @ right) ** 2).sum() / (matrix**2).sum() == pytest.approx(
        1 - captured, abs=1e-5
    )


def test_the_randomized_factors_keep_a_value_that_is_tiny_beside_the_first():
    sides = (np.linalg.qr(RANDOM.normal(size=(600, 3)))[0] for _ in range(2))
    matrix = ((next(sides) * [1, 1e-2, 1e-4]) @ next(sides).T).astype("float32")
    left, right, _ = singular_values.Matrix(matrix, None, matrix.shape).factors(3)
    assert np.linalg.norm(matrix - left @ right) < 3e-6


def test_a_spectrum_is_drawn():
    pytest.importorskip("matplotlib").use("agg")
    (line,) = pt.spectrum({"w": np.diag([2.0, 3, 0])}).plot().lines
    assert line.get_xydata().tolist() == [[1, 3], [2, 2]]
