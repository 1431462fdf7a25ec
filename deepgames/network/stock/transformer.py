"""A small decoder of the GPT kind, which predicts each next token."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class TransformerBlock(nn.Module):
    heads: int
    dropout: float
    dtype: DTypeLike | None

    @nn.compact
    def __call__(self, x: Array, mask: Array, train: bool) -> Array:
        width, drop = x.shape[-1], nn.Dropout(self.dropout, deterministic=not train)
        attend = nn.MultiHeadDotProductAttention(
            self.heads, dtype=self.dtype, use_bias=False, name="attention"
        )
        x += drop(attend(nn.LayerNorm(dtype=self.dtype, name="norm1")(x), mask=mask))
        hidden = nn.LayerNorm(dtype=self.dtype, name="norm2")(x)
        hidden = nn.relu(nn.Dense(4 * width, dtype=self.dtype, name="up")(hidden))
        return x + drop(nn.Dense(width, dtype=self.dtype, name="down")(hidden))


class Transformer(nn.Module):
    """It takes tokens [batch, time], with time at most `context`, and gives logits for each."""

    vocabulary: int
    context: int
    width: int = 64
    depth: int = 2
    heads: int = 4
    dropout: float = 0.0
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, tokens: Array, train: bool = False) -> Array:
        x = nn.Embed(self.vocabulary, self.width, self.dtype, name="tokens")(tokens)
        places = nn.Embed(self.context, self.width, self.dtype, name="places")
        x, mask = x + places(jnp.arange(tokens.shape[1])), nn.make_causal_mask(tokens[:1])
        for number in range(self.depth):
            x = TransformerBlock(self.heads, self.dropout, self.dtype, name=f"block{number}")(
                x, mask, train
            )
        x = nn.LayerNorm(dtype=self.dtype, name="norm")(x)
        return nn.Dense(self.vocabulary, dtype=self.dtype, name="head")(x).astype(jnp.float32)
