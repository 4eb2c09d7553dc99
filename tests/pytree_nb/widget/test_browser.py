"""The widget in a real JupyterLab, in Chromium."""

import re

import numpy as np
import pytest
from browser_parts import names, open_leaf, press, read_cell, row
from lab import open_lab
from playwright.sync_api import expect

import pytree_nb as pt

pytestmark = pytest.mark.slow
SETUP = """
import numpy as np
import pytree_nb as pt
%load_ext pytree_nb

def make():
    rng = np.random.default_rng(0)
    parts = {"attn.weight": (300, 200), "attn.bias": (4,), "mlp.weight": (3, 4, 5)}
    tree = {f"h.{i}.{name}": rng.normal(size=shape).astype("float32")
            for i in range(12) for name, shape in parts.items()}
    tree["h.3.attn.weight"][123, 45] = np.nan
    tree["h.0.attn.bias"][:] = [1, 2, 3, 4]
    tree["h.0.mlp.weight"][:] = np.arange(60).reshape(3, 4, 5)
    return tree

store = pt.Store("run", best=("loss", "min"))
for step, loss in [(10, 3.0), (20, 1.0), (30, np.nan), (40, np.nan)]:
    tree = {"w": np.full((2, 2), loss), "b": np.full(2, float(step))}
    store.save(tree, step, metrics={"loss": loss}, tags=["warm"] * (step == 10))
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.run(SETUP)
        yield lab


@pytest.fixture
def lab(running):
    running.run("params = make()")
    yield running
    assert [error for error in running.errors if "blob:" in error] == []
    assert [url for url in running.requests if running.url not in url and url[:5] != "data:"] == []


def test_groups_fold_and_a_nan_shows_on_each_parent(lab):
    browser = lab.show("%pytree browse params")
    expect(row(browser, ".h.3")).to_contain_text("1 NaN")
    expect(row(browser, ".h")).to_contain_text("1 NaN")
    row(browser, ".h.3").click()
    row(browser, ".h.3.attn").click()
    expect(row(browser, "=h.3.attn.weight")).to_contain_text(
        re.compile("1 NaN.*300 × 200.*float32")
    )
    row(browser, ".h").click()
    expect(names(browser)).to_have_text(["h"])
    browser.get_by_label("Only leaves with NaN or Inf").click()
    expect(names(browser)).to_have_text(["h.3.attn.weight"])


def test_search_narrows_the_rows_and_a_column_sorts_them(lab):
    browser = lab.show("%pytree browse params")
    press(browser, "List")
    browser.get_by_label("Search").fill("h.1 !*bias")
    expect(names(browser)).to_have_text(["h.1.attn.weight", "h.1.mlp.weight"])
    browser.get_by_label("Search").fill("h.0")
    press(browser, "Mean")
    expect(names(browser)).to_have_text(["h.0.mlp.weight", "h.0.attn.bias", "h.0.attn.weight"])
    browser.get_by_label("Search").fill("re:(")
    expect(browser.locator(".pt-table .pt-empty")).to_contain_text("not a valid regular expression")


def test_the_heatmap_shows_one_nan_and_zooms_to_exact_values(lab):
    browser = lab.show("%pytree browse params")
    open_leaf(browser, "h.3.attn.weight")
    marked = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const at = data.findIndex((r, i) => i % 4 === 0 && r === 222 && !data[i + 1] && data[i + 2] === 170) / 4;
        return [at / canvas.width / canvas.height, (at % canvas.width) / canvas.width];
    }"""  # noqa: E501
    assert browser.locator("canvas").evaluate(marked) == pytest.approx(
        [123 / 300, 45 / 200], abs=0.05
    )
    press(browser, "Find worst")
    expect(browser.get_by_role("status")).to_have_text("NaN at [123, 45].")
    corner = read_cell(browser, 0.01, 0.01)
    expect(corner).to_contain_text(" = ")
    place, value = corner.inner_text().split(" = ")
    assert place != "[0, 0]" and value == lab.value(f"str(params['h.3.attn.weight']{place})")
    top, left = map(int, re.findall(r"\d+", place))
    box = browser.locator("canvas").bounding_box()
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.01)
    lab.page.mouse.up()
    expect(browser.locator(".pt-readout")).to_contain_text(re.compile(rf"\[{top}, \d+\] = "))
    assert int(browser.locator(".pt-columns span").first.inner_text()) < left
    lab.page.keyboard.press("0")
    expect(browser.locator(".pt-columns span")).to_have_text(["0", "199"])


