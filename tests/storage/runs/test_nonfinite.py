"""`check`, `first_nonfinite`, the log and the timeline go by one rule."""

import ml_dtypes
import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb._explorer.timeline import Timeline
from pytree_nb.storage._save import prepare, write_checkpoint

MASK = np.triu(np.full((3, 3), -np.inf), 1)
HARMLESS = {"mask": MASK, "kth_value": np.array(np.inf), "best": np.float32("inf"), "low": np.inf}
BROKEN = {
    "w": np.array([1, np.inf]),
    "loss": np.float32("inf"),
    "scale": ml_dtypes.bfloat16("nan"),
    "rate": float("nan"),
    "attn_mask": MASK * np.nan,
    "tied": MASK,
}


def run(folder, name):
    store = pt.Store(folder)
    for step, value in enumerate([MASK if "mask" in name else 1.0] * 2 + [BROKEN[name]]):
        store.save({**HARMLESS, name: value}, step)
    return store


@pytest.mark.parametrize("name", BROKEN)
def test_all_blame_the_step_at_which_a_leaf_breaks(tmp_path, name):
    store = run(tmp_path, name)
    assert store.first_nonfinite() == store.first_nonfinite("*") == (2, [name])
    assert store.first_nonfinite(f"!{name}") is None
    assert [row["nonfinite"] for row in store.log()] == [0, 0, 1]
    assert [step["nonfinite"] for step in Timeline(store._run).steps(0)["steps"]] == [0, 0, 1]
    found = [(x.path, x.step) for x in pt.check(store) if x.kind in ("nan", "inf")]
    assert found == [(name, 2)]


def test_the_plot_of_a_mask_marks_only_its_nan(tmp_path):
    timeline, points = Timeline(run(tmp_path, "attn_mask")._run), []
    while len(points) < 3:
        points += timeline.series({"path": "attn_mask", "after": len(points) - 1})["points"]
    assert [point["nonfinite"] for point in points] == [0, 0, 9]


def test_a_count_made_by_an_earlier_rule_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(write_checkpoint, "NONFINITE_RULE", None)
    monkeypatch.setattr(prepare.Draft, "count_nonfinite", lambda draft: 2 * (not draft.bad_values))
    store = run(tmp_path, "loss")
    assert [row["nonfinite"] for row in store.log()] == [0, 0, 1]
    assert store.first_nonfinite() == (2, ["loss"])
