"""What a watch, or a notebook that is run again, must never lose."""

import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb._namespace import changes
from pytree_nb.storage._open import store_use

FRESH = "state = {'w': np.zeros(2), 'step': 0}"
TRAIN = "state = {'w': state['w'] + 1, 'step': state['step'] + 1}"


def restart(nb, fresh=FRESH):
    """The extension keeps nothing across a reload, as across a restart."""
    nb.run(f"%reload_ext pytree_nb\n{fresh}")


def offered(cell):
    return [line.strip() for line in cell.text.splitlines() if line.startswith("  ")]


def trained_for(path="run"):
    store = pt.Store(path)
    return [store.restore(step)["step"] for step in store.steps()]


@pytest.mark.parametrize("options", ["", "--background", "--format hdf5"])
def test_a_watch_after_a_restart_keeps_the_trained_state_and_offers_it(nb, options):
    line = f"%pytree watch state run --keep-last 1 {options}"
    for code in (FRESH, line, TRAIN, TRAIN, TRAIN):
        nb.run(code)
    assert trained_for() == [3]
    restart(nb)
    (back,) = offered(nb.run(line))
    nb.run(TRAIN)
    assert trained_for() == [3, 1]
    nb.run(back)
    assert nb["state"]["w"].tolist() == [3, 3]
    nb.run(TRAIN)
    assert trained_for() == [3, 1, 4]


def test_a_second_restart_still_offers_the_trained_state(nb):
    line = "%pytree watch state run --keep-last 1"
    for code in (FRESH, line, TRAIN):
        nb.run(code)
    for _ in range(2):
        restart(nb)
        cell = nb.run(line)
    found = [nb.run(f"{back}\nstate['step']").value for back in offered(cell)]
    assert found == [0, 1]


def test_running_all_cells_again_with_no_restart_keeps_the_trained_state(nb):
    line = "%pytree watch state run --keep-last 1"
    for code in (FRESH, line, TRAIN, TRAIN):
        nb.run(code)
    (back,) = offered(nb.run(FRESH))
    for code in (line, TRAIN):
        assert not offered(nb.run(code))
    assert trained_for() == [2, 1]
    assert nb.run(f"{back}\nstate['step']").value == 2


def test_what_a_watch_found_outlasts_the_retention_of_other_writers(nb):
    for code in (FRESH, TRAIN, "%pytree save state run"):
        nb.run(code)
    restart(nb)
    nb.run("%pytree watch state run\n%pytree unwatch\n%pytree save state run --keep-last 1")
    pt.Store("run", keep_last=1).save(nb["state"])
    assert trained_for() == [1, 0]


def test_a_watch_prunes_no_earlier_step_whatever_its_options(nb):
    store = pt.Store("run", best=("loss", "min"))
    for step in range(3):
        store.save({"w": np.ones(2), "step": 10 + step}, metrics={"loss": step})
    restart(nb, f"{FRESH}\nstore = pt.Store('run', keep_last=1)")
    with pytest.warns(pt.PytreeWarning, match="now goes by"):
        nb.run("%pytree watch state run --keep-best 1 --best n=max --metric n=state['step']")
    for code in (TRAIN, "%pytree unwatch\n%pytree watch state (store)", TRAIN, TRAIN):
        nb.run(code)
    assert trained_for() == [10, 11, 12, 1, 3]
    nb.run("%pytree unwatch\n%pytree save state run")  # a store remembers no retention
    assert trained_for() == [10, 11, 12, 1, 3, 3]


@pytest.mark.parametrize("between, left", [("pass", [1, 3]), ("pt.restore('run')", [3])])
def test_running_the_line_again_begins_a_new_attempt_unless_after_a_restore(nb, between, left):
    line = "%pytree watch state run --keep-last 1"
    for code in (FRESH, line, TRAIN, between, line, TRAIN, TRAIN):
        nb.run(code)
    assert (trained_for(), pt.Store("run").tags()) == (left, {})


def test_a_restore_before_much_training_does_not_excuse_a_later_start_from_scratch(nb):
    line = "%pytree watch state run --keep-last 1"
    for code in (FRESH, line, "pt.restore('run')", TRAIN, TRAIN, f"{FRESH}\n{line}"):
        nb.run(code)
    assert trained_for() == [2, 0]


@pytest.mark.parametrize("line", ["watch state run", "save state run"])
def test_what_a_background_save_deletes_is_told_after_a_cell(nb, line):
    line = f"%pytree {line} --keep-last 1 --background"
    cells = FRESH, line, TRAIN, line, "pt.Store('run').wait()", "pass"
    told = "".join(nb.run(code).text for code in cells)
    assert told.count("pytree: the save of run@1 deleted step 0.") == 1


def test_a_watch_tells_what_it_deletes(nb):
    nb.run(f"{FRESH}\n%pytree watch state run --keep-last 1")
    assert nb.run(TRAIN).text == "pytree watch: saved state as run@1. Deleted step 0.\n"


def test_the_step_that_is_offered_after_a_divergence_is_the_last_finite_one(nb):
    line = "%pytree save state run --keep-last 1"
    nb.run(f"{FRESH}\n{TRAIN}\n{line}\n{TRAIN}\nstate['w'][0] = np.nan\n{line}")
    restart(nb)
    nb.run(*offered(nb.run(line)))
    assert nb["state"]["step"] == 1


def test_a_watch_leaves_steps_that_another_process_saved_meanwhile(nb, monkeypatch):
    nb.run(f"{FRESH}\n%pytree watch state run --keep-last 1")
    with monkeypatch.context() as other:
        other.setattr(store_use, "_USES", {})
        pt.Store("run").save({"step": 60})
    nb.run(TRAIN)
    nb.run(TRAIN)
    assert trained_for() == [60, 2]


