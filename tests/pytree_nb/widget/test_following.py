"""Every way in which a live tree can change under its browser, in a real IPython shell."""

import pytest
from widget_page import Page, RefusedError, browse

from pytree_nb._widget import follower

POISON = "params['dense']['bias'][0] = np.nan"


def notices(page):
    return " ".join(page.measured()["overview"]["notices"])


@pytest.fixture
def large(monkeypatch):
    """Every tree counts as too large to measure after each cell."""
    monkeypatch.setattr(follower, "QUICK_BYTES", 0)


def test_it_follows_a_variable_that_is_assigned_again(nb):
    page = browse(nb, "params")
    page.tick("=dense/bias")
    nb.run("params = pt.map(lambda x: x + 1, params)")
    assert page.messages[-1]["event"] == "stale"
    assert page.rows()["dense/bias"]["mean"] == 2
    assert page.widget.selection == ["dense/bias"]


@pytest.mark.parametrize(
    "call", ["%pytree browse ts.params", "pt.browse(ts.params, name='ts.params')"]
)
def test_it_follows_an_expression(nb, call):
    nb.run("from types import SimpleNamespace as State; ts = State(params=params)")
    nb.run(f"widget = {call}")
    page = Page(nb["widget"])
    assert page.rows()["dense/bias"]["mean"] == 1
    nb.run("ts = State(params={'dense': {'bias': np.full(3, 9.0)}})")
    assert page.rows()["dense/bias"]["mean"] == 9


@pytest.mark.parametrize(
    "sources", ["params", "before params", "'before.h5' params", "params before"]
)
def test_a_write_into_an_array_shows_after_the_cell(nb, sources):
    nb.run("before = pt.map(np.copy, params); pt.save(before, 'before.h5')")
    page = browse(nb, sources)
    assert page.measured()["overview"]["total"]["differing"] == 0
    nb.run("params['dense']['bias'][:] = 5")
    row = page.rows()["dense/bias"]
    assert row["mean"] == 5 if sources == "params" else row["delta"] == 4
    assert notices(page) == ""


def test_a_change_later_in_the_cell_that_shows_it_is_seen(nb, large):
    nb.run(f"widget = pt.browse(params); display(widget); {POISON}")
    page = Page(nb["widget"])
    assert page.measured()["overview"]["total"]["nan"] == 1 and notices(page) == ""


def test_a_large_tree_says_that_its_figures_may_be_old_until_it_is_read_again(nb, large):
    page = browse(nb, "params")
    assert notices(page) == ""
    nb.run(POISON)
    assert "are old if params has changed" in notices(page) and page.page()["notebook"]["stale"]
    page.ask("refresh")
    assert page.rows()["dense"]["nan"] == 1 and notices(page) == ""


def test_the_pane_agrees_with_its_heatmap_while_the_table_is_old(nb, large):
    page = browse(nb, "params")
    page.measured()
    nb.run(POISON, silent=True)
    assert page.ask("leaf", path="dense/bias")["sides"][0]["stats"]["nan"] == 1
    assert any(message.get("event") == "changed" for message in page.messages)
    assert "params has changed, so the table's figures are old" in notices(page)


def test_a_large_tree_is_followed_when_a_leaf_is_replaced_added_or_removed(nb, large):
    page = browse(nb, "params")
    page.measured()
    nb.run("params['dense']['bias'] = np.zeros(3, 'float32')")
    assert page.rows()["dense/bias"]["mean"] == 0
    nb.run("params['new'] = params['dense'].pop('kernel')")
    assert [path for path in page.rows() if "kernel" in path or path == "new"] == [
        "head/kernel",
        "new",
    ]


def test_after_del_it_says_so_and_follows_a_new_variable_of_that_name(nb):
    page = browse(nb, "params")
    page.measured()
    nb.run("del params, state")
    assert "params is no longer defined" in notices(page)
    with pytest.raises(RefusedError, match="params"):
        page.act("save", path="a.h5")
    nb.run("params = {'w': np.ones(2)}")
    assert list(page.rows()) == ["w"] and notices(page) == ""


def test_one_browser_sees_what_another_does(nb):
    first, second = browse(nb, "params"), browse(nb, "params")
    second.measured()
    second.messages.clear()
    first.act("map", expression="x * 3", into="params")
    assert second.messages == [{"event": "stale", "buffers": None}]
    assert second.rows()["dense/bias"]["mean"] == 3
    first.ask("undo")
    assert second.rows()["dense/bias"]["mean"] == 1


def test_a_tree_without_a_name_says_so_and_still_sees_writes(nb):
    nb.run("widget = pt.browse(params['dense'])")
    page = Page(nb["widget"])
    assert page.measured()["overview"]["kind"] == "dict, as it was passed"
    nb.run(POISON)
    assert page.rows()["bias"]["nan"] == 1


@pytest.mark.parametrize("how", ["refresh", "check"])
def test_a_deleted_step_of_a_comparison_is_not_swapped_for_another(nb, how):
    nb.run("run = pt.Store('run'); [run.save({'w': np.full(2, x)}, x) for x in (1, 2)]")
    page = browse(nb, "run@1 run@2")
    assert page.measured()["overview"]["total"]["differing"] == 1
    nb["run"].delete(1)
    page.ask(how)
    assert page.measured()["overview"]["other"] == ["run@1", "run@2"]
    assert "run@1 was deleted" in notices(page)


def test_a_tag_that_has_moved_is_followed_with_a_word(nb):
    nb.run("pt.Store('run').save(params, 1, tags=['good'])")
    page = browse(nb, "run@good")
    nb.run("pt.Store('run').save(params, 2); pt.Store('run').tag(2, 'good')")
    page.ask("refresh")
    assert notices(page) == "“good” is now step 2. It was step 1."


def test_a_file_that_is_written_again_is_shown_anew(nb):
    nb.run("pt.save({'w': np.ones(2)}, 'a.h5')")
    page = browse(nb, "'a.h5'")
    nb.run("pt.save({'v': np.ones(3)}, 'a.h5', overwrite=True)")
    page.ask("check")
    assert page.names() == ["v"] and "a.h5 was written again" in notices(page)


def test_a_watch_saves_what_the_browser_maps_and_undoes(nb):
    nb.run("%pytree watch params auto")
    page = browse(nb, "params")
    page.act("map", expression="x + 1", into="params")
    page.ask("undo")
    store = nb["pt"].Store("auto")
    assert [store.restore(step)["dense"]["bias"][0] for step in store.steps()] == [1, 2, 1]


def test_one_of_two_variables_is_followed_while_the_other_is_deleted(nb):
    nb.run("a, b = {'w': np.zeros(2)}, {'w': np.ones(2)}")
    page = browse(nb, "a b")
    nb.run("del a")
    nb.run("b = {'w': np.full(2, 5.0)}")
    assert page.rows()["w"]["mean"] == 5 and "b is shown alone" in notices(page)
    nb.run("a = {'w': np.full(2, 4.0)}")
    assert (page.rows()["w"]["delta"], notices(page)) == (1, "")
