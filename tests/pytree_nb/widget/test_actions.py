"""Actions, stores and memory, in a real IPython shell."""

import gc
import weakref

import numpy as np
import pytest
from widget_page import Page, RefusedError, browse

import pytree_nb as pt

RUN = """
store = pt.Store("run", best=("loss", "min"))
for step, loss in [(10, 3.0), (20, 1.0), (30, float("nan"))]:
    tree = pt.map(lambda x: x * loss, params, where="dense")
    store.save(tree, step, metrics={"loss": loss}, tags=["warm"] * (step == 10))
"""
MODEL = """
class Model:
    def __init__(self):
        self.w = np.ones(3)
    def state_dict(self):
        return {"w": self.w[:]}
    def load_state_dict(self, state):
        self.w[:] = state["w"]
model = Model()
"""


def test_map_previews_without_a_change_then_applies_and_is_undone(nb):
    before = nb["params"]
    page = browse(nb, "params")
    page.tick("=dense/kernel")
    form = {"expression": "x.astype('float16') * 2  # note", "into": "params"}
    (shown,) = page.act("map", "preview", **form)["leaves"]
    assert (shown["after"]["dtype"], shown["after"]["stats"]["mean"]) == ("float16", 5)
    assert nb["params"] is before
    page.act("map", **form)
    assert nb["params"]["dense"]["kernel"].tolist() == [[0, 2, 4], [6, 8, 10]]
    assert nb["params"]["dense"]["bias"] is before["dense"]["bias"]
    assert page.rows()["dense/kernel"]["dtype"] == "float16" and page.page()["notebook"]["undo"]
    page.ask("undo")
    assert nb["params"] is before
    assert page.rows()["dense/kernel"]["dtype"] == "float32"


def test_a_preview_that_writes_to_x_leaves_the_tree_alone(nb):
    page = browse(nb, "params")
    page.act("map", "preview", expression="np.negative(x, out=x)", into="params")
    assert nb["params"]["dense"]["bias"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "chosen",
    [["a"], ["a", "a.b"], ["!x"], ["*"], ["re:"], ['"q\\"\'"'], ["g/0", "g/1"], ["g/1", "a.b"]],
)
def test_the_line_shown_maps_exactly_the_selected_leaves(nb, chosen):
    nb["odd"] = {key: np.zeros(1) for key in ("a", "a.b", "!x", "*", "re:", "q\"'")}
    nb["odd"]["g"] = [np.zeros(1), np.zeros(1)]
    page = browse(nb, "odd")
    page.widget.selection = chosen
    line = page.act("map", expression="x + len(path)", into="out")["line"]
    applied = nb["out"]
    nb.run(line)
    for tree in (applied, nb["out"]):
        changed = {path: x[0] for path, x in pt.select(tree, None).items() if x[0]}
        assert changed == {path: len(path) for path in chosen}


def test_with_nothing_selected_an_action_takes_what_the_search_lists(nb):
    page = browse(nb, "params")
    page.page(query="kernel")
    assert page.act("map", "line", expression="-x", into="out") == {
        "line": 'out = pt.map(lambda x: -x, params, where="*kernel")',
        "scope": "2 listed leaves",
    }


@pytest.mark.parametrize(
    ("kind", "fields", "said"),
    [
        ("map", {"expression": "x +", "into": "params"}, "not an expression"),
        ("map", {"expression": "x * scale", "into": "params"}, "NameError.*'scale'"),
        ("map", {"expression": "x @ x", "into": "params"}, "(?s)ValueError.*dense/kernel"),
        ("map", {"expression": "x", "into": "a b"}, "no name for a variable"),
        ("save", {"path": "a.h5", "step": "3"}, "only a store has steps"),
        ("save", {"path": "a.pkl"}, r"ends in \.h5"),
        ("save", {"path": "run", "step": "-1"}, "whole number"),
        ("restore", {"source": "nowhere.h5", "into": "params"}, "no checkpoint at"),
        ("compare", {"other": "nowhere"}, "no checkpoint at"),
    ],
)
def test_a_failed_action_says_why_and_changes_nothing(nb, tmp_path, kind, fields, said):
    before = nb["params"]
    page = browse(nb, "params")
    with pytest.raises(RefusedError, match=said):
        page.act(kind, **fields)
    assert nb["params"] is before and not list(tmp_path.iterdir())
    assert not page.page()["notebook"]["undo"]


