"""`pt.show`: its text, its HTML and its records."""

import collections
import itertools
import re
from html.parser import HTMLParser

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import pytree_nb as pt

TABLE_TAGS = ("table", "thead", "tbody", "tr", "th", "td")


def layers(count, width=4):
    rng = np.random.default_rng(0)
    return {
        f"h.{i}.{name}": rng.normal(i, 1, shape).astype("float32")
        for i in sorted(range(count), key=str)
        for name, shape in (("attn.weight", (width, width)), ("attn.bias", (width,)))
    }


def line_with(view, text):
    (line,) = (x for x in repr(view).splitlines()[1:] if text in x and not x.startswith("!"))
    return line


class Markup(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.rows = set(), set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        if tag == "tr":
            self.rows.append(0)
        if tag in ("td", "th"):
            self.rows[-1] += int(dict(attributes).get("colspan", 1))

    def handle_data(self, data):
        self.text += data.replace("\xa0", " ")


def test_a_small_tree_reads_as_a_table():
    State = collections.namedtuple("State", "count mu")
    tree = {
        "dense": {"kernel": np.full((2, 3), 0.5, "float32"), "bias": np.zeros(3, "float16")},
        "opt": State(np.int32(3), None),
        "name": "run",
    }
    assert repr(pt.show(tree)).splitlines() == [
        "dict · 4 leaves · 10 values · 34 B (float32 24 B, float16 6 B, int32 4 B)",
        "           dtype    shape   size  bytes  mean  std  min  max",
        "dense                          9   30 B",
        "├ kernel   float32  [2, 3]     6   24 B   0.5    0  0.5  0.5",
        "└ bias     float16  [3]        3    6 B     0    0    0    0",
        "opt State                      1    4 B",
        "├ count    int32    []         1    4 B  = 3",
        "└ mu                                     None",
        "name       str                           = 'run'",
    ]


def test_repeated_layers_share_rows_with_their_pooled_statistics():
    tree = layers(12)
    view = pt.show(tree)
    assert "\nh.0–11.attn ×12" in repr(view)
    pooled = np.concatenate([x.ravel() for k, x in tree.items() if "weight" in k]).astype(float)
    figures = [f"{x:.3g}" for x in (pooled.mean(), pooled.std(), pooled.min(), pooled.max())]
    assert line_with(view, "weight").split()[-5:-1] == figures
    assert len(view.records()) == 24


def test_a_layer_with_a_nan_or_another_shape_is_not_folded_away():
    tree = layers(12)
    tree["h.7.attn.weight"][0, :2] = np.nan, np.inf
    tree["h.11.attn.bias"] = np.ones(5, "float32")
    text = repr(pt.show(tree))
    assert "0–6,8–10.attn ×10" in text
    assert "[5]" in text
    assert "! 1 NaN, 1 Inf in 1 leaf: h.7.attn.weight" in text


def test_one_nan_in_millions_of_values_is_counted_and_the_histogram_shows_the_bulk():
    weight = np.random.default_rng(0).normal(size=3_000_000).astype("float32")
    weight[[1_234_567, 5]] = np.nan, 1e30
    line = line_with(pt.show({"weight": weight}), "weight")
    assert "1 NaN" in line and "1e+30" in line
    assert len(set(re.search("[▁-█]+", line)[0])) >= 4


def test_numbered_siblings_come_in_natural_order_and_the_rest_as_defined():
    tree = {name: np.zeros(n + 1) for n, name in enumerate(["z", "l10", "l2", "l1", "a"])}
    names = [line.split()[0] for line in repr(pt.show(tree)).splitlines()[2:]]
    assert names == ["z", "l1", "l2", "l10", "a"]


def test_tied_weights_count_once():
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    text = repr(pt.show(model))
    assert text.startswith("Sequential · 2 leaves (1 tied) · 40 values · 160 B")
    assert "tied to 0.weight" in text


def test_depth_closes_deeper_levels_and_a_selector_narrows():
    tree = {"params": layers(2), "step": 1}
    assert "4 leaves" in line_with(pt.show(tree, depth=1), "params")
    assert "weight" not in repr(pt.show(tree, depth=3))
    assert repr(pt.show(tree, depth=0)) == "dict · 5 leaves · 40 values · 160 B"
    assert repr(pt.show(tree, "*bias")).startswith("dict · 2 of 5 leaves · 8 values · 32 B")


def test_output_is_capped_but_keeps_the_bad_leaf_and_every_record():
    names = list(map("".join, itertools.product("bcdeghjklmn", repeat=3)))
    tree = {name: np.ones(3) for name in names}
    tree["nnl"][0] = np.nan
    view = pt.show(tree)
    assert len(repr(view).splitlines()) < 90
    assert len(view._repr_html_()) < 100_000
    assert "1 NaN" in line_with(view, "nnl")
    assert [row["path"] for row in view.records()] == names


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "float64"])
def test_thousands_of_small_leaves_get_the_figures_that_numpy_gives(dtype):
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    values = (np.random.default_rng(0).normal(size=(2100, 5)) * 9).round(1).astype(dtype)
    rows = pt.show(list(values)).records()
    exact = values.astype(float)
    for name in ("mean", "std", "min", "max"):
        expected = getattr(exact, name)(axis=1)
        np.testing.assert_allclose([row[name] for row in rows], expected, rtol=1e-9, atol=1e-12)


