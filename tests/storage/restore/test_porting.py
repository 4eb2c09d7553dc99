"""Restoring into another layout: the plan's patterns, other shapes, and rules with optimizers."""

import os
import pickle

import jax
import numpy as np
import optax
import pytest
import torch
from forks import forked
from lazy_arrays import Counted
from torch import nn

import pytree_nb as pt

OLD = np.arange(12, dtype="f4").reshape(3, 4)


def lines(plan):
    return [" ".join(line.split()) for line in repr(plan).splitlines()]


def test_a_plan_groups_what_is_left_on_both_sides_with_shapes():
    saved = {f"h.{i}.attn.c_proj.weight": OLD for i in range(12)} | {"wte": OLD}
    like = {"layers": [{"kernel": OLD.T.copy()} for _ in range(12)], "wte": OLD}
    plan = pt.plan(saved, like)
    assert "h.{i}.attn.c_proj.weight ×12 float32[3, 4]" in lines(plan)
    assert "layers/{i}/kernel ×12 float32[4, 3]" in lines(plan)
    assert len(plan.missing) == len(plan.unexpected) == 12


def test_a_pattern_of_the_plan_takes_just_its_leaves_as_a_rule():
    saved = {f"h.{i}.e{{x}}.{j}": OLD[: 1 + (i == 2)] for i in range(4) for j in range(2)}
    plan = pt.plan(
        saved, {key: x for key, x in saved.items() if not key.startswith(("h.1", "h.2"))}
    )
    patterns = [line.split()[0] for line in lines(plan) if "float32" in line]
    assert len(patterns) == 2
    left = pt.remap(saved, pt.Rules("\n".join(f"{x} =>" for x in patterns)))
    assert sorted(saved.keys() - set(left)) == plan.unexpected


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, jax.numpy.asarray])
@pytest.mark.parametrize("shape", [(5, 4), (2, 4), (2, 6), (0, 4)])
def test_resizing_loads_the_overlap_and_keeps_the_rest(saved, make, shape):
    path, like = saved({"w": OLD, "b": OLD[0]}), {"w": make(np.full(shape, -1, "f4")), "b": OLD[1]}
    expected = np.full(shape, -1, "f4")
    expected[:3, :4] = OLD[: shape[0], : shape[1]]
    assert pt.plan(path, like, resize=True).resized == ["w"]
    restored = pt.restore(path, like, resize=True)
    assert type(restored["w"]) is type(like["w"])
    np.testing.assert_array_equal(restored["w"], expected)
    assert (np.asarray(like["w"]) == -1).all()


def test_a_grown_vocabulary_is_offered_resizing_and_stays_tied(saved):
    def model(rows):
        both = nn.Sequential(nn.Embedding(rows, 4), nn.Linear(4, rows, bias=False))
        both[1].weight = both[0].weight
        return both

    old, new = model(3), model(5)
    fresh = new[0].weight[3:].clone()
    with pytest.raises(pt.MismatchError) as raised:
        pt.restore(path := saved(old), new)
    pt.restore(path, new, **{x.option: x.value for x in raised.value.remedies})
    assert new[1].weight is new[0].weight
    assert torch.equal(new[0].weight, torch.cat([old[0].weight, fresh]))


@pytest.mark.parametrize("like", [jax.ShapeDtypeStruct((5, 4), "f4"), np.zeros(12, "f4")])
def test_resizing_invents_no_values_and_no_axes(like):
    with pytest.raises(pt.MismatchError):
        pt.restore({"w": OLD}, {"w": like}, resize=True)


def test_resizing_refuses_what_looks_like_a_transpose():
    with pytest.raises(pt.MismatchError, match="does not transpose"):
        pt.restore({"w": OLD}, {"w": OLD.T}, resize=True)


def test_a_transposed_weight_does_not_get_its_old_moments(saved):
    def state():
        model = nn.Linear(3, 3, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(3)).square().sum().backward()
        optimizer.step()
        return {"model": model, "opt": optimizer}

    path, like = saved(old := state()), state()
    weight = "model/weight => model/weight | a b -> b a"
    with pytest.raises(pt.MismatchError, match="not the saved moments"):
        pt.restore(path, like, rename=pt.Rules(weight))
    moments = "opt/state/0/exp_{m*} => opt/state/0/exp_{m} | a b -> b a"
    pt.restore(path, like, rename=pt.Rules(f"{weight}\n{moments}"))
    before, after = (x["opt"].state[x["model"].weight]["exp_avg"] for x in (old, like))
    assert torch.equal(after, before.T)


