"""`check` finds NaN in any leaf, or says that it could not look."""

import functools

import jax
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch

import pytree_nb as pt

FINE = np.array([1.0, 2.0])


class Opaque:
    def __init__(self, held):
        self.held = held


def kinds(source, where=None):
    return [(x.path, x.kind) for x in pt.check(source, where)]


def structured(values):
    return np.array([(1, (x, 0)) for x in values], [("id", "i4"), ("at", "f4", 2)])


SPECIAL = {
    "sparse": lambda x: torch.tensor(x).to_sparse(),
    "csr": lambda x: torch.tensor(x)[None].to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor([torch.tensor(x), torch.ones(1).double()]),
    "masked": lambda x: np.ma.array([*x, np.nan], mask=[0, 0, 1]),
    "structured": structured,
    "recarray": lambda x: structured(x).view(np.recarray),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SPECIAL)
def test_the_values_of_a_special_array_are_looked_at(name):
    assert kinds({"x": SPECIAL[name](FINE)}) == []
    assert kinds({"x": SPECIAL[name](np.array([np.inf, np.nan]))}) == [("x", "nan"), ("x", "inf")]


def test_a_complex_number_may_be_nan():
    assert kinds({"w": FINE, "z": complex(1, np.nan)}) == [("z", "nan")]


@pytest.mark.parametrize(
    "leaf",
    [
        Opaque(FINE),
        Opaque({"deep": [Opaque(torch.ones(2))]}),
        functools.partial(np.dot, FINE),
        np.array([1.0, "a"], object),
        pd.DataFrame({"a": FINE}),
        jax.ShapeDtypeStruct((2,), "f4"),
        torch.empty(2, device="meta"),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_leaf_whose_floats_cannot_be_seen_is_a_finding(leaf):
    assert kinds({"w": FINE, "x": leaf}) == [("x", "unchecked")]
    assert kinds({"w": FINE, "x": leaf}, "!x") == []


def test_an_object_without_floats_is_no_finding():
    held = [np.arange(3), "text", 0.1]
    held.append(held)
    assert kinds({"w": FINE, "x": Opaque(held), "names": np.array(["a"], object)}) == []


def test_the_entries_of_a_file_that_are_no_numbers_to_us_are_findings(tmp_path):
    lost, pickled = np.full(2, np.nan, ml_dtypes.bfloat16), np.array([FINE, None], object)
    np.savez(file := tmp_path / "m.npz", w=FINE, lost=lost, pickled=pickled)
    assert kinds(file) == [("lost", "unchecked"), ("pickled", "unchecked")]


@pytest.mark.parametrize(
    ("source", "where"),
    [
        ({}, None),
        (None, None),
        (Opaque(1), None),
        ({"step": 3, "name": "run"}, None),
        ({"w": FINE}, "!w"),
        ({"w": FINE}, lambda path, leaf: False),
    ],
)
def test_a_source_or_a_selection_without_an_array_does_not_pass(source, where):
    assert kinds(source, where) == [("", "unchecked")]
