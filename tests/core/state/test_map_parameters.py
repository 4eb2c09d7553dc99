"""A map of PyTorch's parameters gives parameters."""

import pytest
import torch
from torch import nn

import pytree_nb as pt


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize(
    "fn", [lambda x: x + 1, lambda x: x.double(), lambda x: x.T, lambda x: x[:1]]
)
def test_the_result_is_trained_and_the_source_is_not(fn, make, copy):
    old = make(torch.ones(2, 3))
    mapped = pt.map(fn, {"w": old, "tied": old}, copy=copy)
    new, before = mapped["w"], fn(old).detach().clone()
    assert type(new) is type(old) and mapped["tied"] is new
    optimizer = torch.optim.SGD([new], lr=1)
    new.sum().backward()
    optimizer.step()
    assert torch.equal(new, before - 1)
    assert old.grad is None and (old == 1).all()


def test_a_frozen_parameter_stays_frozen_beside_a_trained_one():
    frozen, trained = nn.Parameter(torch.ones(2), False), nn.Parameter(torch.ones(2))
    (new,) = pt.map(torch.add, [frozen], [trained])
    assert type(new) is nn.Parameter and not new.requires_grad


def test_gradients_pass_through_a_penalty_and_through_activations():
    weight = nn.Parameter(torch.ones(2))
    pt.map(lambda x: x.square().sum(), [weight])[0].backward()
    pt.map(lambda x: x + 1, [weight * 3])[0].sum().backward()
    assert weight.grad.tolist() == [5, 5]


def test_a_result_that_the_function_detaches_stays_plain():
    (new,) = pt.map(torch.Tensor.detach, [nn.Parameter(torch.ones(2))])
    assert type(new) is torch.Tensor and not new.requires_grad
