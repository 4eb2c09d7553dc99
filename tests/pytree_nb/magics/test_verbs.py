"""show, map, select, diff, check, ls, browse and undo, and where results go."""

import gc
import threading
import weakref

import ipywidgets
import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb._display import progress_bars
from pytree_nb._display.progress_bars import DELAY

HOLDER = """
class Model:
    def __init__(self, value):
        self.w = np.full(3, value, "float32")
    def state_dict(self):
        return {"w": self.w}
    def load_state_dict(self, state):
        self.w[...] = state["w"]
model = Model(1)
pt.save(Model(5), "five.h5")
"""


@pytest.mark.parametrize("line", ["state", "diff params state", "check state", "ls"])
def test_static_output_is_text_and_html_even_in_the_middle_of_a_cell(nb, line):
    (data,) = nb.run(f"%pytree {line}\npass").displayed
    assert set(data) == {"text/plain", "text/html"}
    assert "<script" not in data["text/html"]


def test_an_assigned_result_is_returned_and_not_shown(nb):
    cell = nb.run('half = %pytree map (lambda x: x.astype("float16")) params --where *kernel')
    assert cell.text == ""
    assert nb["half"]["dense"]["kernel"].dtype == np.float16
    assert nb["half"]["dense"]["bias"] is nb["params"]["dense"]["bias"]
    assert nb["params"]["dense"]["kernel"].dtype == np.float32


@pytest.mark.parametrize(
    "code",
    [
        "%pytree map np.negative params",
        "%pytree restore m.h5",
        "%pytree select params *kernel",
        "%%pytree map params\n-x",
        "%time %pytree map np.negative params",
        "%%time\n%pytree restore m.h5",
    ],
)
def test_a_tree_that_is_not_kept_is_summed_up_with_a_hint_and_stays_out_of_out(nb, code):
    pt.save(nb["params"], "m.h5")
    cell = nb.run(code)
    assert "-o NAME" in cell.text
    assert "[2, 3]" in cell.text
    assert cell.value is None
    assert nb["Out"] == {}


def test_a_bound_tree_stays_out_of_out(nb):
    cell = nb.run("%pytree map np.negative params -o minus")
    assert cell.text.startswith("minus: 3 leaves, 48 B")
    assert nb["minus"]["dense"]["bias"].tolist() == [-1, -1, -1]
    assert nb["Out"] == {}


@pytest.mark.parametrize(
    "code",
    [
        "%pytree big",
        "%pytree big -o view",
        "%pytree check big",
        "%pytree diff big params",
        "%pytree ls",
        "%pytree save big m.h5",
        "%pytree save big run",
        "%pytree watch big run",
        "%pytree big --where nope",
        "%pytree map (lambda x: x.nope) big",
        "%%pytree map big\nx.nope",
        "%pytree restore missing.h5 --like big",
    ],
)
def test_no_line_keeps_an_array_alive(nb, code):
    nb["big"] = {"w": np.ones(100)}
    array = weakref.ref(nb["big"]["w"])
    nb.attempt(code)
    nb.run("del big")
    if array() is not None:
        gc.collect()
    assert array() is None


def test_map_takes_several_trees_and_paths(nb):
    nb.run("%pytree map (lambda path, a, b: a + b + len(path)) params params --with-path -o out")
    assert nb["out"]["dense"]["bias"].tolist() == [2 + len("dense/bias")] * 3


def test_a_warning_shows_at_each_use_and_quotes_no_source(nb):
    nb.run("w = np.ones(3); tied = {'a': w, 'b': w}")
    with pytest.warns(UserWarning, match="no longer tied") as caught:
        nb.run("%pytree map np.negative tied --where a -o out\n" * 2)
    assert [warning.filename for warning in caught] == ["%pytree"] * 2


