"""A comparison in the browser pairs leaves as `diff` does."""

import numpy as np
import pytest
from widget_page import Page

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("ignore:In a .safetensors file")


def statuses(a, b):
    rows = Page(pt.browse(a, b)).measured(flat=True)["rows"]
    found = (row.get("status", "changed" if row.get("change") else "same") for row in rows)
    return sorted(zip((row["path"].strip('"') for row in rows), found, strict=True))


@pytest.mark.parametrize("flat", ["file", "selection"])
@pytest.mark.parametrize("swapped", [False, True])
def test_flat_keys_pair_with_nested_ones_though_each_side_has_others(flat, swapped, tmp_path):
    layers = [{"w": np.arange(3.0) + n} for n in range(2)]
    saved = {"layers": layers, "gone": np.arange(5)}
    pt.save(saved, tmp_path / "m.safetensors")
    a = tmp_path / "m.safetensors" if flat == "file" else pt.select(saved, "*")
    b = {"layers": [layers[0], {"w": -layers[1]["w"]}], "new": np.arange(7)}
    gone, new = ("added", "removed") if swapped else ("removed", "added")
    assert statuses(*((b, a) if swapped else (a, b))) == [
        *(("gone", gone), ("layers/0/w", "same"), ("layers/1/w", "changed"), ("new", new))
    ]


def test_a_tree_and_its_export_have_one_row_for_each_leaf(tmp_path):
    tree = {"a": [np.arange(2), np.arange(3)]}
    pt.save(tree, file := tmp_path / "m.safetensors")
    assert statuses(tree, file) == statuses(file, tree) == [("a/0", "same"), ("a/1", "same")]


def test_a_nested_tree_and_its_dotted_names_have_one_row_for_each_leaf(tmp_path):
    tree = {"a": [np.arange(2.0), np.arange(3.0)]}
    pt.save({"a.0": tree["a"][0], "a.1": -tree["a"][1]}, out := tmp_path / "m.safetensors")
    assert statuses(tree, out) == [("a.0", "same"), ("a.1", "changed")]
    assert statuses(out, tree) == [("a/0", "same"), ("a/1", "changed")]


class Tied:
    def __init__(self):
        self.weight = np.arange(4.0)

    def state_dict(self):
        return {"emb": self.weight, "head": self.weight}

    def load_state_dict(self, state):
        self.weight = state["emb"]


@pytest.mark.parametrize("kept", ["emb", "head"])
def test_a_tied_weight_is_compared_under_both_names(kept, tmp_path):
    model, file = Tied(), tmp_path / "m.safetensors"
    pt.save({kept: model.weight}, file)
    assert statuses(model, file) == statuses(file, model) == [("emb", "same"), ("head", "same")]


def test_a_dict_key_that_became_text_is_a_rename():
    w = np.arange(2.0)
    assert statuses({0: w}, {"0": w}) == [("0", "renamed"), ("0", "renamed")]


@pytest.mark.parametrize(
    ("a", "b", "named"),
    [
        ({"x": None}, {"x": {}}, "x"),
        ({"x": [], "same": None}, {"same": None}, "x"),
        ({"x": None}, {"x": {"y": 1}}, "x"),
        ({"x": {}}, {"x": {"y": 1}}, None),
        ({"x": None}, {"x": 1}, None),
        ({"x": None}, "m.safetensors", None),
    ],
)
def test_empty_nodes_that_differ_and_have_no_row_are_named(a, b, named, tmp_path):
    shared = {"w": np.ones(2)}
    pt.save(shared, file := tmp_path / "m.safetensors")
    page = Page(pt.browse(a | shared, file if isinstance(b, str) else b | shared)).measured()
    said = [f"1 empty node differs, with no row here: {named}."] if named else []
    assert page["overview"]["notices"] == said
