"""save, restore, verify, log and watch."""

import os
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import pytree_nb as pt


@pytest.mark.parametrize(
    ("name", "plain"), [("m.h5", h5py.File), ("m.zarr", zarr.open_group)], ids=["hdf5", "zarr"]
)
@pytest.mark.parametrize("option", ["", "--compress"])
def test_a_saved_tree_comes_back_and_plain_readers_see_it(nb, name, plain, option):
    said = nb.run(f"%pytree save state {name} {option}").text
    assert said == f"Saved state to {name}: 4 leaves, 48 B.\n"
    assert plain(name, mode="r")["params/dense/kernel"][...].tolist() == [[0, 1, 2], [3, 4, 5]]
    nb.run(f"back = %pytree restore {name}")
    np.testing.assert_equal(nb["back"], nb["state"])
    assert "is sound" in nb.run(f"%pytree verify {name}").text


def test_several_variables_are_saved_under_their_names(nb):
    nb.run("step, note = 3, 'm.h5'\n%pytree save params step note run.h5")
    np.testing.assert_equal(
        pt.restore("run.h5"), {"params": nb["params"], "step": 3, "note": "m.h5"}
    )


def test_save_takes_a_selector_and_metadata(nb):
    nb.run('%pytree save params m.h5 --where head --metadata note="a b" --metadata rate=(1 / 4)')
    assert list(pt.open("m.h5")) == ["head/kernel"]
    assert pt.open("m.h5").metadata == {"note": "a b", "rate": 0.25}


def test_saving_a_checkpoint_converts_it(nb):
    nb.run("%pytree save state m.h5\n%pytree save m.h5 m.zarr")
    np.testing.assert_equal(pt.restore("m.zarr"), nb["state"])


@pytest.mark.parametrize("place", ["m.h5", "run --step 1"])
def test_nothing_is_overwritten_unless_asked(nb, place):
    name = place.split()[0]
    nb.run(f"%pytree save state {place}")
    assert "--overwrite" in nb.mistake(f"%pytree save params {place}")
    assert "step" in pt.restore(name)
    nb.run(f"%pytree save params {place} --overwrite")
    assert list(pt.restore(name)) == ["dense", "head"]


def test_a_checkpoint_can_be_saved_over_itself(nb):
    nb.run("%pytree save params m.h5")
    nb.run("lazy = pt.map(np.negative, pt.open('m.h5'))\n%pytree save lazy m.h5 --overwrite")
    assert pt.restore("m.h5")["dense"]["bias"].tolist() == [-1, -1, -1]


@pytest.mark.parametrize("kind", ["zarr", "hdf5"])
def test_a_destination_with_no_suffix_is_a_store(nb, kind):
    nb.run(f"""
        for step, loss in ((10, 0.9), (20, 0.2), (30, 0.5)):
            state["step"] = step
            %pytree save state runs/exp --step step --metric loss=$loss --best loss=min --format {kind}
        last = %pytree save params runs/exp --tag final --metric loss=(1 / 2) --metric acc=1e-1
        log = %pytree log runs/exp
    """)  # noqa: E501
    assert pt.Store("runs/exp").format == kind
    assert nb["last"] == 31
    rows = [(row["step"], row["loss"], row["tags"]) for row in nb["log"].records()]
    assert rows == [(10, 0.9, []), (20, 0.2, []), (30, 0.5, []), (31, 0.5, ["final"])]
    for ref, step in (("best", 20), ("10", 10), ("{step}", 30)):
        nb.run(f"%pytree restore runs/exp@{ref} -o back")
        assert nb["back"]["step"] == step
    for source in ("runs/exp", "runs/exp/", "runs/exp@final", "runs/exp@latest"):
        nb.run(f"%pytree restore {source} -o back")
        assert list(nb["back"]) == ["dense", "head"]
    assert "nope" in nb.mistake("%pytree restore runs/exp@nope")
    assert "--step" in nb.mistake("%pytree save state runs/exp@40")


def test_a_store_with_no_best_step_names_the_option(nb):
    nb.run("%pytree save params run")
    assert "--best" in nb.mistake("%pytree run@best")


def test_a_step_can_hold_a_selection(nb):
    nb.run("%pytree save params run --where head")
    assert list(pt.open("run")) == ["head/kernel"]


def test_retention_options_reach_the_store(nb):
    nb.run("for _ in range(6):\n    %pytree save state run --keep-last 2 --keep-every 3")
    assert pt.Store("run").steps() == [0, 3, 4, 5]


