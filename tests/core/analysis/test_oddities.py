"""Dead units, outliers and empty weights; and layers opened up along an axis."""

import jax
import numpy as np
import pytest
import torch

import pytree_nb as pt

RNG = np.random.default_rng(0)


def found(tree):
    return [(x.path, x.kind) for x in pt.check(tree)]


def layers(count=8):
    return {f"h.{i}.weight": RNG.normal(size=(32, 16)) for i in range(count)}


@pytest.mark.parametrize(("turn", "words"), [(np.copy, "rows"), (np.transpose, "columns")])
def test_dead_units_are_counted_along_either_axis(turn, words, tmp_path):
    weight = RNG.normal(size=(128, 64))
    weight[28:] = 0
    pt.Store(tmp_path).save({"w": turn(weight)})
    for source in ({"w": turn(weight)}, tmp_path):
        (finding,) = pt.check(source)
        assert finding.kind == "dead_units"
        assert f"100 of 128 {words} are all zero, the first at 28" in finding.message


def test_pruning_padding_and_moments_are_no_dead_units():
    weight = RNG.normal(size=(128, 64))
    rows = np.arange(128)[:, None]
    tree = {"pruned": weight * (weight > 0), "padded": weight * (rows > 3), "tril": np.tril(weight)}
    assert found(tree | {"opt": {"mu": weight * (rows > 99)}}) == []


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 100, lambda x: x / 100, lambda x: np.where(x == x.max(), 5e3, x)]
)
def test_a_layer_that_stands_out_is_a_finding_and_has_its_own_row(spoil):
    tree = layers()
    assert found(tree) == [] and "0–7" in repr(pt.show(tree))
    tree["h.5.weight"] = spoil(tree["h.5.weight"])
    assert found(tree) == [("h.5.weight", "outlier")]
    assert "0–4,6–7" in repr(pt.show(tree))


def test_a_layer_of_zeros_has_its_own_row():
    assert "0–4,6–7" in repr(pt.show(layers() | {"h.5.weight": np.zeros((32, 16))}))


def test_weights_of_shape_0_are_empty_and_an_observers_buffers_are_not():
    observer = torch.ao.quantization.PerChannelMinMaxObserver()
    assert found({"observer": observer, **layers(), "fc.weight": torch.empty(0)}) == [
        ("fc.weight", "empty")
    ]


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, jax.numpy.asarray, "m.h5", "m.zarr"])
@pytest.mark.parametrize("axis", [0, -2])
def test_statistics_along_an_axis_are_those_of_each_slice(make, axis, tmp_path):
    values = RNG.normal(size=(3, 4, 5)).astype("f4")
    stack = make(values) if callable(make) else values
    source = {"w": stack, "tied": stack, "step": np.array(7)}
    if not callable(make):
        pt.save(source, source := tmp_path / make)
    slices = np.moveaxis(values, axis, 0)
    expected = {f"{name}[{i}]": x for name in ("w", "tied") for i, x in enumerate(slices)}
    result = pt.stats(source, axis=axis)
    assert dict(result) == dict(pt.stats(expected | {"step": np.array(7)}))
    assert result.size == values.size + 1


@pytest.mark.parametrize(("axis", "words"), [(2, "no.* axis 2"), (0, "limit"), ("0", "whole")])
def test_a_wrong_axis_is_refused(axis, words):
    with pytest.raises((TypeError, ValueError), match=f"(?i){words}"):
        pt.stats(np.broadcast_to(0.0, (10**9, 2)), axis=axis)


QUIET = [
    *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"),
    *("sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k", "facebook/dinov2-small"),
    *("openai/whisper-tiny", "facebook/detr-resnet-50"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", QUIET)
def test_a_published_model_has_no_findings(name):
    assert pt.check(f"hf://{name}") == []
