"""What the explorer's page draws, in Chromium with no notebook."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from browser_parts import names, open_leaf, press, read_cell, row
from lone_page import open_lone_page
from playwright.sync_api import expect

import pytree_nb as pt
from pytree_nb.core._analysis.faults import fault
from pytree_nb.storage._native.inspection import Inspection
from pytree_nb.storage._runs.record_step import add_record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def opened():
    with open_lone_page(width=1000) as lone:
        yield lone


@pytest.fixture
def lone(opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield opened
    assert opened.errors == []


def shown(lone, *trees):
    files = [f"{i}.h5" for i in range(len(trees))]
    for tree, file in zip(trees, files, strict=True):
        pt.save(tree, file)
    browser = lone.show(*files)
    expect(browser).to_have_attribute("data-pending", "0")
    return browser


def run_with(losses, tags=None, **options):
    """A store in which `w` is the step and `b` its negative. `losses` and `tags` go by step."""
    store = pt.Store("run", **options)
    for step, loss in losses.items():
        tree = {"w": np.full((2, 2), float(step)), "b": np.full(2, -float(step))}
        store.save(tree, step, metrics={"loss": loss}, tags=(tags or {}).get(step, []))
    return store


def listed_steps(browser):
    return browser.locator(".pt-row .pt-col-step")


def dots(browser, count):
    """The places of the plot's points, once there are `count` of them."""
    drawn = browser.locator(".pt-dots")
    expect(drawn).to_have_attribute("d", re.compile(f"^(M[^M]+){{{count}}}$"))
    return np.array(re.findall(r"M(\S+) (\S+?)h0", drawn.get_attribute("d")), float)


def test_a_store_is_browsed_with_no_actions(lone):
    run_with({10: 1.0, 20: 1.0})
    browser = lone.show("run")
    browser.locator('[data-step="10"]').click()
    expect(row(browser, "=w").locator(".pt-col-mean")).to_have_text("10")
    row(browser, "=w").click()
    expect(read_cell(browser, 0.1, 0.1)).to_have_text("[0, 0] = 10.0")
    lone.page.keyboard.type("msrdu?")
    expect(browser.locator(".pt-help")).to_be_visible()
    expect(browser.locator(".pt-verbs, form")).to_have_count(0)
    expect(browser.locator(".pt-help")).not_to_contain_text("undo")


def test_a_difference_lists_its_top_rows_with_tokens_and_a_click_goes_there(lone):
    weights = np.ones((500, 8))
    for name, changes in {"base": {}, "tuned": {321: 3, 7: 1}}.items():
        weights[[*changes], :] += np.array([*changes.values()])[:, None]
        pt.export({"embed.weight": weights}, name, config_from={"model_type": "mine"})
        Path(name, "vocab.txt").write_text("\n".join(f"<b>{i}" for i in range(500)))
    browser = lone.show("base", "tuned")
    row(browser, "=embed.weight").click()
    rows = browser.locator(".pt-top-rows button")
    expect(rows).to_have_text(["321<b>32190%", "7<b>710%"])
    rows.first.click()
    expect(browser.locator(".pt-heatmap .pt-rows")).to_have_text(re.compile(r"^31\d32\d$"))


def test_a_monitors_finding_is_shown_above_the_run(lone):
    faults = [fault("not_zeroed", ["w"], ["w", "b"], "it was <b>added</b> to", 2)]
    add_record(run_with({10: 1.0})._run, 2, {}, {}, inspection=Inspection(faults))
    banner = lone.show("run").locator(".pt-log-notes")
    expect(banner).to_contain_text("not_zeroed at step 2, in w: it was <b>added</b> to. Usually")


def test_a_deleted_step_is_named_and_leaves_no_picture_of_another_leaf(lone):
    store = run_with({10: 3.0, 20: 2.0, 30: 1.0})
    browser = lone.show("run@10")
    open_leaf(browser, "w")
    expect(browser.locator(".pt-colourbar")).to_contain_text("10")
    store.delete(10)
    browser.get_by_label("Search").fill("b")
    row(browser, "=b").click()
    expect(browser.get_by_role("note")).to_contain_text("run@10 was deleted")
    expect(listed_steps(browser)).to_have_text(["20", "30"])
    expect(browser.locator(".pt-colourbar:visible", has_text="10")).to_have_count(0)
    expect(browser.locator(".pt-totals")).not_to_contain_text("all finite")


def test_a_leaf_with_no_finite_value_has_no_numbers_on_its_colour_bar(lone):
    browser = shown(lone, {"w": np.full((4, 4), np.nan)})
    open_leaf(browser, "w")
    expect(browser.locator(".pt-nan-key")).to_be_visible()
    expect(browser.locator(".pt-heatmap .pt-colourbar")).to_have_text("")