def test_a_store_object_keeps_its_own_retention(nb):
    nb.run("store = pt.Store('run', keep_last=1)" + "\n%pytree save state (store)" * 2)
    assert nb["store"].steps() == [1]
    assert "1 step" in nb.run("%pytree log store").text


def test_a_destination_that_is_also_a_variable_is_a_path_and_says_so(nb):
    assert "state is taken as a path" in nb.run("%pytree save params state").text
    assert list(pt.restore("state")) == ["dense", "head"]


def test_a_background_save_holds_the_values_at_the_call(nb):
    nb.run("%pytree save params run --background\nparams['dense']['bias'][:] = 9")
    nb.run("%pytree restore run -o back")
    assert nb["back"]["dense"]["bias"].tolist() == [1, 1, 1]


def test_a_failed_background_save_is_reported_once_after_a_cell(nb, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    nb.run("%pytree save params run")
    nb["tab"] = nb.complete  # a key press must not swallow the failure
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(os, "fdatasync", full)
    cell = nb.run("""
        import threading
        before = set(threading.enumerate())
        %pytree save state run --background
        for thread in set(threading.enumerate()) - before:
            if thread.name == "pytree-nb save":
                thread.join()
        assert tab("%pytree run --where h") and tab("%pytree run@l")
    """)
    assert "background save of run@1 failed" in cell.stderr
    assert "No space left" in cell.stderr
    assert nb.run("pass").stderr == ""
    assert "No space left" in nb.mistake("%pytree log run")


def test_restore_takes_every_matching_option(nb):
    nb.run("""
        %pytree save params m.h5
        like = {"body": {"kernel": np.zeros((2, 3), "float16"), "bias": np.zeros(3, "float16")},
                "new": np.zeros(2)}
    """)
    line = "%pytree restore m.h5 --like like --rename dense=body -o out"
    message = nb.mistake(line)
    assert "head/kernel" in message and "new" in message
    assert "--cast" in nb.mistake(f"{line} --where body")
    assert "--no-strict" in nb.mistake(f"{line} --cast")
    assert "out" not in nb
    nb.run(f"{line} --where body --cast --to numpy --no-verify")
    assert nb["out"]["body"]["bias"].tolist() == [1, 1, 1]
    assert nb["out"]["body"]["bias"].dtype == np.float16
    with pytest.warns(UserWarning, match="new"):
        nb.run(f"{line} --no-strict --cast")
    assert nb["out"]["new"] is nb["like"]["new"]
    assert nb["like"]["body"]["bias"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("saved", "wanted"), [("module.", ""), ("", "_orig_mod.")])
def test_the_rename_that_an_error_offers_can_be_pasted(nb, saved, wanted):
    pt.save({f"{saved}a.weight": np.ones(2), f"{saved}b.weight": np.ones(3)}, "m.h5")
    nb["like"] = {f"{wanted}a.weight": np.zeros(2), f"{wanted}b.weight": np.zeros(3)}
    message = nb.mistake("%pytree restore m.h5 --like like")
    option = message[message.index("--rename") :].split()[1].rstrip(".,")
    nb.run(f"%pytree restore m.h5 --like like --rename {option} -o out")
    assert nb["out"][f"{wanted}b.weight"].tolist() == [1, 1, 1]


def test_an_offered_rename_can_be_pasted_from_a_dry_run(nb):
    pt.save({"old net": {"a": np.ones(2)}, "head": {"b": np.ones(2)}}, "m.h5")
    nb["like"] = {"net": {"a": np.zeros(2)}, "head": {"b": np.zeros(2)}}
    text = nb.run("%pytree restore m.h5 --like like --dry-run").text
    nb.run(f"%pytree restore m.h5 --like like -o out {text[text.index('--rename') : -2]}")
    np.testing.assert_equal(nb["out"], {"net": {"a": np.ones(2)}, "head": {"b": np.ones(2)}})


def test_a_dry_run_says_what_would_happen_and_binds_nothing(nb):
    nb.run("%pytree save params m.h5\nlike = {'dense': params['dense'], 'new': np.ones(2)}")
    text = nb.run("%pytree restore m.h5 --like like --dry-run -o out").text
    assert "new" in text and "head/kernel" in text
    assert "out" not in nb
    nb.run("plan = %pytree restore m.h5 --like like --dry-run")
    assert (nb["plan"].missing, nb["plan"].unexpected) == (["new"], ["head/kernel"])


def test_damage_is_named_and_the_sound_leaves_can_be_restored(nb):
    nb.run("%pytree save params m.zarr")
    (chunk,) = Path("m.zarr/dense/bias").glob("c*")
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    assert "dense/bias" in nb.mistake("%pytree verify m.zarr")
    message = nb.mistake("%pytree restore m.zarr -o back")
    assert "--where !dense/bias" in message
    nb.run("%pytree restore m.zarr --where !dense/bias -o back")
    assert list(nb["back"]["dense"]) == ["kernel"]


def test_watch_saves_after_each_cell_that_changed_the_variable(nb):
    nb.run("%pytree watch state run")
    store = pt.Store("run")
    for code, steps in (
        ("other = 1", 1),
        ("state['params']['dense']['bias'][0] = 5", 2),
        ("state = pt.map(np.copy, state)", 2),
        ("state['step'] += 1", 3),
        ("state['params']['dense']['bias'][1] = np.nan", 4),
        ("pass", 4),
        ("%pytree watch state run", 4),
        ("state['params']['dense']['kernel'].shape = (3, 2)", 5),
        ("state['step'] = 9; 1 / 0", 6),
        ("%pytree unwatch state", 6),
        ("state['step'] = 10", 6),
    ):
        nb.attempt(code)
        assert len(store.steps()) == steps, code
    assert store.restore(1)["params"]["dense"]["bias"].tolist() == [5, 1, 1]
    assert store.restore()["step"] == 9


def test_watch_takes_several_variables_metrics_and_retention(nb, tmp_path):
    nb.run("loss = 0.5\n%pytree watch params loss run --metric loss=loss --keep-last 2")
    nb.run("import os; os.mkdir('elsewhere'); os.chdir('elsewhere'); loss = 0.4")
    nb.run("loss = 0.3")
    store = pt.Store(tmp_path / "run")
    assert [(row["step"], row["loss"]) for row in store.log()] == [(0, 0.5), (1, 0.4), (2, 0.3)]
    assert store.steps() == [1, 2]
    assert "params, loss" in nb.run("%pytree watch").text


def test_a_watch_that_fails_says_so_once_and_recovers(nb):
    nb.run("%pytree watch state run")
    assert "'bad'" in nb.run("state['bad'] = object()").stderr
    assert nb.run("pass").stderr == ""
    assert "no variable state" in nb.run("del state").stderr
    assert "run@1" in nb.run("state = params").text


def test_a_watch_saves_again_after_its_background_save_failed(nb, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    nb.run("%pytree watch state run --background\npt.Store('run').wait()")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        patch.setattr(os, "fdatasync", full)
        said = nb.run("state['step'] = 8").stderr
        for thread in threading.enumerate():
            if thread.name == "pytree-nb save":
                thread.join()
    said += "".join(nb.run("pass").stderr for _ in range(3))
    assert "No space left" in said
    assert pt.restore("run")["step"] == 8


def test_a_watch_that_cannot_start_is_refused_and_writes_nothing(nb):
    assert "Did you mean state?" in nb.mistake("%pytree watch stat run")
    assert "has no suffix" in nb.mistake("%pytree watch state m.h5")
    assert "not watched" in nb.mistake("%pytree unwatch state")
    assert os.listdir() == []


def test_reloading_ends_a_watch_and_says_so(nb):
    nb.run("%pytree watch state run")
    assert "No longer watching state" in nb.run("%reload_ext pytree_nb").text
    nb.run("state['step'] = 8")
    assert pt.Store("run").steps() == [0]


def test_the_options_offered_for_one_layer_load_one_layer(nb):
    pt.save({"model": {f"{i}.w": np.ones(2) for i in range(3)}, "step": 4}, "m.h5")
    nb["like"] = {f"{i}.w": np.zeros(2) for i in range(3)}
    message = nb.mistake("%pytree restore m.h5 --like like --where model/0")
    options = message.partition("would match with ")[2].strip().removesuffix(".")
    nb.run(f"%pytree restore m.h5 --like like {options.replace(' and ', ' ')} -o out")
    assert [x[0] for x in nb["out"].values()] == [1, 0, 0]


def test_a_lazy_cell_keeps_the_values_that_its_variables_had(nb):
    pt.save({"w": np.ones(2)}, "m.h5")
    nb.run("opened, factor = pt.open('m.h5'), 2")
    nb.run("%%pytree map opened -o scaled\nx * factor")
    nb.run("factor = 3")
    assert nb["scaled"]["w"][0] == 2
