import logging
import math

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from pytree_nb.core._analysis.check import check


def kinds(tree, where=None):
    return [(finding.path, finding.kind) for finding in check(tree, where)]


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def test_each_fault_is_found_and_nonfinite_ones_come_first():
    tree = {
        "fine": weights(4, 4),
        "dead": np.zeros((4, 4)),
        "flat": np.full(9, 0.5, ml_dtypes.bfloat16),
        "huge": np.float32([1, -7e4]),
        "broken": np.array([np.nan, np.inf, 1, np.nan]),
        "loss": math.nan,
    }
    assert kinds(tree) == [
        ("broken", "nan"),
        ("broken", "inf"),
        ("loss", "nan"),
        ("dead", "all_zero"),
        ("flat", "constant"),
        ("huge", "float16_overflow"),
    ]
    assert check(tree)[0].message == "2 of 4 values are NaN"
    assert kinds(tree, "dead") == [("dead", "all_zero")]


@pytest.mark.parametrize("value", [65504, 65519.99, 65520, -65520])
def test_overflow_is_reported_exactly_when_numpy_overflows(value):
    values = np.float32([0, value])
    with np.errstate(over="ignore"):
        assert bool(check(values)) == np.isinf(values.astype("f2")).any()


def test_counters_masks_and_what_holds_no_floats_are_no_findings():
    tree = {
        "ids": np.zeros((2, 2), "i8"),
        "tokens_seen": np.int64([10**9, 10**9]),
        "loss_scale": np.float32(2**16),
        "best_loss": math.inf,
        "attention_mask": np.triu(np.full((4, 4), -np.inf), 1),
        "cached_key": np.zeros((2, 4)),
        "phases": np.exp(1j * np.arange(4) * np.pi),
        "empty": np.zeros((0, 3)),
        "key": jax.random.key(0),
        "generator": np.random.default_rng(0),
        "activation": jax.nn.relu,
        "log": logging.getLogger(),
        "name": "run",
        "keras": {"vars": {"1": np.zeros(3), "2": np.ones(3)}},
        "stacked": {"bias": np.zeros((3, 4)), "scale": np.ones((3, 4))},
    }
    assert repr(check(tree)) == "No findings in 11 arrays"


def test_a_zero_scale_and_a_mask_with_nan_are_findings():
    tree = {"norm.weight": np.zeros(4), "mask": np.array([0, np.nan])}
    assert kinds(tree) == [("mask", "nan"), ("norm.weight", "all_zero")]


def test_a_tied_array_is_reported_once():
    shared = np.full((2, 2), np.nan)
    assert kinds({"embed": shared, "head": shared}) == [("embed", "nan")]


@pytest.mark.slow
def test_new_flax_models_and_optax_states_are_quiet():
    model = nn.Sequential([nn.Dense(4), nn.LayerNorm(), nn.BatchNorm(True)])
    variables = model.init(jax.random.key(0), weights(1, 4))
    for optimizer in (optax.adamw(1), optax.sgd(1, 0.9), optax.adagrad(1)):
        assert kinds((variables, optimizer.init(variables["params"]))) == []
    rngs = nnx.Rngs(0)
    assert kinds([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)]) == []


def test_a_new_torch_model_is_quiet():
    assert kinds([torch.nn.TransformerEncoderLayer(8, 2, 8), torch.nn.BatchNorm1d(4)]) == []


def test_a_zero_moment_is_a_finding_only_once_others_have_moved():
    zeros = {"a": np.zeros((2, 2)), "c": np.zeros((2, 2))}
    fresh = {"m": zeros, "v": jax.tree.map(np.copy, zeros)}
    assert kinds(fresh) == []
    (finding,) = check(fresh | {"m": zeros | {"a": weights(2, 2)}})
    assert finding.path == "m/c"
    assert "no gradient" in finding.message


def test_the_values_of_an_attention_layer_are_no_moment():
    assert kinds({"attn": {"q": weights(2, 2), "v": np.zeros((2, 2))}}) == [("attn/v", "all_zero")]


def test_a_best_score_starts_out_infinite():
    tree = {name: np.array(np.inf) for name in ("kth_value", "best_score", "val_best", "loss")}
    tree |= {"best_loss": np.array(np.nan), "best_w": np.array([1, np.inf])}
    found = {(finding.path, finding.kind) for finding in check(tree)}
    assert found == {("loss", "inf"), ("best_loss", "nan"), ("best_w", "inf")}
