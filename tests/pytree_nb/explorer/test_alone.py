"""The explorer with no notebook, as a web server would mount it."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from widget_page import LISTING

import pytree_nb as pt
from pytree_nb import _explorer
from pytree_nb._explorer.explorer import OPERATIONS

DRIVER = """
import json, sys
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import open_saved
from pytree_nb._explorer.wire import RefusalError

explorer, replies = Explorer(open_saved(sys.argv[1])), []
for op, args in json.load(sys.stdin):
    try:
        replies.append(explorer.answer(op, args))
    except RefusalError as error:
        replies.append(str(error))
json.dump([replies, list(sys.modules)], sys.stdout, default=list, allow_nan=False)
"""
NOTEBOOKS = ("IPython", "anywidget", "ipywidgets", "traitlets")
NOTEBOOKS += ("pytree_nb._widget", "pytree_nb._namespace", "pytree_nb._magics")
ROWS = "rows", {"listing": LISTING, "start": 0, "count": 9, "visible": [0, 9], "work": True}
SIDE = {"path": "w", "side": "values"}
MAP = {"recorded": False}
TILE = SIDE | {"axes": [None, 0], "index": [0], "start": [0, 0], "size": [1, 2], "bins": [9, 9]}


@pytest.fixture
def folder(tmp_path):
    pt.save({"w": np.array([1.0, 3.0])}, tmp_path / "a.h5")
    for step in (10, 20):
        pt.Store(tmp_path / "run").save({"w": np.array([0.0, step])}, step)
    return tmp_path


def files(folder):
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in folder.rglob("*")}


def answers(folder, source, *requests):
    """The replies of a fresh process, which must write nothing and import no notebook."""
    before, command = files(folder), [sys.executable, "-c", DRIVER, source]
    done = subprocess.run(
        command, input=json.dumps(requests), cwd=folder, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    replies, modules = json.loads(done.stdout)
    assert [name for name in modules if name.startswith(NOTEBOOKS)] == []
    assert files(folder) == before
    return replies


def test_a_checkpoint_is_explored(folder):
    tile = "tile", TILE | {"pooling": "mean"}
    page, leaf, cells, worst = answers(
        folder, "a.h5", ROWS, ("leaf", {"path": "w"}), tile, ("locate", SIDE)
    )
    assert [(row["path"], row["mean"]) for row in page["rows"]] == [("w", 2)]
    assert leaf["expression"] == 'pt.open("a.h5")["w"]'
    assert np.frombuffer(bytes(cells["buffer"]), "<f8").tolist() == [1, 3]
    assert worst == {"index": [1], "nonfinite": None}


def test_every_operation_answers_for_a_store(folder):
    requests = [
        ("steps", {}),
        ("series", {"path": "w", "after": None}),
        ("count", {}),
        ("poll", {}),
        ("map", {"figure": "growth", "version": 0, "steps": 0, "rows": 0, "download": False} | MAP),
        ("mapSearch", {"query": "w"} | MAP),
        ("trouble", MAP),
        ("treemap", {"listing": LISTING, "weight": "size"}),
        ("about", {}),
        ("go", {"step": 10}),
        ("compare", {"step": 20}),
        ("refresh", {}),
        ("check", {}),
        ("untick", {}),
        ("tick", {"listing": LISTING, "ids": None, "on": True}),
        ("leaf", {"path": "w"}),
        ("expression", {"path": "w"}),
        ("topRows", {"path": "w", "axis": 0}),
        ("locate", SIDE | {"side": "before"}),
        ("tile", TILE | {"side": "difference", "pooling": "extreme"}),
        ROWS,
    ]
    others = {"spectrum", "sweep", "overlay", "open"}  # these take a matrix, or a folder of runs
    assert {op for op, _ in requests} == OPERATIONS.keys() - others
    steps, series, *others, tile, page = answers(folder, "run", *requests)
    assert [x["step"] for x in steps["steps"]] == [10, 20]
    assert [x["mean"] for x in series["points"]] == [5, 10]
    assert all(isinstance(reply, dict) for reply in others)
    assert tile["texts"] == ["0.0", "-10.0"]
    assert (page["overview"]["other"], page["overview"]["selected"]) == (["run@20", "run@10"], 1)


def test_nothing_that_acts_or_opens_another_source_is_known(folder):
    form = {"form": {"kind": "save", "path": "b.h5", "step": ""}, "listing": LISTING, "options": {}}
    unknown = ["line", "preview", "apply", "undo", "show", "compare_with", "__init__", ["rows"]]
    paths = [
        ("go", {"step": "a.h5"}),
        ("compare", {"step": "a.h5"}),
        ("compare", {"other": "a.h5"}),
    ]
    *refusals, page = answers(folder, "run", *[(op, form) for op in unknown], *paths, ROWS)
    assert refusals[: len(unknown)] == [f"There is no operation {op!r} here." for op in unknown]
    assert ["is malformed" in said for said in refusals[len(unknown) :]] == [True] * len(paths)
    assert (page["overview"]["title"], page["overview"]["other"]) == ("run@20", None)


def test_its_code_names_nothing_that_runs_text():
    trees = [ast.parse(x.read_bytes()) for x in Path(_explorer.__file__).parent.glob("*.py")]
    names = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert "Explorer" in names and not names & {"eval", "exec", "compile", "__import__"}
