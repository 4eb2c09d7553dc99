"""The state view: paths, selectors, select, map, partition and combine."""

import collections
import dataclasses
import enum
import re
import types
import warnings

import numpy as np
import pytest
from exact import assert_same
from hypothesis import given
from hypothesis import strategies as st

import pytree_nb as pt
from pytree_nb import core

Moments = collections.namedtuple("Moments", "mu nu")


class Mode(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Layer:
    kernel: np.ndarray
    name: str


class Twins:
    def __init__(self, *children):
        self.children = children


core.register_pytree_with_keys(
    Twins,
    lambda node: ([(core.DictKey("twin"), child) for child in node.children], None),
    lambda _, children: Twins(*children),
)


class Stateful:
    def __init__(self):
        self.state = {"w": np.ones(2)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def paths(tree, where=None):
    return list(pt.select(tree, where))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *[("w", "w"), ("h.0.w", "h.0.w"), (0, "0"), ("0", '"0"'), (None, "None"), ("", '""')],
        *[("None", '"None"'), ("1e3", '"1e3"'), ("a/b", '"a/b"'), ('a"b', '"a\\"b"')],
        *[((1, "a"), '(1, "a")'), (Mode.TRAIN, "<Mode.TRAIN>"), ("\x1b[0m", '"\\x1b[0m"')],
    ],
)
def test_a_key_s_text_depends_on_that_key_alone(key, text):
    assert paths({"top": {key: 1}}) == [f"top/{text}"]
    assert paths({key: 1, "other": 2})[0] == text


@given(st.lists(st.none() | st.integers() | st.text(max_size=4), unique=True))
def test_distinct_keys_have_distinct_paths_in_their_own_order(keys):
    assert list(pt.select({key: i for i, key in enumerate(keys)}, None).values()) == [
        *range(len(keys))
    ]


def test_the_state_view_opens_what_jax_leaves_closed():
    tree = {
        "z": Layer(np.ones(1), "a"),
        "spaces": types.SimpleNamespace(lr=0.1),
        "queue": collections.deque([1]),
        "user": collections.UserDict(k=1),
        "object": Stateful(),
    }
    assert paths(tree) == ["z/kernel", "z/name", "spaces/lr", "queue/0", "user/k", "object/w"]
    assert len(core.tree_leaves(tree)) == 5


def test_repeated_keys_of_a_custom_node_get_their_positions():
    assert paths(Twins(1, 2)) == ["twin#0", "twin#1"]


NAMES = ["h.1.attn.w", "h.1.attn.bias", "h.10.attn.w", "head", "x[0]"]
FLAT = dict.fromkeys(NAMES, 0) | {"mlp/~/linear": {"bias": 1}}
NESTED = '"mlp/~/linear"/bias'


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("h.1", NAMES[:2]),
        ("h", NAMES[:3]),
        ("*bias", [NAMES[1], NESTED]),
        ("*attn*", NAMES[:3]),
        ("x[0]", ["x[0]"]),
        ("mlp/~/linear", [NESTED]),
        ('"mlp/~/linear"', [NESTED]),
        (r"re:\d\d", [NAMES[2]]),
        (re.compile("ead$"), ["head"]),
        ("!h", ["head", "x[0]", NESTED]),
        (["h", "head", "!*w"], [NAMES[1], "head"]),
        (lambda path, leaf: leaf == 1, [NESTED]),
        ([], [*NAMES, NESTED]),
    ],
)
def test_a_selector_takes_what_its_rules_say(where, expected):
    assert paths(FLAT, where) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("haed", "matches no path. Did you mean head"),
        ("attn", r"'\*attn\*' takes h.1.attn.w"),
        (["head", "tail"], "'tail' matches no path"),
        ("re:(", "not a valid regular expression"),
        (3, "got int"),
    ],
)
def test_a_selector_that_cannot_be_meant_is_an_error(where, message):
    with pytest.raises(ValueError, match=message):
        pt.select(FLAT, where)


def test_a_selector_function_gets_lazy_arrays_for_leaves_on_disk(tmp_path):
    pt.save({"small": np.ones(2), "large": np.ones(9)}, tmp_path / "x.h5")
    seen = []
    found = pt.select(tmp_path / "x.h5", lambda _, leaf: seen.append(leaf) or leaf.shape == (9,))
    assert_same(found, {"large": np.ones(9)})
    assert seen and not any(isinstance(leaf, np.ndarray) for leaf in seen)


