"""core.nest."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType

import attrs
import numpy as np
import pytest

from pytree_nb.core import nest

Point = namedtuple("Point", "x y")


@attrs.frozen
class Span:
    start: object
    end: object


@pytest.mark.parametrize(
    "leaf", [None, "text", b"bytes", 1, {1, 2}, np.ones(2), bytearray(2)], ids=repr
)
def test_none_strings_sets_and_arrays_are_leaves(leaf):
    assert not nest.is_nested(leaf)
    assert nest.flatten(leaf)[0] is leaf
    assert nest.pack_sequence_as(leaf, [5]) == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: [a, (), [b]],
        lambda a, b: Point(a, (b,)),
        lambda a, b: Span(a, [b]),
        lambda a, b: deque([a, b], maxlen=3),
        lambda a, b: {"z": b, "a": a},
        lambda a, b: OrderedDict(z=b, a=a),
        lambda a, b: defaultdict(list, z=b, a=a),
        lambda a, b: UserDict(z=b, a=a),
        lambda a, b: MappingProxyType({"z": b, "a": a}),
    ],
)
def test_leaves_go_in_sorted_order_and_structures_keep_their_class_and_order(make):
    structure = make(None, 2)
    assert nest.is_nested(structure)
    assert nest.flatten(structure) == [None, 2]
    packed = nest.pack_sequence_as(structure, [3, 4])
    assert (type(packed), repr(packed)) == (type(structure), repr(make(3, 4)))
    mapped = nest.map_structure(lambda *xs: repr(xs), structure, packed)
    assert repr(mapped) == repr(make("(None, 3)", "(2, 4)"))
    assert repr(structure) == repr(make(None, 2))


def test_views_and_ranges_are_packed_as_lists():
    assert nest.map_structure(str, [range(2), {"a": 1}.values()]) == [["0", "1"], ["1"]]


def test_mappings_of_different_classes_and_orders_are_matched_by_key():
    assert nest.map_structure(pow, {"a": 2, "b": 3}, OrderedDict(b=2, a=3)) == {"a": 8, "b": 9}


def test_a_list_goes_with_a_tuple_only_without_check_types():
    with pytest.raises(TypeError, match=r"types differ at structure\['k'\]"):
        nest.map_structure(max, {"k": [1]}, {"k": (2,)})
    assert nest.map_structure(max, {"k": [1]}, {"k": (2,)}, check_types=False) == {"k": [2]}


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ([1], 1, "only one is nested"),
        (None, [1], "only one is nested"),
        ([1], [1, 2], "lengths are 1 and 2"),
        ({"a": 1}, {"b": 1}, "only one has the keys 'a', 'b'"),
    ],
)
def test_a_mismatch_names_the_path(a, b, words):
    with pytest.raises(ValueError, match=rf"{words} at structure\[0\]\.y"):
        nest.map_structure(max, [Point(0, a)], [Point(0, b)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nest.pack_sequence_as([0, 0], [1]), ValueError, "has 2 leaves.*has 1"),
        (lambda: nest.pack_sequence_as([0, 0], "ab"), TypeError, "must be a sequence"),
        (lambda: nest.map_structure(abs), ValueError, "at least one structure"),
        (lambda: nest.map_structure([1], abs), TypeError, "must be callable"),
    ],
)
def test_bad_arguments_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
