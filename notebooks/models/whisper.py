"""Whisper's audio encoder (Radford et al., 2022) in Equinox, sized as openai/whisper-tiny."""

import equinox as eqx
import jax
import jax.numpy as jnp


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, rather than JAX's default tanh approximation."""
    return jax.nn.gelu(x, approximate=False)


def sinusoids(length: int, width: int) -> jax.Array:
    """Position encodings [length, width]: sines in the first half, cosines in the second."""
    frequencies = 10_000.0 ** -jnp.linspace(0, 1, width // 2)
    angles = jnp.outer(jnp.arange(length), frequencies)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class Block(eqx.Module):
    """A pre-norm transformer block: self-attention, then a feed-forward network."""

    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width: int, num_heads: int, key: jax.Array):
        attention_key, up_key, down_key = jax.random.split(key, 3)
        self.attention_norm = eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(
            num_heads,
            width,
            use_query_bias=True,
            use_key_bias=False,
            use_value_bias=True,
            use_output_bias=True,
            key=attention_key,
        )
        self.mlp_norm = eqx.nn.LayerNorm(width)
        self.up = eqx.nn.Linear(width, 4 * width, key=up_key)
        self.down = eqx.nn.Linear(4 * width, width, key=down_key)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = jax.vmap(self.attention_norm)(x)
        x = x + self.attention(h, h, h)
        h = jax.vmap(self.mlp_norm)(x)
        return x + jax.vmap(self.down)(gelu(jax.vmap(self.up)(h)))


class AudioEncoder(eqx.Module):
    """Two convolutions that halve the frame rate, followed by a transformer."""

    stem: eqx.nn.Conv1d
    downsample: eqx.nn.Conv1d
    positions: jax.Array
    blocks: list[Block]
    final_norm: eqx.nn.LayerNorm

    def __init__(
        self,
        key: jax.Array,
        *,
        num_mels: int = 80,
        context_length: int = 1500,
        width: int = 384,
        depth: int = 4,
        num_heads: int = 6,
    ):
        stem_key, downsample_key, *block_keys = jax.random.split(key, depth + 2)
        self.stem = eqx.nn.Conv1d(num_mels, width, 3, padding=1, key=stem_key)
        self.downsample = eqx.nn.Conv1d(width, width, 3, stride=2, padding=1, key=downsample_key)
        self.positions = sinusoids(context_length, width)
        self.blocks = [Block(width, num_heads, block_key) for block_key in block_keys]
        self.final_norm = eqx.nn.LayerNorm(width)

    def __call__(self, mel: jax.Array) -> jax.Array:
        """Map one log-mel spectrogram [mels, frames] to features [frames / 2, width]."""
        x = gelu(self.stem(mel))
        x = gelu(self.downsample(x))
        x = x.T + self.positions
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.final_norm)(x)
