"""What a selector's function is asked about in a PyTorch module."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import pytree_nb as pt


def layers(count=4):
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(count)))


def trainable(path, x):
    return x.requires_grad


def half_frozen():
    net = layers(2)
    net[0].requires_grad_(False)
    return net


@pytest.mark.parametrize("wrap", [lambda x: x, torch.compile])
def test_a_function_is_asked_about_the_real_parameters(saved, wrap):
    net = wrap(half_frozen())
    names = [name for name, x in net.named_parameters() if x.requires_grad]
    assert list(pt.select(net, trainable)) == list(pt.stats(net, trainable)) == names
    assert list(pt.open(saved(net, where=trainable))) == names
    assert list(pt.restore(net, where=trainable)) == names
    assert sorted(pt.diff(net, wrap(half_frozen()), trainable).changed) == sorted(names)
    assert list(pt.select(net, lambda _, x: x is net.get_parameter(names[1]))) == names[1:]


@pytest.mark.parametrize(
    "where",
    [
        trainable,
        lambda _, x: getattr(x, "requires_grad", False),
        lambda _, x: isinstance(x, nn.Parameter) and x.requires_grad,
        lambda _, x: not torch.is_tensor(x) or x.requires_grad,
    ],
)
def test_a_restore_asks_about_the_tensors_of_the_template(saved, where):
    old, new = half_frozen(), half_frozen()
    frozen = copy.deepcopy(new[0])
    pt.restore(saved(old), new, where=where)
    assert torch.equal(new[0].weight, frozen.weight)
    assert torch.equal(new[1].weight, old[1].weight)


@pytest.mark.parametrize(
    "where", [lambda _, x: np.isfinite(x).all(), lambda _, x: isinstance(x, int) or x.max() < 9]
)
def test_the_values_that_a_function_reads_are_the_saved_ones(saved, where):
    path = saved({"weight": torch.full((1, 1), torch.inf), "bias": torch.ones(1)})
    found = pt.restore(
        path, {"weight": np.zeros((1, 1), "f4"), "bias": np.zeros(1, "f4")}, where=where
    )
    assert found["weight"] == 0 and found["bias"] == 1
    found = pt.restore(path, nn.Linear(1, 1), where=where)
    assert found.weight.isfinite() and found.bias == 1


@pytest.mark.parametrize("like", [layers, lambda: None])
def test_a_restore_that_selects_nothing_is_refused(saved, like):
    path, options = saved(layers()), {"where": lambda _, x: x.ndim == 3, "strict": False}
    assert "would fail" in repr(pt.plan(path, like(), **options))
    with pytest.raises(pt.MismatchError, match="where= takes no leaf"):
        pt.restore(path, like(), **options)


def test_a_none_can_be_selected_by_itself(saved):
    assert pt.restore(saved({"model": layers(), "best": None}), where="best") == {"best": None}
