"""Tab, through IPython's own completer and through a real kernel."""

from pathlib import Path

import numpy as np
import pytest
from real_kernel import open_kernel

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
        ("%pytree ", "re", ["remap", "report", "restore"]),
        ("x = %pytree ", "un", ["undo", "untag", "unwatch"]),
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


def test_every_path_that_tab_offers_reads_back(nb):
    names = ["a b.h5", "a$b.h5", "a{b}.h5", "a'b.h5", "a(b.h5", "a=1.h5", "a,b.h5", "aé.h5"]
    for name in names:
        pt.save({"name": name}, name)
    pt.Store("a run").save({"name": "step"}, tags="my tag")
    lines = nb.complete("x = %pytree restore a") | nb.complete("x = %pytree restore 'a run'@m")
    found = [nb.run(f"{line}\nx['name']").value for line in lines]
    assert sorted(found) == sorted([*names, "step", "step"])


OF_A_SOURCE = "--where --rename --rules --inverse --storage-option"
SET_UP = """
%load_ext pytree_nb
import types, numpy as np
state = {"params": {"dense": {"w": np.ones(2)}, "head": np.ones(2)}, "step": 3}
box, loss = types.SimpleNamespace(weights=state), 0.5
assert get_ipython().Completer.use_jedi
%pytree save state runs/exp --step 100 --metric loss=loss --best loss=min --tag warm
%pytree save state runs/exp --step 120
%pytree save state runs/plain
%pytree save state runs/deep/m.h5
"""
WHOLE_LISTS = {
    "%pytree runs/exp@": "runs/exp@latest runs/exp@best runs/exp@warm runs/exp@120 runs/exp@100",
    "%pytree runs/plain@": "runs/plain@latest runs/plain@0",
    "%pytree diff state runs/exp@1": "runs/exp@120 runs/exp@100",
    "%pytree runs/": "runs/deep/ runs/exp runs/plain",
    "%pytree runs/e": "runs/exp",
    "%pytree runs/deep/m.": "runs/deep/m.h5",
    "%pytree check ": "state box runs/",
    "%pytree state --where params/": "params/dense/ params/head",
    "%pytree state --where=!params/": "--where=!params/dense/ --where=!params/head",
    "%pytree state --": f"{OF_A_SOURCE} --grad --depth --stats",
    "%pytree state --depth 1 ": f"{OF_A_SOURCE} --grad --stats -o",
    "%pytree save state run --keep": "--keep-last --keep-every --keep-best",
    "%pytree watch state run --metric loss=": "loss=loss",
    "%pytree watch state run --best loss=m": "loss=min loss=max",
    "%%pytree map state -": f"{OF_A_SOURCE} --in-place --compute -o",
    "if True:\n    x = %pytree restore runs/exp@w": "runs/exp@warm",
    "%time d['k'] = %pytree restore runs/exp@w": "runs/exp@warm",
    "%pytree state['params'] --where ": "dense/ head",
    "%pytree runs/el": "",
    "%pytree nowhere/": "",
    "%pytree state --where step/": "",
    "%pytree state  # sta": "",
}
PYTHON = {
    "%pytree box.wei": "%pytree box.weights",
    "%pytree map np.negat": "%pytree map np.negative",
    "%pytree map (lambda x: np.negat": "%pytree map (lambda x: np.negative",
    "%%pytree map state\nnp.negat": "%%pytree map state\nnp.negative",
    "box.wei": "box.weights",
}


@pytest.mark.slow
def test_a_real_kernel_with_jedi_offers_our_words_alone_and_python_elsewhere(tmp_path):
    (folder := tmp_path / "notebook").mkdir()
    with open_kernel(folder) as kernel:
        kernel.run(SET_UP)
        for code, words in WHOLE_LISTS.items():
            reply = kernel.complete(f"{code} -o x", len(code))
            assert reply["matches"] == words.split(), code
            if words:
                labels = {x["type"] for x in reply["metadata"]["_jupyter_types_experimental"]}
                assert labels == {"pytree"}
                assert (reply["cursor_start"], reply["cursor_end"]) == (
                    code.rindex(" ") + 1,
                    len(code),
                )
        for code, completed in PYTHON.items():
            reply = kernel.complete(code, len(code))
            assert completed in [code[: reply["cursor_start"]] + x for x in reply["matches"]]
        kernel.run("get_ipython().kernel.use_experimental_completions = False")
        for code, words in WHOLE_LISTS.items():
            assert kernel.complete(code, len(code))["matches"] == words.split(), code