def test_extreme_values_among_thousands_of_leaves_stay_exact():
    tree = [np.array([1.0, 2.0]) for _ in range(2100)]
    tree += [np.array([1e308, -1e308]), np.array([np.nan, np.inf]), np.array([2**62 + 1, 2**62])]
    huge, bad, whole = pt.show(tree).records()[-3:]
    assert (huge["mean"], huge["std"]) == (0, pytest.approx(1e308))
    assert (bad["nan"], bad["inf"], bad["mean"]) == (1, 1, None)
    assert whole["max"] == 2**62 + 1


def test_every_kind_of_leaf_is_shown():
    donated = jax.numpy.ones(3)
    donated.delete()
    tree = {
        "key": jax.random.key(0),
        "abstract": jax.ShapeDtypeStruct((2, 2), "float32"),
        "meta": torch.empty(3, device="meta"),
        "donated": donated,
        "half": torch.full((2,), 1.5, dtype=torch.bfloat16),
        "hollow": np.zeros((0, 8)),
        "words": np.array(["a", "b"]),
        "word": np.str_("a"),
        "wave": np.array([3 + 4j]),
        "flag": np.True_,
        "floor": np.float32("-inf"),
        "act": jax.nn.gelu,
        "huge": 10**5000,
        "nothing": {},
    }
    view = pt.show(tree)
    for name, text in {
        "key": "key<threefry2x32>",
        "abstract ": "abstract",
        "meta": "abstract",
        "donated": "deleted",
        "half": "bfloat16",
        "hollow": "[0, 8]",
        "flag": "= True",
        "floor": "= -Inf",
        "act ": "gelu",
        "nothing": "empty dict",
    }.items():
        (line,) = (x for x in repr(view).splitlines() if x.startswith(name))
        assert text in line[len(name) :]
    assert len(set(Markup(view._repr_html_()).rows)) == 1


@pytest.mark.parametrize(
    ("tree", "text"),
    [({}, "dict · 0 leaves"), (None, "0 leaves"), (np.arange(3), "[3]"), (2.5, "= 2.5")],
)
def test_a_tree_with_one_leaf_or_none_is_shown(tree, text):
    view = pt.show(tree)
    assert text in repr(view)
    assert text in Markup(view._repr_html_()).text


def test_the_deepest_tree_and_the_longest_key_stay_narrow():
    tree = {"x" * 5000: np.ones(2), ".".join("a" * 3000): np.ones(2)}
    for _ in range(190):
        tree = {"down": tree, "beside": 1}
    assert max(map(len, repr(pt.show(tree)).splitlines())) < 200
    assert max(map(len, repr(pt.show(tree, "*xxx*")).splitlines())) < 200


def test_keys_and_values_are_never_markup_or_terminal_codes(tmp_path):
    text = "<img src=x onerror=alert(1)>&amp;\x1b[2J"
    tree = {text: np.array([np.nan, 1]), "value": text, "tie": None}
    tree["tie"] = tree[text]
    pt.save(tree, tmp_path / "<b>.h5", metadata={text: text})
    for view in (pt.show(tree), pt.show(tmp_path / "<b>.h5")):
        markup = Markup(view._repr_html_())
        assert markup.tags <= {"div", "p", "b", "small", "span", "code", *TABLE_TAGS}
        assert markup.attributes <= {"style", "class", "align", "colspan", "cellpadding"}
        assert "<img src=x onerror=alert(1)>&amp;" in markup.text
        assert "\x1b" not in repr(view) + view._repr_html_()


@pytest.mark.parametrize("name", ["m.h5", "m.zarr"])
def test_a_checkpoint_shows_the_same_table_as_the_live_tree(tmp_path, name):
    tree = {"params": layers(5), "step": 3, "scale": np.float32(2)}
    pt.save(tree, tmp_path / name)
    saved, live = (repr(pt.show(x)).splitlines() for x in (tmp_path / name, tree))
    assert f"{name} · 12 leaves" in saved[0]
    assert saved[1:] == live[1:]


def test_a_step_is_shown_with_its_metrics_and_without_reading_weights(tmp_path):
    pt.Store(tmp_path).save({"w": np.arange(4.0)}, 12, metrics={"loss": 0.25})
    (chunk,) = tmp_path.glob("*/w/c*")
    chunk.unlink()
    view = pt.show(f"{tmp_path}@12")
    assert "step 12 · loss 0.25" in repr(view)
    assert view.records()[0]["mean"] == 1.5