def test_map_changes_the_selected_arrays_alone_and_leaves_its_input_untouched():
    def tree(scale):
        return {"b": Layer(np.ones(2) * scale, "a"), "a": Moments(np.ones(1), None), 3: 0.5}

    given = tree(1)
    assert_same(pt.map(lambda x: x * 2, given, where=["b", "3"]), tree(2))
    assert_same(given, tree(1))


def test_map_gives_the_state_dict_of_an_object_and_leaves_the_object():
    holder = Stateful()
    assert_same(pt.map(np.negative, [holder]), [{"w": -np.ones(2)}])
    assert_same(holder.state, {"w": np.ones(2)})


def test_map_pairs_trees_by_path_and_names_what_one_lacks():
    a, b = {"x": np.array(1), "y": np.array(2)}, {"y": np.array(20), "x": np.array(10)}
    assert pt.map(np.add, a, b) == {"x": 11, "y": 22}
    assert pt.map(lambda path, x: path * int(x), a, with_path=True) == {"x": "x", "y": "yy"}
    with pytest.raises(ValueError, match="tree 2 lacks y; only tree 2 has z"):
        pt.map(np.add, a, {"x": np.array(1), "z": np.array(1)})


def test_a_tie_is_mapped_once_and_stays_tied():
    w, calls = np.ones(2), []
    with warnings.catch_warnings(action="error"):
        found = pt.map(lambda x: calls.append(x) or x + 1, {"a": w, "b": w})
    assert found["a"] is found["b"] and len(calls) == 1
    apart = pt.map(np.add, {"a": w, "b": w}, {"a": np.ones(2), "b": np.zeros(2)})
    assert_same(apart, {"a": w + 1, "b": w})


def test_scalars_and_empty_arrays_never_tie():
    scalar, empty, calls = np.array(1.0), np.ones(0), []
    pt.map(calls.append, [scalar, scalar, empty, empty])
    assert len(calls) == 4


def test_selecting_part_of_a_tie_unties_it_with_a_warning():
    w = np.ones(2)
    with pytest.warns(UserWarning, match="no longer tied to the mapped ones: b"):
        assert_same(pt.map(np.negative, {"a": w, "b": w}, where="a"), {"a": -w, "b": w})


def test_a_function_that_fails_is_told_with_its_leaf():
    with pytest.raises(IndexError) as caught:
        pt.map(lambda x: x[1], {"long": np.ones(2), "short": np.ones(1)})
    assert caught.value.__notes__ == ["while mapping the leaf at 'short'"]


@given(st.sets(st.sampled_from(["a/0", "a/1/mu", "a/1/nu", "b/kernel", "b/name"])))
def test_combine_undoes_partition(taken):
    tree = {"a": [1, Moments(np.ones(2), 2.0), None, {}], "b": Layer(np.zeros(1), "x")}
    chosen, others = pt.partition(tree, lambda path, _: path in taken)
    assert set(paths(chosen)) == taken
    assert set(paths(others)) == set(paths(tree)) - taken
    assert_same(pt.combine(others, chosen), tree)


def test_parts_that_overlap_or_differ_are_not_combined():
    with pytest.raises(ValueError, match="More than one part has a value at 'a'"):
        pt.combine({"a": 1}, {"a": 2})
    with pytest.raises(ValueError, match="The parts differ at the root"):
        pt.combine({"a": 1}, {"b": None})


def test_a_cycle_and_deep_nesting_are_errors_that_say_where():
    loop = {"a": []}
    loop["a"].append(loop)
    with pytest.raises(ValueError, match="holds itself at 'a/0'"):
        pt.select(loop, None)
    deep = 0
    for _ in range(200):
        deep = [deep]
    assert paths(deep) == ["/".join("0" * 200)]
    with pytest.raises(ValueError, match="limit of 200 levels"):
        pt.select([deep], None)


def test_dicts_whose_keys_are_equal_but_of_other_types_keep_their_own():
    tree = [{0: 1}, {False: 1}, {"a": 1}, {np.str_("a"): 1}]
    assert paths(tree) == ["0/0", "1/False", "2/a", "3/a"]
    assert_same(pt.map(np.negative, tree), tree)
