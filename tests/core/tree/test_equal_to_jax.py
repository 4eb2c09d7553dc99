"""Our key entries and treedefs beside JAX's own."""

import subprocess
import sys
from unittest import mock

import jax.tree_util as jtu
import numpy as np
import pytest
from hypothesis import given
from node_corpus import TREES, Point, examples, near_pairs

from pytree_nb import core

ENTRIES = [
    *[("DictKey", key) for key in ("w", "b", 0, 1, -1, 2.5, (1, "w"), 2**70, float("nan"))],
    *[("GetAttrKey", name) for name in ("w", "b", "")],
    *[(name, i) for name in ("SequenceKey", "FlattenedIndexKey") for i in (0, 1, -2, -43, 10**6)],
]


def made(library, name, value):
    return getattr(library, name)(value)


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_an_entry_equals_the_entries_that_jaxs_equals_and_has_its_hash(entry):
    ours, theirs = made(core, *entry), made(jtu, *entry)
    assert hash(ours) == hash(theirs)
    for other in ENTRIES:
        equal = theirs == made(jtu, *other)
        for library in (core, jtu):
            found = made(library, *other)
            assert (ours == found, ours != found) == (equal, not equal)


def test_an_entry_differs_from_its_bare_value_and_lets_other_objects_decide():
    for ours in (*(made(core, *entry) for entry in ENTRIES), core.tree_structure([1])):
        assert ours not in (0, 1, "w", None, [1])
        assert ours == mock.ANY


def test_a_position_that_is_no_python_integer_is_still_a_key():
    table = {core.SequenceKey(1): "number", core.FlattenedIndexKey("w"): "name"}
    assert table[core.SequenceKey(np.int64(1))] == "number"
    assert table[core.FlattenedIndexKey("w")] == "name"


def test_jaxs_paths_find_the_entries_of_a_table_made_with_ours():
    tree = {"layers": [Point(1, 2), {"w": 3}], "step": 4}
    table = dict(core.tree_leaves_with_path(tree))
    assert jtu.tree_map_with_path(lambda path, _: table[path], tree) == tree


@given(TREES)
def test_a_treedef_equals_jaxs_for_the_same_tree(tree):
    assert core.tree_structure(tree) == jtu.tree_structure(tree)


@pytest.mark.parametrize("name", examples())
def test_every_type_of_node_equals_jaxs(name):
    tree = examples()[name]
    assert core.tree_structure(tree) == jtu.tree_structure(tree)


@pytest.mark.recent
@given(near_pairs())
def test_a_treedef_equals_jaxs_exactly_when_jaxs_own_does(pair):
    ours, theirs = core.tree_structure(pair[0]), jtu.tree_structure(pair[1])
    equal = jtu.tree_structure(pair[0]) == theirs
    assert (ours == theirs, ours != theirs) == (equal, not equal)


def test_a_treedef_of_jax_that_is_too_deep_for_us_is_unequal():
    deep = 0
    for _ in range(250):
        deep = [deep]
    assert core.tree_structure([0]) != jtu.tree_structure(deep)


def test_comparing_and_hashing_do_not_import_jax():
    program = """
import sys
from pytree_nb import core
for ours in (core.DictKey("w"), core.SequenceKey(0), core.tree_structure([1])):
    assert ours != object() and ours in {ours}
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
