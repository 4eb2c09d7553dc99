"""A selection that takes no leaf replaces nothing and prunes nothing."""

import os

import numpy as np
import pytest
import torch
from exact import assert_same

import pytree_nb as pt

GOOD = {"w": np.arange(3.0)}
TREE = {"w": np.ones(3), "empty": {}, "none": None}
NOTHING = [lambda path, leaf: False, "!*", ["w", "!w"], "empty", "none"]
REFUSAL = "takes none of the tree's leaves"


@pytest.mark.parametrize("where", NOTHING)
@pytest.mark.parametrize("suffix", [".h5", ".zarr", ".safetensors", ".npz"])
def test_a_checkpoint_stays(tmp_path, suffix, where):
    pt.save(GOOD, path := tmp_path / f"model{suffix}")
    for source in (TREE, path) if where in NOTHING[:3] else (TREE,):
        with pytest.raises(pt.CheckpointError, match=f"{REFUSAL}, which are w"):
            pt.save(source, path, where=where, overwrite=True)
    assert_same(pt.restore(path), GOOD)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("where", NOTHING)
@pytest.mark.parametrize("options", [{}, {"step": 0, "overwrite": True}, {"background": True}])
def test_a_step_stays_with_its_tag(tmp_path, options, where):
    store = pt.Store(tmp_path, keep_last=1)
    store.save(GOOD, tags="good")
    with pytest.raises(pt.CheckpointError, match=REFUSAL):
        store.save(TREE, where=where, tags="good", **options)
    assert (store.steps(), store.tags()) == ([0], {"good": 0})
    assert_same(store.restore(), GOOD)


@pytest.mark.parametrize("tree", [np.ones(2), [np.ones(2)], torch.nn.Linear(2, 2)])
def test_it_is_refused_whatever_holds_the_leaves(tmp_path, tree):
    with pytest.raises(pt.CheckpointError, match=REFUSAL):
        pt.Store(tmp_path).save(tree, where=NOTHING[0])
    assert os.listdir(tmp_path) == []


def test_a_tree_that_never_had_leaves_and_an_array_without_elements_are_saved(tmp_path):
    store = pt.Store(tmp_path)
    assert_same(store.restore(store.save({"a": {}, "b": {}}, where="a")), {"a": {}})
    tree = {"a": np.ones(0), "b": np.ones(1)}
    assert_same(store.restore(store.save(tree, where="a")), {"a": np.ones(0)})


@pytest.mark.parametrize("suffix", [".h5", ".zarr", ".safetensors", ".npz"])
def test_it_is_refused_at_a_new_location_too(tmp_path, suffix):
    with pytest.raises(pt.CheckpointError, match=REFUSAL):
        pt.save(GOOD, tmp_path / f"new{suffix}", where="!w")
    assert os.listdir(tmp_path) == []
