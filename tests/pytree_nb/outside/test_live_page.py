"""The served page, while this process changes the run that the server's process shows."""

import re

import numpy as np
import pytest
from browser_parts import press, read_cell, row
from playwright.sync_api import expect
from served import serving

import pytree_nb as pt


def test_it_waits_for_the_first_step_and_tells_when_that_is_pruned(page, tmp_path):
    store = pt.Store(tmp_path, keep_last=1)
    with serving(tmp_path) as url:
        page.goto(url)
        expect(page.locator(".pt-browser")).to_contain_text("has no step yet")
        store.save({"w": np.ones(2), "moment": np.ones(2)}, 10)
        store.record({"weights": {"w": np.ones(2)}}, 10)
        expect(row(page, "=moment")).to_be_visible()
        store.save({"w": np.ones(2)}, 20)
        expect(page.locator(".pt-browser")).to_contain_text("@10 was deleted")
        expect(row(page, "=moment")).to_be_visible()


def test_an_overwrite_and_a_tag_reach_every_view(page, run):
    with serving("calm") as url:
        page.goto(f"{url}#leaf==h.2.w")
        expect(read_cell(page, 0.1, 0.1)).to_have_text("[0, 0] = 6.0")
        pt.Store("calm").save(pt.restore("run"), 40, metrics={"loss": 77}, overwrite=True)
        expect(page.locator(".pt-browser")).to_contain_text("calm@40 was written again")
        expect(page.locator("[data-step='40']")).to_contain_text(re.compile("77.*non-finite"))
        expect(page.locator(".pt-totals")).to_contain_text("9 NaN")
        expect(read_cell(page, 0.12, 0.12)).to_have_text("[0, 0] = NaN")
        press(page, "Run map")
        expect(page.locator(".pt-trouble")).to_have_text("First trouble at step 40: h.2.w")
        pt.tag("calm@10", "warm")
        expect(page.locator("[data-step='10']")).to_contain_text("warm")


def test_a_reload_keeps_the_steps_and_the_metric_when_the_run_has_gone_on(page, run):
    run.record({}, 20, metrics={"accuracy": 0.5})
    with serving("run") as url:
        page.goto(url)
        page.get_by_label("What to plot").select_option(label="accuracy")
        page.locator("[data-step='20']").click(modifiers=["Shift"])
        expect(page).to_have_url(re.compile("versus=20"))
        run.save(pt.restore("calm"), 50)
        page.reload()
        expect(page.locator("[data-step='50']")).to_be_visible()
        expect(page.locator(".pt-source")).to_have_text(["run@20", "run@40"])
        expect(page.get_by_label("What to plot").locator(":checked")).to_have_text("accuracy")


def test_back_leads_past_a_step_that_has_only_its_record_left(page, run):
    run.record(pt.restore("run@20"), 20)
    source = page.locator(".pt-source")
    with serving("run") as url:
        page.goto(url)
        for step in (20, 30):
            page.locator(f"[data-step='{step}'] .pt-col-step").click()
            expect(page).to_have_url(f"{url}#step={step}")
        run.delete(20)
        page.go_back()
        expect(source).to_have_text("run/records@20")
        expect(page).to_have_url(f"{url}#step=20&record=true")
        page.go_back()
        expect(source).to_have_text("run@40")
        page.get_by_placeholder("Step or tag").fill("checkpoint")
        expect(page.locator("[data-step] .pt-col-step")).to_have_text(["10", "30", "40"])


def test_no_answer_goes_when_the_connection_is_back(page, run):
    with serving("run") as url:
        page.goto(url)
        expect(row(page, "=h.0.w")).to_be_visible()
        page.route("**/ask?*", lambda route: route.abort())
        expect(page.get_by_role("status")).to_contain_text("No answer")
        page.unroute_all()
        expect(page.get_by_role("status")).not_to_contain_text("No answer")


def test_a_whole_word_finds_only_the_steps_that_have_it(page, run):
    for step, tag in {10: "latest-eval", 20: "finance-mix", 30: "latest-eval2"}.items():
        run.tag(step, tag)
    found = {"latest": [40], "nan": [40], "latest-eval": [10], "fin": [20, 40], "-eval": [10, 30]}
    with serving("run") as url:
        page.goto(url)
        for word, steps in found.items():
            page.get_by_placeholder("Step or tag").fill(word)
            expect(page.locator("[data-step]")).to_have_text([re.compile(f"^{n}") for n in steps])


