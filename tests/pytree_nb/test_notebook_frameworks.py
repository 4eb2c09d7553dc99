"""The magics on JAX trees and PyTorch modules."""

import jax
import numpy as np
import pytest
import torch

import pytree_nb as pt

TORCH = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
model[2].weight = model[0].weight
opt = torch.optim.Adam(model.parameters())
def step():
    opt.zero_grad()
    model(torch.randn(8, 3)).square().sum().backward()
    opt.step()
step()
"""


def values(nb):
    tensors = [*nb["model"].state_dict().values(), *nb["opt"].state[nb["model"][0].bias].values()]
    return [x.tolist() for x in tensors]


def test_a_model_and_its_optimizer_load_in_place_and_undo_takes_both_back(nb):
    nb.run(TORCH + "%pytree save model opt run.h5")
    saved = values(nb)
    nb.run("step()")
    later = values(nb)
    said = nb.run('%pytree restore run.h5 --like {"model": model, "opt": opt}').text
    assert "Loaded in place: Sequential, Adam" in said
    assert values(nb) == saved != later
    nb.run("%pytree undo")
    assert values(nb) == later
    assert nb["model"][2].weight is nb["model"][0].weight


def test_a_cell_that_writes_to_x_leaves_the_model_alone(nb):
    nb.run(TORCH)
    before = values(nb)
    nb.run("%%pytree map model --where *bias -o zeroed\nx.zero_()")
    assert nb["zeroed"]["0.bias"].tolist() == [0, 0, 0]
    assert values(nb) == before


def test_watch_sees_an_optimizers_step(nb):
    nb.run(TORCH + "%pytree watch model opt run")
    nb.run("pass")
    nb.run("step()")
    assert pt.Store("run").steps() == [0, 1]
    assert torch.equal(pt.restore("run")["model"]["0.bias"], nb["model"][0].bias)


def test_a_jax_state_is_watched_mapped_and_restored_into_an_abstract_template(nb):
    nb.run("""
        import jax, optax
        def init():
            params = {"w": jax.numpy.ones((2, 2), "bfloat16")}
            return {"params": params, "opt": optax.adam(1.0).init(params), "key": jax.random.key(1)}
        state = init()
        %pytree watch state run
    """)
    nb.run("%%pytree map state --where params -o state\nx.at[0].set(3)")
    nb.run("%pytree restore run --like jax.eval_shape(init) -o back")
    assert pt.Store("run").steps() == [0, 1]
    assert jax.tree.structure(nb["back"]) == jax.tree.structure(nb["state"])
    assert nb["back"]["params"]["w"].tolist() == [[3, 3], [1, 1]]
    assert nb["back"]["key"] == jax.random.key(1)


@pytest.mark.parametrize(
    ("library", "cls"), [("jax", jax.Array), ("torch", torch.Tensor), ("numpy", np.ndarray)]
)
def test_to_picks_the_library(nb, library, cls):
    nb.run(f"%pytree save params m.h5\n%pytree restore m.h5 --to {library} -o back")
    assert isinstance(nb["back"]["dense"]["bias"], cls)


def test_undo_takes_back_a_trained_tensor_that_was_loaded_in_place(nb):
    nb.run("""
        import torch
        alpha = torch.nn.Parameter(torch.ones(1))
        run = {"alpha": alpha, "opt": torch.optim.SGD([alpha])}
        %pytree save run m.h5
        alpha.data += 1
    """)
    said = nb.run("%pytree restore m.h5 --like run").text
    assert said == "Loaded in place: SGD, Parameter. %pytree undo takes this back.\n"
    assert nb["alpha"].item() == 1
    nb.run("%pytree undo")
    assert nb["alpha"].item() == 2
