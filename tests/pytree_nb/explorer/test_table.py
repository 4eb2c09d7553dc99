"""The rows that the kernel gives for a tree, and for two."""

import collections
import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
from widget_page import Page

import pytree_nb as pt

Moments = collections.namedtuple("Moments", "mu nu")


@dataclasses.dataclass
class State:
    moments: Moments
    table: dict


def browse(*sources, **names):
    return Page(pt.browse(*sources, **names))


def layers(count=12):
    parts = ("attn.weight", "attn.bias", "mlp.weight")
    keys = sorted(f"h.{i}.{part}" for i in range(count) for part in parts)
    return {key: np.full(2, float(key.split(".")[1])) for key in keys}


def test_dotted_keys_fold_like_nested_ones_in_natural_order():
    page = browse(layers())
    assert page.names(base="closed") == ["h"]
    assert page.names(folds={".h": True}) == ["h", *map(str, range(12))]
    opened = page.names(folds={".h": True, ".h.2": True})
    assert opened[3:7] == ["2", "attn", "mlp.weight", "3"]


def test_a_small_tree_arrives_unfolded_and_measured_with_the_widget():
    first = pt.browse({"a": {"w": np.array([1.0, 3.0]), "b": np.zeros(1)}, "n": 3})._first
    assert [row["name"] for row in first["rows"]] == ["a", "w", "b", "n"]
    assert (first["rows"][1]["mean"], first["overview"]["pending"]) == (2, 0)


def test_a_large_tree_arrives_as_one_page_and_unread():
    big = np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))
    first = pt.browse({"big": big} | {f"w{i}": np.ones(1) for i in range(3000)})._first
    assert first["total"] == 3001 and len(first["rows"]) < 100
    assert (first["rows"][0]["size"], first["rows"][0]["pending"]) == (1 << 40, 1)


def test_a_page_starts_at_the_row_asked_for():
    page = browse({f"w{i}": np.ones(1) for i in range(500)}).page(start=300, count=3)
    assert [row["name"] for row in page["rows"]] == ["w300", "w301", "w302"]


def test_a_group_has_the_figures_of_its_floats_together():
    rng = np.random.default_rng(0)
    a, b = rng.normal(5, 2, (30, 7)), rng.normal(-1, 9, 50).astype("float32")
    rows = browse({"g": {"a": a, "b": b, "count": np.array(10**9)}, "c": np.ones(100)}).rows()
    both = np.concatenate([a.ravel(), b])
    found = [rows["g"][name] for name in ("mean", "std", "min", "max")]
    assert found == pytest.approx([both.mean(), both.std(), both.min(), both.max()])
    assert (rows["g"]["size"], rows["g"]["bytes"], rows["g"]["dtype"]) == (261, 1888, "mixed")
    assert rows["c"]["share"] == pytest.approx(800 / 2688)
    assert sum(rows["g/a"]["histogram"]) == 210


def test_a_groups_histogram_blends_those_of_its_leaves():
    low, high = np.linspace(0, 1, 3000), np.linspace(9, 10, 1000)
    counts = browse({"g": {"low": low, "high": high}, "n": 1}).rows()["g"]["histogram"]
    assert [sum(counts[:8]), sum(counts[8:-8]), sum(counts[-8:])] == pytest.approx(
        [3000, 0, 1000], abs=40
    )


def test_nan_and_inf_roll_up_to_every_parent():
    w = np.ones(300_000, ml_dtypes.bfloat16)
    w[[7, 200_000]], w[9] = np.nan, -np.inf
    tree = {"a": {"b": {"w": w, "ok": np.ones(1)}, "loss": math.nan}, "z": np.ones(1)}
    page = browse(tree)
    counts = {name: (row["nan"], row["inf"]) for name, row in page.rows().items()}
    assert [counts[name] for name in ("a/b/w", "b", "a", "z")] == [(2, 1), (2, 1), (3, 1), (0, 0)]
    assert page.names(broken=True) == ["a", "b/w", "loss"]


def test_tied_arrays_are_marked_and_count_once():
    w = np.ones((10, 10))
    page = browse({"embed": w, "head": {"w": w, "b": np.ones(10)}})
    rows = page.rows()
    assert (rows["embed"]["twins"], rows["head"]["tied"], rows["head"]["size"]) == (
        "head/w",
        1,
        110,
    )
    assert page.page()["overview"]["total"]["size"] == 110


def test_values_and_empty_nodes_have_rows():
    rows = browse({"s": "a\nb", "none": None, "empty": {}, "lr": 0.1, "huge": 10**5000}).rows()
    values = [row["value"] for row in rows.values()]
    assert values[:4] == ["'a\\nb'", "None", "empty dict", "0.1"]


