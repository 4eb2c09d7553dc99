"""A folder of runs, and a run's whole timeline, in a real browser."""

import re

import numpy as np
from playwright.sync_api import expect
from served import serving

import pytree_nb as pt


def test_a_folder_of_runs_is_listed_overlaid_and_opened(page, run):
    pt.save({"w": np.ones(2)}, "<b>odd", step=5, metrics={"acc": 1}, metadata={"by": "<i>"})
    names, lines = page.locator(".pt-run-name"), page.locator(".pt-overlaid")
    with serving(".") as url:
        page.goto(url)
        expect(names).to_have_text(["<b>odd", "calm", "run"])
        expect(page.locator("tr[data-troubled]")).to_contain_text("at step 40")
        expect(lines).to_have_count(2)
        expect(page.locator(".pt-overlaid[data-run=run] .pt-crosses")).to_have_count(1)
        expect(page.locator(".pt-sweep .pt-tools .pt-faint")).to_have_text(
            "1 ticked run without loss"
        )
        expect(page.locator(".pt-table")).to_be_hidden()
        page.get_by_label("Overlay calm").uncheck()
        expect(lines).to_have_count(1)
        page.get_by_label("A pattern for the metric").fill("a*")
        expect(lines).to_have_attribute("data-run", "<b>odd")
        page.get_by_role("button", name="loss", exact=True).click()
        expect(names).to_have_text(["calm", "<b>odd", "run"])

        names.first.click()
        expect(page.locator(".pt-source")).to_have_text("calm@40")
        names.last.click()
        expect(page.locator("[data-step='40']")).to_contain_text("non-finite")
        page.locator("[data-step='20']").click()
        expect(page).to_have_url(re.compile("run=run&step=20"))
        page.reload()
        expect(page.locator(".pt-source")).to_have_text("run@20")
        page.get_by_role("button", name="run", exact=True).last.click()
        expect(page.locator(".pt-table")).to_be_hidden()


def test_the_plot_has_the_spike_and_the_nan_between_two_checkpoints(page, tmp_path):
    store = pt.Store(tmp_path / "run")
    for step in range(1, 21):
        store.record({}, step, metrics={"loss": {7: 500, 13: np.nan}.get(step, 5)})
        if step % 10 == 0:
            store.save({"w": np.ones(2)}, step)
    pt.report(store, tmp_path / "report.html")
    plot = page.locator(".pt-timeline .pt-plot")
    with serving(store.directory) as url:
        for address in ((tmp_path / "report.html").as_uri(), url):
            page.goto(address)
            expect(plot).to_contain_text("first NaN: step 13")
            expect(plot.locator(".pt-tick").nth(2)).to_have_text("500")
            expect(page.locator(".pt-steps [data-step]")).to_have_count(2)
        plot.click(position={"x": 70, "y": 60})  # near step 1, which cannot be opened
        expect(page.locator(".pt-source")).to_contain_text("@10")
        store.record({}, 25, metrics={"loss": 5})
        expect(plot.locator(".pt-step-tick").last).to_have_text("25")
