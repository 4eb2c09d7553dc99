"""Every kind of node survives JSON, and a save and restore."""

import jax.tree_util as jtu
import numpy as np
import pytest
from hypothesis import given, settings
from node_corpus import TREES, examples

import pytree_nb as pt
from pytree_nb import core

EXAMPLES = examples()
CALLABLES = [name for name, tree in EXAMPLES.items() if isinstance(tree, core.Partial)]
FORMATS = pytest.mark.parametrize("suffix", [".h5", ".zarr"])


def assert_same(found, expected):
    assert jtu.tree_structure(found) == jtu.tree_structure(expected)
    assert repr(jtu.tree_leaves(found)) == repr(jtu.tree_leaves(expected))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_structure_survives_json(name):
    leaves, treedef = core.tree_flatten(EXAMPLES[name])
    back = core.PyTreeDef.from_json(treedef.to_json())
    assert (back, hash(back), back.to_json()) == (treedef, hash(treedef), treedef.to_json())
    assert_same(back.unflatten(leaves), EXAMPLES[name])


@FORMATS
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in CALLABLES])
def test_a_tree_is_restored_exactly_with_or_without_a_template(name, suffix, tmp_path):
    tree, path = EXAMPLES[name], tmp_path / f"tree{suffix}"
    pt.save(tree, path)
    assert repr(pt.restore(path)) == repr(tree)
    assert_same(pt.restore(path), tree)
    blank = core.tree_map(lambda x: 0 * x if isinstance(x, np.ndarray) else x, tree)
    assert_same(pt.restore(path, like=blank), tree)


@FORMATS
@pytest.mark.parametrize("name", CALLABLES)
def test_a_partial_gets_its_function_from_the_template(name, suffix, tmp_path):
    tree, path = EXAMPLES[name], tmp_path / f"tree{suffix}"
    pt.save(tree, path)
    with pytest.warns(UserWarning, match="like="):
        assert_same(pt.restore(path), tree)
    restored = pt.restore(path, like=core.tree_map(np.zeros_like, tree))
    assert_same(restored, tree)
    assert restored.func is tree.func


@FORMATS
@settings(max_examples=25)
@given(TREES)
def test_random_trees_are_restored_exactly(suffix, tmp_path, tree):
    tree = jtu.tree_map(lambda x: np.full(2, x) if isinstance(x, int) else x, tree)
    pt.save(tree, tmp_path / f"tree{suffix}", overwrite=True)
    assert repr(pt.restore(tmp_path / f"tree{suffix}")) == repr(tree)
