"""Activations and gradients as trees."""

import collections

import pytest
import torch
from torch import nn

import pytree_nb as pt

Pair = collections.namedtuple("Pair", "first rest")


class Nested(nn.Module):
    def forward(self, x):
        return Pair(x + 1, {"list": [x + 2, None], "cache": object(), "count": 3})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.nested, self.relu, self.fc = Nested(), nn.ReLU(inplace=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.nested(self.fc(self.relu(self.fc(x)))).first


@pytest.mark.parametrize("compiled", [False, True])
def test_outputs_come_in_the_order_of_the_calls_and_survive_later_layers(compiled):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(9, 3)
    used = torch.compile(model, backend="eager") if compiled else model
    used(x)
    with pt.capture(used) as acts:
        out = used(x)
    assert list(acts) == ["fc", "relu", "fc#2", "nested"]
    assert torch.equal(acts["fc"], model.fc(x)) and (acts["fc"] < 0).any()
    assert torch.equal(acts["nested"].first, out) and not acts["nested"].first.requires_grad
    rest = {"list": [acts["fc#2"] + 2, None], "cache": None, "count": 3}
    assert not pt.diff(acts["nested"].rest, rest)


def test_hooks_go_on_any_exit():
    model = Net()
    with pytest.raises(KeyboardInterrupt), pt.capture(model, "fc") as acts:
        model(torch.ones(3))
        raise KeyboardInterrupt
    assert list(acts) == ["fc", "fc#2"]
    assert not any(x._forward_hooks for x in model.modules())
    with pytest.raises(ValueError, match="matches no path"), pt.capture(model, "fcc"):
        pass


def test_gradients_are_those_of_the_parameters_that_have_one():
    model = nn.ModuleDict({"e": nn.Embedding(3, 2, sparse=True), "unused": nn.Linear(1, 1)})
    assert pt.grads(model) == {}
    scale = torch.ones((), requires_grad=True)
    (model.e(torch.tensor(1)).sum() * scale).backward()
    assert {k: x.tolist() for k, x in pt.grads(model).items()} == {
        "e.weight": [[0, 0], [1, 1], [0, 0]]
    }
    assert list(pt.grads({"net": model, "scale": scale, "x": scale * 2})) == [
        "net/e.weight",
        "scale",
    ]
    with pytest.raises(ValueError, match=r"jax\.grad"):
        pt.grads({"w": 1.0})


def test_check_finds_a_nan_gradient():
    model = nn.Linear(2, 2)
    model(torch.tensor([torch.nan, 1])).sum().backward()
    assert [(x.path, x.kind) for x in pt.check({"net": model})] == [("grads/net/weight", "nan")]
    assert not pt.check(model, "bias")
