"""GPT-2 (Radford et al., 2019) in Flax NNX. The defaults are those of distilbert/distilgpt2."""

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    """A pre-norm transformer block: self-attention, then a feed-forward network."""

    def __init__(self, width: int, num_heads: int, rngs: nnx.Rngs):
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(num_heads, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)), approximate=True))


class GPT2(nnx.Module):
    """A decoder-only language model whose output head is tied to its token embedding."""

    def __init__(
        self,
        rngs: nnx.Rngs,
        *,
        vocab_size: int = 50257,
        context_length: int = 1024,
        width: int = 768,
        depth: int = 6,
        num_heads: int = 12,
    ):
        self.token_embedding = nnx.Embed(vocab_size, width, rngs=rngs)
        self.position_embedding = nnx.Embed(context_length, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, num_heads, rngs) for _ in range(depth)])
        self.final_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Map integer tokens [batch, time] to next-token logits [batch, time, vocab]."""
        positions = jnp.arange(tokens.shape[-1])
        x = self.token_embedding(tokens) + self.position_embedding(positions)
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.token_embedding.attend(self.final_norm(x))