@pytest.mark.parametrize(
    "tree",
    [
        {},
        None,
        np.ones(3),
        7,
        [np.empty((0, 4)), np.float32(2), np.array(["a"]), np.array([1j]), object()],
        [np.array([1e308, -1e308]), np.array([1e308]), np.array([np.nan]), np.ma.ones(2)],
        {"\ud800": np.ones(1), "": np.ones(1), 0: 1, "0": 2, None: "\udfff", "a": 1, "a.b": 2},
        [np.zeros(2, "i4,f4"), np.array(["2020-01-01"], "M8[D]"), np.ones(3, ">f4")],
    ],
)
def test_any_tree_has_rows_panes_and_a_comparison(tree):
    leaves = list(pt.select(tree, None))
    for page in (browse(tree), browse(tree, {"a": {"x": 1}}), browse({"a": np.ones(2)}, tree)):
        for sort in (None, "name", "shape", "dtype", "size", "std", "range", "nonfinite", "change"):
            for flat in (False, True):
                assert set(leaves) <= set(page.rows(sort=sort, flat=flat))
        assert page.measured()["overview"]["total"]["failed"] == 0
        for path in leaves:
            sides = page.ask("leaf", path=path)["sides"]
            assert sides and not any("error" in side for side in sides)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("h.1", ["h.1.attn.bias", "h.1.attn.weight", "h.1.mlp.weight"]),
        ("h.1 h.10 !*weight", ["h.1.attn.bias", "h.10.attn.bias"]),
        (r"re:h\.1[01].m", ["h.10.mlp.weight", "h.11.mlp.weight"]),
        ("  h.3 !attn ! ", ["h.3.mlp.weight"]),
        ("11.ml", ["h.11.mlp.weight"]),
    ],
)
def test_search_takes_selectors_and_plain_words(query, expected):
    assert browse(layers()).names(query=query, flat=True) == expected


@pytest.mark.parametrize(
    ("query", "said"), [("re:(", "not a valid"), ("h.7.attn.bais", "mean h.7.attn.bias?")]
)
def test_a_search_that_finds_nothing_says_why(query, said):
    page = browse(layers()).page(query=query)
    assert page["total"] == 0 and said in page["problem"]


def test_sorting_orders_siblings_and_puts_rows_without_a_figure_last():
    small, large = np.array([1.0]), np.array([-5.0, 9.0])
    page = browse({"text": "x", "g": {"a": small, "b": large}, "top": np.array([20.0])})
    assert page.names(sort="range", descending=True) == ["top", "g", "b", "a", "text"]
    assert page.names(descending=False) == ["g", "a", "b", "top", "text"]
    assert page.names(flat=True, sort="mean") == ["g/a", "g/b", "top", "text"]


def test_the_expression_for_a_leaf_evaluates_to_it(monkeypatch):
    table = {"a/b": np.ones(1), 'q"': [np.ones(1)], (1, "x"): np.ones(1), object: np.ones(1)}
    state = State(Moments(np.ones(1), {0: np.ones(1)}), table)
    monkeypatch.setitem(globals(), "state", state)
    page = browse(state, name="state")
    assert page.ask("expression", path="moments/nu/0")["expression"] == "state.moments.nu[0]"
    for path, leaf in pt.select(state, None).items():
        assert eval(page.ask("expression", path=path)["expression"]) is leaf


def test_selection_gives_the_ticked_paths_and_takes_them():
    page = browse(layers(3))
    seen = []
    page.widget.observe(lambda change: seen.append(change["new"]), "selection")
    page.tick(".h.1")
    page.tick("=h.1.attn.bias", on=False)
    assert page.widget.selection == seen[-1] == ["h.1.attn.weight", "h.1.mlp.weight"]
    assert [page.rows()[name]["tick"] for name in ("h", "0")] == ["mixed", "false"]
    page.widget.selection = ["h.2.mlp.weight"]
    assert page.messages[-1]["event"] == "changed"
    assert [x for x, row in page.rows(flat=True).items() if row["tick"] == "true"] == seen[-1]
    with pytest.raises(ValueError, match=r"no leaf at 'h\.2\.mlp\.wieght'.*weight"):
        page.widget.selection = ["h.2.mlp.wieght"]


def test_ticking_all_takes_only_what_is_listed():
    page = browse(layers(2))
    page.page(query="*bias")
    page.tick()
    assert page.widget.selection == ["h.0.attn.bias", "h.1.attn.bias"]


