"""core.filtering, judged by haiku.data_structures."""

from collections import OrderedDict
from types import MappingProxyType

import haiku as hk
import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytree_nb.core import filtering

HAIKU = hk.data_structures
ARRAYS = st.builds(
    np.ones, st.sampled_from([(), (0,), (2,), (2, 3)]), st.sampled_from(["float32", "int8"])
)


def structures(values):
    kinds = st.sampled_from([dict, OrderedDict, MappingProxyType, HAIKU.to_immutable_dict])

    def mappings(keys, inside):
        tables = st.dictionaries(st.sampled_from(keys), inside, max_size=3)
        return st.builds(lambda kind, table: kind(table), kinds, tables)

    return mappings(["mlp/~/linear", "head", "embed"], mappings(["w", "b", "scale"], values))


STRUCTURES = structures(st.integers(0, 5) | st.none() | st.just([1, 2]))


@given(STRUCTURES, STRUCTURES, st.integers(1, 4))
def test_every_function_agrees_with_haiku(a, b, n):
    def part(*entry):
        return len(repr(entry)) % n

    def observed(lib):
        yield list(lib.traverse(a))
        yield lib.partition(part, a), lib.partition_n(part, a, n), lib.filter(part, a)
        yield lib.map(lambda *entry: entry, a)
        yield lib.merge(), lib.merge(a, b), lib.merge(b, a, check_duplicates=True)
        yield [lib.is_subset(subset=x, superset=y) for x in (a, b) for y in (a, lib.merge(a, b))]

    assert repr(list(observed(filtering))) == repr(list(observed(HAIKU)))


@given(structures(ARRAYS), structures(ARRAYS))
def test_sizes_and_the_check_for_duplicates_agree_with_haiku(a, b):
    def clashes(lib):
        try:
            lib.merge(a, b, check_duplicates=True)
        except ValueError as error:
            return str(error).partition(":")[0]

    plain = HAIKU.merge(a)
    assert filtering.tree_size(a) == HAIKU.tree_size(plain)
    assert filtering.tree_bytes(a) == HAIKU.tree_bytes(plain)
    assert clashes(filtering) == clashes(HAIKU)


def test_sizes_count_any_librarys_arrays_at_any_depth():
    tree = [torch.ones(2, 3, dtype=torch.bfloat16), {"a": jax.ShapeDtypeStruct((5,), "int8")}, 1.0]
    assert (filtering.tree_size(tree), filtering.tree_bytes(tree)) == (6 + 5 + 1, 12 + 5 + 8)
    with pytest.raises(TypeError, match=r"tree\['name'\]"):
        filtering.tree_size({"name": "relu"})


def test_merging_leaves_its_inputs_alone():
    first = {"m": {"w": 1}}
    filtering.merge(first, {"m": {"w": 2}})
    assert first == {"m": {"w": 1}}


@pytest.mark.parametrize("part", [-1, 2, 0.5, None])
def test_a_part_out_of_range_names_the_parameter(part):
    with pytest.raises(ValueError, match=r"'m', 'w' must be an integer in range \[0, 2\)"):
        filtering.partition_n(lambda *_: part, {"m": {"w": 1}}, 2)


def test_a_flat_dict_is_sent_to_the_functions_for_any_tree():
    with pytest.raises(TypeError, match=r"the module 'w' is <array.*pytree_nb.select"):
        filtering.map(max, {"w": np.ones(2)})
