"""The plain table that a saved notebook keeps of a browser."""

import re

from widget_page import Page

WIDGET = "application/vnd.jupyter.widget-view+json"


def test_a_plain_table_comes_before_the_widget(nb):
    nb.run("params['dense']['bias'][0] = np.nan; params['<b>'] = 3")
    still, widget = nb.run("pt.browse(params)").displayed
    assert WIDGET in widget and "browser of params" in widget["text/plain"]
    assert re.search(r"kernel +float32 +\[2, 3\] +6 +24 B +2.5 +1.71 +0 +5", still["text/plain"])
    assert re.search(r"bias .* ! 1 NaN", still["text/plain"])
    assert "&lt;b&gt;" in still["text/html"]


def test_a_comparison_is_kept_as_one(nb):
    nb.run("twice = pt.map(lambda x: 2 * x, params, where='head')")
    text = nb.run("%pytree browse params twice").displayed[0]["text/plain"]
    assert text.startswith("params → twice") and "1 changed" in text
    assert re.search(r"head/kernel .* relative change 1\n", text)


def test_it_says_what_was_not_measured_and_is_filled_in_later(nb):
    nb.run("big = {'w': np.full(1 << 18, np.nan)}")
    still, _ = nb.run("%pytree browse big -o widget").displayed
    assert "not checked for NaN: 1 of the leaves" in still["text/plain"]
    nb["page"] = Page(nb["widget"])
    (filled,) = nb.run("page.measured(); page.measured();").displayed
    assert "262,144 NaN" in filled["text/plain"] and "not checked" not in filled["text/plain"]


def test_a_browser_that_is_shown_again_shows_the_tree_as_it_is_then(nb):
    nb.run("widget = pt.browse(params)")
    nb.run("params = {'newer': np.ones(2)}")
    assert "newer" in nb.run("widget").displayed[0]["text/plain"]
    assert [row["name"] for row in nb["widget"]._first["rows"]] == ["newer"]
