"""Logs and histories drawn with Matplotlib."""

import io
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import pytree_nb as pt


@pytest.fixture
def store(tmp_path):
    store = pt.Store(tmp_path / "run")
    for step, value in {10: 1.0, 20: 2.0, 30: np.nan}.items():
        tree = {"_a$\\x$": np.full(2, value), "b": np.full(2, -step)}
        store.save(tree, step, metrics={"loss": value} | ({"acc": 0.5} if step == 20 else {}))
    return store


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_log_draws_a_metric_at_the_steps_that_have_it_and_marks_nan(store, ax):
    assert store.log().plot("acc", ax=ax, color="red") is ax
    (line,) = ax.lines
    assert (line.get_xydata().tolist(), line.get_color()) == ([[20, 0.5]], "red")
    assert ax.collections[0].get_offsets()[:, 0].tolist() == [30]
    assert ax.get_xlim()[1] > 30
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("step", "acc")


def test_a_history_draws_a_line_for_each_leaf_and_names_stay_text(store, ax):
    store.history().plot("mean", ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[1, 2], [-10, -20, -30]]
    assert [text.get_text()[:4] for text in ax.get_legend().get_texts()] == ["_a\\$", "b"]
    ax.figure.savefig(io.BytesIO())


def test_several_runs_are_told_apart(store, ax):
    pt.history({"one": store, "two": store}, "b").plot("l2", ax=ax, log=True)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["one", "two"]
    assert (ax.get_title(), ax.get_yscale()) == ("b", "log")


def test_a_wrong_column_and_a_missing_library_are_named(store, monkeypatch):
    with pytest.raises(ValueError, match=r"No step has a number for 'los'.*Did you mean loss"):
        store.log().plot("los")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"pytree-nb\[plot\]"):
        store.log().plot("loss")