@pytest.mark.parametrize(
    ("body", "bias", "head"),
    [
        ("x * 2", 2, 1),
        ("    x * 2  # indented", 2, 1),
        ("x * factor", 10, 5),
        ("x *= 4", 4, 2),
        ("x = x + 1", 2, 1.5),
        ("x[...] = 3", 3, 3),
        ("np.copyto(x, 6)\nx", 6, 6),
        ("np.add(x, 1, x)", 2, 1.5),
        ("scratch = x * 2\nreturn scratch", 2, 1),
        ('x * 0 if path.startswith("head") else x', 1, 0),
        ('if "head" in path:\n    x * 0\nelse:\n    x + 8', 9, 0),
        ('if "head" in path:\n    x * 0', 1, 0),
    ],
)
def test_a_cell_is_a_function_of_x_and_path_that_leaves_its_input_alone(nb, body, bias, head):
    nb["factor"] = 10
    nb.run(f"%%pytree map params -o out\n{body}")
    assert nb["out"]["dense"]["bias"].tolist() == [bias] * 3
    assert nb["out"]["head"]["kernel"].tolist() == [[head]] * 3
    assert nb["params"]["dense"]["bias"].tolist() == [1, 1, 1]
    assert "scratch" not in nb


def test_a_cell_sees_further_trees_as_y_and_z(nb):
    nb.run("a, b, c = ({'w': np.full(2, n)} for n in (1, 20, 300))")
    nb.run("%%pytree map a b c -o out\nx + y + z")
    assert nb["out"]["w"].tolist() == [321, 321]


@pytest.mark.parametrize("body", ["x * 2", "x * 2 if path == 'c' else x"])
def test_a_cell_keeps_ties(nb, body):
    nb.run("w = np.ones(3); tied = {'a': w, 'b': w, 'c': np.ones(3)}")
    nb.run(f"%%pytree map tied -o out\n{body}")
    assert nb["out"]["a"] is nb["out"]["b"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%pytree map params -o out\ny = 1\nx.nope", "AttributeError on line 3 of the cell"),
        ("%%pytree map params -o out\nx +", "SyntaxError on line 2"),
        ("%%pytree map params -o out\n# nothing", "The cell is empty"),
        ("%%pytree map params -o out\nx.fill(0)", "The cell gave None"),
        ("%%pytree map params -o out\nyield x", "yield"),
        ("%%pytree save params m.h5\nx", "Only map and remap have a cell form"),
    ],
)
def test_a_faulty_cell_says_where_and_changes_nothing(nb, code, message):
    assert message in nb.mistake(code)
    assert "out" not in nb
    assert nb["params"]["dense"]["kernel"].sum() == 15


def test_select_gives_the_leaves_by_path(nb):
    nb.run("%pytree select state *kernel !*head* -o chosen")
    assert list(nb["chosen"]) == ["params/dense/kernel"]
    assert nb["chosen"]["params/dense/kernel"] is nb["params"]["dense"]["kernel"]


def test_diff_takes_selectors_and_tolerances(nb):
    nb.run("moved = pt.map(lambda x: x + 0.25, params)")
    nb.run("found = %pytree diff params moved --where *bias")
    assert {path: x.max_abs for path, x in nb["found"].changed.items()} == {"dense/bias": 0.25}
    nb.run("found = %pytree diff params moved --atol 3e-1")
    assert not nb["found"]
    nb.run("found = %pytree diff params moved --where *bias --rtol 0.5")
    assert not nb["found"]


def test_check_names_the_leaf_with_a_nan(nb):
    nb.run("params['dense']['kernel'][0, 0] = np.nan\nfound = %pytree check params --where dense")
    assert [(x.path, x.kind) for x in nb["found"]] == [("dense/kernel", "nan")]


def test_ls_lists_what_holds_arrays_largest_first(nb):
    nb.run("""
        big, number, names = np.zeros(1000), 3, ["a"]
        loop = []; loop.append(loop)
        _private = params
        store = pt.Store("run"); store.save(params)
        del state
        found = %pytree ls
    """)
    rows = [(row["name"], row.get("nbytes")) for row in nb["found"].records()]
    assert rows == [("big", 8000), ("params", 48), ("store", None)]


