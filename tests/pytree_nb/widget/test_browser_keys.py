"""No key that is pressed in the widget is a command to JupyterLab, except to run the cell."""

import pytest
from browser_parts import press, row
from lab import open_lab
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
SETUP = """
import numpy as np
%load_ext pytree_nb
tree = {"g": {"w": np.full((2, 3, 4), np.nan), "b": np.ones(2)}}
store = pt.Store("run", best=("loss", "min"))
for step in (1, 2):
    store.save(tree, step, metrics={"loss": step}, tags=["warm"] * (step == 1))
"""
RECORD = """() => {
    window.commands = [];
    window.jupyterapp.commands.commandExecuted.connect((_, { id }) => window.commands.push(id));
}"""
CONTROLS = ":is(button, input, select, a, [tabindex]):visible:not(:disabled)"
KEYS = ["x", "Shift+M", "0", "0"]  # cut the cell, merge it, restart the kernel


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.run(SETUP)
        lab.page.evaluate(RECORD)
        yield lab


def commands(lab):
    """The notebook's commands since the last call."""
    return lab.page.evaluate("window.commands.splice(0)")


def try_keys_on(lab, controls):
    """Gives how many controls there were."""
    commands(lab)
    count = controls.count()
    for i in range(count):
        control = controls.nth(i)
        control.focus()
        typed = control.input_value() if control.get_attribute("type") == "text" else None
        for key in KEYS:
            lab.page.keyboard.press(key)
        assert commands(lab) == [], control.evaluate("x => x.outerHTML")
        if typed is not None:
            control.fill(typed)
            expect(controls).to_have_count(count)
    return count


def test_no_control_of_a_comparison_in_a_store_lets_a_key_through(lab):
    browser = lab.show("%pytree browse run@1 run@2")
    row(browser, "=g/w").get_by_role("checkbox").click()
    row(browser, "=g/w").click()
    expect(browser.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")
    expect(browser.locator("[data-step]")).to_have_count(2)
    assert try_keys_on(lab, browser.locator(CONTROLS)) > 35


@pytest.mark.parametrize("action", ["Map", "Save", "Restore", "Compare"])
def test_no_control_of_a_form_lets_a_key_through(lab, action):
    browser = lab.show("%pytree browse tree")
    press(browser, action)
    assert try_keys_on(lab, browser.locator("form").locator(CONTROLS)) > 2


def test_nor_does_what_was_clicked_but_the_cell_can_be_run(lab):
    browser = lab.show("%pytree browse tree")
    keys = lab.page.keyboard
    for part in (".pt-totals b", ".pt-table .pt-sorter", ".pt-row .pt-name", ".pt-status"):
        browser.locator(part).first.click()
        commands(lab)
        for key in [*KEYS, "a", "z", "ArrowDown", "m", "Escape"]:
            keys.press(key)
        assert commands(lab) == [], part
    browser.get_by_role("treegrid").focus()
    keys.press("Control+Enter")
    assert "notebook:run-cell" in commands(lab)