def test_untying_is_reported(nb):
    nb.run("w = np.ones(2); tied = {'a': w, 'b': w}")
    page = browse(nb, "tied")
    page.tick("=a")
    assert "tie" in page.act("map", expression="x * 2", into="out")["message"]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_saved_file_holds_the_selection_is_never_overwritten_and_is_undone(nb, name, tmp_path):
    page = browse(nb, "params")
    page.tick("/dense")
    line = page.act("save", path=f' "{name}" ')["line"]
    assert line == f'pt.save(params, "{name}", where="dense")'
    assert list(pt.open(name)) == ["dense/kernel", "dense/bias"]
    with pytest.raises(RefusedError, match="exists"):
        page.act("save", path=name)
    page.ask("undo")
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_undo_spares_a_file_that_was_written_again(nb, name):
    page = browse(nb, "params")
    page.act("save", path=name)
    pt.save({"newer": np.ones(1)}, name, overwrite=True)
    with pytest.raises(RefusedError, match="has changed since"):
        page.ask("undo")
    assert list(pt.open(name)) == ["newer"]


def test_a_saved_step_is_undone_alone(nb):
    nb.run(RUN)
    page = browse(nb, "params")
    with pytest.raises(RefusedError, match="store's path alone"):
        page.act("save", path="run@40")
    assert page.act("save", path="run", step="40")["line"] == 'pt.save(params, "run", step=40)'
    assert pt.Store("run").steps() == [10, 20, 30, 40]
    page.ask("undo")
    assert pt.Store("run").steps() == [10, 20, 30]


def test_a_save_does_not_push_out_the_undo_of_a_map(nb, tmp_path):
    before = nb["params"]
    page = browse(nb, "params")
    page.act("map", expression="-x", into="params")
    page.act("save", path="a.h5")
    for label in ("save to a.h5", "map into params"):
        assert page.page()["notebook"]["undo"] == label
        page.ask("undo")
    assert nb["params"] is before and not list(tmp_path.iterdir())


def test_undo_leaves_a_later_change_by_a_magic_alone(nb):
    page = browse(nb, "params")
    page.act("map", expression="-x", into="first")
    nb.run("%pytree map (lambda x: x) params -o second")
    with pytest.raises(RefusedError, match="Something else"):
        page.ask("undo")
    assert "first" in nb and "second" in nb


def test_a_store_lists_its_steps_and_a_leafs_history(nb):
    nb.run(RUN)
    page = browse(nb, "run")
    steps = page.ask("steps")["steps"]
    assert [(x["step"], x["metrics"], x["tags"], x["best"], x["nonfinite"]) for x in steps] == [
        (10, [["loss", 3]], ["warm"], False, 0),
        (20, [["loss", 1]], [], True, 0),
        (30, [["loss", "NaN"]], [], False, 2),
    ]
    points = page.ask("series", path="dense/bias", after=None)["points"]
    assert [(x["mean"], x["nonfinite"]) for x in points][:1] == [(3, 0)]
    (last,) = page.ask("series", path="dense/bias", after=20)["points"]
    assert (last["step"], last["mean"], last["nonfinite"]) == (30, None, 3)


def test_a_store_is_browsed_at_any_step_from_any_folder(nb, monkeypatch, tmp_path):
    nb.run(RUN)
    page = browse(nb, "run@best")
    assert page.page()["overview"]["title"] == "run@20"
    monkeypatch.chdir(tmp_path.parent)
    page.ask("go", step=10)
    assert page.rows()["dense/bias"]["mean"] == 3
    expression = page.ask("expression", path="dense/bias")["expression"]
    assert np.asarray(eval(expression)).tolist() == [3, 3, 3]


@pytest.mark.parametrize("other", ["10", "warm", "run@10", "'run@warm'"])
def test_a_step_is_compared_with_another(nb, other):
    nb.run(RUN)
    page = browse(nb, "run@20")
    page.act("compare", other=other)
    assert page.page()["overview"]["other"] == ["run@10", "run@20"]
    assert page.rows()["dense/bias"]["delta"] == 2
    page.ask("compare")
    assert page.page()["overview"]["other"] is None


