"""Small models that compute the same in different frameworks and layouts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

D, H, K, VOCAB, DEPTH = 32, 4, 8, 40, 2


def tokens(seed=0, length=6):
    return torch.randint(VOCAB, (2, length), generator=torch.Generator().manual_seed(seed))


def images(seed=0):
    return torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(seed))


def trained(model, seed=0):
    """A model of PyTorch with no two leaves alike."""
    random = torch.Generator().manual_seed(seed)
    for name, x in model.state_dict().items():
        if x.is_floating_point():
            noise = torch.randn(x.shape, generator=random)
            vector = 1 + 0.2 * noise.tanh() if name.endswith(("weight", "var")) else 0.2 * noise
            x.copy_(noise / x[0].numel() ** 0.5 if x.ndim > 1 else vector)
    return model.eval()


def without_biases(decoder):
    for block in decoder.h:
        for name in "qkvo":
            getattr(block.attn, name).bias = None
    return decoder


def rotated(x, style, lib):
    """Rotary positions for [batch, time, heads, K], with pairs in halves or interleaved."""
    if style is None:
        return x
    angles = np.arange(x.shape[1])[:, None, None] * 100.0 ** (-np.arange(0, K, 2) / K)
    cos, sin = (lib.asarray(f(angles).astype("f4")) for f in (np.cos, np.sin))
    halves = style == "halves"
    a, b = (x[..., : K // 2], x[..., K // 2 :]) if halves else (x[..., ::2], x[..., 1::2])
    pair = [a * cos - b * sin, b * cos + a * sin]
    return lib.stack(pair, -2 if halves else -1).reshape(x.shape)


class Attention(nn.Module):
    def __init__(self, qkv="split", kv=H, rotary=None, names="qkv", norms=False, scale=None):
        super().__init__()
        self.qkv, self.rotary, self.names, self.scale = qkv, rotary, names, scale
        self.heads = H if kv != 2 else None  # a hint, which a model may lack
        self.sizes = dict(zip("qkv", (D, kv * K, kv * K), strict=True))
        if qkv == "torch":
            self.whole = nn.MultiheadAttention(D, H, batch_first=True)
            return
        if qkv in ("split", "backwards"):
            for name, size in zip(names, self.sizes.values(), strict=True):
                self.add_module(name, nn.Linear(D, size))
        else:
            self.fused = nn.Linear(D, sum(self.sizes.values()))
        self.norms = nn.ModuleList([nn.RMSNorm(K, 1e-6) if norms else nn.Identity() for _ in "qk"])
        self.o = nn.Linear(D, D)

    def parts(self, x):
        if self.qkv == "split":
            return [getattr(self, name)(x) for name in self.names]
        if self.qkv == "backwards":
            return [getattr(self, name)(x) for name in self.names[::-1]][::-1]
        if self.qkv == "by_head":
            y = self.fused(x).unflatten(-1, (self.sizes["k"] // K, -1))
            return [x.flatten(2) for x in y.split([y.shape[-1] - 2 * K, K, K], -1)]
        return self.fused(x).split([*self.sizes.values()], -1)

    def forward(self, x):
        if self.qkv == "torch":
            mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
            return self.whole(x, x, x, attn_mask=mask)[0]
        q, k, v = (y.unflatten(-1, (-1, K)) for y in self.parts(x))
        q, k = (rotated(f(y), self.rotary, torch) for f, y in zip(self.norms, (q, k), strict=True))
        heads = (y.to(x.dtype).transpose(1, 2) for y in (q, k, v))
        y = F.scaled_dot_product_attention(
            *heads, is_causal=True, enable_gqa=True, scale=self.scale
        )
        return self.o(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, act=F.gelu, eps=1e-5, gains=False, **attention):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(D, eps), nn.LayerNorm(D, eps)
        self.attn, self.act = Attention(**attention), act
        self.fc1, self.fc2 = nn.Linear(D, 2 * D), nn.Linear(2 * D, D)
        self.g2, self.g1 = (nn.Parameter(torch.ones(D)) if gains else 1 for _ in "21")

    def forward(self, x):
        x = x + self.g1 * self.attn(self.ln1(x))
        return x + self.g2 * self.fc2(self.act(self.fc1(self.ln2(x))))


class Decoder(nn.Module):
    def __init__(self, tied=True, **block):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, D), nn.Embedding(8, D)
        self.h = nn.Sequential(*(Block(**block) for _ in range(DEPTH)))
        self.head = nn.Linear(D, VOCAB, bias=False)
        if tied:
            self.head.weight = self.wte.weight

    def forward(self, ids):
        return self.head(self.h(self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))))


class FlaxBlock(nnx.Module):
    def __init__(self, rngs, kv=H, rotary=None, gains=False, exact=True, **dtypes):
        self.rotary, self.exact, self.head_size = rotary, exact, K
        self.before, self.after = (
            nnx.LayerNorm(D, epsilon=1e-5, rngs=rngs, **dtypes) for _ in "12"
        )
        self.query = nnx.LinearGeneral(D, (H, K), rngs=rngs, **dtypes)
        self.key = nnx.LinearGeneral(D, (kv, K), rngs=rngs, **dtypes)
        self.value = nnx.LinearGeneral(D, (kv, K), rngs=rngs, **dtypes)
        self.out = nnx.LinearGeneral((H, K), D, axis=(-2, -1), rngs=rngs, **dtypes)
        self.up = nnx.Linear(D, 2 * D, rngs=rngs, **dtypes)
        self.down = nnx.Linear(2 * D, D, rngs=rngs, **dtypes)
        self.first, self.second = (nnx.Param(jnp.ones(D)) if gains else 1 for _ in "12")

    def __call__(self, x):
        y = self.before(x)
        q, k = (rotated(f(y), self.rotary, jnp).astype(y.dtype) for f in (self.query, self.key))
        y = jax.nn.dot_product_attention(q, k, self.value(y), is_causal=True)
        x = x + self.first * self.out(y)
        return x + self.second * self.down(nnx.gelu(self.up(self.after(x)), not self.exact))


class EinsumBlock(FlaxBlock):
    """Its attention has bare weights. Without `norms`, no layer is called between their uses."""

    def __init__(self, rngs, norms=True):
        super().__init__(rngs)
        del self.query, self.key, self.value, self.out
        shapes = (H, D, K), (2, 2, D, K), (H, K, D)
        self.q, self.kv, self.o = (nnx.Param(jax.random.normal(rngs.params(), x)) for x in shapes)
        self.q_norm, self.k_norm = (
            nnx.RMSNorm(K, rngs=rngs) if norms else jnp.asarray for _ in "qk"
        )

    def __call__(self, x):
        y = self.before(x)
        q, (k, v) = (jnp.einsum("btd,...hdk->...bthk", y, w[...]) for w in (self.q, self.kv))
        y = jax.nn.dot_product_attention(self.q_norm(q), self.k_norm(k), v, is_causal=True)
        x = x + jnp.einsum("bthk,hkd->btd", y, self.o[...])
        return x + self.down(nnx.gelu(self.up(self.after(x)), False))


class FlaxDecoder(nnx.Module):
    def __init__(self, scan=False, wrap=None, kind=FlaxBlock, **block):
        rngs, self.scan, self.wrap = nnx.Rngs(0), scan, wrap
        self.embed = nnx.Embed(VOCAB, D, rngs=rngs)
        self.places = nnx.Param(jax.random.normal(rngs.params(), (8, D)))
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        if scan:
            seeds = jax.random.split(rngs.params(), DEPTH)
            self.blocks = nnx.vmap(lambda seed: kind(nnx.Rngs(seed), **block))(seeds)
        else:
            self.blocks = nnx.List([kind(rngs, **block) for _ in range(DEPTH)])

    def __call__(self, ids):
        x = self.drop(self.embed(ids) + self.places[: ids.shape[1]])
        step = (self.wrap or (lambda f: f))(lambda x, block: block(x))
        if self.scan:
            x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        for block in () if self.scan else self.blocks:
            x = step(x, block)
        return self.embed.attend(x)


def conv_net():
    convs = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(*convs, nn.Flatten(), nn.Dropout(), nn.Linear(64, 5))


class FlaxConvNet(nnx.Module):
    def __init__(self, eps=1e-5, change=None):
        rngs, self.change = nnx.Rngs(0), change
        self.stem = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, epsilon=eps, rngs=rngs)
        self.conv = nnx.Conv(4, 4, (3, 3), padding="VALID", rngs=rngs)
        self.head = nnx.Linear(64, 5, rngs=rngs)

    def __call__(self, x):
        x = self.conv(nnx.relu(self.norm(self.stem(x)))).reshape(len(x), -1)
        return self.head(self.change(x) if self.change else x)


class Encoder(eqx.Module):
    """PyTorch's TransformerEncoderLayer, for one example."""

    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: list

    def __init__(self):
        a, b = jax.random.split(jax.random.key(0))
        biases = {f"use_{x}_bias": True for x in ("query", "key", "value", "output")}
        self.attention = eqx.nn.MultiheadAttention(H, D, **biases, key=a)
        self.mlp = eqx.nn.MLP(D, D, 2 * D, 1, key=b)
        self.norms = [eqx.nn.LayerNorm(D), eqx.nn.LayerNorm(D)]

    def __call__(self, x):
        x = jax.vmap(self.norms[0])(x + self.attention(x, x, x))
        return eqx.filter_vmap(self.norms[1])(x + jax.vmap(self.mlp)(x))


def output(model, *args):
    """What a model gives in evaluation mode, by its own framework alone."""
    if isinstance(model, nn.Module):
        return model.eval()(*map(torch.as_tensor, args)).detach().float().numpy()
    if isinstance(model, nnx.Module):
        model.eval()
    return np.asarray(model(*(jnp.asarray(np.asarray(x)) for x in args)), np.float32)