def test_a_slider_moves_along_a_further_axis(lab):
    browser = lab.show("%pytree browse params")
    open_leaf(browser, "h.0.mlp.weight")
    expect(read_cell(browser, 0.99, 0.99)).to_have_text("[0, 3, 4] = 19.0")
    browser.get_by_label("Axis 0", exact=True).fill("2")
    expect(read_cell(browser, 0.01, 0.01)).to_have_text("[2, 0, 0] = 40.0")


def test_compare_ranks_the_leaves_and_draws_the_difference(lab):
    lab.run("tuned = params | {'h.0.attn.bias': np.float32([1, 2, 3, 4.5])}")
    lab.run("tuned['h.7.attn.weight'] = params['h.7.attn.weight'] * 3")
    browser = lab.show("%pytree browse params tuned")
    expect(browser.locator(".pt-totals")).to_contain_text(re.compile("2 changed.*34 same"))
    expect(names(browser).nth(0)).to_have_text("h.7.attn.weight")
    expect(names(browser).nth(1)).to_have_text("h.0.attn.bias")
    open_leaf(browser, "h.0.attn.bias")
    expect(read_cell(browser, 0.9, 0.5)).to_have_text("[3] = 0.5")
    press(browser, "Before")
    expect(read_cell(browser, 0.91, 0.5)).to_have_text("[3] = 4.0")
    press(browser, "Stop comparing")
    expect(browser.locator(".pt-source")).to_have_text(["params"])


def test_the_timeline_marks_the_first_nonfinite_step_and_moves_between_steps(lab):
    browser = lab.show("%pytree browse run")
    steps = browser.get_by_role("listbox").get_by_role("option")
    said = ["10.*3.*warm", "20.*1.*best", "30.*NaN.*non-finite", "40.*NaN.*non-finite"]
    expect(steps).to_have_text([re.compile(text) for text in said])
    row(browser, "=b").click()
    expect(browser.locator(".pt-plotted")).to_have_text("b")
    expect(browser.locator(".pt-dots")).to_have_attribute("d", re.compile("^(M[^M]+){4}$"))
    expect(browser.locator(".pt-break-label")).to_have_count(0)
    row(browser, "=w").click()
    expect(browser.locator(".pt-break-label")).to_have_text("first non-finite: step 30")
    steps.nth(1).click()
    expect(browser.locator(".pt-source")).to_have_text("run@20")
    expect(row(browser, "=b").locator(".pt-col-mean")).to_have_text("20")
    steps.nth(0).click(modifiers=["Shift"])
    expect(browser.locator(".pt-source")).to_have_text(["run@10", "run@20"])
    expect(row(browser, "=b").locator(".pt-col-delta")).to_have_text("10")


def test_map_previews_changes_the_variable_and_is_undone(lab):
    browser = lab.show("widget = pt.browse(params)\nwidget")
    row(browser, "=h.0.attn.bias").get_by_role("checkbox").click()
    expect(browser.locator(".pt-tally")).to_contain_text("1 selected")
    assert lab.value("widget.selection") == ["h.0.attn.bias"]
    press(browser, "Map")
    browser.get_by_label("expression", exact=True).fill("x * 10")
    line = 'params = pt.map(lambda x: x * 10, params, where="h.0.attn.bias")'
    expect(browser.locator(".pt-python")).to_have_text(line)
    press(browser, "Preview")
    expect(browser.locator(".pt-preview")).to_contain_text("2.50 ± 1.12 → 25 ± 11.2")
    assert lab.value("params['h.0.attn.bias'].tolist()") == [1, 2, 3, 4]
    press(browser, "Apply")
    expect(row(browser, "=h.0.attn.bias").locator(".pt-col-mean")).to_have_text("25")
    assert lab.value("params['h.0.attn.bias'].tolist()") == [10, 20, 30, 40]
    assert lab.value("pt.diff(make(), params).changed.keys() == {'h.0.attn.bias'}")
    press(browser, "Undo")
    expect(row(browser, "=h.0.attn.bias").locator(".pt-col-mean")).to_have_text("2.50")
    assert lab.value("params['h.0.attn.bias'].tolist()") == [1, 2, 3, 4]