def test_a_comparison_ranks_leaves_by_change_and_names_the_other_differences():
    one = np.ones(4, "float32")
    before = {"same": one * 1, "little": one * 1, "much": one * 1, "broken": one * 1, "n": "a"}
    after = {
        "same": one * 1,
        "little": one * 1.25,
        "much": one * 3,
        "broken": one * np.nan,
        "n": "b",
    }
    before |= {"cast": one * 1, "grown": one * 1, "old": np.arange(4.0), "gone": one * 8}
    after |= {
        "cast": one.astype("f2"),
        "grown": np.ones(5),
        "new": np.arange(4.0),
        "extra": one * 9,
    }
    page = browse(before, after)
    rows = page.rows(flat=True, sort="change", descending=True)
    assert [(path, row["change"]) for path, row in rows.items()][:3] == [
        ("broken", "Infinity"),
        ("much", 2),
        ("little", 0.25),
    ]
    assert list(rows)[-1] == "same" and rows["same"]["same"]
    assert {path: row["status"] for path, row in rows.items() if "status" in row} == {
        "n": "changed",
        "cast": "recast",
        "grown": "reshaped",
        "old": "renamed",
        "new": "renamed",
        "gone": "removed",
        "extra": "added",
    }
    tally = dict(page.page()["overview"]["statuses"])
    assert (tally["changed"], tally["renamed"], tally["same"]) == (4, 1, 1)


def test_a_leaf_that_became_a_group_has_rows_for_both():
    rows = browse({"a": np.ones(1)}, {"a": {"x": np.zeros(1)}}).rows()
    assert {path: row["status"] for path, row in rows.items()} == {"a": "removed", "a/x": "added"}


def test_a_damaged_leaf_is_marked_and_the_others_are_compared(tmp_path):
    tree = {"bad": np.arange(64.0), "good": np.arange(8.0)}
    pt.save(tree, tmp_path / "a.zarr")
    next((tmp_path / "a.zarr/bad").glob("c*")).write_bytes(bytes(512))
    rows = browse(tmp_path / "a.zarr", pt.map(lambda x: x * 2, tree)).rows()
    assert rows["bad"]["failed"] == 1 and "bad" in rows["bad"]["error"]
    assert rows["good"]["change"] == 1


def test_a_lazy_map_of_a_checkpoint_gets_its_shapes_as_it_is_measured(tmp_path):
    pt.save({"w": np.ones((4, 2))}, tmp_path / "a.h5")
    row = browse(pt.map(lambda x: x.T * 3, pt.open(tmp_path / "a.h5"))).rows()["w"]
    assert (row["shape"], row["mean"], row["size"]) == ([2, 4], 3, 8)


def test_an_export_is_compared_leaf_by_leaf_with_the_nested_tree(tmp_path):
    with pytest.warns(UserWarning):
        pt.save({"a": {"w": np.ones(2)}, "l": [np.ones(2)]}, path := tmp_path / "m.npz")
    tree = {"a": {"w": np.ones(2)}, "l": [np.zeros(2)], "step": 3}
    for pair, lone in (((path, tree), "added"), ((tree, path), "removed")):
        page = browse(*pair)
        assert (
            next(iter(page.rows(flat=True, sort="delta", descending=True).values()))["delta"] == 1
        )
        assert dict(page.page()["overview"]["statuses"]) == {"changed": 1, lone: 1, "same": 1}


def test_a_group_has_no_figures_until_all_of_it_is_read(site, tmp_path):
    pt.save({"h.bias": np.full(2, 7.0), "h.weight": np.zeros((600, 600))}, tmp_path / "m.npz")
    site.files["m.npz"] = (tmp_path / "m.npz").read_bytes()
    page = browse(f"{site.url}/m.npz")
    page.ask("leaf", path="h.bias")
    group, bias, _ = page.page()["rows"]
    assert (bias["mean"], [group[x] for x in ("mean", "std", "min", "max")]) == (7, [None] * 4)
    assert page.rows()["h"]["mean"] == pytest.approx(14 / 360_002)


def test_a_counter_is_renamed_only_with_its_layer():
    def norm(value):
        return {"weight": np.arange(3.0) + value, "num_batches_tracked": np.array(5)}

    rows = browse({"old": norm(0), "a": norm(1)}, {"new": norm(2), "b": norm(1)}).rows(flat=True)
    counters = {k.partition("/")[0]: x["status"] for k, x in rows.items() if "num_" in k}
    assert (counters["old"], counters["new"], counters["b"]) == ("removed", "added", "renamed")


def test_a_float16_is_read_out_exactly():
    page = browse({"w": np.array([65504, 2049, 0.5], "float16")})
    assert page.tile("w", (1, 3), axes=[None, 0], index=[0])["texts"] == [
        "65504.0",
        "2048.0",
        "0.5",
    ]


def test_a_counter_does_not_stand_in_for_floats_that_are_all_nan():
    rows = browse({"norm": {"weight": np.full(2, np.nan), "count": np.array(90)}}).rows()
    assert [rows["norm"][x] for x in ("nan", "mean", "min", "max")] == [2, None, None, None]
