"""How a line is split, what its words mean, and what a mistake says."""

import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import pytree_nb as pt


def shown(nb, line):
    nb.run(f"found = %pytree {line}")
    return [row["path"] for row in nb["found"].records()]


def test_without_a_verb_the_verb_is_show(nb):
    assert nb.run("%pytree state").text == nb.run("%pytree show state").text
    assert "3 leaves · 12 values · 48 B" in nb.run("%pytree params").text


def test_a_verb_wins_over_a_variable_of_its_name(nb):
    nb.run("diff = params")
    assert "Expected %pytree diff SOURCE OTHER" in nb.mistake("%pytree diff")
    assert len(shown(nb, "show diff")) == len(shown(nb, "(diff)")) == 3


@pytest.mark.parametrize(
    ("line", "paths"),
    [
        ('state["params"]["head"]', ["kernel"]),
        ("state['params'] --where head  # it's a comment (", ["head/kernel"]),
        ('{"a b": params["head"], "#": 1}', ["a b/kernel", "#"]),
        ("{k: v for k, v in params.items() if k != 'dense'}", ["head/kernel"]),
        ("( params if True else None ) --where=*bias", ["dense/bias"]),
        ("params --where *kernel --where !head", ["dense/kernel"]),
        (r"params --where re:^\w{4}/", ["head/kernel"]),
        ("params --where re:(bias|nothing)$", ["dense/bias"]),
        ("params --where re:^d[^(]+bias", ["dense/bias"]),
        ("params --where (lambda path, x: x.ndim == 1)", ["dense/bias"]),
        ('params --where (["head", "*bias"])', ["dense/bias", "head/kernel"]),
        ("--where head params;", ["head/kernel"]),
        ('{"a b": 1, "c": 2} --where "a b"', ["a b"]),
        ('{"a b": 1, "c": 2} --where="a b"', ["a b"]),
        ('{"a b": 1, "c": 2} --where !"a b"', ["c"]),
        ('{"a/b": {"w": 1}, "c": 2} --where "a/b"/w', ['"a/b"/w']),
        ('{"$step": 1, "{step}": 2, "c": 3} --where $step --where {step}', ["$step", "{step}"]),
    ],
)
def test_words_split_on_spaces_outside_brackets_and_quotes(nb, line, paths):
    assert shown(nb, line) == paths


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ('"my model.h5"', "my model.h5"),
        ("'it is \"new\".h5'", 'it is "new".h5'),
        ('"my runs"/a.h5', "my runs/a.h5"),
        ("m-{step}.h5", "m-12.h5"),
        ("m-{step:04d}.h5", "m-0012.h5"),
        ("m-{step + 1}.h5", "m-13.h5"),
        ("m-{state['step']}.h5", "m-7.h5"),
        ("$folder/m.h5", "two words' --x/m.h5"),
        ("${folder}s/m.h5", "two words' --xs/m.h5"),
        ("$SCRATCH/m.h5", "from-environment/m.h5"),
        ("{{step}}$$.h5", "{step}$.h5"),
        ('(folder + ".h5")', "two words' --x.h5"),
        (r"back\slash.h5", r"back\slash.h5"),
        ("a#b.H5", "a#b.H5"),
        ("模型(1).h5", "模型(1).h5"),
        ("~/m.h5", "home/m.h5"),
    ],
)
def test_a_path_is_written_and_read_as_typed(nb, tmp_path, monkeypatch, typed, name):
    monkeypatch.setenv("SCRATCH", "from-environment")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    nb["step"], nb["folder"] = 12, "two words' --x"
    nb.run(f"%pytree save params {typed}")
    with h5py.File(tmp_path / name) as file:
        assert file["dense/bias"][...].tolist() == [1, 1, 1]
    assert len(shown(nb, typed)) == 3


def test_a_variable_wins_over_a_store_unless_quoted(nb):
    pt.Store("params").save({"on_disk": np.ones(2)})
    assert len(shown(nb, "params")) == 3
    assert shown(nb, '"params"') == shown(nb, "params@0") == shown(nb, "./params") == ["on_disk"]


def test_a_suffix_makes_a_path_and_parentheses_an_expression(nb):
    nb.run("from types import SimpleNamespace; model = SimpleNamespace(h5=params)")
    assert "model.h5" in nb.mistake("%pytree model.h5")
    assert len(shown(nb, "(model.h5)")) == 3