def test_part_of_a_step_is_restored_into_a_variable_and_undone(lab):
    lab.run("state = {'w': np.zeros((2, 2)), 'b': np.zeros(2)}")
    browser = lab.show("%pytree browse run")
    press(browser, "Restore")
    browser.locator('[data-step="20"]').click()
    browser.get_by_label("into").fill("state")
    row(browser, "=b").get_by_role("checkbox").click()
    line = 'state = pt.restore("run@20", like=state, where="b")'
    expect(browser.locator(".pt-python")).to_have_text(line)
    press(browser, "Restore")
    expect(browser.get_by_role("status")).to_contain_text("Restored")
    sums = "[float(x.sum()) for x in state.values()]"
    assert lab.value(sums) == [0, 40]
    press(browser, "Undo")
    expect(browser.get_by_role("status")).to_contain_text("Undone")
    assert lab.value(sums) == [0, 0]


def test_a_save_over_a_file_is_offered_for_that_path_only(lab):
    lab.run(
        "small = {'w': np.ones(2)}; pt.save({'old': 1}, 'one.h5'); pt.save({'old': 2}, 'two.h5')"
    )
    browser = lab.show("%pytree browse small")
    press(browser, "Save")
    path, retries = browser.get_by_label("path", exact=True), browser.locator(".pt-retries button")
    path.fill("first.h5")
    path.press("Enter")
    expect(browser.get_by_role("button", name="Undo")).to_be_visible()
    press(browser, "Save")
    path.fill("one.h5")
    path.press("Enter")
    expect(browser.get_by_role("alert")).to_contain_text("one.h5 exists. Pass “overwrite” to")
    expect(retries).to_have_text(["Retry with overwrite (cannot be undone)"])
    path.fill("two.h5")
    expect(retries).to_have_count(0)
    path.press("Enter")
    expect(retries).to_have_count(1)
    lab.run("pass")  # it could have changed the working directory
    expect(retries).to_have_count(0)
    # What is asked before the page has read the tree again gets no offer, so wait for that.
    lab.run("small['w'] = np.ones(37)")
    expect(browser).to_contain_text("37 params")
    path.press("Enter")
    retries.click()
    expect(browser.get_by_role("status")).to_contain_text("This cannot be undone.")
    expect(browser.locator(".pt-message code")).to_have_text(
        'pt.save(small, "two.h5", overwrite=True)'
    )
    assert lab.value("[list(pt.open(x)) for x in ('one.h5', 'two.h5')]") == [["old"], ["w"]]
    press(browser, "Save")
    path.fill("one.h5")
    expect(browser.locator(".pt-python")).to_have_text('pt.save(small, "one.h5")')


def test_a_restore_is_retried_with_its_remedies_and_the_line_follows(lab):
    lab.run(
        """
        pt.save({"old": {"w": np.full(2, 7.0), "b": np.ones(3)}}, "renamed.h5")
        state = {"new": {"w": np.zeros(2, "float32"), "b": np.zeros(3)}}
        """
    )
    browser = lab.show("%pytree browse state")
    press(browser, "Restore")
    browser.get_by_label("source", exact=True).fill("renamed.h5")
    plain = 'state = pt.restore("renamed.h5", like=state)'
    remedied = plain[:-1] + ', rename={"old/": "new/"}, cast=True)'
    retry = "Retry with rename old/ → new/ and cast"
    press(browser, "Preview")
    expect(browser.locator(".pt-outcome")).to_contain_text("The restore would fail")
    press(browser, retry)
    expect(browser.locator(".pt-outcome")).to_contain_text("2 leaves would be loaded")
    expect(browser.locator(".pt-python")).to_have_text(remedied)
    assert lab.value("state['new']['w'].tolist()") == [0, 0]
    press(browser, "Drop the options of the retry")
    expect(browser.locator(".pt-python")).to_have_text(plain)
    press(browser, "Restore")
    expect(browser.get_by_role("alert")).to_contain_text("with “rename old/ → new/” and “cast”")
    press(browser, retry)
    expect(browser.locator(".pt-message code")).to_have_text(remedied)
    assert lab.value("state['new']['w'].tolist()") == [7, 7]
    press(browser, "Undo")
    expect(browser.get_by_role("status")).to_contain_text("Undone")
    assert lab.value("state['new']['w'].tolist()") == [0, 0]


