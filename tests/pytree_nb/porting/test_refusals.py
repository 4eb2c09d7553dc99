"""No false success, and a failure that says what is known."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from ported_models import (
    Decoder,
    EinsumBlock,
    FlaxConvNet,
    FlaxDecoder,
    conv_net,
    images,
    tokens,
    trained,
    without_biases,
)
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.slow
SURE, UNSURE = "the target computes something else there", "It is not certain why"


def failure(*args, **options):
    with pytest.raises(pt.MismatchError) as caught:
        pt.find_rules(*args, **options)
    return caught.value


def of_conv_net(target):
    return failure(trained(conv_net()), target, (images(),), (images().permute(0, 2, 3, 1),))


@pytest.mark.parametrize("old", ["split", "fused", "torch"])
@pytest.mark.parametrize("new", ["backwards", "fused"])
def test_one_token_does_not_tell_query_from_key(old, new):
    error = failure(trained(Decoder(qkv=old)), Decoder(qkv=new), (tokens(length=1),))
    assert "richer example" in str(error) and "attn" in str(error) and "fc" not in str(error)
    assert "attn.q" not in str(error.rules)


def test_a_part_of_the_target_that_does_not_run_is_not_guessed():
    reference, target = trained(Decoder()), Decoder(qkv="fused")
    reference.extra, target.extra = nn.Linear(4, 4), nn.Linear(4, 4)
    error = failure(reference, target, (tokens(),))
    assert "does not reach extra" in str(error) and "fused" in str(error.rules)
    del target.extra
    assert "extra.{rest*} =>" in str(pt.find_rules(reference, target, (tokens(),)))


class BatchStatistics(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, self.weight, self.bias, True)


def test_running_statistics_that_are_not_used_are_not_guessed():
    reference, target = trained(BatchStatistics(3)), BatchStatistics(3)
    assert "running_mean, running_var" in str(failure(reference, target, (images(),)))


@pytest.mark.parametrize(
    ("change", "layer", "where", "cause", "found"),
    [
        ({"eps": 1e-2}, "h.0.ln1", "in h.0.ln1", "epsilon", 2),
        ({"act": F.silu}, "h.0.fc2", "between h.0.fc1 and h.0.fc2", "activation", 16),
        ({"act": nn.GELU("tanh")}, "h.0.act", "in h.0.act", "activation", 16),
    ],
)
def test_another_computation_is_told_from_a_layout(change, layer, where, cause, found):
    reference, target = trained(Decoder(act=nn.GELU())), Decoder(**change)
    error = failure(reference, nn.Sequential(target), (tokens(),))
    text = str(error).replace(" 0.h", " h")
    assert error.layer == f"0.{layer}" and f"part {where}" in text
    assert SURE in text and cause in text and UNSURE not in text
    moved = [x for x in pt.remap(reference, error.rules) if x.startswith("0.")]
    assert len(moved) == found


def test_in_attention_it_says_that_it_cannot_tell():
    error = failure(trained(Decoder()), Decoder(qkv="fused", scale=1.0), (tokens(),), tries=20)
    assert error.layer == "h.0.attn.o" and UNSURE in str(error) and "after 20 tries" in str(error)
    assert "fused" not in str(error.rules)


def test_bare_matrices_in_a_row_are_named_with_a_way_to_go_on():
    reference = without_biases(trained(Decoder(kv=2)))
    text = str(failure(reference, FlaxDecoder(kind=EinsumBlock, norms=False), (tokens(),), tries=2))
    assert "blocks/0/kv, blocks/0/o, blocks/0/q, so" in text and "a layer of its own" in text
    assert SURE + ", such as another activation" not in text


def test_an_order_that_no_rule_gives_is_called_a_layout():
    error = of_conv_net(FlaxConvNet(change=lambda x: x[:, ::-1]))
    assert error.layer == "head" and "layout that is not known" in str(error)
    assert SURE not in str(error) and "conv}/kernel" in str(error.rules)


class Flipped(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight.flip(2, 3), self.bias)


@pytest.mark.parametrize("is_ported", [False, True])
def test_a_target_that_was_ported_by_hand_does_not_pass_by_its_own_weights(is_ported):
    reference, target = trained(nn.Sequential(nn.Conv2d(3, 4, 3))), nn.Sequential(Flipped(3, 4, 3))
    if is_ported:
        target[0].load_state_dict(
            {"weight": reference[0].weight.flip(2, 3), "bias": reference[0].bias}
        )
    text = str(failure(reference, target, (images(),)))
    assert ("No known layout" if is_ported else UNSURE) in text


def test_a_layer_of_another_size_is_named():
    target = FlaxConvNet()
    target.head = nnx.Linear(64, 7, rngs=nnx.Rngs(0))
    error = of_conv_net(target)
    assert error.layer == "head" and "no weights that fit head/kernel [64, 7]" in str(error)


def test_a_part_of_a_leaf_is_no_rule():
    reference, target = trained(Decoder()), Decoder()
    target.wpe = nn.Embedding(6, 32)
    assert "wpe" in str(failure(reference, target, (tokens(),)))


@pytest.mark.parametrize("call", [pt.find_rules, pt.diff_forward])
def test_what_cannot_be_run_is_refused_by_name(call):
    model, x = nn.Linear(6, 6), images()
    with torch.device("meta"):
        empty = nn.Linear(6, 6)
    for arguments, text in [
        ((model, {"w": jnp.ones(6)}, (x,)), "Flax NNX or Equinox; got a dict"),
        ((model, model, x), r"such as \(x,\)"),
        ((model, empty, (x,)), "meta device"),
        ((Decoder(), FlaxDecoder(True, nnx.remat), (tokens(),)), "FlaxBlock runs .* nnx.remat"),
    ]:
        with pytest.raises(ValueError, match=text):
            call(*arguments)
    with pytest.raises(ValueError, match="rtol"):
        call(model, model, (x,), rtol=-1)


class Wrapped(nn.Module):
    def __init__(self, then, bias=True):
        super().__init__()
        self.linear, self.then = nn.Linear(6, 6, bias), then

    def forward(self, x):
        return self.then(self.linear(x))


def square():
    return torch.randn(6, 6, generator=torch.Generator().manual_seed(0))


def masked(x):
    return x.masked_fill(square() > 1, -1e9)


@pytest.mark.parametrize(
    ("old", "new"), [(torch.clone, torch.t), (masked, lambda x: masked(2 * x))]
)
def test_an_output_that_is_transposed_or_hidden_by_a_mask_does_not_agree(old, new):
    reference, target = Wrapped(old), Wrapped(new)
    assert "the output" in str(failure(reference, target, (square(),)))
    target.load_state_dict(reference.state_dict())
    found = pt.diff_forward(reference, target, (square(),))
    assert found.changed["(output)"].rel_l2 > 0.5


def test_outputs_of_other_shapes_are_said_to_be_rearranged():
    given = Wrapped(torch.clone), Wrapped(torch.t), (square()[:4],)
    assert "[6, 4] was rearranged" in str(pt.find_rules(*given)) + repr(pt.diff_forward(*given))


def test_a_bias_that_the_target_lacks_is_named():
    error = failure(Wrapped(torch.tanh), Wrapped(torch.tanh, bias=False), (square(),))
    assert "also has linear.bias" in str(error)


def test_a_norm_in_another_place_is_not_called_missing():
    reference = trained(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)))
    text = str(failure(reference, nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)), (square(),)))
    assert "no weights that fit" not in text and "another order" in text


@pytest.mark.parametrize("call", [pt.find_rules, pt.diff_forward])
def test_a_bad_example_is_traced_to_its_model(call):
    with pytest.raises(ValueError, match="give NaN"):
        call(nn.Linear(6, 6), nn.Linear(6, 6), (square() * torch.nan,))
    with pytest.raises(RuntimeError, match=r"pass (target|b)_args"):
        call(nn.Linear(6, 6), nn.Linear(5, 6), (square(),))
