"""Rules in the magics and the command."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb._cli import main

RULES = "h.{i}.w => blocks/kernel | a b -> i b a  # stacked"
W = np.arange(6, dtype="f4").reshape(2, 3)
OLD, NEW = {"h.0.w": W, "h.1.w": -W}, {"blocks": {"kernel": np.stack([W.T, -W.T])}}


@pytest.fixture
def nb(nb):
    nb["old"], nb["new"], nb["rules"], nb["port"] = OLD, NEW, pt.Rules(RULES), "something else"
    for name in ("port.rules", "my rules.txt"):
        Path(name).write_bytes(f"{RULES}\r\n".encode("utf-8-sig"))
    pt.save(OLD, "old.safetensors")
    return nb


def test_a_cell_of_rules_gives_a_lazy_source_that_the_views_take(nb):
    said = nb.run(f"%%pytree remap old.safetensors\n{RULES}").text
    assert "[2, 3, 2]" in said
    assert "mean" not in said
    nb.run(f"%%pytree remap old.safetensors -o ported\n{RULES}")
    assert not pt.diff(nb["ported"], NEW)
    assert "[2, 3, 2]" in nb.run("%pytree browse ported").text
    nb.run(f"%%pytree remap ported --inverse -o back\n{RULES}")
    assert not pt.diff(nb["back"], OLD)
    assert "rule on line 3" in nb.mistake(f"%%pytree remap old\n{RULES}\nnope => x")


@pytest.mark.parametrize(
    "word", ["port.rules", '"my rules.txt"', "rules", "(str(rules))", "rules.inverse().inverse()"]
)
def test_rules_come_from_a_file_or_a_value(nb, word):
    assert "No differences" in nb.run(f"%pytree diff old.safetensors new --rules {word}").text


def test_every_verb_that_renames_takes_rules(nb):
    nb.run("%pytree restore old.safetensors --like new --rules rules -o restored")
    nb.run("%pytree save old ported.h5 --rules rules")
    nb.run("%pytree save old run --rules rules")
    nb.run("%pytree remap old --rules rules -o ported")
    assert not any(pt.diff(x, NEW) for x in (nb["restored"], "ported.h5", "run", nb["ported"]))
    assert "h.1.w" in nb.run("%pytree show new --rules rules --inverse --where h.1").text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--rules nope.rules", "No such file.*nope.rules"),
        ("--rules new", "new is a dict"),
        ("--rules rules --rename a=b", "not both"),
        ("--inverse", "needs --rules"),
        ("", "remap needs rules"),
    ],
)
def test_a_wrong_option_is_explained(nb, options, words):
    assert re.search(words, nb.mistake(f"%pytree remap old {options}"))


def test_map_computes_in_a_dtype(nb):
    nb["half"] = {"w": np.ones(2, "f2")}
    nb.run("%%pytree map half --compute float32 -o same\n(x + 4096) - 4096")
    nb.run("%pytree map (lambda x: (x + 4096) - 4096) half --compute float32 --in-place")
    assert not pt.diff([nb["same"], nb["half"]], [{"w": np.ones(2, "f2")}] * 2)


def test_restore_resizes(nb):
    nb["wider"] = {"h.0.w": np.zeros((3, 3), "f4"), "h.1.w": W}
    assert "--resize" in nb.mistake("%pytree restore old --like wider")
    nb.run("%pytree restore old --like wider --resize -o wider")
    assert nb["wider"]["h.0.w"].tolist() == [*W.tolist(), [0, 0, 0]]


def test_the_magic_and_the_command_export_alike(nb):
    Path("base").mkdir()
    Path("base/config.json").write_text('{"dtype": "float32"}')
    pt.save(NEW, "new.h5")
    options = "--rules port.rules --inverse --config-from base --dtype float16 --max-shard-size 12B"
    assert nb.run(f"%pytree export new one {options}").text == "Wrote one.\n"
    assert main(["export", "new.h5", "two", *options.split()]) == 0
    for folder in map(Path, ("one", "two")):
        assert not pt.diff(folder, {key: x.astype("f2") for key, x in OLD.items()})
        assert json.loads((folder / "config.json").read_text())["dtype"] == "float16"
        assert len(list(folder.glob("*.safetensors"))) == 2
    assert "--overwrite" in nb.mistake(f"%pytree export new one {options}")


def test_the_command_takes_a_file_of_rules(nb, capsys):
    assert main(["convert", "old.safetensors", "new.h5", "--rules", "port.rules"]) == 0
    assert not pt.diff("new.h5", NEW)
    assert main(["diff", "new.h5", "old.safetensors", "--rules", "port.rules", "--inverse"]) == 0
    assert main(["show", "new.h5", "--rules", "port.rules"]) == 2
    assert "rule on line 1" in capsys.readouterr().err