def test_freeing_the_variable_does_not_push_out_its_last_step(nb):
    for code in (FRESH, "%pytree watch state run --keep-last 1", TRAIN):
        nb.run(code)
    assert "no longer holds arrays" in nb.run("state = None").stderr
    assert trained_for() == [1]


HOLDER = """
class Model:
    w = np.zeros(2)
    def state_dict(self): return {"w": self.w}
    def load_state_dict(self, state): self.w = state["w"]
model, other, step = Model(), Model(), 0
"""


@pytest.mark.parametrize("names", ["model", "model other", "model step"])
def test_the_offered_lines_load_objects_in_place_and_assign_the_rest(nb, names):
    line = f"%pytree watch {names} 'my $$run {{{{1}}}}'"
    nb.run(f"{HOLDER}\nmodel.w, step, earlier = np.ones(2), 4, 'mine'\n{line}")
    restart(nb, HOLDER)
    model = nb["model"]
    nb.run("\n".join(offered(nb.run(line))))
    assert nb["model"] is model and model.w.tolist() == [1, 1]
    assert (nb["step"], nb["earlier"]) == (4 if "step" in names else 0, "mine")


def test_a_step_that_does_not_fit_is_offered_under_another_name(nb):
    pt.Store("run").save({"step": 9, "history": [1, 2]})
    restart(nb)
    nb.run(*offered(nb.run("%pytree watch state run --keep-last 1")))
    nb.run(TRAIN)
    assert trained_for() == [9, 0, 1]
    nb.run(FRESH)
    assert (nb["earlier"], nb["state"]["step"]) == ({"step": 9, "history": [1, 2]}, 0)


def test_a_save_that_prunes_keeps_the_last_step_of_the_kernel_before(nb):
    line = "%pytree save state run --keep-last 1"
    assert nb.run(f"{FRESH}\n{line}\n{TRAIN}\n{line}").text.endswith("Deleted step 0.\n")
    restart(nb)
    (back,) = offered(nb.run(f"{line}\n{line}"))
    assert trained_for() == [1, 0]
    restart(nb)
    nb.run(line)
    assert trained_for() == [1, 0, 0]
    restart(nb)
    assert not offered(nb.run(f"{back}\n{TRAIN}\n{line}"))
    assert trained_for() == [0, 0, 2]
    restart(nb)
    assert not offered(nb.run(f"{line} --step 100"))


@pytest.mark.parametrize("first", ["%load_ext pytree_nb", "import os, pytree_nb as pt", None])
@pytest.mark.parametrize(
    "line",
    [
        "%pytree save state run --keep-last 1",
        "%pytree save state run --keep-last 1 --background",
        "%pytree watch state run --keep-last 1",
        "pt.Store('run', keep_last=1).save(state)",
    ],
)
def test_run_all_with_an_unseeded_model_keeps_the_trained_state(nb, first, line):
    fresh = "state = {'w': np.random.rand(2), 'step': 0}"
    if first is None:  # the model is made in the very first cell
        nb.shell.history_manager.input_hist_raw[1:] = []
    for steps in (3, 1, 1):
        last = "pass" if "watch" in line else line
        for code in filter(None, (first, fresh, line, *[TRAIN] * steps, last)):
            nb.run(code)
    assert trained_for() == [3, 1, 1]


def test_a_save_that_moves_the_only_tag_of_the_trained_step_still_keeps_it(nb):
    line = "%pytree save state run --keep-last 1 --tag final"
    nb.run(f"{FRESH}\n{TRAIN}\n{line}")
    restart(nb)
    nb.run(line)
    assert trained_for() == [1, 0]


@pytest.mark.parametrize("word", ["loss", "$loss", "loss.real", "(loss + 0)"])
def test_a_metric_that_is_no_number_is_left_out_and_stops_no_save(nb, word):
    cell = nb.run(f"{FRESH}\nlos = 1\n%pytree watch state run --metric loss={word} --metric n=2")
    assert "no metric loss" in cell.stderr and "Did you mean los?" in cell.stderr
    changed = ["0.5", "None", "'high'", "np.ones(2)", "{}; del loss", "0.25"]
    told = ["no metric loss" in nb.run(f"{TRAIN}; loss = {x}").stderr for x in changed]
    assert told == [False, True, False, False, False, False]
    rows = [(row["loss"], row["n"]) for row in pt.Store("run").log()]
    assert rows == [(loss, 2) for loss in (None, 0.5, None, None, None, None, 0.25)]


def test_a_change_outside_any_cell_is_saved_and_told_in_lines(nb, capsys):
    listeners = list(changes.listeners)
    nb.run(f"{FRESH}\n%pytree watch state run\n%pytree watch state run")
    assert changes.announce() == []
    nb["state"]["step"] = 1
    assert changes.announce()[0] == "pytree watch: saved state as run@1."
    assert nb.run("pass").text == ""
    nb["state"]["bad"] = object()
    assert "state was not saved" in changes.announce()[0]
    assert capsys.readouterr() == ("", "")
    assert trained_for() == [0, 1]
    nb.run("%pytree unwatch")
    assert changes.listeners == listeners


def test_a_change_that_is_announced_while_a_cell_runs_waits_for_its_end(nb):
    nb["announce"] = changes.announce
    nb.run(f"{FRESH}\n%pytree watch state run")
    nb.run("state['step'] = 1; announce(); state['step'] = 2")
    assert trained_for() == [0, 2]
