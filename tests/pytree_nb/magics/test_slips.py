"""Mistakes that people make at the keyboard, and what must not pass in silence."""

import os

import numpy as np
import pytest

import pytree_nb as pt


def test_a_slip_is_answered_with_its_remedy_and_writes_nothing(nb):
    nb.run("%pytree save state m.h5")
    before = sorted(os.listdir())
    remedies = {
        "Save state a.h5": "Did you mean save?",
        "frobnicate state": "frobnicate is no verb.",
        "state --where *kernel *bias": "but got 2 words",
        "save state \N{LEFT DOUBLE QUOTATION MARK}q.h5\N{RIGHT DOUBLE QUOTATION MARK}": "quotes",
        "save state m.h5 \N{EM DASH}overwrite": "The last word is the destination",
        "save state m.h5 overwrite=True": "The last word is the destination",
        "save state m.h5 --overwite": "Did you mean --overwrite?",
        "save m.h5 state": "%pytree save state m.h5",
        r"save state my\ model.h5": "in quotes",
        r"restore my\ model.h5": "in quotes",
        "save state m.zar": ".zarr",
        "save state m.H55": ".h5",
        "save state m.pt": "Cannot write m.pt",
        "restore m": "Did you mean m.h5?",
        "restore m.h5 --step 300": "runs/exp@1200",
        "save state run --metric loss=0.1 acc=0.9": "The last word is the destination",
        "save state run --metric loss 0.3": "--metric takes NAME=NUMBER",
        "map (lambda path, x: x) params": "--with-path",
        "verify state": "%pytree check state",
    }
    for line, remedy in remedies.items():
        assert remedy in nb.mistake(f"%pytree {line}"), line
    assert sorted(os.listdir()) == before


def test_a_function_on_the_line_of_a_cell_map_is_refused(nb):
    for function in ("np.abs", "(lambda x: x)"):
        assert "use one %" in nb.mistake(f"%%pytree map {function} params\nx")


def test_names_that_only_resemble_a_slip_are_paths(nb):
    for word in ("lr0.001", "v1.5", "step=4/run", "step=3.zarr", '"step=3"', "m.zar/"):
        nb.run(f"%pytree save state {word}")
        assert pt.restore(word.strip('"'))["step"] == 7


def test_a_number_may_be_an_expression_that_starts_at_a_variable(nb):
    nb["loss"] = np.float32(0.25)
    nb.run('%pytree save state run --step state["step"] --metric loss=loss.item()')
    assert (pt.open("run").step, pt.open("run").metrics) == (7, {"loss": 0.25})


def test_verify_says_how_much_it_checked(nb):
    np.savez("other.npz", w=np.ones(2))
    text = nb.run("%pytree verify other.npz").text
    assert "Only that was checked" in text and "sound" not in text
    nb.run("%pytree save state run\n%pytree save state run")
    assert nb.run("%pytree verify run").text == "run is sound: 2 steps.\n"
    assert nb.run("%pytree verify run@1").text == "Step 1 of run@1 is sound.\n"


def test_copying_a_step_names_what_stays_behind(nb):
    nb.run("%pytree save state run --step 12 --metric loss=0.5")
    with pytest.warns(UserWarning, match=r"step number \(12\) or metrics \(loss=0.5\)"):
        nb.run("%pytree save run@12 m.h5")
    with pytest.warns(UserWarning, match=r"source's metrics \(loss=0.5\)"):
        nb.run("%pytree save run@12 other")


def test_replacing_a_model_by_its_state_dict_is_pointed_out(nb):
    nb.run(
        """
        class Model:
            def state_dict(self): return {"w": np.ones(2)}
            def load_state_dict(self, state): pass
        model = Model()
        %pytree save model m.h5
        """
    )
    assert "no longer" not in nb.run("%pytree restore m.h5 --like model -o model").text
    for line in ("restore m.h5", "map np.abs model"):
        assert "no longer the Model" in nb.run(f"%pytree {line} -o model\n%pytree undo").text


def test_the_log_of_one_step_is_answered_with_the_store(nb):
    nb.run("%pytree save state run --step 5")
    assert "Leave out @5" in nb.mistake("%pytree log run@5")


def test_a_long_mismatch_names_no_attribute_of_an_error(nb):
    nb.run("%pytree save ({'k' * n: n for n in range(1, 61)}) m.h5")
    message = nb.mistake("%pytree restore m.h5 --like ({'k': 0})")
    assert "and 9 more\n" in message


def test_a_misspelt_path_or_name_is_answered_with_the_near_one(nb):
    pt.Store("runs/exp").save(nb["state"], 5, tags="warm")
    pt.Store("my runs/first").save(nb["state"])
    pt.Store("trial").save(nb["state"])
    pt.save(nb["state"], "model.h5")
    open("modle.py", "w").close()
    nb.run("import types; box, loss = types.SimpleNamespace(weights=params), 0.5")
    meant = {
        "runs/exq": "runs/exp",
        "runs/exp@wram": "warm",
        "runs/exp/5": "runs/exp@5",
        "runs/exp:latest": "runs/exp@latest",
        "tiral": "trial",
        "modle.h5": "'model.h5'",
        "model.h": "model.h5",
        '"my runs/frist"': "'my runs/first'",
        "log runs/exq": "runs/exp",
        'log "runs/exq"': "'runs/exp'",
        "diff state runs/exq@5": "runs/exp@5",
        "restore model.h5 --like stat": "state",
        'stat["params"]': "state",
        'state["params"]["haed"]': "head",
        "box.wieghts": "weights",
        "map np.negativ params": "negative",
        "save state run --metric loss=los": "loss",
        "save state m-{los}.h5": "loss",
    }
    for line, near in meant.items():
        message = nb.mistake(f"%pytree {line}")
        assert f"Did you mean {near}?" in message and "NameError" not in message, line
        if "/" in near or near.endswith(".h5'"):
            nb.run(f"%pytree show {near}")
    hub = "For a model on the Hub, write hf://other/place"
    assert nb.mistake("%pytree other/place") == f"There is no file or store other/place. {hub}"


def test_a_path_after_a_variable_is_answered_with_a_selector_that_runs(nb):
    for word in ("state/params/dense", "params.dense"):
        words = nb.mistake(f"%pytree {word}").partition("write ")[2]
        assert len(nb.run(f"x = %pytree select {words}\nx").value) == 2
    assert "--where" not in nb.mistake("%pytree params/den")


@pytest.mark.parametrize("earlier", ["pass", "x = np.ones(3)"])
def test_a_body_in_place_of_a_function_is_answered_with_an_example(nb, earlier):
    nb.run(earlier)
    for body in ("x*2", "np.abs(x)", "*2", "x:x*2"):
        assert "(lambda x: x * 2)" in nb.mistake(f"%pytree map {body} params")


def test_an_expression_that_gives_a_function_is_no_body(nb):
    nb.run("x = 3\ndef times(n): return lambda a: a * n")
    for function in ("times(x)", "[times(k) for k in (3,)][0]", "(None or (lambda a: a * x))"):
        nb.run(f"%pytree map {function} params -o out")
        assert nb["out"]["dense"]["bias"].tolist() == [3, 3, 3]