def test_a_step_as_the_list_prints_it_comes_before_a_variable(nb):
    nb.run(RUN + "store.save(params, 2600, metrics={'loss': 2}); best = params")
    page = browse(nb, "run@10")
    for typed, title in [("2,600", "run@2600"), ("best", "run@20"), ("(best)", "best")]:
        said = page.act("compare", other=typed)["message"]
        assert page.page()["overview"]["other"][0] == title
        assert ("write (best)" in said) == (typed == "best")
    assert pt.open("run@2,600").step == 2600
    nb["store"].tag(10, "2,600")
    assert pt.open("run@2,600").step == 10


def test_a_file_named_like_a_variable_is_compared_as_a_file(nb):
    nb.run("pt.save(pt.map(lambda x: x * 4, params), 'params.h5')")
    page = browse(nb, "params")
    page.act("compare", other="params.h5")
    assert page.rows()["dense/bias"]["delta"] == 3


def test_refresh_finds_the_newest_step(nb):
    nb.run(RUN)
    page = browse(nb, "store")
    nb.run("store.save(params, 40)")
    assert page.page()["notebook"]["stale"]
    page.ask("refresh")
    fresh = page.page()
    assert (fresh["overview"]["step"], fresh["notebook"]["stale"]) == (40, False)


def test_a_subset_of_a_step_is_restored_into_a_variable_and_undone(nb):
    nb.run(RUN)
    before = nb["params"]
    page = browse(nb, "run@10")
    page.tick("=dense/bias")
    form = {"source": "run@10", "into": "params"}
    assert page.act("restore", "preview", **form)["text"] and nb["params"] is before
    line = page.act("restore", **form)["line"]
    assert line == 'params = pt.restore("run@10", like=params, where="dense/bias")'
    assert nb["params"]["dense"]["bias"].tolist() == [3, 3, 3]
    assert nb["params"]["dense"]["kernel"] is before["dense"]["kernel"]
    nb.run("%pytree undo")
    assert nb["params"] is before


def test_a_model_is_restored_in_place_and_undone(nb):
    nb.run(MODEL + "pt.save({'w': np.full(3, 4.0)}, 'a.h5')")
    model, page = nb["model"], browse(nb, "model")
    assert page.ask("expression", path="w")["expression"] == 'model.state_dict()["w"]'
    page.act("restore", source="a.h5", into="model")
    assert nb["model"] is model and page.rows()["w"]["mean"] == 4
    page.ask("undo")
    assert model.w.tolist() == [1, 1, 1] and page.rows()["w"]["mean"] == 1


@pytest.mark.parametrize(
    "call",
    [
        "%pytree browse big",
        "pt.browse(big)",
        "pt.browse(big['inner'])",
        "pt.browse({'wrapped': big}, big)",
        "%pytree browse big['inner'] big",
    ],
)
def test_the_widget_keeps_no_array_alive(nb, call):
    nb.run(MODEL + "big = {'inner': {'w': np.ones((9, 9)), 'model': model}}; del model")
    refs = [weakref.ref(x) for x in (nb["big"]["inner"]["w"], nb["big"]["inner"]["model"].w)]
    nb.run(f"widget = {call}")
    page = Page(nb["widget"])
    path = next(path for path, row in page.rows().items() if row.get("shape") == [9, 9])
    page.tile(path, (9, 9), side=page.ask("leaf", path=path)["views"][0][0])
    gc.disable()
    try:
        nb.run("del big")
        assert [ref() for ref in refs] == [None, None]
    finally:
        gc.enable()
    assert "no longer in memory" in page.ask("leaf", path=path)["sides"][0]["error"]


def test_a_tree_made_for_the_call_lasts_until_the_widget_is_closed(nb):
    nb.run(
        """
        import weakref
        refs = []
        def make():
            refs.append(weakref.ref(w := np.full((2, 2), 5.0)))
            return {"w": w}
        hooks = len(get_ipython().events.callbacks["post_run_cell"])
        widget = pt.browse(make())
        """
    )
    page = Page(nb["widget"])
    assert page.tile("w", (2, 2))["values"].tolist() == [[5, 5], [5, 5]]
    nb.run("widget.close()")
    assert nb["refs"][0]() is None
    assert len(nb.shell.events.callbacks["post_run_cell"]) == nb["hooks"]
