"""Llama."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import LlamaConfig
from unified_trainer_jax.layers.base import Embed, Linear, drop
from unified_trainer_jax.layers.decoder import Decoder, LayerCache, attend

Rotation = tuple[Array, Array]
"""Cosines and sines, as [rows or 1, tokens, 1, head size / 2]."""


def rotate(x: Array, rotation: Rotation) -> Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class RMSNorm(nnx.Module):
    """Flax's own multiplies in another order, which makes a whole step 5% slower on a CPU."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.ones(width))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.weight[...]


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        linear = partial(Linear, use_bias=config.qkv_bias, dtype=dtype, rngs=rngs)
        self.head_size, self.norms_heads = config.head_size, config.norms_heads
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_proj = linear(config.width, queries)
        self.k_proj = linear(config.width, keys)
        self.v_proj = linear(config.width, keys)
        self.o_proj = linear(queries, config.width, use_bias=config.attention_bias)
        if config.norms_heads:
            self.q_norm, self.k_norm = (RMSNorm(config.head_size, config.norm_eps) for _ in range(2))

    def __call__(
        self,
        x: Array,
        rotation: Rotation,
        mask: Array | None,
        cache: LayerCache | None,
        rngs: nnx.Rngs | None,
    ) -> Array:
        by_head = (*x.shape[:2], -1, self.head_size)
        q, k, v = (layer(x, rngs).reshape(by_head) for layer in (self.q_proj, self.k_proj, self.v_proj))
        if self.norms_heads:
            q, k = (
                norm(one.astype(jnp.float32)).astype(v.dtype)
                for norm, one in ((self.q_norm, q), (self.k_norm, k))
            )
        return self.o_proj(attend(rotate(q, rotation), rotate(k, rotation), v, mask, cache), rngs)


class MLP(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        linear = partial(Linear, use_bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        self.gate_proj = linear(config.width, config.ffn_width)
        self.up_proj = linear(config.width, config.ffn_width)
        self.down_proj = linear(config.ffn_width, config.width)

    def __call__(self, x: Array, rngs: nnx.Rngs | None) -> Array:
        return self.down_proj(nnx.silu(self.gate_proj(x, rngs)) * self.up_proj(x, rngs), rngs)


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config, dtype, rngs)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config, dtype, rngs)
        self.dropout = nnx.Dropout(config.dropout)

    def __call__(
        self,
        x: Array,
        rotation: Rotation,
        mask: Array | None,
        cache: LayerCache | None,
        rngs: nnx.Rngs | None,
    ) -> Array:
        x = x + drop(self.dropout, self.self_attn(self.input_layernorm(x), rotation, mask, cache, rngs), rngs)
        return x + drop(self.dropout, self.mlp(self.post_attention_layernorm(x), rngs), rngs)


class Body(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.embed_tokens = Embed(config.vocab_size, config.width, rngs=rngs)
        self.layers = nnx.List([Block(config, dtype, rngs) for _ in range(config.layers)])
        self.norm = RMSNorm(config.width, config.norm_eps)


class Llama(Decoder):
    config: LlamaConfig

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        self.dtype = dtype
        self.model = Body(config, dtype, rngs)
        self.dropout = nnx.Dropout(config.dropout)
        if not config.tie_embeddings:
            self.lm_head = Linear(config.width, config.vocab_size, use_bias=False, dtype=dtype, rngs=rngs)

    @property
    def blocks(self) -> nnx.List[Block]:
        return self.model.layers

    def embed(self, input_ids: Array, positions: Array, rngs: nnx.Rngs | None) -> tuple[Array, Rotation]:
        # Where it can, make constants: XLA would compute these again inside each operation that reads them.
        with jax.ensure_compile_time_eval():
            angles = positions[..., None, None].astype(jnp.float32) * self.config.rope_frequencies()
            rotation = jnp.cos(angles), jnp.sin(angles)
        return drop(self.dropout, self.model.embed_tokens(input_ids), rngs), rotation

    def ends(self) -> tuple[RMSNorm, Linear | Embed]:
        return self.model.norm, self.model.embed_tokens if self.config.tie_embeddings else self.lm_head
