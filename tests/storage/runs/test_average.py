"""The mean of any sources."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_model

import pytree_nb as pt

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("weights", [None, [1, 2, 5], [-0.5, 0, 1.5], np.array([0.1, 0.2, 0.3])])
def test_the_mean_of_live_and_saved_trees_is_numpys(weights, tmp_path):
    values = RNG.random((3, 4), "f4")
    trees = [{"a": {"w": x}, "n": np.array([i]), "lr": i / 10} for i, x in enumerate(values)]
    pt.save({"a": trees[0]["a"]}, tmp_path / "first.h5")
    pt.save({"a/w": values[1]}, tmp_path / "flat.safetensors")
    mean = pt.restore(
        pt.average([tmp_path / "first.h5", tmp_path / "flat.safetensors", trees[2]], weights)
    )
    expected = np.average(values.astype("f8"), 0, weights).astype("f4")
    assert not pt.diff(mean, {"a": {"w": expected}, "n": np.array([2]), "lr": 0.2})


def test_a_tied_model_averages_with_its_file_and_stays_tied(tmp_path):
    def model():
        made = torch.nn.ModuleDict(
            {"a": torch.nn.Embedding(4, 2), "b": torch.nn.Linear(2, 4, bias=False)}
        )
        made.b.weight = made.a.weight
        return made.bfloat16()

    first, second = model(), model()
    save_model(first, tmp_path / "m.safetensors")
    mean = pt.restore(pt.average([tmp_path / "m.safetensors", second]))
    assert mean["a.weight"] is mean["b.weight"]
    assert torch.equal(
        mean["a.weight"], ((first.a.weight.double() + second.a.weight.double()) / 2).bfloat16()
    )


def test_sources_that_differ_are_named():
    with pytest.raises(
        pt.MismatchError, match="Sources 1 and 2 cannot be averaged: they differ at w"
    ):
        pt.average([{"w": np.ones(3)}, {"w": np.ones(2)}])


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, np.nan]])
def test_weights_must_be_one_each_finite_and_of_some_sum(weights):
    with pytest.raises(ValueError, match="one finite weight for each of its 2 sources"):
        pt.average([{}, {}], weights)


@pytest.mark.parametrize("sources", [[], "model.h5", {"w": np.ones(2)}])
def test_it_takes_a_list(sources):
    with pytest.raises(ValueError, match="a list of one or more sources"):
        pt.average(sources)


def test_a_mean_that_its_dtype_cannot_hold_is_refused():
    wide, narrow = {"w": np.array([1e6], "f4")}, {"w": np.array([2], "f2")}
    with pytest.raises(pt.MismatchError, match=r"mean at 'w' holds 500001.*put a wider one last"):
        pt.restore(pt.average([wide, narrow]))
    assert pt.restore(pt.average([narrow, wide]))["w"] == 500001
    with pytest.raises(pt.MismatchError, match="does not fit in float16"):
        pt.restore(pt.average([narrow, {"w": np.array([60000], "f2")}], [-1, 2]))


@pytest.mark.parametrize(("first", "last"), [("c8", "f4"), ("f4", "i4"), ("i4", "f4")])
def test_numbers_of_another_kind_are_not_passed_over(first, last):
    with pytest.raises(pt.MismatchError, match="they differ at w"):
        pt.average([{"w": np.ones(2, first)}, {"w": np.ones(2, last)}])


def test_a_live_counter_is_taken_as_it_is_now():
    tree = {"count": torch.tensor(3), "seen": np.arange(2)}
    mean = pt.average([tree, tree])
    tree["count"] += 1
    tree["seen"] += 1
    assert (mean["count"], mean["seen"].tolist()) == (3, [0, 1])