def test_after_a_rewind_the_weights_the_list_and_the_plot_are_of_one_run(lone):
    store = run_with({10: 3.0, 20: 2.0, 30: 1.0})
    browser = lone.show("run@10")
    row(browser, "=w").click()
    dots(browser, 3)
    store.delete(30)
    store.save({"w": np.full((2, 2), 77.0)}, 20, metrics={"loss": 0.5}, overwrite=True)
    browser.locator('[data-step="20"]').click()
    expect(row(browser, "=w").locator(".pt-col-mean")).to_have_text("77")
    expect(browser.locator(".pt-row .pt-col-metric")).to_have_text(["3", "0.5000"])
    dots(browser, 2)
    expect(browser.locator(".pt-plot")).to_contain_text("77")


def test_a_log_scale_spaces_the_decades_evenly(lone):
    run_with({i: 10.0**-i for i in range(2, 7)})
    browser = lone.show("run")
    scale = browser.get_by_role("button", name="log scale")
    expect(scale).to_have_attribute("aria-pressed", "true")
    drops = np.diff(dots(browser, 5)[:, 1])
    assert drops.min() > 10 and drops == pytest.approx(drops[0], abs=0.2)
    scale.click()
    assert np.diff(dots(browser, 5)[:, 1])[-1] < 1


def test_a_nan_loss_is_marked_though_the_weights_are_finite(lone):
    run_with({1: 2.0, 2: math.nan, 3: 1.0})
    browser = lone.show("run")
    expect(browser.locator(".pt-break-label")).to_have_text("first NaN: step 2")
    expect(browser.locator(".pt-crosses")).to_have_count(1)


def test_a_plot_says_that_it_is_loading_and_names_only_what_it_draws(lone):
    run_with({1: 2.0, 2: 1.0})
    browser = lone.show("run")
    dots(browser, 2)
    with lone.holding_up("series"):
        row(browser, "=w").click()
        expect(browser.locator(".pt-reading")).to_have_text("Reading: 0 of 2")
        dots(browser, 0)
    expect(browser.locator(".pt-reading")).to_be_empty()
    expect(browser.locator(".pt-plotted")).to_have_text("w")
    browser.get_by_label("What to plot").select_option(label="metric: loss")
    expect(browser.locator(".pt-plotted")).to_have_text("")


def test_steps_are_found_sorted_and_marked(lone):
    losses = {1_000_000 + 100 * i: abs(i - 7) + 1.0 for i in range(30)}
    run_with(losses, {1_000_300: ["end-of-a-long-warm-up"]}, best=("loss", "min"))
    browser = lone.show("run")
    source, search = browser.locator(".pt-source"), browser.get_by_label("Find a step")
    assert listed_steps(browser).last.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    expect(browser.locator(".pt-best-mark")).to_have_text("best: step 1,000,700")
    expect(browser.locator(".pt-tag-mark")).to_have_text("end-of-a-long-warm-up: step 1,000,300")
    press(browser, "best: lowest loss")
    expect(source).to_have_text("run@1000700")
    search.fill("warm")
    expect(listed_steps(browser)).to_have_text(["1,000,300"])
    expect(browser.get_by_role("option", name="1,000,300")).to_have_attribute(
        "title", re.compile("end-of-a-long-warm-up.*loss = 5", re.DOTALL)
    )
    search.fill("1,002,600")
    search.press("Enter")
    expect(source).to_have_text("run@1002600")
    search.fill("")
    press(browser, "loss")
    expect(listed_steps(browser).first).to_have_text("1,000,700")
    search.fill("nothing")
    expect(browser.locator(".pt-steps .pt-empty")).to_have_text("None of the 30 steps matches.")


def test_a_constant_is_a_spike_and_integers_keep_their_digits(lone):
    browser = shown(lone, {"ids": np.arange(128_000, 128_400), "ones": np.ones(50)})
    expect(row(browser, "=ids").locator(".pt-col-range")).to_have_text(re.compile("128000.*128399"))
    width = "path => path.getBBox().width / path.ownerSVGElement.viewBox.baseVal.width"
    spread, spike = (row(browser, x).locator("svg path").last for x in ("=ids", "=ones"))
    assert spread.evaluate(width) > 0.8 and 0 < spike.evaluate(width) < 0.2


def test_the_inf_badge_is_not_green(lone):
    browser = shown(lone, {"w": np.array([1, np.inf])})
    badge = row(browser, "=w").get_by_text("1 Inf")
    for part in ("color", "backgroundColor"):
        colour = badge.evaluate(f"badge => getComputedStyle(badge).{part}")
        red, green, blue = map(float, re.findall(r"[\d.]+", colour)[:3])
        assert green <= max(red, blue)


def test_a_comparison_puts_the_nan_first_and_shows_both_python_numbers(lone):
    before = {"bias": np.zeros(2), "w": np.ones(2), "step": 3}
    browser = shown(lone, before, {"bias": np.ones(2), "w": np.array([1, np.nan]), "step": 4})
    expect(names(browser)).to_have_text(["w", "bias", "step"])
    names(browser).last.click()
    expect(browser.locator(".pt-figures")).to_contain_text(re.compile("before.*3.*after.*4"))


