"""Reports, opened from disk in Chromium."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from browser_parts import names, point_at, press, read_cell, row
from playwright.sync_api import expect
from widget_page import LISTING

import pytree_nb as pt
from pytree_nb._cli import main
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import HeldSubject, open_saved
from pytree_nb._report import contents, heatmaps

RNG = np.random.default_rng(0)
LAYERS = {
    f"h.{i}.{part}": RNG.normal(size=(i + 1, len(part)))
    for i in (0, 1, 10)
    for part in ("attn.q", "attn.bias", "mlp")
}

SEARCHED = {"a/b": {"w": 1}, "enc": [4], "h.1.attn.q": 5, "h.10.bias": 6, "x": {"0": 2}, "é": 3}
SLASH, ENC, Q, BIAS, ZERO, ACUTE = '"a/b"/w', "enc/0", "h.1.attn.q", "h.10.bias", 'x/"0"', "é"
FOUND_BY = {
    (SLASH, ENC, Q, BIAS, ZERO, ACUTE): ["*"],
    (Q,): ["h.1", "h.1.", "*.q", "attn q", "1", "1.att", "h.1* !*bias", "tt", "re:1.*q"],
    (ZERO,): ["x/0", 'x/"0"', "re:^x/0$", r"re:\Ax/\d\Z", "*/0 !enc"],
    (SLASH,): ["a/b/w", '"a/b"', "a/b", "b/w", "re:(?<=b/)w"],
    (ENC,): ["re:(?i)ENC", "re:(?P<n>n)c", "re:^[]e]n{,1}c"],
    (ACUTE,): [r"re:^\w$", r"re:\bé", "re:(?i)É"],
    (Q, BIAS, ZERO): ["h.1 h.10 x/0"],
    (ENC, ACUTE): ["!x/0 !a/b !re:^h"],
    (): ["(", "re:(", "none", "enc none", "re:(?<n>n)c", "ENC"],
}
SEARCHES = {query: list(paths) for paths, queries in FOUND_BY.items() for query in queries}


@pytest.fixture
def show(page, tmp_path):
    """Opens a report, which must ask for nothing else."""
    asked, file = [], tmp_path / "page.html"
    page.on("request", lambda request: asked.append(request.url))

    def opened(source, other=None):
        pt.report(source, file, other)
        page.goto(file.as_uri())
        return page.locator(".pt-browser")

    yield opened
    assert {x for x in asked if not x.startswith(("blob:", "data:"))} == {file.as_uri()}


def test_it_folds_searches_and_sorts_as_the_explorer_does(show):
    browser, explorer = show(LAYERS), Explorer(HeldSubject(LAYERS))

    def expected(**listing):
        request = {"listing": LISTING | listing, "start": 0, "count": 99, "visible": [0, 99]}
        return [x["name"] for x in explorer.answer("rows", request | {"work": True})["rows"]]

    expect(names(browser)).to_have_text(expected())
    row(browser, ".h.1").click()
    expect(names(browser)).to_have_text(expected(folds={".h.1": False}))
    press(browser, "Unfold all")
    press(browser, "Mean")
    expect(names(browser)).to_have_text(expected(base="open", sort="mean", descending=True))
    browser.get_by_label("Search").fill("attn")
    expect(names(browser)).to_have_text(
        expected(query="attn", flat=True, sort="mean", descending=True)
    )


def test_its_search_finds_what_the_explorers_does(show):
    browser, explorer = show(SEARCHED), Explorer(HeldSubject(SEARCHED))
    for query, paths in SEARCHES.items():
        listing = LISTING | {"query": query, "flat": True}
        request = {"listing": listing, "start": 0, "count": 99, "visible": [0, 99]}
        assert [x["path"] for x in explorer.answer("rows", request)["rows"]] == paths, query
        browser.get_by_label("Search").fill("*")
        expect(names(browser)).to_have_count(len(SEARCHES["*"]))
        browser.get_by_label("Search").fill(query)
        expect(names(browser), query).to_have_text(paths)
    browser.get_by_label("Search").fill(r"re:(t)\1")
    expect(browser.locator(".pt-table")).to_contain_text("cannot search with this regular")


def test_names_stay_text(show, page):
    name = "</script><img src=x onerror=alert(1)><!--"
    browser = show({name: np.array([[1.0, np.nan]]), "__proto__": np.ones(1)})
    expect(names(browser)).to_have_text([re.compile(re.escape(name)), "__proto__"])
    browser.locator(".pt-findings button").click()
    expect(read_cell(browser, 0.2, 0.5)).to_have_text("[0, 0] = 1.0")
    expect(page.locator("img")).to_have_count(0)


def test_a_comparison_has_the_most_changed_first_and_draws_the_difference(show):
    browser = show(
        {"a": np.ones((2, 2)), "b": np.ones((2, 2))}, {"a": np.ones((2, 2)), "b": np.eye(2)}
    )
    expect(names(browser)).to_have_text(["b", "a"])
    names(browser).first.click()
    expect(read_cell(browser, 0.9, 0.1)).to_have_text("[0, 1] = -1.0")


def test_a_run_has_its_findings_its_map_and_its_plots(show, run):
    browser = show("run", "calm")
    expect(browser.locator("summary").first).to_contain_text("first shows at step 30, in h.2.w")
    press(browser, "Run map")
    browser.locator(".pt-trouble").click()
    browser.get_by_label("What to plot").select_option(label="max")
    point_at(browser.locator(".pt-plot"), 0.7, 0.5)
    expect(browser.locator(".pt-tip")).to_have_text("step 30: 60, against 6")
    browser.locator("[data-step='10']").click()
    expect(browser.get_by_role("status")).to_contain_text("has the table of run@40 alone")


def test_both_runs_are_checked_and_a_finding_opens_its_own_step(show, run):
    run.save(pt.restore("calm"), 50)
    browser = show("calm", "run")
    notes = browser.locator(".pt-findings summary, .pt-sound")
    expect(notes).to_have_text([re.compile("of run.*step 30"), re.compile("of calm")])
    browser.locator(".pt-findings li", has_text="holds NaN").get_by_role("button").click()
    expect(browser.locator(".pt-at-step")).to_have_text("in run@40")
    expect(read_cell(browser, 0.1, 0.1)).to_have_text("[0, 0] = NaN")
    press(browser, "Run map")
    browser.locator(".pt-trouble").click()
    expect(browser.locator(".pt-at-step")).to_have_text("in run@30")
    expect(read_cell(browser, 0.1, 0.1)).to_have_text("[0, 0] = 60.0")
    browser.get_by_label("Which run to map").select_option(label="calm")
    expect(browser.locator(".pt-trouble")).to_have_count(0)


def test_thinned_plots_and_maps_miss_no_nan(tmp_path, monkeypatch):
    for name, most in {"_MAP_CELLS": 6, "_POINTS": 4, "_FEWEST_STEPS": 2}.items():
        monkeypatch.setattr(contents, name, most)
    store, broken = pt.Store(tmp_path / "run"), {(2, "a"), (6, "b"), (7, "b")}
    for step in range(1, 11):
        store.record({x: np.full(2, np.nan if (step, x) in broken else 1.0) for x in "ab"}, step)
    found = contents.run_plots(Explorer(open_saved(store)), pt.check(store), [])
    plotted = {path: [x["step"] for x in points] for path, points in found["first"]["series"]}
    assert plotted == {"a": [1, 2, 10], "b": [1, 6, 10]}
    assert found["maps"][0]["slice"]["steps"] == [1, 2, 5, 6, 9]


def test_it_says_which_heatmaps_found_no_room_and_keeps_the_broken_leafs(show, monkeypatch):
    monkeypatch.setattr(heatmaps, "_HEATMAP_BYTES", 100)
    browser = show({"big": np.eye(9), "bad": np.full((4, 4), np.nan), "w": np.eye(5)})
    expect(browser.locator(".pt-omitted")).to_contain_text("The heatmaps of 2 leaves")
    row(browser, "=bad").click()
    expect(browser.locator(".pt-legend")).to_contain_text("NaN")


def test_it_replaces_a_report_and_no_other_file(run, capsys):
    assert [main(["report", "run", "-o", "out/page.html"]) for _ in range(2)] == [0, 0]
    Path("mine.html").write_text("mine")
    assert main(["report", "run", "-o", "mine.html"]) == 2
    assert "is no report. To replace it, pass --overwrite" in capsys.readouterr().err
    assert (Path("mine.html").read_text(), os.listdir("out")) == ("mine", ["page.html"])


def test_a_url_is_refused_as_its_destination(run, capsys):
    assert main(["report", "run", "-o", "az://box/page.html"]) == 2
    assert "not to a URL" in capsys.readouterr().err


def test_a_urls_secret_is_not_in_it(show, site, page, tmp_path):
    pt.save({"w": np.ones(2)}, tmp_path / "m.h5")
    site.files["m.h5"] = (tmp_path / "m.h5").read_bytes()
    expect(names(show(f"{site.url}/m.h5?key=hunter2"))).to_have_text(["w"])
    unpack = """async () => {
        const bytes = Uint8Array.from(atob(window.data.textContent), (x) => x.charCodeAt(0));
        return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
    }"""  # noqa: E501
    held = page.evaluate(unpack) + page.content()
    assert ("m.h5" in held, "hunter2" in held) == (True, False)


@pytest.mark.slow
def test_gpt2s_is_under_5_mb_with_every_heatmap(show, tmp_path):
    from huggingface_hub import hf_hub_download

    browser = show(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    assert (tmp_path / "page.html").stat().st_size < 5e6
    expect(browser.locator(".pt-omitted li")).to_have_text([re.compile("^The values themselves")])
