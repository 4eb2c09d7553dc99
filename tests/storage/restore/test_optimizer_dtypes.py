"""An optimizer's state comes back in the dtypes that it had, whatever PyTorch would convert."""

import copy

import pytest
import torch
from exact import assert_same
from torch import nn

import pytree_nb as pt

KINDS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
]


def build(kind=torch.optim.Adam, dtype=torch.bfloat16):
    model = nn.Embedding(4, 4, sparse=kind is torch.optim.SparseAdam, dtype=dtype)
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(kind.__name__, {})
    return {"model": model, "opt": kind(model.parameters(), **options)}


def stepped(run):
    def loss():
        run["opt"].zero_grad()
        (value := run["model"](torch.arange(4)).sin().sum()).backward()
        return value

    run["opt"].step(loss)
    return run


def state(run):
    return dict(run["opt"].state[run["model"].weight])


@pytest.mark.parametrize("kind", KINDS, ids=lambda x: x.__name__)
def test_every_optimizer_of_bfloat16_weights_resumes_exactly(kind, tmp_path):
    pt.save(old := stepped(stepped(build(kind))), tmp_path / "run.h5")
    new = pt.restore(tmp_path / "run.h5", build(kind))
    assert_same(state(new), state(old))
    assert not pt.diff(stepped(new), stepped(old))


@pytest.mark.parametrize("kind", KINDS, ids=lambda x: x.__name__)
def test_moments_are_cast_with_their_weights_and_only_when_asked(kind):
    old, new = stepped(build(kind, torch.float64)), build(kind, torch.float32)
    with pytest.raises(pt.MismatchError, match=r"saved float64 like its weight.*cast=True"):
        pt.restore(old, new, where="opt")
    pt.restore(old, new, cast=True)
    assert {
        x.dtype for x in pt.select(state(new), lambda _, x: torch.is_tensor(x) and x.ndim).values()
    } == {torch.float32}
    assert stepped(new)["model"].weight.isfinite().all()


def mixed():
    run = stepped(build())
    wide = {"exp_avg": torch.randn(4, 4), "codes": torch.tensor([257, 1]), "kind": "wide"}
    run["opt"].state[run["model"].weight] |= wide | {"past": [{"mean": torch.randn(2)}]}
    return run


@pytest.mark.parametrize("cast", [False, True])
def test_state_of_other_dtypes_than_its_weight_keeps_them(saved, cast):
    old = mixed()
    assert_same(state(pt.restore(saved(old), build(), cast=cast)), state(old))


def test_without_the_saved_weights_only_a_cast_changes_a_dtype(saved):
    old, new = stepped(build(dtype=torch.float32)), build()
    pt.restore(saved(old["opt"]), new["opt"])
    assert_same(state(new), state(old))
    pt.restore(saved(old["opt"]), new["opt"], cast=True)
    assert_same(state(new)["exp_avg"], state(old)["exp_avg"].bfloat16())


def test_a_moment_is_not_cast_to_inf():
    old = stepped(build(dtype=torch.float32))
    state(old)["exp_avg_sq"].fill_(1e6)
    with pytest.raises(pt.MismatchError, match=r"exp_avg_sq' holds 1000000.* float16"):
        pt.restore(old, build(dtype=torch.float16), cast=True)


def test_a_map_in_place_and_a_load_that_is_taken_back_round_nothing():
    class Own(torch.optim.Adam):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    class Failing:
        def state_dict(self):
            return {"sound": True}

        def load_state_dict(self, state):
            assert state["sound"]

    run = mixed()
    run["opt"].__class__, before = Own, copy.deepcopy(state(run))
    pt.map(torch.clone, run, where="*exp_avg_sq", in_place=True)
    assert_same(state(run), before)
    with pytest.raises(AssertionError):
        pt.restore(mixed() | {"last": {"sound": False}}, run | {"last": Failing()})
    assert_same(state(run), before)


def test_what_an_optimizers_own_hook_does_to_its_state_stays():
    def reset(optimizer):
        for entries in optimizer.state.values():
            entries["exp_avg"].zero_()

    new = build()
    new["opt"].register_load_state_dict_post_hook(reset)
    assert not state(pt.restore(mixed(), new))["exp_avg"].any()
