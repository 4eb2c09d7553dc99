"""Every kind of node in the JAX view, and random trees of them.

Each class is registered with JAX by JAX's own function first, so that JAX judges independently.
"""

import functools
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from typing import Any

import jax.tree_util as jtu
import numpy as np
from hypothesis import strategies as st

from pytree_nb import core

Point = namedtuple("Point", "x y")
Nothing = namedtuple("Nothing", "")


class SubPoint(Point):
    pass


class Tagged(namedtuple("Tagged", "value tag")):
    """A namedtuple with a registration of its own."""


@dataclass
class Bag:
    """No keys, any number of children, and any static data."""

    items: list
    label: Any = None


class SubBag(Bag):
    """Not registered, and so a leaf."""


@dataclass
class Pair:
    first: Any
    second: Any

    def tree_flatten(self):
        return (x for x in (self.first, self.second)), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Table(dict):
    """Its keys are plain strings, not key entries."""

    def tree_flatten_with_keys(self):
        return list(self.items()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys, children):
        return cls(zip(keys, children, strict=True))


class Stack(list):
    pass


@dataclass
class Box:
    value: Any


@dataclass
class Layer:
    w: Any
    b: Any
    name: str = field(default="dense", metadata={"static": True})


@dataclass(frozen=True)
class Setting:
    value: int


for lib in (jtu, core):
    lib.register_pytree_node(Bag, lambda x: (x.items, x.label), lambda a, xs: Bag(list(xs), a))
    lib.register_pytree_node(Tagged, lambda x: ([x.value], x.tag), lambda a, xs: Tagged(*xs, a))
    lib.register_pytree_node(Stack, lambda x: (list(x), None), lambda _, xs: Stack(xs))
    lib.register_pytree_node_class(Pair)
    lib.register_pytree_with_keys_class(Table)
    lib.register_pytree_with_keys(
        Box,
        lambda x, lib=lib: ([(lib.GetAttrKey("value"), x.value)], None),
        lambda _, xs: Box(*xs),
    )
    lib.register_dataclass(Layer)
    lib.register_static(Setting)


def _nodes(children):
    lists = st.lists(children, max_size=3)
    named = st.dictionaries(st.sampled_from(["b", "a", "c", "it's", ""]), children, max_size=3)
    numbered = st.dictionaries(st.integers(-1, 2), children, max_size=3)
    labels = st.sampled_from([None, "x", 1, (1, "a"), [1, 2]])
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(Stack),
        named,
        numbered,
        named.map(OrderedDict),
        named.map(Table),
        st.builds(defaultdict, st.sampled_from([None, list, int]), named),
        st.builds(Point, children, children),
        st.builds(SubPoint, children, children),
        st.builds(Tagged, children, labels),
        st.builds(Bag, lists, labels),
        st.builds(Pair, children, children),
        st.builds(Box, children),
        st.builds(Layer, children, children, st.sampled_from(["dense", "conv"])),
    )


_ENDS = st.integers(0, 99) | st.sampled_from([None, "text", 2.5, Nothing(), Setting(1), Setting(2)])
TREES = st.recursive(_ENDS, _nodes, max_leaves=12)
SMALL_TREES = st.recursive(_ENDS, _nodes, max_leaves=4)
LEAF_TESTS = st.sampled_from(
    [
        None,
        lambda x: x is None,
        lambda x: isinstance(x, tuple),
        lambda x: isinstance(x, dict),
        lambda x: isinstance(x, list | Bag) or x == 1,
    ]
)


def _variants(node):
    """Nodes that differ from this one only at the top."""
    children = list(jtu.flatten_one_level(node)[0])
    found = [tuple(children), children, Bag(children, "other"), 7, None]
    if isinstance(node, dict):
        new = "z" if all(isinstance(key, str) for key in node) else 9
        longer, renamed = node.copy(), node.copy()
        longer[new] = renamed[new] = 0
        del renamed[next(iter(renamed))]
        found += [Table(x) if type(node) is Table else x for x in (longer, renamed)] * 3
    elif type(node) in (list, tuple, Stack):
        found += [type(node)([*node, 0])] * 5
    elif type(node) is Bag:
        found += [Bag([*children, 0], node.label), Bag(children, "other")] * 3
    elif type(node) is Layer:
        found += [Layer(*children, name="other")] * 5
    return found


@st.composite
def near_pairs(draw):
    """A tree, and a copy in which some leaves have grown and some nodes are changed."""

    def changed(node):
        if not jtu.is_tree_node(type(node)):
            return draw(SMALL_TREES) if draw(st.integers(0, 3)) == 3 else node
        if draw(st.integers(0, 3)) == 3:
            return draw(st.sampled_from(_variants(node)))
        calls = iter([False])  # opens the root alone
        return jtu.tree_map(changed, node, is_leaf=lambda _: next(calls, True))

    tree = draw(_nodes(TREES))
    return tree, changed(tree)


def examples():
    """One tree for each kind of node."""
    a, b = np.arange(3.0), np.ones((2, 2), "int16")
    return {
        "leaf": a,
        "none": None,
        "empties": [(), [], {}, OrderedDict(), Nothing(), None],
        "sequences": [a, (b, [1, "text"])],
        "dict": {"b": a, "a": {2: b, 1: None}, "c": {(1, "x"): 2.5}},
        "ordered dict": OrderedDict(b=a, a=b),
        "defaultdict": defaultdict(list, b=a, a=b),
        "namedtuple": Point(a, b),
        "namedtuple subclass": SubPoint(a, b),
        "registered namedtuple": Tagged(a, "tag"),
        "node without keys": Bag([a, b], "label"),
        "list as static data": Bag([a], [1, [2]]),
        "treedef as static data": Bag([a], core.tree_structure({"k": Point(1, [None])})),
        "node class": Pair(a, b),
        "list subclass": Stack([a, b]),
        "node with keys": Box(a),
        "custom keys": Table(z=a, y=b),
        "dataclass": Layer(a, b, "conv"),
        "static": [Setting(3), a],
        "partial": core.Partial(np.add, a, out=None),
        "partial of partial": core.Partial(functools.partial(np.clip, a_min=0), a),
    }
