"""Every change that a writer can make to a run, against every view of it."""

import shutil

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter
from widget_page import Page

import pytree_nb as pt

pytestmark = pytest.mark.every_case


def train(steps, scale=1.0, **options):
    store = pt.Store("run", best=("loss", "min"))
    for step in steps:
        tree = {"w": np.full((2, 2), step * scale), "moment": np.ones(2)}
        store.record({"weights": {"w": tree["w"]}, "grads": {"w": np.ones(2)}}, step)
        store.save(tree, step, metrics={"loss": abs(step * scale - 20)}, **options)


def overwrite(step):
    tree = {"w": np.full((2, 2), np.nan), "moment": np.ones(2)}
    pt.Store("run").save(tree, step, metrics={"loss": -1}, overwrite=True)


def log_to_tensorboard():
    with SummaryWriter("run/tb") as writer:
        writer.add_scalar("accuracy", 0.5, 25)


CHANGES = {
    "a new step": (lambda: train([50]), None),
    "a record": (lambda: pt.Store("run").record({"x": np.ones(1)}, 45), None),
    "a late metric": (lambda: pt.Store("run").record({}, 30, metrics={"accuracy": 1}), None),
    "a logger's value": (log_to_tensorboard, None),
    "a tag": (lambda: pt.tag("run@10", "new"), None),
    "a tag moves": (lambda: pt.tag("run@40", "old"), None),
    "a tag goes": (lambda: pt.untag("run", "old"), None),
    "another step is overwritten": (lambda: overwrite(10), None),
    "another step is deleted": (lambda: pt.Store("run").delete(40), None),
    "another step is slimmed": (lambda: pt.slim("run@10", "moment"), None),
    "overwritten": (lambda: overwrite(30), "was written again"),
    "slimmed": (lambda: pt.slim("run@30", "w"), "was written again"),
    "all slimmed": (lambda: pt.slim("run", "w", steps="all"), "was written again"),
    "trained again": (
        lambda: (pt.Store("run").rewind(20), train([30, 40], 2.0)),
        "was written again",
    ),
    "made anew": (lambda: (shutil.rmtree("run"), train([10, 20, 30, 40], 3.0)), "written again"),
    "pruned": (lambda: pt.prune("run", keep_last=1), "was deleted"),
    "rewound": (lambda: pt.Store("run").rewind(20), "was deleted"),
}


@pytest.fixture(autouse=True)
def _run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train([10, 20, 30, 40])
    pt.tag("run@20", "old")


def of_the_step(page):
    found = page.measured()
    return found["rows"], found["overview"]["total"]


def of_the_run(page):
    """The list, the plots and both maps."""
    steps, found = page.ask("steps"), []
    for recorded in (False, True):
        asked = {"figure": "growth", "download": False, "version": 0, "steps": 0, "rows": 0}
        while len((cells := page.ask("map", recorded=recorded, **asked))["steps"]) < cells["total"]:
            pass
        rows = np.frombuffer(cells["buffer"], "u2").reshape(len(cells["steps"]), -1).T.tolist()
        found += [cells["steps"], dict(zip(cells["paths"], rows, strict=True))]
        found.append(page.ask("trouble", recorded=recorded))
    return steps, page.ask("series", path="w", after=None)["points"], found


@pytest.mark.parametrize("sources", [["run@30"], ["run@20", "run@30"]], ids=["one", "compared"])
@pytest.mark.parametrize("change", CHANGES)
def test_each_view_becomes_that_of_a_new_browser_or_says_that_it_is_old(change, sources):
    page, (act, notice) = Page(pt.browse(*sources)), CHANGES[change]
    before, run_before = of_the_step(page), of_the_run(page)
    assert not page.ask("poll")["changed"]
    act()
    assert page.ask("poll")["changed"]
    page.ask("check")
    now, notices = of_the_run(page), " ".join(page.measured()["overview"]["notices"])
    assert now != run_before and now == of_the_run(Page(pt.browse("run")))
    assert ("run@30" in notices and notice in notices) if notice else not notices
    is_deleted = notice == "was deleted"
    assert of_the_step(page) == (before if is_deleted else of_the_step(Page(pt.browse(*sources))))
    assert not page.ask("poll")["changed"]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.npz", "a.safetensors"])
def test_a_file_that_is_overwritten_is_read_again(name):
    pt.save({"w": np.ones(2)}, name)
    page = Page(pt.browse(name))
    assert (page.rows()["w"]["nan"], page.ask("poll")["changed"]) == (0, False)
    pt.save({"w": np.full(2, np.nan)}, name, overwrite=True)
    assert page.ask("poll")["changed"] and page.ask("check")["changed"]
    assert page.rows()["w"]["nan"] == 2


def test_a_weight_has_one_history_under_both_its_names():
    pt.Store("run").record({"weights": {"w": np.full((2, 2), 45.0)}}, 45)
    pt.Store("run").save({"w": np.full((2, 2), 50.0), "moment": np.ones(2)}, 50)
    page = Page(pt.browse("run"))
    for path in ("w", "weights/w"):
        points = page.ask("series", path=path, after=None)["points"]
        assert [x["mean"] for x in points] == [10, 20, 30, 40, 45, 50]
        assert page.ask("leaf", path=path)["sides"]
