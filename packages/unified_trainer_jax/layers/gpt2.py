"""GPT-2."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import GPT2Config
from unified_trainer_jax.layers.base import Embed, Linear, drop
from unified_trainer_jax.layers.decoder import Decoder, LayerCache, attend


def _norm(config: GPT2Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # Flax's fast variance, E[x²] - E[x]², loses digits that torch's keeps.
    return nnx.LayerNorm(config.width, epsilon=config.norm_eps, use_fast_variance=False, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config: GPT2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.c_attn = Linear(config.width, 3 * config.width, dtype=dtype, rngs=rngs)
        self.c_proj = Linear(config.width, config.width, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: Array, mask: Array | None, cache: LayerCache | None, rngs: nnx.Rngs | None
    ) -> Array:
        q, k, v = jnp.unstack(self.c_attn(x, rngs).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        return self.c_proj(attend(q, k, v, mask, cache), rngs)


class MLP(nnx.Module):
    def __init__(self, config: GPT2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.c_fc = Linear(config.width, config.ffn_width, dtype=dtype, rngs=rngs)
        self.c_proj = Linear(config.ffn_width, config.width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array, rngs: nnx.Rngs | None) -> Array:
        return self.c_proj(nnx.gelu(self.c_fc(x, rngs), approximate=True), rngs)


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.ln_1 = _norm(config, rngs)
        self.attn = Attention(config, dtype, rngs)
        self.ln_2 = _norm(config, rngs)
        self.mlp = MLP(config, dtype, rngs)
        self.dropout = nnx.Dropout(config.dropout)

    def __call__(
        self, x: Array, _place: None, mask: Array | None, cache: LayerCache | None, rngs: nnx.Rngs | None
    ) -> Array:
        x = x + drop(self.dropout, self.attn(self.ln_1(x), mask, cache, rngs), rngs)
        return x + drop(self.dropout, self.mlp(self.ln_2(x), rngs), rngs)


class Body(nnx.Module):
    def __init__(self, config: GPT2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.wte = Embed(config.vocab_size, config.width, rngs=rngs)
        self.wpe = Embed(config.context_length, config.width, rngs=rngs)
        self.h = nnx.List([Block(config, dtype, rngs) for _ in range(config.layers)])
        self.ln_f = _norm(config, rngs)


class GPT2(Decoder):
    config: GPT2Config

    def __init__(self, config: GPT2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        self.dtype = dtype
        self.transformer = Body(config, dtype, rngs)
        self.dropout = nnx.Dropout(config.dropout)
        if not config.tie_embeddings:
            self.lm_head = Linear(config.width, config.vocab_size, use_bias=False, dtype=dtype, rngs=rngs)

    @property
    def blocks(self) -> nnx.List[Block]:
        return self.transformer.h

    def embed(self, input_ids: Array, positions: Array, rngs: nnx.Rngs | None) -> tuple[Array, None]:
        return drop(
            self.dropout, self.transformer.wte(input_ids) + self.transformer.wpe(positions), rngs
        ), None

    def ends(self) -> tuple[nnx.LayerNorm, Linear | Embed]:
        return self.transformer.ln_f, self.transformer.wte if self.config.tie_embeddings else self.lm_head