def test_long_paths_keep_what_tells_them_apart(lone):
    start = "base_model.model.model.language_model.encoder.layers"
    paths = [f"{start}.{i}.self_attn.{x}_proj.lora_A.weight" for i in range(11) for x in "qv"]
    browser = shown(lone, dict.fromkeys(paths, np.ones(2)))
    press(browser, "List")
    expect(names(browser).first).to_have_text(paths[0])
    in_sight = """name => [...name.querySelectorAll("bdi")].filter((text) => {
        const [own, piece, all] = [text, text.parentNode, name].map((x) => x.getBoundingClientRect());
        return own.width <= piece.width + 1 && own.right <= all.right + 1;
    }).map((text) => text.textContent).join("")"""  # noqa: E501
    seen = [name.evaluate(in_sight) for name in names(browser).all()]
    assert len(set(seen)) == len(seen) > 10
    assert all(text.endswith("lora_A.weight") and start not in text for text in seen)


def test_find_worst_visits_every_nan_and_inf_of_a_leaf_that_opens_on_one(lone):
    kernel = np.ones((3, 4, 5, 6))
    kernel[2, 1, 0, 5] = kernel[2, 3, 4, 0] = np.nan
    kernel[1, 2, 3, 4] = np.inf
    browser = shown(lone, {"kernel": kernel})
    open_leaf(browser, "kernel")
    expect(browser.locator(".pt-legend")).to_contain_text("NaN")
    visits = ["NaN at [2, 1, 0, 5], 1", "NaN at [2, 3, 4, 0], 2", "Inf at [1, 2, 3, 4], 3"]
    browser.get_by_role("button", name="Find worst").focus()
    for said in [*visits, visits[0]]:
        lone.page.keyboard.press("Enter")  # so it has to keep the focus
        expect(browser.locator(".pt-message")).to_have_text(f"{said} of 3.")


def test_the_nan_badge_keeps_the_focus_and_an_empty_table_says_why(lone):
    browser = shown(lone, {"bad": np.array([np.nan]), "good": np.ones(1)})
    badge = browser.get_by_label("Only leaves with NaN or Inf")
    badge.click()
    expect(badge).to_have_attribute("aria-pressed", "true")
    expect(badge).to_be_focused()
    browser.get_by_label("Search").fill("good")
    expect(browser.locator(".pt-table .pt-empty p")).to_have_text(
        "No leaf that the search finds has NaN or Inf."
    )


def test_an_old_error_leaves_the_status_line(lone):
    store = run_with({10: 3.0, 20: 2.0})
    browser = lone.show("run")
    expect(listed_steps(browser)).to_have_count(2)
    store.delete(10)
    browser.locator('[data-step="10"]').click()
    expect(browser.locator(".pt-message .pt-problem")).to_contain_text("10")
    press(browser, "List")
    expect(browser.get_by_role("status")).to_be_empty()


def test_another_tools_run_is_listed_at_once_and_searched_for_nan_afterwards(lone):
    for step, value in {10: 1.0, 20: 2.0, 30: math.nan}.items():
        np.savez(f"m-{step}.npz", w=np.full((2, 2), value))
    browser = lone.show("m-*.npz@10")
    expect(listed_steps(browser)).to_have_text(["10", "20", "30"])
    expect(browser.locator("[data-step='30']")).to_contain_text("non-finite")
    expect(browser.get_by_text("unchecked")).to_have_count(0)
    browser.locator("[data-step='20'] .pt-col-step").click()
    expect(browser.locator(".pt-source")).to_have_text("m-*.npz@20")


def test_a_remote_run_is_not_downloaded_to_be_searched(lone, site):
    for step in (1, 2):
        pt.save({"w": np.ones(200_000)}, "m.safetensors", overwrite=True)
        site.files[f"step{step}"] = Path("m.safetensors").read_bytes()
    browser = lone.show(pt.open_run([f"{site.url}/{name}" for name in site.files]))
    expect(browser.get_by_text("unchecked")).to_have_count(2)
    assert site.sent < 200_000
    browser.get_by_text("Paused").click()
    expect(browser.get_by_text("unchecked")).to_have_count(0)


def test_records_are_steps_with_figures_and_a_plot_but_no_heatmap(lone):
    store = pt.Store("run")
    for step, value in {10: 1.0, 20: 2.0, 30: math.nan}.items():
        store.record({"grads": {"w": np.full((2, 2), value)}}, step)
    store.save({"kernel": np.ones(2)}, 20)
    browser = lone.show("run")
    expect(listed_steps(browser)).to_have_text(["10", "20", "30"])
    expect(browser.locator("[data-step='30']")).to_contain_text("non-finite")
    expect(browser.locator(".pt-source")).to_have_text("run@20")
    browser.locator("[data-step='20'] .pt-record").click()
    expect(browser.locator(".pt-source")).to_have_text("run/records@20")
    browser.locator("[data-step='10'] .pt-col-step").click()
    expect(browser.locator(".pt-source")).to_have_text("run/records@10")
    browser.locator(".pt-table .pt-row").last.click()
    expect(browser.get_by_text("Only its statistics were recorded.")).to_be_visible()
    browser.locator("[data-step='20'] .pt-col-step").click()
    expect(browser.locator(".pt-source")).to_have_text("run@20")
