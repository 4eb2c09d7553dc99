"""The served page in real browsers."""

import os
import re
from pathlib import Path
from urllib.request import url2pathname

import numpy as np
import pytest
from browser_parts import point_at, press, read_cell, row
from firefox import open_firefox
from playwright.sync_api import expect
from served import serving

import pytree_nb as pt


def test_the_map_groups_layers_marks_the_trouble_and_opens_a_cell(page, run):
    with serving("run") as url:
        page.goto(url)
        assert page.locator(".pt-browser").bounding_box() == {"x": 0, "y": 0} | page.viewport_size
        press(page, "Run map")
        expect(page.locator(".pt-trouble")).to_have_text("First trouble at step 30: h.2.w")
        rows = [f"{i}.{x}" for x in "wv" for i in range(4)]
        expect(page.locator(".pt-map-label")).to_have_text(rows)
        canvas, readout = page.locator(".pt-map canvas"), page.locator(".pt-map .pt-readout")
        point_at(canvas, 3.5 / 4, 2.5 / 8)
        expect(readout).to_have_text("h.2.w at step 40: NaN or Inf")
        point_at(canvas, 2.5 / 4, 2.5 / 8)
        expect(readout).to_have_text("h.2.w at step 30 ≈ ×20")
        page.mouse.down()
        page.mouse.up()
        expect(page.locator(".pt-source")).to_have_text("run@30")
        expect(page.locator(".pt-pane-name")).to_have_text("h.2.w")
        page.get_by_label("Search").fill("*.v")
        expect(readout).to_contain_text("h.")
        expect(page.locator(".pt-map-label")).to_have_text([f"h.{i}.v" for i in range(4)])


def test_a_pixel_of_the_map_shows_the_most_extreme_of_its_cells(page, tmp_path):
    for step in range(1, 4):
        tree = {f"h.{i}.w": np.full(2, 0.25 if (i, step) == (701, 2) else 1.0) for i in range(1500)}
        pt.Store(tmp_path).record(tree, step)
    with serving(tmp_path) as url:
        page.goto(f"{url}#view=map")
        expect(page.locator(".pt-map")).to_have_attribute("aria-busy", "false")
        expect(page.locator(".pt-map-label")).to_have_text(["h.*.w"])
        canvas = page.locator(".pt-map canvas")
        height = canvas.evaluate("canvas => canvas.clientHeight")
        canvas.evaluate(
            """(canvas, y) => {
                const { left, top, width } = canvas.getBoundingClientRect();
                const at = { clientX: left + width / 2, clientY: top + y + 0.5 };
                canvas.dispatchEvent(new PointerEvent("pointermove", at));
            }""",
            701 * height // 1500,
        )
        expect(page.locator(".pt-map .pt-readout")).to_have_text("h.701.w at step 2 ≈ ×0.25")


def test_new_steps_appear_by_themselves(page, run):
    with serving("calm") as url:
        page.goto(f"{url}#view=map&leaf==h.0.w")
        expect(page.locator(".pt-map .pt-readout")).to_contain_text("over 4 steps")
        pt.Store("calm").save(pt.restore("run"), 50)
        expect(page.locator("[data-step='50']")).to_contain_text("non-finite")
        expect(page.locator(".pt-trouble")).to_have_text("First trouble at step 50: h.2.w")
        expect(page.locator(".pt-dots")).to_have_attribute("d", re.compile("^(M[^M]+){5}$"))
        expect(page.locator(".pt-source")).to_have_text("calm@40")


def test_back_forward_and_reload_keep_the_view(page, run):
    source, pane = page.locator(".pt-source"), page.locator(".pt-pane-name")
    with serving("run") as url:
        page.goto(url)
        page.locator("[data-step='20']").click()
        expect(page).to_have_url(f"{url}#step=20")
        page.get_by_label("Search").fill("h.2.w")
        expect(page).to_have_url(re.compile("search"))
        page.locator(".pt-table .pt-name", has_text="h.2.w").click()
        expect(page).to_have_url(re.compile("leaf"))
        page.locator("[data-step='10']").click(modifiers=["Shift"])
        expect(page).to_have_url(re.compile("versus=10"))
        page.reload()
        expect(source).to_have_text(["run@10", "run@20"])
        expect(pane).to_have_text("h.2.w")
        expect(page.get_by_label("Search")).to_have_value("h.2.w")
        page.go_back()
        expect(source).to_have_text(["run@20"])
        page.evaluate("history.go(-3)")
        expect(source).to_have_text("run@40")
        expect(pane).to_be_hidden()
        page.go_forward()
        expect(source).to_have_text("run@20")


