"""Tab, through IPython's own completer."""

from pathlib import Path

import numpy as np
import pytest

import pytree_nb as pt


@pytest.fixture
def tab(nb):
    store = pt.Store("runs/exp", best=("loss", "min"))
    store.save(nb["state"], 100, metrics={"loss": 1.0}, tags=["warm"])
    store.save(nb["state"], 120, metrics={"loss": 2.0})
    pt.save({"h.0.attn": np.ones(2), "h.0.mlp": np.ones(2), "h.1.mlp": np.ones(2)}, "model.h5")
    pt.save({"w": np.ones(2)}, "my model.h5")
    Path("model.txt").touch()
    nb.run("parade = 3\ndef halve(x): return x / 2")
    return nb.complete


@pytest.mark.parametrize(
    ("start", "typed", "offers"),
    [
        ("%pytree ", "re", ["restore"]),
        ("x = %pytree ", "un", ["undo", "unwatch"]),
        ("%pytree help ", "v", ["verify"]),
        ("%pytree ", "para", ["params"]),
        ("%pytree diff state ", "para", ["params"]),
        ("%%pytree map ", "para", ["params"]),
        ("%pytree map ", "hal", ["halve"]),
        ("%pytree restore ", "mo", ["model.h5"]),
        ("%pytree restore ", '"my', ['"my model.h5']),
        ("%pytree restore ", "ru", ["runs/"]),
        ("%pytree restore ", "runs/e", ["runs/exp"]),
        ("%pytree restore ", "runs/exp@1", ["runs/exp@100", "runs/exp@120"]),
        ("%pytree restore ", "runs/exp@w", ["runs/exp@warm"]),
        ("%pytree restore ", "runs/exp@b", ["runs/exp@best"]),
        ("%pytree restore model.h5 ", "--no", ["--no-strict", "--no-verify"]),
        ("%pytree restore model.h5 --to ", "t", ["torch"]),
        ("%pytree restore model.h5 --like ", "sta", ["state"]),
        ("%pytree state --where ", "params/d", ["params/dense/"]),
        ("%pytree params ", "--where=dense/k", ["--where=dense/kernel"]),
        ("%pytree params --where ", "!h", ["!head/"]),
        ("%pytree map (lambda x: x * 2) params --where ", "h", ["head/"]),
        ("%pytree select params ", "dense/", ["dense/kernel", "dense/bias"]),
        ("%pytree model.h5 --where ", "h.0.", ["h.0.attn", "h.0.mlp"]),
        ("%pytree runs/exp@100 --where ", "s", ["step"]),
        ("%pytree save params state m.h5 --where ", "state/s", ["state/step"]),
    ],
)
def test_tab_offers_what_can_stand_there(tab, start, typed, offers):
    assert tab(start + typed) == {start + offer for offer in offers}


def test_tab_completes_python_within_brackets(tab):
    assert "%pytree map (lambda x: halve" in tab("%pytree map (lambda x: hal")


def test_tab_evaluates_nothing(nb, tab):
    nb.run("calls = []\ndef make(): calls.append(1); return params")
    tab("%pytree make() --where d")
    tab("%pytree {make()}.h5 --where d")
    assert nb["calls"] == []


def test_tab_is_quiet_on_a_damaged_file(tab, capsys):
    Path("broken.h5").write_bytes(b"no checkpoint")
    assert tab("%pytree broken.h5 --where zz") == set()
    assert capsys.readouterr() == ("", "")
