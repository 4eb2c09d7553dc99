"""Where two models part."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ported_models import (
    Decoder,
    FlaxConvNet,
    FlaxDecoder,
    conv_net,
    images,
    output,
    tokens,
    trained,
)
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.slow


def port(reference, target, *examples):
    rules = pt.find_rules(reference, target, *(examples or [(tokens(),)]))
    return pt.restore(reference, like=target, rename=rules)


@pytest.fixture(scope="module")
def pair():
    reference = trained(Decoder(qkv="fused"))
    return reference, port(reference, FlaxDecoder())


def test_a_right_port_agrees_in_every_layer_with_weights(pair):
    found = pt.diff_forward(*pair, (tokens(1),))
    assert isinstance(found, pt.Diff) and not found and found.first is None
    rows = {x["path"]: x for x in found.records()}
    with pt.capture(pair[1], lambda path, _: path.count("/") == 2) as layers:
        output(pair[1], tokens(1))
    assert [x for x in rows if x in layers] == [*layers]
    assert rows["blocks/1/up"]["partner"] == "h.1.fc1"
    assert 0 < max(x["rel_l2"] for x in rows.values()) < 1e-5
    assert "agree within 1e-04" in repr(found) and "h.1.fc1" in found._repr_html_()


def test_a_square_kernel_that_is_not_transposed_is_first(pair):
    turned = lambda x: x.reshape(32, 32).T.reshape(x.shape)  # noqa: E731
    wrong = pt.map(turned, pair[1], where="blocks/1/out/kernel")
    found = pt.diff_forward(pair[0], wrong, (tokens(),))
    assert found.first == "blocks/1/out" and "part in blocks/1/out" in repr(found)
    names = ["out", "after", "up", "down"]
    assert [*found.changed] == [*(f"blocks/1/{x}" for x in names), "(output)"]
    a, b = output(pair[0], tokens()), output(wrong, tokens())
    expected = np.linalg.norm(b - a) / np.linalg.norm(a)
    assert found.changed["(output)"].rel_l2 == pytest.approx(expected, rel=1e-4)


def test_a_plain_function_is_named_by_the_layers_around_it(pair):
    wrong = pt.restore(pair[1], like=FlaxDecoder(exact=False))
    found = pt.diff_forward(pair[0], wrong, (tokens(),))
    assert found.first == "blocks/0/down"
    assert "between blocks/0/up and blocks/0/down" in repr(found)
    assert not pt.diff_forward(pair[0], wrong, (tokens(),), rtol=0.01)


def test_weights_that_were_never_ported_differ_from_the_first_layer(pair):
    assert pt.diff_forward(pair[0], FlaxDecoder(), (tokens(),)).first == "embed"


def test_the_layers_of_a_scan_are_numbered_by_their_calls():
    reference = trained(Decoder())
    wrong = pt.map(
        lambda x: x.at[1].mul(2), port(reference, FlaxDecoder(True)), where="blocks/up/bias"
    )
    assert pt.diff_forward(reference, wrong, (tokens(),)).first == "blocks/up#2"


def test_channels_last_pair_with_channels_first_and_a_wrong_flatten_is_found():
    reference, examples = trained(conv_net()), [(images(),), (images().permute(0, 2, 3, 1),)]
    model = port(reference, FlaxConvNet(), *examples)
    assert {x["kind"] for x in pt.diff_forward(reference, model, *examples).records()} == {"same"}
    model.head.kernel[...] = jnp.asarray(reference[-1].weight.detach().numpy().T)
    assert pt.diff_forward(reference, model, *examples).first == "head"


def test_rotary_pairs_in_another_order_agree():
    reference = trained(Decoder(rotary="halves"))
    found = pt.diff_forward(reference, port(reference, Decoder(rotary="interleaved")), (tokens(),))
    assert not found
    assert {x["path"]: x["kind"] for x in found.records()}["h.1.attn.k"] == "reordered"


class NormWithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


def test_a_layer_that_does_the_work_of_two_is_no_difference():
    a = trained(conv_net())
    b = copy.deepcopy(a)
    b[1], b[2] = NormWithActivation(4), nn.Identity()
    b.load_state_dict(a.state_dict())
    assert not pt.diff_forward(a, b, (images(),))
    back = pt.diff_forward(b, a, (images(),))
    assert not back and "Not compared, since no layer of a pairs with them: 1." in repr(back)


@pytest.mark.parametrize("name", ["h.0.attn.o", "h.1.attn.v"])
def test_bfloat16_has_a_tolerance_of_its_own_that_hides_no_transpose(name):
    a = trained(Decoder())
    b = copy.deepcopy(a).bfloat16()
    assert not pt.diff_forward(a, b, (tokens(),))
    layer = b.get_submodule(name)
    layer.weight.data = layer.weight.data.T
    assert pt.diff_forward(a, b, (tokens(),)).first == name


def test_nan_is_a_difference_and_other_outputs_are_an_error():
    a = trained(conv_net())
    b = copy.deepcopy(a)
    b[3].bias.data[0] = torch.nan
    found = pt.diff_forward(a, b, (images(),))
    assert found.first == "3" and found.changed["3"].nonfinite == 32
    with pytest.raises(ValueError, match=r"gives \[2, 5\], but model b gives \[2, 64\]"):
        pt.diff_forward(a, a[:5], (images(),))


class Thinned(nn.Module):
    def __init__(self, off):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.LayerNorm(6)
        self.off = off

    def forward(self, x):
        return self.norm(x + 0.3 * self.down(self.up(x) + self.off))


@pytest.mark.parametrize("off", np.geomspace(2e-5, 1e-2, 12))
def test_an_error_near_the_tolerance_is_not_blamed_on_a_later_layer(off):
    a, b = (trained(nn.Sequential(Thinned(x), Thinned(x), Thinned(x))) for x in (0, float(off)))
    found = pt.diff_forward(a, b, (images(),))
    assert found or off < 1e-3
    assert not found or "between 0.up and 0.down" in repr(found)
