"""Merges of adapters that are written by hand. test_lora_with_peft.py has peft's own."""

import json

import numpy as np
import pytest
from lazy_arrays import Counted
from safetensors.numpy import save_file

import pytree_nb as pt

W, A, B = (np.random.default_rng(0).random(x, "f4") for x in ((5, 3), (2, 3), (5, 2)))
FACTORS = {"fc.lora_A.weight": A, "fc.lora_B.weight": B}


@pytest.fixture
def adapter(tmp_path):
    def write(tensors=FACTORS, encoding="utf-8", **settings):
        named = {f"base_model.model.{name}": x for name, x in tensors.items()}
        save_file(named, tmp_path / "adapter_model.safetensors")
        text = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings)
        (tmp_path / "adapter_config.json").write_text(text, encoding)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 3),
        ({"encoding": "utf-8-sig"}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 8, "rank_pattern": {"fc": 2}, "alpha_pattern": {"c": 9, "f.": 1}}, 0.5),
    ],
)
def test_the_scaled_product_is_added(adapter, settings, scale):
    merged = pt.restore(pt.merge_lora({"fc.weight": W, "other": A}, adapter(**settings)))
    np.testing.assert_allclose(merged["fc.weight"], W + scale * B @ A, rtol=1e-6)
    assert (merged["other"] == A).all()


def test_a_nested_base_keeps_its_shape_and_is_read_only_when_asked(adapter):
    merged = pt.merge_lora({"fc": {"weight": (leaf := Counted(W))}}, adapter())
    assert pt.plan(merged, {"fc": {"weight": W}}).loaded == ["fc/weight"]
    assert not leaf.reads
    np.testing.assert_allclose(merged["fc/weight"][1:3, 2], (W + 3 * B @ A)[1:3, 2], rtol=1e-6)
    assert leaf.reads == [(slice(1, 3), slice(2, 3))]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"r": 4}, "has rank 2, but its settings give 4"),
        ({"lora_alpha": "6"}, "not a number"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is malformed"),
        ({"tensors": {"fc.lora_A.weight": A}}, "lacks lora_B of fc"),
        ({"tensors": FACTORS | {"fc.lora_magnitude_vector": A}}, "no part of a plain LoRA"),
        ({"tensors": FACTORS | {"fc.lora_B.weight": B[:4]}}, r"adds \[4, 3\] to fc.weight"),
        ({"tensors": {f"x{name}": x for name, x in FACTORS.items()}}, "has no xfc.weight"),
    ],
)
def test_an_adapter_that_cannot_be_merged_exactly_is_refused(adapter, settings, words):
    with pytest.raises(pt.CheckpointError, match=words):
        pt.merge_lora({"fc.weight": W}, adapter(**settings))


@pytest.mark.parametrize("module", ["wte", "lm_head"])
def test_an_update_that_would_go_to_a_tied_layer_too_needs_strict_false(adapter, tmp_path, module):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    pt.export({"wte.weight": W}, files := tmp_path / "base", config_from=config)
    parts = {"lora_embedding_A": B.T.copy(), "lora_embedding_B": A.T.copy()}
    parts = parts if module == "wte" else {"lora_A.weight": A, "lora_B.weight": B}
    lora = adapter({f"{module}.{name}": x for name, x in parts.items()})
    for base in (files, {"wte.weight": W, "lm_head.weight": W}):
        with pytest.raises(ValueError, match=f"{module} is tied.*strict=False"):
            pt.merge_lora(base, lora)
        with pytest.warns(pt.PytreeWarning, match="is tied"):
            merged = pt.merge_lora(base, lora, strict=False)
        np.testing.assert_allclose(merged["wte.weight"], W + 3 * B @ A, rtol=1e-6)


def test_the_layout_of_a_square_layer_is_not_guessed(adapter):
    base = {"fc.weight": W[:3], "linear.weight": W, "conv.weight": W.copy()}
    base |= {"linear.bias": W[:, 0], "conv.bias": W[0]}
    with pytest.raises(ValueError, match="Pass the base as a live model"):
        pt.merge_lora(base, adapter(FACTORS | {"fc.lora_B.weight": B[:3]}))


def test_codes_are_not_taken_for_weights(adapter):
    with pytest.raises(ValueError, match="dequantize"):
        pt.merge_lora({"fc.weight": W.astype("i1")}, adapter())


def test_swapped_arguments_are_explained(adapter, tmp_path):
    pt.save({"fc.weight": W}, base := tmp_path / "base/model.safetensors")
    with pytest.raises(ValueError, match="The base comes first"):
        pt.merge_lora(adapter(), base)
