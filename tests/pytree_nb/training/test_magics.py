"""Gradients, and the history of several runs, in the magics and the command."""

import json

import numpy as np
import pytest
import torch

import pytree_nb as pt
from pytree_nb._cli import main


@pytest.fixture
def nb(nb):
    nb["model"] = torch.nn.Linear(2, 1)
    for name, value in {"slow": 1, "fast": 3}.items():
        pt.Store(name).record({"g": np.full(2, value), "w": 0.0}, 10, metrics={"loss": value})
    return nb


def test_grad_takes_the_gradients(nb):
    assert "backward()" in nb.mistake("%pytree model --grad")
    assert "only a live model" in nb.mistake("%pytree check slow --grad")
    nb["model"](torch.tensor([torch.nan, 417])).backward()
    for line in ("model", "check model", "browse model", "select model weight"):
        assert "NaN" in nb.run(f"%pytree {line} --grad").text
    nb.run("%pytree select model weight --grad -o found")
    assert nb["found"]["weight"][0, 1] == 417


def test_log_and_history_take_several_runs(nb, capsys):
    nb.run("%pytree log slow fast -o log\n%pytree history slow fast --where g -o history")
    assert [(x["run"], x["loss"]) for x in nb["log"]] == [("slow", 1), ("fast", 3)]
    assert [(x["run"], x["mean"]) for x in nb["history"]] == [("slow", 1), ("fast", 3)]
    assert [x.get_label() for x in nb["log"].plot("loss").lines] == ["slow", "fast"]
    capsys.readouterr()
    assert main(["history", "slow", "fast", "--where", "g", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == nb["history"]


def test_a_variable_called_history_is_shown_by_the_line_that_is_offered(nb):
    nb["history"] = {"losses": np.ones(2)}
    line = nb.mistake("%pytree history").rpartition("To show the variable: ")[2]
    assert "losses" in nb.run(line).text