def test_a_second_run_is_laid_over_the_plots_and_a_leaf_has_a_histogram_over_time(page, run):
    with serving("run", "calm") as url:
        page.goto(f"{url}#leaf==h.2.w&plot=leaf:max")
        dots = page.locator(".pt-second-dots")
        expect(dots).to_have_attribute("d", re.compile("^(M[^M]+){4}$"))
        point_at(page.locator(".pt-plot"), 0.4, 0.5)
        expect(page.locator(".pt-tip")).to_have_text("step 20: 3, against 6")
        expect(page.locator(".pt-second-label")).to_have_count(0)
        press(page, "Stop comparing")
        expect(page.locator(".pt-source")).to_have_text(["run@40"])
        page.locator(".pt-overlay").click()
        expect(dots).to_have_count(0)
        page.get_by_label("What to plot").select_option(label="histogram")
        expect(page.locator(".pt-density")).to_be_visible()
        press(page, "Compare again")
        expect(page.locator(".pt-source")).to_have_text(["run@40", "calm@40"])


def test_the_treemap_the_spectrum_and_the_metadata(page, tmp_path):
    tree = {"a": {"wide": np.ones((6, 10), "float16"), "eye": np.eye(60)}, "b": np.ones((30, 60))}
    pt.save(tree, tmp_path / "m.h5", metadata={"<b>": "<i>"})
    with serving(tmp_path / "m.h5") as url:
        page.goto(f"{url}#view=treemap")
        eye, ones = (page.locator(f'[data-path="{x}"]') for x in ("a/eye", "b"))
        area = "({ style }) => parseFloat(style.width) * parseFloat(style.height)"
        areas = [x.evaluate(area) for x in (eye, ones)]
        assert areas[0] / areas[1] == pytest.approx(2, 0.01)
        eye.click()
        press(page, "Rank and norms")
        expect(page.locator(".pt-spectrum")).to_contain_text("effective rank 60.0 of 60")
        ones.click()
        expect(page.locator(".pt-spectrum")).to_be_hidden()
        press(page, "Show the metadata")
        expect(page.get_by_label("Metadata", exact=True)).to_contain_text("<b><i>")


def test_it_follows_the_systems_theme(page, run):
    with serving("run@10") as url:
        page.goto(url)
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            expect(page.locator(".pt-browser")).to_have_attribute("data-theme", theme)
        row(page, "=h.0.w").click()
        expect(read_cell(page, 0.1, 0.1)).to_have_text("[0, 0] = 3.0")


@pytest.mark.slow
def test_firefox_shows_the_served_page_and_a_report(run, tmp_path):
    pt.report("run", "page.html")
    errors = []
    with serving("run") as url, open_firefox() as firefox:
        firefox.script.add_javascript_error_handler(errors.append)
        for address in (url, (tmp_path / "page.html").as_uri()):
            firefox.get(address)
            firefox.find_element("xpath", "//button[.='Run map']").click()
            firefox.find_element("css selector", ".pt-trouble").click()
            firefox.find_element("css selector", ".pt-heatmap[aria-busy=false] .pt-ramp")
            assert firefox.find_element("css selector", ".pt-pane-name").text == "h.2.w"
            assert firefox.find_element("css selector", ".pt-map-label").text == "0.w"
    assert errors == []


def test_the_second_runs_nan_is_marked_and_a_small_change_is_not_coloured_as_none(page, run):
    with serving("calm", "run") as url:
        page.goto(url)
        expect(page.locator(".pt-second-label")).to_have_text("second run non-finite: step 40")
    with serving("calm@10", "calm@20") as url:
        page.goto(f"{url}#view=treemap")
        expect(page.locator(".pt-treemap .pt-ends")).to_have_text("1")
        changed, same = (page.locator(f'[data-path="h.2.{x}"]') for x in "wv")
        colour = "block => block.style.background"
        assert changed.evaluate(colour) != same.evaluate(colour)


def test_a_leaf_that_cannot_be_read_is_not_drawn_as_unchanged(page, tmp_path):
    for name, value in {"a": 1.0, "b": 2.0}.items():
        pt.save({"w": np.full(4, value)}, tmp_path / f"{name}.zarr")
    (tmp_path / "b.zarr/w/c.0").write_bytes(bytes(32))
    with serving("a.zarr", "b.zarr", cwd=tmp_path) as url:
        page.goto(f"{url}#view=treemap")
        readout = page.locator(".pt-treemap .pt-readout")
        expect(page.locator(".pt-totals")).to_contain_text("unreadable")
        expect(page.locator(".pt-treemap")).to_have_attribute("aria-busy", "false")
        page.locator('[data-path="w"]').dispatch_event("mouseenter")
        expect(readout).to_have_text("w 32 B (100%) · unreadable")


def test_the_browser_is_started_with_a_private_file_that_leads_to_the_page(page, run):
    os.mkfifo("arguments")
    Path("browser").write_text('#!/bin/sh\necho "$@" > arguments\n')
    os.chmod("browser", 0o700)
    with serving("run", browser=os.path.abspath("browser")) as url:
        started_with = Path("arguments").read_text().strip()
        assert url.rpartition("=")[2] not in started_with
        file = Path(url2pathname(started_with.removeprefix("file://")))
        assert [x.stat().st_mode & 0o777 for x in (file.parent, file)] == [0o700, 0o600]
        page.goto(started_with, wait_until="commit")
        expect(page.locator(".pt-browser")).to_contain_text("run@40")
    assert not file.parent.exists()