def test_the_plot_has_the_values_between_steps_and_rings_no_other_metric(page, tmp_path):
    store = pt.Store(tmp_path, best=("accuracy", "max"))
    for step, loss in enumerate([1, 500, np.nan, 0.01, 0], 1):
        store.record({}, step, metrics={"loss": loss})
        if step in (1, 5):
            store.save({"w": np.ones(2)}, step, metrics={"accuracy": 1 / step})
    with serving(tmp_path) as url:
        page.goto(f"{url}#metric=loss")
        expect(page.locator(".pt-best-label")).to_have_text("best accuracy")
        expect(page.locator(".pt-plot")).to_contain_text(re.compile("NaN|non-finite"))
        expect(page.get_by_role("button", name="log scale")).to_have_attribute(
            "aria-pressed", "true"
        )
        expect(page.locator(".pt-plot")).to_contain_text("100")


def test_each_kind_of_difference_has_its_colour(page, tmp_path):
    pt.save({"gone": np.full(4, np.nan), "grown": np.ones(4)}, tmp_path / "a.h5")
    pt.save({"new": np.arange(4.0), "grown": np.ones(5)}, tmp_path / "b.h5")
    with serving("a.h5", "b.h5", cwd=tmp_path) as url:
        page.goto(f"{url}#view=treemap")
        expect(page.locator(".pt-treemap .pt-legend span")).to_have_text(
            ["added", "removed", "reshaped"]
        )
        blocks = page.locator("[data-path]")
        assert len(set(blocks.evaluate_all("all => all.map(x => x.style.background)"))) == 3
        expect(page.locator(".pt-totals")).not_to_contain_text("NaN")


@pytest.mark.parametrize("width", [480, 700, 1280])
@pytest.mark.every_case
def test_no_name_or_label_is_cut_off(page, tmp_path, width):
    name = "transformer.h.0.attn.c_attn.weight"
    for step, value in enumerate([1, 2.2e-14]):
        pt.Store(tmp_path).save({name: np.full(step + 2, value), "b": np.ones(2)}, step)
    page.set_viewport_size({"width": width, "height": 900})
    with serving(tmp_path) as url:
        page.goto(f"{url}#versus=0&search=attn")
        expect(page.locator(".pt-table .pt-badge")).to_have_text("reshaped")
        pieces = page.locator(".pt-table .pt-name > *").last
        assert pieces.evaluate("x => x.scrollWidth <= x.clientWidth")
        press(page, "Run map")
        expect(page.locator(".pt-map .pt-ends")).to_contain_text("e−14")
        ends = "[...document.querySelectorAll('.pt-map .pt-ends > *')]"
        assert max(page.evaluate(f"{ends}.map(x => x.getBoundingClientRect().right)")) <= width


def test_a_live_run_in_a_bucket_is_served(page, s3):
    store = pt.Store(s3.url, keep_last=1, **s3.direct)
    store.save({"w": np.ones(2)}, 10, metrics={"loss": 3})
    settings = s3.settings(f"http://127.0.0.1:{s3.port}")
    options = [f"--storage-option={key}={value}" for key, value in settings.items()]
    page.clock.install()
    with serving(s3.url, *options) as url:
        page.goto(url)
        expect(page.locator("[data-step='10']")).to_be_visible()
        store.save({"w": np.full(2, np.nan)}, 10, metrics={"loss": 77}, overwrite=True)
        page.clock.fast_forward(31_000)
        expect(page.locator(".pt-browser")).to_contain_text("@10 was written again")
        expect(page.locator("[data-step='10']")).to_contain_text(re.compile("77.*non-finite"))
        store.save({"w": np.full(2, 5.0)}, 20)
        press(page, "Read the source again")
        page.locator("[data-step='20']").click()
        row(page, "=w").click()
        expect(read_cell(page, 0.1, 0.5)).to_have_text("[0] = 5.0")
        assert settings["secret_access_key"] not in page.content()
