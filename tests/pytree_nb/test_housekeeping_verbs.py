"""Sweeps and housekeeping from the command line and as magics."""

import io
import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb._cli import main


@pytest.fixture
def store(nb):
    for step in (1, 2, 3):
        tree = {"params": np.full(999, step), "optimizer": np.full(999, step)}
        pt.save(tree, "sweep/run", step=step, metrics={"loss": 1 / step})
    return pt.Store("sweep/run")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    "line", ["prune sweep/run --keep-last 1", "slim sweep/run@1 --where params"]
)
def test_the_command_deletes_only_with_consent(store, capsys, monkeypatch, line):
    def is_whole():
        return store.steps()[0] == 1 and "optimizer" in store.open(1)

    for stdin in (io.StringIO("y\n"), Terminal("\n"), Terminal("no\n"), Terminal("")):
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(line.split()) == 2 and is_whole()
        assert "which frees" in capsys.readouterr().err
    assert main([*line.split(), "--dry-run", "--yes", "--json"]) == 0 and is_whole()
    assert json.loads(capsys.readouterr().out)[0]["freed_bytes"] > 999 * 8
    monkeypatch.setattr(sys, "stdin", Terminal("y\n"))
    assert main(line.split()) == 0 and not is_whole()


def test_the_magics_do_each_chore(store, nb):
    assert "Step 1 now has the tag a b" in nb.run("%pytree tag sweep/run@1 'a b'").text
    assert "Would delete 1 step" in nb.run("%pytree prune sweep/run --keep-last 1 --dry-run").text
    assert "Copied 3 steps" in nb.run("%pytree copy sweep/run sweep/copy").text
    nb["store"] = store
    nb.run("%pytree untag store 'a b'\n%pytree prune store --keep-last 2 -o gone")
    nb.run("%pytree slim store --steps 2 --where params")
    assert (nb["gone"], store.tags(), list(store.open(2))) == ([1], {}, ["params"])
    nb.run("%pytree runs sweep/* --plot loss -o table")
    assert [row["steps"] for row in nb["table"]] == [3, 2]
    assert "--steps all" in nb.mistake("%pytree slim store --where params")
    assert "Did you mean loss" in nb.mistake("%pytree log store --plot los")


def test_a_plot_needs_a_pictures_name(store, capsys):
    for words, said in {"--plot loss": "go together", "--plot loss -o a.h5": ".png"}.items():
        assert main(["log", "sweep/run", *words.split()]) == 2
        assert said in capsys.readouterr().err
    assert main(shlex.split("log sweep/run --plot loss -o plots/a.svg")) == 0
    assert "<svg" in Path("plots/a.svg").read_text()