@pytest.mark.parametrize("words", ["state", "run", "run@0 state"])
def test_browse_displays_one_widget(nb, words):
    pt.Store("run").save(nb["state"])
    _, data = nb.run(f"%pytree browse {words} -o widget").displayed
    assert isinstance(nb["widget"], ipywidgets.DOMWidget)
    assert data["application/vnd.jupyter.widget-view+json"]["model_id"] == nb["widget"].model_id
    nb["widget"].close()


def test_undo_gives_a_variable_its_earlier_value_once(nb):
    before = nb["params"]
    nb.run("%pytree map np.negative params -o params")
    assert nb["params"] is not before
    assert "params has its earlier value" in nb.run("%pytree undo").text
    assert nb["params"] is before
    assert "nothing to undo" in nb.mistake("%pytree undo")


def test_undo_removes_a_new_variable_and_outlasts_a_failed_line(nb):
    nb.run("%pytree map np.negative params -o fresh")
    nb.mistake("%pytree restore missing.h5 -o other")
    nb.run("%pytree undo")
    assert "fresh" not in nb


def test_undo_spares_newer_work_unless_forced(nb):
    before = nb["params"]
    nb.run("%pytree map np.negative params -o params")
    nb.run("trained = params = pt.map(np.abs, params)")
    assert "--force" in nb.mistake("%pytree undo")
    assert nb["params"] is nb["trained"]
    nb.run("%pytree undo --force")
    assert nb["params"] is before


def test_undo_spares_newer_work_at_the_address_of_the_old(nb):
    nb.run("%pytree map np.negative params -o params")
    nb["address"] = id(nb["params"])
    nb.run("del params; many = [{} for _ in range(1000)]")
    nb.run("params = next((x for x in many if id(x) == address), many[0])")
    assert "--force" in nb.mistake("%pytree undo")


@pytest.mark.parametrize("rest", ["", "-o model"])
def test_undo_takes_back_a_load_in_place(nb, rest):
    nb.run(HOLDER)
    model = nb["model"]
    nb.run(f"%pytree restore five.h5 --like model {rest}")
    assert model.w.tolist() == [5, 5, 5]
    nb.run("%pytree undo")
    assert nb["model"] is model
    assert model.w.tolist() == [1, 1, 1]


def test_undo_spares_training_done_since_a_load_in_place(nb):
    nb.run(HOLDER)
    nb.run("%pytree restore five.h5 --like model")
    nb.run("model.w += 1")
    assert "--force" in nb.mistake("%pytree undo")
    assert nb["model"].w.tolist() == [6, 6, 6]
    nb.run("%pytree undo --force")
    assert nb["model"].w.tolist() == [1, 1, 1]


def test_long_work_shows_a_progress_bar_and_short_work_none(nb, monkeypatch):
    monkeypatch.setattr(progress_bars, "DELAY", DELAY)  # the users' one, not the test shell's
    assert "%|" not in nb.run("%pytree map np.negative params -o out").text
    monkeypatch.setattr(progress_bars, "DELAY", 0)
    threads = threading.active_count()
    assert "%|" in nb.run("%pytree map np.negative params -o out").text
    assert "%|" in nb.run("%pytree save params m.h5").text
    assert threading.active_count() == threads


def test_an_interrupt_stays_an_interrupt_and_binds_nothing(nb):
    nb.run("def stop(x): raise KeyboardInterrupt")
    assert type(nb.attempt("%pytree map stop params -o out").error) is KeyboardInterrupt
    assert "out" not in nb


def test_reloading_leaves_one_of_each_hook_and_unloading_none(nb):
    def hooks():
        return tuple(len(nb.shell.events.callbacks[x]) for x in ("pre_run_cell", "post_run_cell"))

    loaded = hooks()
    cell = nb.run("%reload_ext pytree_nb\n%reload_ext pytree_nb")
    assert cell.text + cell.stderr == ""
    assert hooks() == loaded
    assert "3 leaves" in nb.run("%pytree params").text
    nb.run("%unload_ext pytree_nb")
    assert hooks() == (loaded[0] - 1, loaded[1] - 1)
    assert nb.shell.Completer.completions.__self__ is nb.shell.Completer
    assert "%pytree restore" not in nb.complete("%pytree res")
    assert "not found" in nb.mistake("%pytree params")