def test_the_keyboard_does_it_all_and_leaves_the_notebook_alone(lab):
    browser = lab.show("widget = pt.browse(params)\nwidget")
    keys = lab.page.keyboard
    browser.get_by_role("treegrid").focus()
    for key in ["-", "ArrowRight", *["ArrowDown"] * 2, *["ArrowRight"] * 4, "Space", "Enter", "c"]:
        keys.press(key)
    expect(browser.locator(".pt-pane-name")).to_have_text("h.1.attn.weight")
    expect(browser.get_by_role("status")).to_contain_text("Copied")
    assert lab.page.evaluate("navigator.clipboard.readText()") == 'params["h.1.attn.weight"]'
    keys.press("Shift+ArrowDown")
    expect(browser.locator(".pt-tally")).to_contain_text("2 selected")
    keys.press("Escape")
    expect(browser.locator(".pt-pane")).to_be_hidden()
    keys.type("sadd.h5\n")  # S opens the form; A and DD would add and delete a cell
    expect(browser.get_by_role("status")).to_contain_text("Saved 2 selected leaves to add.h5")
    assert lab.value("list(pt.open('add.h5'))") == ["h.1.attn.weight", "h.1.attn.bias"]
    keys.press("u")
    expect(browser.get_by_role("status")).to_contain_text("Undone")
    assert not (lab.folder / "add.h5").exists()
    keys.type("/h.5.mlp")
    expect(names(browser)).to_have_text(["h.5.mlp.weight"])
    expect(lab.page.locator(".jp-Cell")).to_have_count(1)


def test_only_the_rows_in_view_are_in_the_page(lab):
    browser = lab.show(
        "many = {f'w{i}': i for i in range(20_000)}\nwidget = pt.browse(many)\nwidget"
    )
    browser.get_by_role("treegrid").press("End")
    expect(names(browser).last).to_have_text("w19999")
    assert browser.locator(".pt-row").count() < 40
    lab.run("widget.close()")
    expect(browser).to_have_count(0)


def test_markup_in_keys_values_and_metrics_stays_text(lab):
    markup = "<img src=x onerror=window.hit=1>"
    lab.run(
        f"""
        text = {markup!r}
        odd = {{"a" + text: np.ones(2), "__proto__": {{"constructor": text, "n": 1}}}}
        pt.Store("odd-run").save(odd, metrics={{text: 1.0, "__proto__": 2.0}})
        """
    )
    browser = lab.show("%pytree browse odd-run")
    expect(names(browser)).to_have_text([f"a{markup}", "__proto__", "constructor", "n"])
    expect(browser.locator(".pt-steps .pt-head")).to_contain_text(markup)
    names(browser).nth(2).click()
    expect(browser.locator(".pt-figures")).to_have_text(repr(markup))
    names(browser).nth(0).click()
    expect(browser.locator(".pt-pane-name")).to_have_text(f"a{markup}")
    press(browser, "Map")
    browser.get_by_label("expression", exact=True).fill("float(text)")
    press(browser, "Preview")
    expect(browser.locator(".pt-outcome")).to_contain_text(markup)
    assert browser.locator("img").count() == 0 and lab.page.evaluate("window.hit") is None


def test_it_follows_a_variable_that_a_cell_assigns_again(lab):
    browser = lab.show("%pytree browse params")
    expect(row(browser, ".h")).to_be_visible()
    lab.run("params = {'fresh': np.ones(2)}")
    expect(names(browser)).to_have_text(["fresh"])


def test_it_fits_a_narrow_window_and_follows_the_theme(lab):
    browser = lab.show("%pytree browse run")
    row(browser, "=b").click()
    expect(browser).to_have_attribute("data-theme", "light")
    size = lab.page.viewport_size
    try:
        lab.page.set_viewport_size({"width": 420, "height": size["height"]})
        lab.theme("Dark")
        expect(browser).to_have_attribute("data-theme", "dark")
        lab.page.wait_for_function(
            """() => [...document.querySelectorAll(".pt-browser :is(button, canvas, input)")]
                .every((part) => part.getBoundingClientRect().right <= 420)"""
        )
        assert browser.locator("canvas").bounding_box()["width"] > 100
    finally:
        lab.page.set_viewport_size(size)
        lab.theme("Light")


def test_the_open_leaf_and_the_table_follow_a_write_into_an_array(lab):
    browser = lab.show("%pytree browse params")
    open_leaf(browser, "h.0.attn.bias")
    lab.run("params['h.0.attn.bias'][1] = np.nan")
    expect(browser.get_by_role("treegrid")).to_contain_text("1 NaN")
    expect(browser.locator(".pt-nan-count")).to_have_text("1")
    lab.run("del params")
    expect(browser).to_contain_text("params is no longer defined")