def test_an_at_sign_splits_only_after_a_store(nb):
    nb.run("a = np.eye(2)\n%pytree save params me@home.h5")
    assert shown(nb, "a@a") == [""]
    assert len(shown(nb, "me@home.h5")) == 3


def test_a_variable_that_holds_a_path_is_opened(nb):
    nb["place"] = Path("m.zarr")
    nb.run("%pytree save params (place)")
    assert len(shown(nb, "place")) == 3


def test_a_line_in_a_function_sees_its_locals(nb):
    nb.run("""
        def scaled(tree, factor):
            out = %pytree map (lambda x: x * factor) tree
            return out
        result = scaled(params, 3)
    """)
    assert nb["result"]["dense"]["bias"].tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("parms", "no variable, file or store named parms. Did you mean params?"),
        ("sav params m.h5", "sav is no verb. Did you mean save?"),
        ("load m.h5", "load is no verb"),
        ("params --wher x", "show has no option --wher. Did you mean --where?"),
        ("params --where", "--where needs a value"),
        ("params --where --depth 1", "--where needs a value"),
        ("params --where kernel", "'*kernel*'"),
        ("params --where re:*", "not a valid regular expression"),
        ("params --depth two", "--depth takes a whole number"),
        ("params --depth -1", "0 or more"),
        ("params --depth 1 --depth 2", "--depth is given twice"),
        ("params -o 3x", "name of a variable"),
        ("params -o class", "name of a variable"),
        ('params["nope"]', "KeyError: 'nope'"),
        ('params["dense"', "The [ in"),
        ("bob's.h5", 'put the whole in "quotes"'),
        ("params + state", "(parentheses)"),
        ("runs/exp@3", "no file or store runs/exp@3"),
        ("missing.h5", "missing.h5"),
        ("m-{nope}.h5", "Cannot fill in {nope}"),
        ("map lambda x: x params", "Put the function in parentheses"),
        ("map params (lambda x: x)", "params is a dict, not a function"),
        ("map (lambda x: x.nope) params", "while mapping the leaf at 'dense/kernel'"),
        ("map (lambda x: 1 // 0) params", "ZeroDivisionError"),
        ("params --where (lambda path, x: {}[path])", "KeyError"),
        ("select params", "needs a selector"),
        ("save params", "Expected %pytree save SOURCE... DESTINATION"),
        ("save params m.pkl", ".h5, .hdf5 or .zarr"),
        ("save params m.h5 --step 3", "--step is for a store"),
        ("save params m.h5 --overwrite=no", "takes no value"),
        ("save params params m.h5", "named twice"),
        ("save params state['params'] m.h5", "Save a dict instead"),
        ("save params run --metric loss", "NAME=NUMBER"),
        ("save params run --metric loss=low", "--metric loss takes a number"),
        ("save params run --keep-best 2", "--keep-best needs --best"),
        ("save state m.safetensors", "--where !step"),
        ("save params run --format npz", "one of zarr, hdf5"),
        ("save {'a': object()} m.h5", "'a'"),
        ("log params", "not a store"),
        ("verify params", "params is in memory"),
        ("undo", "nothing to undo"),
        ("help restor", "Did you mean restore?"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(nb, line, message):
    found = nb.mistake(f"%pytree {line}")
    assert message in found
    assert len(found) < 400
    assert os.listdir() == []


def test_a_line_past_the_limit_is_refused(nb):
    call = "get_ipython().run_line_magic('pytree', {})".format
    assert "the limit is 100,000" in nb.mistake(call("'(' * 100_001"))
    assert len(nb.mistake(call("'(' * 40_000 + ')' * 40_000"))) < 1000


def test_a_message_holds_no_control_characters(nb):
    nb["name"] = "\x1b[2Jm.h5"
    assert "\x1b" not in nb.mistake("%pytree {name}")


def test_help_lists_every_verb_and_each_verbs_options(nb):
    verbs = "average browse check copy dequantize diff export extract-lora history log map"
    verbs += " merge-lora plan prune remap report restore runs save select show slim spectrum"
    verbs += " stats tag untag verify"
    verbs += " ls undo watch unwatch help"
    listed = re.findall(r"^  ([\w-]+)", nb.run("%pytree help").text, re.MULTILINE)
    assert listed == verbs.split()
    assert nb.run("%pytree").text == nb.run("%pytree --help").text == nb.run("%pytree help").text
    restore = nb.run("%pytree restore --help").text
    for option in ("--like", "--rename", "--no-strict", "--cast", "--to", "--dry-run"):
        assert f"\n  {option}" in restore
