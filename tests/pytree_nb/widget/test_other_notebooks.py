"""The widget in a real Jupyter Notebook 7 and a real marimo, in Chromium."""

import pytest
from browser_parts import names, open_leaf, press, read_cell, row
from lab import open_lab
from marimo_page import open_marimo
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

SETUP = """
import numpy as np
import pytree_nb as pt
tree = {"w": np.arange(20.0).reshape(4, 5), "max0b": np.array([1, np.nan])}
"""
LOADER = """
import gc, weakref
import marimo as mo
loaded = []

def load():
    loaded.append(weakref.ref(x := np.ones(2)))
    return {"x": x}
"""
CELLS = [
    SETUP + LOADER,
    "pt.browse(tree)",
    "mo.ui.anywidget(pt.browse(tree))",
    "_b = pt.browse(load())\ngc.collect()\nprint('alive:', [x() is not None for x in loaded])",
]
RECORD = """() => {
    window.commands = [];
    window.jupyterapp.commands.commandExecuted.connect((_, { id }) => window.commands.push(id));
}"""


def look_through(browser):
    expect(row(browser, "=w").locator(".pt-col-std")).to_have_text("5.77")
    expect(row(browser, "=max0b")).to_contain_text("1 NaN")
    open_leaf(browser, "w")
    expect(read_cell(browser, 0.99, 0.99)).to_have_text("[3, 4] = 19.0")
    browser.get_by_label("Search").clear()
    browser.page.keyboard.type("max0b")  # each of these letters is a command in Jupyter
    expect(browser.get_by_label("Search")).to_have_value("max0b")
    expect(names(browser)).to_have_text(["max0b"])


def test_notebook_7_shows_a_tree_and_takes_no_key_for_a_command(tmp_path):
    with open_lab(tmp_path, front_end="notebook") as lab:
        assert lab.page.evaluate("window.jupyterapp.name") == "Jupyter Notebook"
        lab.run(SETUP + "%load_ext pytree_nb")
        browser = lab.show("%pytree browse tree")
        lab.page.evaluate(RECORD)
        look_through(browser)
        browser.get_by_role("treegrid").press("b")
        assert lab.page.evaluate("window.commands") == []
        # Notebook throws this one by itself as it starts, with no widget on the page.
        assert [error for error in lab.errors if "(reading 'schema')" not in error] == []


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with open_marimo(tmp_path_factory.mktemp("marimo"), CELLS) as opened:
        yield opened


@pytest.fixture
def marimo(running):
    page, errors = running
    expect(page.locator(".pt-browser")).to_have_count(2)
    yield page
    assert errors == []


@pytest.mark.parametrize("index", [0, 1], ids=["bare", "wrapped"])
def test_marimo_shows_a_tree_and_takes_no_key_for_a_command(marimo, index):
    browser = marimo.locator(".pt-browser").nth(index)
    look_through(browser)
    browser.get_by_role("treegrid").press("Control+k")  # marimo's command palette
    marimo.keyboard.press("/")
    expect(browser.get_by_label("Search")).to_be_focused()
    expect(marimo.get_by_role("dialog")).to_have_count(0)


def test_marimos_theme_is_followed_there_and_back(marimo):
    for theme in ("dark", "light"):
        marimo.emulate_media(color_scheme=theme)
        expect(marimo.locator(".pt-browser").first).to_have_attribute("data-theme", theme)


def test_the_focus_stays_in_a_shadow_dom_when_its_button_goes(marimo):
    browser = marimo.locator(".pt-browser").first
    press(browser, "Map")
    browser.get_by_label("expression", exact=True).fill("x * 10")
    for label in ("Preview", "Apply", "Undo"):
        press(browser, label)
    expect(browser.get_by_role("status")).to_contain_text("Undone")
    expect(browser.get_by_role("treegrid")).to_be_focused()


def test_a_marimo_cell_that_runs_again_frees_the_tree_of_its_last_browser(marimo):
    expect(marimo.get_by_text("alive: [True]")).to_be_visible()
    marimo.locator(".cm-content").last.press("Control+Enter")
    expect(marimo.get_by_text("alive: [False, True]")).to_be_visible()
