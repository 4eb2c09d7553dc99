"""Rules that are found on one example hold on another, and lead back."""

import copy
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from ported_models import (
    Attention,
    D,
    Decoder,
    EinsumBlock,
    Encoder,
    FlaxConvNet,
    FlaxDecoder,
    H,
    conv_net,
    images,
    output,
    tokens,
    trained,
    without_biases,
)
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.slow


def ported(reference, target, example=tokens, adapt=lambda x: x, other=None, atol=2e-4):
    """Find the rules, and try their text on another example and with other weights."""
    given, fresh = (x if isinstance(x := example(n), tuple) else (x,) for n in (0, 1))
    rules = pt.Rules(str(pt.find_rules(reference, target, given, (*map(adapt, given),))))
    reference = trained(reference, 1) if isinstance(reference, nn.Module) else reference
    model = pt.restore(reference, like=target, rename=rules, cast=True)
    expected = output(other or reference, *fresh)
    np.testing.assert_allclose(
        output(model, *map(adapt, fresh)).squeeze(), expected.squeeze(), atol=atol
    )
    back = pt.diff(reference, pt.remap(model, rules.inverse()))
    assert not (back.changed or back.reshaped or back.added)
    return rules


def vectors(seed):
    return torch.randn(1, 6, D, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("old", ["split", "fused", "by_head", "torch"])
@pytest.mark.parametrize("new", ["backwards", "fused", "by_head", "torch"])
def test_every_layout_of_attention_goes_into_every_other(old, new):
    ported(trained(Decoder(qkv=old)), Decoder(qkv=new, names=["c", "a", "b"]))


@pytest.mark.parametrize("kv", [H, 2, 1])
@pytest.mark.parametrize(
    ("old", "new"),
    [("split", "backwards"), ("fused", "split"), ("split", "fused"), ("by_head", "split")],
)
@pytest.mark.parametrize("styles", [("halves", "interleaved"), ("interleaved", "halves")])
def test_rotary_pairs_change_places_in_parts_of_any_size(old, new, kv, styles):
    reference = trained(Decoder(qkv=old, kv=kv, rotary=styles[0], norms=kv == 2))
    ported(reference, Decoder(qkv=new, kv=kv, rotary=styles[1], norms=kv == 2, names="xyz"))


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(
    ("old", "both", "new"),
    [
        ({}, {"gains": True}, {}),
        ({"qkv": "fused"}, {"kv": 2}, {}),
        ({"qkv": "torch"}, {}, {}),
        ({"rotary": "halves"}, {"kv": 2}, {"rotary": "interleaved"}),
    ],
)
def test_heads_become_an_axis_and_layers_a_stack_and_back(scan, old, both, new):
    reference, target = trained(Decoder(**old, **both)), FlaxDecoder(scan, **new, **both)
    rules = ported(reference, target)
    assert len(rules) <= 16
    ported(pt.restore(reference, like=target, rename=rules), Decoder(**old, **both))


def test_a_stack_goes_into_a_stack_and_into_shapes_alone():
    source, styles = trained(Decoder(rotary="halves")), ("halves", "interleaved")
    first, second = (nnx.eval_shape(lambda x=x: FlaxDecoder(True, rotary=x)) for x in styles)
    rules = pt.find_rules(source, first, (tokens(),))
    reference = pt.restore(source, like=FlaxDecoder(True, rotary="halves"), rename=rules)
    assert len(pt.find_rules(reference, second, (tokens(),))) == 4
    ported(reference, FlaxDecoder(True, rotary="interleaved"))


def test_the_rules_read_as_one_would_write_them():
    text = str(
        pt.find_rules(trained(Decoder(qkv="fused", kv=2)), FlaxDecoder(True, kv=2), (tokens(),))
    )
    first, *lines = text.splitlines()
    assert "agree within 1e-04" in first
    assert {
        "wte.weight => embed/embedding",
        "h.{i}.attn.fused.weight => blocks/{p:query=4,key=2,value=2}/kernel | (p a) b -> i b p a",
        "h.{i}.fc{x:1,2}.weight => blocks/{x:up,down}/kernel | a b -> i b a",
        "head.weight =>",
        "=> drop/{rest*}",
    } <= {*lines}


def test_a_flatten_goes_between_channels_first_and_last():
    last = lambda x: x.permute(0, 2, 3, 1)  # noqa: E731
    reference = trained(conv_net())
    model = pt.restore(
        reference, like=FlaxConvNet(), rename=ported(reference, FlaxConvNet(), images, last)
    )
    ported(model, conv_net(), lambda n: last(images(n)), lambda x: x.permute(0, 3, 1, 2))


def test_a_new_reference_gives_rules_for_a_trained_one():
    """Its scales and variances are all ones, and its biases and means all zeros."""
    ported(conv_net(), FlaxConvNet(), images, lambda x: x.permute(0, 2, 3, 1))
    ported(Decoder(gains=True), Decoder(gains=True, qkv="fused"))


def test_pytorchs_encoder_layer_goes_to_equinox_and_back():
    layer = lambda: nn.TransformerEncoderLayer(D, H, 2 * D, batch_first=True)  # noqa: E731
    reference = trained(layer())
    rules = ported(reference, Encoder(), vectors, lambda x: x[0])
    model = pt.restore(reference, like=Encoder(), rename=rules)
    ported(model, layer(), lambda n: vectors(n)[0], lambda x: x[None])


class Cross(nn.Module):
    def __init__(self, width, own):
        super().__init__()
        self.width, self.own = width, own
        if own:
            self.q, self.k, self.v, self.o = (nn.Linear(n, D) for n in (D, width, width, D))
        else:
            self.whole = nn.MultiheadAttention(D, H, kdim=width, vdim=width, batch_first=True)

    def forward(self, x):
        memory = x[:, :4, : self.width].cos()
        if not self.own:
            return self.whole(x, memory, memory)[0]
        parts = self.q(x), self.k(memory), self.v(memory)
        heads = (y.unflatten(-1, (H, -1)).transpose(1, 2) for y in parts)
        return self.o(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("width", [D, 16])
@pytest.mark.parametrize("own", [False, True])
def test_pytorchs_attention_may_look_at_another_sequence(width, own):
    ported(trained(Cross(width, own)), Cross(width, not own), vectors)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.m1, self.m2, self.m3, self.m4 = (nn.Parameter(torch.randn(D, D)) for _ in range(4))

    def forward(self, x):
        heads = (
            (x @ w).unflatten(-1, (H, -1)).transpose(1, 2) for w in (self.m3, self.m1, self.m4)
        )
        y = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return y.transpose(1, 2).flatten(2) @ self.m2


def test_bare_matrices_in_one_layer_pair_with_layers_of_their_own():
    layers = Attention()
    for name in "qkvo":
        getattr(layers, name).bias = None
    ported(trained(layers), ByHand(), vectors)
    ported(trained(ByHand()), layers, vectors)


class Branches(nn.Module):
    def __init__(self, swap):
        super().__init__()
        self.swap = swap
        self.a, self.b = (nn.Sequential(nn.Linear(D, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in "ab")

    def forward(self, x):
        return (self.a(x), self.b(x))[:: -1 if self.swap else 1]


def test_outputs_of_one_shape_do_not_change_places():
    reference, x = trained(Branches(False)), vectors(0)
    model = pt.restore(
        reference, like=Branches(True), rename=pt.find_rules(reference, Branches(True), (x,))
    )
    torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize(("old", "new"), [(True, True), (True, False), (False, False)])
def test_ties_may_be_kept_or_undone(old, new):
    ported(trained(Decoder(tied=old)), Decoder(tied=new, qkv="fused"))


def test_bfloat16_is_checked_in_float32():
    reference = trained(Decoder()).bfloat16()
    target = FlaxDecoder(True, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    rules = pt.find_rules(reference, target, (tokens(),))
    assert "within 1e-04" in str(rules)
    assert str(pt.Rules(str(rules))) == str(ported(trained(Decoder()), FlaxDecoder(True)))


def test_a_model_that_casts_by_itself_gets_the_tolerance_of_its_dtype():
    reference, x = trained(conv_net()), images()
    target = FlaxConvNet(change=lambda x: x.astype(jnp.bfloat16))
    rules = pt.find_rules(reference, target, (x,), (x.permute(0, 2, 3, 1),))
    assert "within 3e-02" in str(rules) and "(b c) -> (c b) a" in str(rules)


def test_a_bias_that_only_the_target_has_stays_its_own():
    reference = trained(Decoder())
    for block in reference.h:
        block.attn.k.bias = None
    assert "=> h.{i}.attn.k.bias" in str(ported(reference, Decoder())).splitlines()


def test_a_compiled_model_and_keyword_arguments():
    reference = torch.compile(trained(Decoder()), backend="eager")
    rules = pt.find_rules(reference, Decoder(qkv="fused"), {"ids": tokens().numpy()})
    model = pt.restore(reference, like=Decoder(qkv="fused"), rename=rules)
    np.testing.assert_allclose(output(model, tokens(1)), output(reference, tokens(1)), atol=1e-5)


@pytest.mark.parametrize("eps", [1e-5, 0.5])
def test_the_models_are_left_as_they_were(eps):
    reference, target, x = conv_net().bfloat16().train(), FlaxConvNet(eps), images().bfloat16()
    given, state = (reference, target, x), torch.get_rng_state()
    before, call = copy.deepcopy(given), nnx.Conv.__call__
    try:
        pt.find_rules(reference, target, (x,), (x.permute(0, 2, 3, 1),))
    except pt.MismatchError:
        assert eps == 0.5
    assert not pt.diff(before, given) and torch.equal(state, torch.get_rng_state())
    assert reference.training and not target.norm.use_running_average
    assert nnx.Conv.__call__ is call and not any("forward" in vars(x) for x in reference.modules())
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.cudnn.enabled


def test_bare_weights_between_layers_may_be_fused_and_stacked():
    reference = without_biases(trained(Decoder(kv=2, norms=True)))
    target = FlaxDecoder(True, kind=EinsumBlock)
    assert "attn.{p:k,v}.weight => blocks/kv" in str(ported(reference, target))


class Film(nn.Module):
    """Every block's scale and shift come from one condition, so all their layers are rivals."""

    def __init__(self, fused):
        super().__init__()
        widths = [(D, 8), (8, 16), (16, 8)]
        self.mix = nn.ModuleList(nn.Linear(*x) for x in widths)
        films = (
            [nn.Linear(D, 2 * n)] if fused else [nn.Linear(D, n) for _ in "ab"] for _, n in widths
        )
        self.films = nn.ModuleDict(zip("abc", map(nn.ModuleList, films), strict=True))

    def forward(self, x):
        condition = x.cos()
        for mix, film in zip(self.mix, self.films.values(), strict=True):
            scale, shift = torch.cat([f(condition) for f in film], -1).chunk(2, -1)
            x = (mix(x) * scale + shift).tanh()
        return x


@pytest.mark.parametrize("fused", [False, True])
def test_layers_far_apart_may_have_one_input(fused):
    ported(trained(Film(fused)), Film(not fused), vectors)


def test_one_projection_may_be_for_key_and_value():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.kv, self.q, self.o = nn.Linear(D, 2 * D), nn.Linear(D, D), nn.Linear(D, D)

        def forward(self, x):
            parts = self.q(x), *self.kv(x[:, :4].cos()).chunk(2, -1)
            heads = (y.unflatten(-1, (H, -1)).transpose(1, 2) for y in parts)
            return self.o(
                nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            )

    assert "{p:q=32,kv=64}" in str(ported(trained(Cross(D, False)), Pair(), vectors))


def test_the_gates_of_a_recurrent_cell_are_cut_apart():
    class Scanned(eqx.Module):
        cell: eqx.nn.LSTMCell

        def __call__(self, xs):
            step = lambda state, x: ((new := self.cell(x, state)), new[0])  # noqa: E731
            return jax.lax.scan(step, (jnp.zeros(8), jnp.zeros(8)), xs)[1]

    class Looped(nnx.Module):
        def __init__(self):
            self.cell = nnx.LSTMCell(D, 8, rngs=nnx.Rngs(0))

        def __call__(self, xs):
            step = lambda state, x: self.cell(state, x)  # noqa: E731
            return jax.lax.scan(step, (jnp.zeros(8), jnp.zeros(8)), xs)[1]

    reference = Scanned(eqx.nn.LSTMCell(D, 8, key=jax.random.key(0)))
    assert "{p:ii,if_,ig,io}" in str(ported(reference, Looped(), lambda n: vectors(n)[0]))


def test_a_table_that_runs_early_in_one_model_is_found_late_in_the_other():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(D, 8))

        def forward(self):
            return self.weight.T[:6]

    class Biased(nn.Module):
        def __init__(self, early):
            super().__init__()
            self.early, self.body = early, nn.Sequential(*(nn.Linear(D, D) for _ in range(6)))
            self.table = Table() if early else nn.Embedding(8, D)

        def forward(self, x):
            if self.early:
                return self.table() + self.body(x)
            return self.body(x) + self.table(torch.arange(6))

    ported(trained(Biased(False)), Biased(True), vectors)


def test_a_table_may_be_read_only_at_its_first_rows():
    ported(trained(Decoder()), FlaxDecoder(), lambda n: torch.arange(n, n + 6)[None])
    ported(trained(Decoder()), Decoder(qkv="fused"), lambda n: torch.arange(n, n + 6).repeat(2, 1))


def test_a_saved_variable_of_flax_needs_no_value_where_flax_is_not_imported(tmp_path):
    model = nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))
    pt.save(model, tmp_path / "new.h5")
    pt.save({"weight": np.asarray(model.kernel).T}, tmp_path / "old.h5")
    script = """
import sys, pytree_nb as pt
rules = pt.Rules("weight => kernel | a b -> b a")
found = pt.diff("old.h5", "new.h5", rename=rules)
plan = pt.plan("old.h5", pt.open("new.h5"), rename=rules)
print(bool(found), plan.loaded, "flax" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == "False ['kernel/value'] False"
