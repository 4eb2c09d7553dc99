"""The magics on the Hub's models and on other tools' runs."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save

import pytree_nb as pt
from pytree_nb._display import show


@pytest.fixture
def steps(nb):
    for step, value in {1: 1.0, 2: np.nan}.items():
        pt.save({"w": np.full(2, value)}, f"step_{step}.zarr")


def test_a_model_on_the_hub_is_shown_and_its_remedy_works(nb, hub, monkeypatch):
    monkeypatch.setattr(show, "MOST_DOWNLOAD", 0)
    hub.push({"model.safetensors": save({"w": np.full(4, 0.125)})})
    offered = nb.mistake("%pytree org/model").split()[-1]
    said = nb.run(f"%pytree {offered}").text
    assert "--stats" in said
    assert "0.125" not in said
    assert "0.125" in nb.run(f"%pytree {offered} --stats").text


def test_a_pattern_is_a_run_and_so_is_its_variable(nb, steps):
    nb["run"] = pt.open_run("step_*")
    for word in ("step_*", "step_*.zarr", "run"):
        assert "step_2.zarr" in nb.run(f"%pytree log {word}").text
        nb.run(f"found = %pytree check {word}")
        assert [(x.kind, x.step) for x in nb["found"]] == [("nan", 2)]
        nb.run(f"browser = %pytree browse {word}")
    nb.run("back = %pytree restore step_*@1")
    assert nb["back"]["w"].tolist() == [1, 1]
    assert "step_*" in nb.run("%pytree ls").text


def test_an_expression_is_not_taken_for_a_pattern_or_a_file(nb, steps):
    nb["s"], nb["r"], nb["models"] = np.full(2, 3), 7, SimpleNamespace(gguf=np.full(2, 5))
    for word, mean in {"s*r": 21, "(models.gguf)": 5}.items():
        nb.run(f"shown = %pytree {word}")
        assert nb["shown"].records()[0]["mean"] == mean