def test_optaxs_moments_of_a_transposed_weight_need_rules_too():
    params = {"w": OLD[:, :3].copy()}
    state = {"params": params, "opt": optax.adam(0.1).init(params)}
    weight = "params/w => params/w | a b -> b a"
    with pytest.raises(pt.MismatchError, match=r"give them rules too.* \| \.\.\. -> \.\.\."):
        pt.restore(state, state, rename=pt.Rules(weight), strict=False)
    for axes in ("a b -> b a", "... -> ..."):
        rules = pt.Rules(f"{weight}\nopt/0/{{m}}/w => opt/0/{{m}}/w | {axes}")
        assert (pt.restore(state, state, rename=rules)["params"]["w"] == params["w"].T).all()


USES = {
    "restore": lambda x, _: pt.restore(x),
    "restore into a template": lambda x, _: pt.restore(x, {"a": OLD, "b": OLD.copy()}),
    "restore by rules": lambda x, _: pt.restore(x, rename=pt.Rules("{n:a,b} => w | a b -> n b a")),
    "cut by rules": lambda x, _: pt.restore(pt.remap(x, pt.Rules("{n:a,b} => {n}/{i}"))),
    "diff": lambda x, _: pt.diff(x, {"a": OLD, "b": OLD}),
    "stats": lambda x, _: dict(pt.stats(x)),
    "show": lambda x, _: repr(pt.show(x)),
    "average": lambda x, _: pt.restore(pt.average([x, {"a": OLD, "b": -OLD}])),
    **{x: lambda x, to: pt.save(x, to) for x in ("m.h5", "m.zarr", "m.safetensors", "m.npz")},
}


@pytest.mark.parametrize("use", USES)
def test_each_leaf_of_a_lazy_map_is_computed_once(use, tmp_path):
    calls = []
    mapped = pt.map(lambda x: calls.append(1) or x + 1, {"a": Counted(OLD), "b": Counted(-OLD)})
    USES[use](mapped, tmp_path / use)
    assert len(calls) == 2


def test_a_map_whose_shapes_are_known_is_planned_unread_and_cut_from_one_result(tmp_path):
    calls, rules = [], pt.Rules("w => h.{i}.w")
    mapped = pt.map(lambda x: calls.append(1) or x + 1, {"w": Counted(OLD)})
    assert mapped["w"].shape == (3, 4)
    assert len(pt.plan(mapped, rename=rules).loaded) == 3
    assert len(calls) == 1
    pt.save(mapped, tmp_path / "m.h5", rename=rules)
    assert len(calls) == 2
    assert not pt.diff(tmp_path / "m.h5", {f"h.{i}.w": row + 1 for i, row in enumerate(OLD)})


@pytest.mark.parametrize("values", [OLD[:0], OLD[0, 0, ...], OLD.astype(">i2"), OLD.T])
def test_a_result_that_waited_on_disk_has_its_values_also_in_another_process(values):
    mapped = pt.map(np.copy, {"w": Counted(values)})
    ported = pt.remap(mapped, pt.Rules("w => v | ... -> ... 1"))["v"]
    for leaf in (ported, pickle.loads(pickle.dumps(ported))):
        assert leaf.dtype == values.dtype
        np.testing.assert_array_equal(np.asarray(leaf).reshape(values.shape), values)


def test_a_forked_process_writes_no_result_into_its_parents_file():
    mapped = pt.map(np.copy, {"a": Counted(OLD), "b": Counted(-OLD)})
    assert mapped["b"].shape == OLD.shape  # so it is spilled only when it is read
    ported = pt.remap(mapped, pt.Rules("{n:a,b} => {n}/{i}"))
    stream = ported["a/0"]._inputs[0]._place[0].stream
    assert forked(lambda: ported["b/1"].tolist()) == (-OLD[1]).tolist()
    assert os.fstat(stream.fileno()).st_size == OLD.nbytes
