"""A browser without actions, as the visitors of an app get it."""

import os

import numpy as np
import pytest
from browser_parts import open_leaf, press, read_cell
from marimo_page import open_marimo
from playwright.sync_api import expect
from widget_page import OPERATIONS, Page, RefusedError, browse

import pytree_nb as pt
from pytree_nb._explorer import explorer

FORMS = {
    "map": {"expression": "open('ran', 'w') and x", "into": "out"},
    "save": {"path": "out.h5"},
    "restore": {"source": "other.h5", "into": "out"},
    "compare": {"other": "other.h5"},
}


def has_actions(widget):
    page = Page(widget)
    try:
        page.act("map", "line", expression="-x", into="out")
    except RefusedError:
        assert not page.page()["notebook"]["actions"]
        return False
    return page.page()["notebook"]["actions"]


def test_without_actions_the_kernel_refuses_every_form_and_still_shows_the_run(nb):
    pt.save({"private": np.ones(2)}, "other.h5")
    for step in (1, 2):
        pt.Store("run").save({"w": np.full((2, 2), step)}, step)
    page = browse(nb, "run --no-actions")
    nb["widget"].set_state({"_first": {"notebook": {"actions": True}}, "_has_actions": True})
    stages = OPERATIONS.keys() - explorer.OPERATIONS.keys()
    assert {"line", "preview", "apply", "undo"} <= stages
    for stage in stages:
        for kind, fields in FORMS.items():
            with pytest.raises(RefusedError, match="actions are off"):
                page.act(kind, stage, **fields)
    for op in ("go", "compare"):
        with pytest.raises(RefusedError):
            page.ask(op, step="../../other.h5")
    assert (sorted(os.listdir()), "out" in nb) == (["other.h5", "run"], False)
    page.ask("compare", step=1)
    assert page.tile("w", (2, 2), side="difference")["values"].tolist() == [[1, 1], [1, 1]]


def test_actions_are_on_in_a_notebook_and_off_under_voila_unless_asked_for(nb, monkeypatch):
    tree = nb["params"]
    assert [has_actions(pt.browse(tree, actions=x)) for x in (None, False)] == [True, False]
    monkeypatch.setenv("VOILA_BASE_URL", "/")
    assert [has_actions(pt.browse(tree, actions=x)) for x in (None, True)] == [False, True]


def test_actions_are_off_in_an_app_that_has_no_shell():
    assert not has_actions(pt.browse({"w": np.ones(2)}))


@pytest.mark.slow
def test_a_visitor_of_marimo_run_can_look_and_not_act(tmp_path):
    # The second browser's page is told that it has actions, as a visitor's own script could be.
    misled = """
    _b = pt.browse(tree)
    _b._first = _b._first | {"notebook": _b._first["notebook"] | {"actions": True}}
    _b
    """
    setup = "import numpy as np\nimport pytree_nb as pt\ntree = {'w': np.eye(2)}"
    with open_marimo(tmp_path, [setup, "pt.browse(tree)", misled], mode="run") as (page, errors):
        expect(page.locator(".pt-browser")).to_have_count(2)
        plain, other = page.locator(".pt-browser").all()
        open_leaf(plain, "w")
        expect(read_cell(plain, 0.9, 0.9)).to_have_text("[1, 1] = 1.0")
        plain.get_by_role("treegrid").press("m")
        expect(plain.get_by_role("button", name="Map", exact=True)).to_have_count(0)
        expect(plain.locator(".pt-drawer")).to_be_hidden()
        press(other, "Map")
        other.get_by_label("expression", exact=True).fill("open('ran', 'w') and x")
        press(other, "Preview")
        expect(other.locator(".pt-outcome")).to_have_text("This browser's actions are off.")
        assert (errors, (tmp_path / "ran").exists()) == ([], False)
