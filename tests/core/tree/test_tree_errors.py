"""What the tree functions say about bad input."""

import itertools
import pickle
import re
from collections import defaultdict, namedtuple

import numpy as np
import pytest
from node_corpus import Bag, Box, Point

from pytree_nb import core

LIMIT = 200
WALKS = [
    core.tree_flatten,
    core.tree_leaves_with_path,
    lambda tree: core.tree_map(abs, tree),
    lambda tree: core.prefix_errors(tree, tree),
    lambda tree: core.tree_broadcast(0, tree),
    lambda tree: core.tree_stack([tree, tree]),
    core.ravel_pytree,
    core.filtering.tree_size,
    core.nest.flatten,
    lambda tree: core.nest.map_structure(max, tree, tree),
]


def message(call, *args, error=ValueError):
    with pytest.raises(error) as caught:
        call(*args)
    return str(caught.value)


def nested(depth, wrap=lambda x: [x], leaf=1):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([1], (1,), ["different types", "Expected list", "tuple"]),
        ([1], [1, 2], ["different lengths of list", "expected length 1", "got length 2"]),
        ({"w": 1, "b": 1}, {"w": 1}, ["numbers of pytree children", "Missing keys: 'b'"]),
        ({"w": 1}, {"v": 1}, ["metadata", "Missing keys: 'w'", "Unexpected keys: 'v'"]),
        (Bag([1], "relu"), Bag([1], "gelu"), ["metadata", "relu", "gelu"]),
        (Box(1), np.zeros((2, 3)), ["Box", "float64", "(2, 3)"]),
        (None, 5, ["Expected None", "is_leaf=lambda t: t is None"]),
        (Point(1, 2), namedtuple("Point", "x y", module="node_corpus")(1, 2), ["run again"]),
    ],
)
def test_a_mismatch_names_the_path_and_both_sides(first, second, words):
    a, b = ({"layers": [0, Point(0, x)]} for x in (first, second))
    for call in (
        lambda: core.tree_map(max, a, a, b),
        lambda: core.tree_map_with_path(max, a, b),
        lambda: core.tree_structure(a).flatten_up_to(b),
        lambda: core.tree_broadcast(a, b),
        lambda: core.tree_stack([a, b]),
    ):
        text = message(call)
        assert [word for word in ["['layers'][1].y\n", *words] if word not in text] == []


def test_nothing_is_mapped_when_the_trees_differ():
    calls = []
    message(core.tree_map, lambda *xs: calls.append(xs), [1, [2]], [1, (2,)])
    assert calls == []


def test_none_is_a_prefix_only_of_none_unless_it_is_a_leaf():
    assert core.tree_map(max, None, None) is None
    assert core.tree_map(lambda x, y: y, [1], [None]) == [None]
    assert "is_leaf=lambda t: t is None" in message(core.tree_map, max, None, ())
    assert core.tree_map(lambda x, y: y, [None], [2], is_leaf=lambda t: t is None) == [2]


def test_prefix_errors_lists_every_mismatch():
    makers = core.prefix_errors({"a": [0], "b": 0, "c": (0,)}, {"a": 1, "b": [1], "c": (1, 2)})
    assert [str(make("spec")).splitlines()[1].strip() for make in makers] == [
        "spec['a']",
        "spec['c']",
    ]


def test_a_message_stays_short_however_large_the_trees():
    a, b = ({f"{prefix}{i}": 0 for i in range(5000)} for prefix in "ab")
    assert len(message(core.tree_map, max, a, b)) < 1000


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("kind", [dict, lambda items: defaultdict(int, items)])
def test_unsortable_keys_are_both_kinds_of_error_and_give_the_path(walk, kind):
    for error in (TypeError, ValueError):
        text = message(walk, {"ok": 1, "x": [kind({1: 0, "a": 0})]}, error=error)
        assert "'<' not supported between instances of" in text
        assert "['x'][0]" in text


@pytest.mark.parametrize("walk", WALKS)
def test_a_cycle_is_named(walk):
    tree = {"a": [1]}
    tree["a"].append(tree)
    assert re.search("cycle.*'a/1'", message(walk, tree))


def test_a_subtree_that_appears_twice_is_no_cycle():
    shared = [1]
    assert core.tree_leaves([shared, [shared]]) == [1, 1]


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}])
def test_nesting_works_up_to_the_limit_and_is_refused_past_it(walk, wrap):
    walk(nested(LIMIT, wrap))
    assert f"limit of {LIMIT} levels" in message(walk, nested(LIMIT + 1, wrap))


def test_a_treedef_at_the_limit_does_everything():
    treedef = core.tree_structure(nested(LIMIT, Box))
    assert pickle.loads(pickle.dumps(treedef)) == treedef
    assert core.PyTreeDef.from_json(treedef.to_json()) == treedef
    assert str(treedef).count("Box") == LIMIT
    assert treedef.walk(lambda xs, _: xs[0] + 1, None, [0]) == LIMIT
    assert ".value" * (LIMIT - 1) in message(treedef.flatten_up_to, nested(LIMIT - 1, Box))
    assert "limit" in message(treedef.compose, core.tree_structure([0]))
    assert "limit" in message(core.treedef_tuple, [treedef])


def test_the_wrong_number_of_leaves_is_refused():
    treedef = core.tree_structure([0, 0])
    assert "Too few leaves" in message(treedef.unflatten, [1])
    assert "Too many leaves" in message(treedef.unflatten, [1, 2, 3])
    assert "Too many leaves" in message(treedef.unflatten, itertools.count())


def test_swapped_arguments_of_unflatten_are_explained():
    leaves, treedef = core.tree_flatten([1])
    assert "Expected a PyTreeDef" in message(core.tree_unflatten, leaves, treedef, error=TypeError)


def test_a_leaf_has_no_level_to_flatten():
    assert "can't tree-flatten type: <class 'int'>" in message(core.flatten_one_level, 1)


def test_transpose_names_the_inner_tree_that_differs():
    outer, inner = core.tree_structure({"a": 0, "b": 0}), core.tree_structure((0, 0))
    text = message(core.tree_transpose, outer, inner, {"a": (1, 2), "b": (3,)}, error=TypeError)
    assert text.startswith("Mismatch")
    assert "pytree_to_transpose['b']" in text


def test_an_array_as_static_data_is_explained():
    a, b = ([Bag([1], np.ones(2))] for _ in range(2))
    with pytest.raises(ValueError, match="an array has to be a child") as caught:
        core.tree_map(max, a, b)
    assert caught.value.__notes__ == ["at key path tree[0]"]


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": 9, "tree": null}', '{"version": 1, "tree": {"type": 3}}']
)
def test_other_text_is_no_treedef(text):
    assert "not a treedef's JSON" in message(core.PyTreeDef.from_json, text)
