"""What an interrupted verb says is what it has left."""

import itertools
import os
import re
import shutil
import signal
import threading

import pytest
from faults import ctrl_c
from forks import memory_folder

import pytree_nb as pt
from pytree_nb._cli import main


@pytest.fixture
def each_call(nb, monkeypatch):
    """Gives what an action gives when it is interrupted at each of its calls to the disk."""
    countdown = [-1]

    def interrupting(real):
        def call(*args, **options):
            countdown[0] -= 1
            if countdown[0] == -1:
                ctrl_c()
            return real(*args, **options)

        return call

    def attempts(prepare, action):
        with memory_folder() as folder:
            for number in itertools.count():
                os.mkdir(work := f"{folder}/{number}")
                os.chdir(work)
                prepare()
                countdown[0] = number
                result = action()
                spare, countdown[0] = countdown[0], -1
                if spare >= 0:
                    return
                yield result
                os.chdir(folder)
                shutil.rmtree(work)

    for name in ("mkdir", "fsync", "rename", "replace"):
        monkeypatch.setattr(os, name, interrupting(getattr(os, name)))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield attempts
    signal.signal(signal.SIGINT, earlier)


def said(cell):
    assert type(cell.error) is KeyboardInterrupt
    assert cell.text + cell.stderr == f"{cell.error}\n"
    return str(cell.error).removeprefix("Interrupted. ")


def saved_in(path):
    return pt.restore(path)["w"].tolist() if os.path.exists(path) else None


OLD, NEW = "{'w': np.zeros(1)}", "state = {'w': np.ones(1)}"


@pytest.mark.parametrize(
    ("path", "exists"), [("m.h5", True), ("m.zarr", True), ("m.zarr", False), ("m.npz", True)]
)
def test_an_interrupted_save_says_which_file_is_there(nb, each_call, path, exists):
    cells = each_call(
        lambda: nb.run(NEW + f"\npt.save({OLD}, {path!r})" * exists),
        lambda: nb.attempt(f"%pytree save state {path} --overwrite"),
    )
    kept = f"Nothing was saved, and nothing in {path} was replaced or deleted."
    before = (kept, "[0.0]") if exists else (f"Nothing was saved: there is no {path}.", "None")
    outcomes = {(said(cell), str(saved_in(path))) for cell in cells}
    assert outcomes == {before, (f"{path} is saved, whole.", "[1.0]")}


def test_an_interrupted_save_to_a_store_tells_of_its_step_tag_and_pruning(nb, each_call):
    texts = set()
    for cell in each_call(
        lambda: nb.run(f"{NEW}\npt.Store('run').save({OLD})"),
        lambda: nb.attempt("%pytree save state run --tag good --keep-last 1"),
    ):
        texts.add(text := said(cell))
        steps, tags = pt.Store("run").steps(), pt.Store("run").tags()
        if text.startswith("run@1 is saved, whole."):
            assert saved_in("run") == [1]
            assert tags == {"good": 1} or "may lack the tag good" in text
            assert steps == [1] or "may remain" in text
        else:
            assert text == "Nothing was saved, and nothing in run was replaced or deleted."
            assert (steps, tags) == ([0], {})
    assert len(texts) == 3


def test_an_interrupted_watch_says_whether_it_saved_and_whether_it_is_on(nb, each_call):
    line = "%pytree watch state run --format hdf5"
    for cell in each_call(lambda: nb.run(f"%pytree unwatch\n{NEW}"), lambda: nb.attempt(line)):
        assert ("run@0 is saved" in said(cell)) == (pt.Store("run").steps() == [0])
        assert said(cell).endswith("state is not being watched.")
        assert "Nothing is watched" in nb.run("%pytree watch").text
    outcomes = set()
    for cell in each_call(
        lambda: nb.run(f"%pytree unwatch\n{NEW}\n{line}"), lambda: nb.run("state['w'] += 1")
    ):
        assert re.fullmatch(
            r"pytree watch: interrupted\. .* The watch is still on\.\n", cell.stderr
        )
        outcomes.add(("run@1 is saved" in cell.stderr, *pt.Store("run").steps()))
        nb.run("pass")
        assert pt.Store("run").steps() == [0, 1]
    assert outcomes == {(False, 0), (True, 0, 1)}


def test_an_interrupt_tells_of_a_background_save_that_goes_on(nb, monkeypatch):
    go_on, real = threading.Event(), os.pwrite
    nb.run("%pytree save state run\ndef stop(): raise KeyboardInterrupt")
    monkeypatch.setattr(os, "pwrite", lambda *args: go_on.wait() and real(*args))
    try:
        nb.run("%pytree save state run --background")
        text = said(nb.attempt("%pytree save state run --step (stop())"))
    finally:
        go_on.set()
    assert text == "Nothing was saved. The earlier save of run@1 goes on in the background."
    assert pt.Store("run").steps() == [0, 1]


def test_a_save_within_the_interrupted_one_is_not_taken_for_it(nb):
    nb.run("""
        def take(path, x):
            pt.save(params, "inner.h5")
            raise KeyboardInterrupt
    """)
    text = said(nb.attempt("%pytree save state m.h5 --where (take)"))
    assert text == "Nothing was saved: there is no m.h5."


def test_other_verbs_stop_without_a_traceback(nb):
    nb.run("def stop(*_): raise KeyboardInterrupt")
    assert said(nb.attempt("%pytree map stop params -o out")) == "No variable was assigned."
    assert said(nb.attempt("%pytree check state --where (stop)")) == "Interrupted."


def test_the_command_says_what_an_interrupted_convert_has_left(nb, each_call, capsys):
    outcomes = {
        (code, capsys.readouterr().err.removeprefix("pytree-nb: "), os.path.exists("b.h5"))
        for code in each_call(
            lambda: pt.save(nb["params"], "a.h5"), lambda: main(["convert", "a.h5", "b.h5"])
        )
    }
    assert outcomes == {
        (130, "interrupted: Nothing was saved: there is no b.h5.\n", False),
        (130, "interrupted: b.h5 is saved, whole.\n", True),
    }
