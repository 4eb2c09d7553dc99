"""The remedies that a form offers after an error, in a real IPython shell."""

import numpy as np
import pytest
from widget_page import browse, refusal

import pytree_nb as pt

OVERWRITE = {"overwrite": True}


@pytest.mark.parametrize(
    ("form", "saved"),
    [
        ({"path": "a.h5"}, "a.h5"),
        ({"path": "a.zarr"}, "a.zarr"),
        ({"path": "a.npz"}, "a.npz"),
        ({"path": "run", "step": "3"}, "run@3"),
    ],
)
def test_no_undo_deletes_what_an_overwrite_wrote(nb, form, saved):
    nb.run("tree = {'w': np.zeros(2)}")
    page = browse(nb, "tree")
    page.act("save", **form)
    nb.run("tree = {'w': np.ones(2)}")
    assert page.page()["notebook"]["undo"]
    error = refusal(page, "save", **form)
    assert "Pass “overwrite” to replace it" in str(error)
    assert error.retries == {"Retry with overwrite (cannot be undone)": OVERWRITE}
    done = page.act("save", options=OVERWRITE, **form)
    assert done["line"].endswith(", overwrite=True)") and "cannot be undone" in done["message"]
    assert not page.page()["notebook"]["undo"]
    assert "so it stays" in nb.mistake("%pytree undo")
    assert pt.restore(saved)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_checkpoint_that_is_saved_over_itself_is_shown_as_it_is_now(nb, name):
    pt.save({"a": np.ones(2), "b": np.full(2, 5.0)}, name)
    page = browse(nb, name)
    page.tick("=b")
    page.act("save", options=OVERWRITE, path=name)
    assert list(page.rows()) == ["b"]
    assert page.tile("b", (1, 2), axes=[None, 0], index=[0])["texts"] == ["5.0", "5.0"]


def test_an_overwrite_that_the_library_refuses_is_not_offered_again(nb, tmp_path):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr" / "notes.txt").write_text("mine")
    error = refusal(browse(nb, "params"), "save", options=OVERWRITE, path="a.zarr")
    assert "“overwrite” does not replace it" in str(error) and not error.retries
    assert (tmp_path / "a.zarr" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("saved", "label", "added", "expected"),
    [
        ({"a/w": "f8", "a/b": "f4"}, "cast", "cast=True", [1, 1]),
        ({"a/w": "f4"}, "partial restore", "strict=False", [1, 0]),
        ({"z/w": "f4", "z/b": "f4"}, "rename z/ → a/", 'rename={"z/": "a/"}', [1, 1]),
        ({"a/w": "f4", "a/b": "f4", "x/y": "i8"}, "leaves !x", 'where=["!x"]', [1, 1]),
    ],
)
@pytest.mark.filterwarnings("ignore::pytree_nb.PytreeWarning")
def test_a_retry_of_a_restore_does_what_its_line_does(nb, saved, label, added, expected):
    tree = {}
    for path, dtype in saved.items():
        tree.setdefault(path[0], {})[path[2]] = np.ones(2, dtype)
    pt.save(tree, "a.h5")
    nb.run("tree = {'a': {'w': np.zeros(2, 'f4'), 'b': np.zeros(2, 'f4')}}")
    page, form = browse(nb, "tree"), {"source": "a.h5", "into": "tree"}
    error = refusal(page, "restore", **form)
    assert f"“{label}”" in str(error) and "=" not in str(error)
    line = page.act("restore", options=error.retries[f"Retry with {label}"], **form)["line"]
    assert line == f'tree = pt.restore("a.h5", like=tree, {added})'
    assert [x[0] for x in nb["tree"]["a"].values()] == expected
    page.ask("undo")
    assert [x[0] for x in nb["tree"]["a"].values()] == [0, 0]
    nb.run(line)
    assert [x[0] for x in nb["tree"]["a"].values()] == expected


def test_remedies_that_go_together_have_one_button(nb):
    pt.save({"module": {"w": np.ones(2), "b": np.ones(3)}}, "a.h5")
    nb.run("tree = {'w': np.zeros(2), 'b': np.zeros(3), 'extra': np.zeros(9)}")
    error = refusal(browse(nb, "tree"), "restore", source="a.h5", into="tree")
    assert list(error.retries.values()) == [{"rename": {"module/": ""}, "strict": False}]


def test_a_second_retry_keeps_the_options_of_the_first(nb):
    pt.save({"w": np.ones(2)}, "a.h5")
    nb.run("tree = {'w': np.zeros(2, 'f4'), 'b': np.zeros(3)}")
    page, form = browse(nb, "tree"), {"source": "a.h5", "into": "tree"}
    cast = refusal(page, "restore", **form).retries["Retry with cast"]
    both = refusal(page, "restore", options=cast, **form).retries["Retry with partial restore"]
    assert both == {"cast": True, "strict": False}
    assert "restored in part" in page.act("restore", options=both, **form)["message"]
    assert [x[0] for x in nb["tree"].values()] == [1, 0]


def test_a_remedy_without_a_control_is_said_to_be_python(nb):
    nb.run("tree = {'w': np.ones(2)}\npt.save({'w': np.ones(3)}, 'a.h5')")
    error = refusal(browse(nb, "tree"), "restore", source="a.h5", into="tree", like=True)
    assert "resize=True (in a line of Python)" in str(error)
    assert not any("resize" in options for options in error.retries.values())


def test_a_save_is_retried_without_the_leaves_that_cannot_be_stored(nb):
    nb.run("tree = {'w': np.ones(2), 'odd': object()}")
    page = browse(nb, "tree")
    (options,) = refusal(page, "save", path="a.h5").retries.values()
    nb.run(page.act("save", options=options, path="a.h5")["line"].replace("a.h5", "b.h5"))
    assert list(pt.open("a.h5")) == list(pt.open("b.h5")) == ["w"]


def test_a_remedy_that_is_a_field_of_the_form_is_named_so(nb):
    pt.Store("run").save({"w": 1})
    page = browse(nb, "params")
    assert str(refusal(page, "save", path="run@4")).endswith("the step with the step field.")
    assert "the step field" in page.act("save", "line", path="run@4")["lacking"]


def test_a_form_takes_no_option_of_another(nb, tmp_path):
    error = refusal(browse(nb, "params"), "save", options={"cast": True}, path="a.h5")
    assert "takes no option 'cast'" in str(error) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("into", ["params", "restored"])
def test_a_saved_selection_is_restored_from_its_own_browser(nb, into):
    page = browse(nb, "params")
    page.tick("/dense")
    page.act("save", path="dense.h5")
    nb.run("params = pt.map(np.zeros_like, params)")
    saved, form, options = browse(nb, "dense.h5"), {"source": "dense.h5", "into": into}, {}
    if into == "params":
        options = refusal(saved, "restore", **form).retries["Retry with partial restore"]
    saved.act("restore", options=options, **form)
    assert nb[into]["dense"]["bias"].tolist() == [1, 1, 1]


def test_a_preview_shows_each_dtype_and_a_form_says_which_side_it_is_for(nb):
    nb.run("a = {i: np.ones(2, 'f4' if i < 8 else 'i8') for i in range(9)}; b = dict(a)")
    page, form = browse(nb, "a b"), {"expression": "x * 0.5", "into": "c"}
    assert [x["path"] for x in page.act("map", "preview", **form)["leaves"]] == list("0123458")
    assert page.act("map", "line", **form)["scope"] == "all 9 leaves of a"