def test_the_steps_follow_a_store_that_is_compared_with_a_variable(lab):
    lab.run("growing = pt.Store('growing'); growing.save(params, 1)")
    browser = lab.show("%pytree browse growing params")
    steps = browser.locator(".pt-row .pt-col-step")
    expect(steps).to_have_text(["1"])
    lab.run("growing.save(params, 2)")
    expect(steps).to_have_text(["1", "2"])


def test_without_its_kernel_it_says_so_and_a_reopened_notebook_shows_a_table(lab):
    browser = lab.show("%pytree browse params")
    expect(browser).to_have_attribute("data-pending", "0")
    still = lab.page.locator(".pt-still")
    expect(still).to_be_hidden()
    lab.restart_kernel()
    try:
        expect(browser.get_by_role("alert")).to_contain_text("these figures may be old")
        lab.page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
        lab.page.reload()
        lab.wait_for_kernel()
        expect(still).to_contain_text(re.compile("params · 36 leaves.*1 NaN", re.DOTALL))
        expect(still).to_be_visible()
        expect(lab.page.locator(".jp-OutputArea-child:visible")).to_have_count(1)
    finally:
        lab.run("import shutil; shutil.rmtree('run')" + SETUP)


def test_a_widget_that_starts_on_a_busy_page_still_hears_the_kernel(lab):
    block = """() => {
        const create = URL.createObjectURL;
        URL.createObjectURL = (blob) => {
            if (blob.type.includes("javascript")) {
                URL.createObjectURL = create;
                setTimeout(() => {
                    for (const end = performance.now() + 2500; performance.now() < end; );
                    window.wasBlocked = true;
                });
            }
            return create(blob);
        };
    }"""
    lab.page.evaluate(block)
    browser = lab.show("%pytree browse params")
    lab.run("params = {'w': np.ones(37)}")
    expect(browser).to_contain_text("37 params")
    assert lab.page.evaluate("window.wasBlocked")
    row(browser, "=w").click()
    expect(read_cell(browser, 0.01, 0.5)).to_have_text("[0] = 1.0")
    lab.errors.clear()  # anywidget's own, about its wait


def test_ctrl_s_saves_the_notebook(lab):
    browser = lab.show("%pytree browse params  # to be saved")
    row(browser, ".h.3").click()
    with lab.page.expect_response(lambda x: x.request.method == "PUT" and "lab.ipynb" in x.url):
        lab.page.keyboard.press("Control+s")
    assert "to be saved" in (lab.folder / "lab.ipynb").read_text()
    expect(browser.get_by_label("path", exact=True)).to_have_count(0)


def test_it_saves_to_a_bucket_and_restores_from_it(lab, s3):
    settings = s3.settings(f"http://127.0.0.1:{s3.port}")
    variables = {"AWS_ENDPOINT_URL": settings.pop("endpoint"), "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {f"AWS_{key.upper()}": value for key, value in settings.items()}
    lab.run(f"import os; os.environ.update({variables}); small = {{'w': np.full(2, 7.0)}}")
    browser = lab.show("%pytree browse small")
    press(browser, "Save")
    browser.get_by_label("path", exact=True).fill(s3.url)
    lab.page.keyboard.press("Enter")
    expect(browser.get_by_role("status")).to_contain_text("as step 0")
    assert pt.restore(s3.url, **s3.direct)["w"].tolist() == [7, 7]
    pt.save({"w": np.full(2, 9.0)}, s3.url, step=1, **s3.direct)
    press(browser, "Restore")
    browser.get_by_label("source", exact=True).fill(s3.url)
    lab.page.keyboard.press("Enter")
    expect(browser.get_by_role("status")).to_contain_text("Restored")
    assert lab.value("small['w'].tolist()") == [9, 9]


def test_a_sweep_opens_its_runs(lab):
    lab.run("for n in (1, 2): pt.save({'w': np.ones(n)}, f'sweep/{n}', metrics={'loss': n})")
    browser = lab.show("%pytree browse sweep")
    expect(browser.locator(".pt-overlaid")).to_have_count(2)
    press(browser, "sweep/2")
    expect(browser.locator(".pt-totals")).to_contain_text("2 params")
    lab.run("pt.save({'w': np.full(2, np.nan)}, 'sweep/2')")
    press(browser, "Read the source again")
    expect(browser.locator("[data-run='sweep/2']")).to_contain_text("NaN or Inf in arrays")
