"""Llama."""

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import LlamaConfig
from unified_trainer_mlx.layers.base import Dropout, Embedding, Linear
from unified_trainer_mlx.layers.decoder import Decoder, LayerCache, Mask, Positions, attend, split_heads


def rotate(x: mx.array, positions: Positions, config: LlamaConfig) -> mx.array:
    if isinstance(positions, int):
        periods = mx.array(1 / config.rope_frequencies())  # Which MLX calls frequencies
        return mx.fast.rope(
            x, config.head_size, traditional=False, base=None, scale=1.0, offset=positions, freqs=periods
        )
    angles = positions[:, None, :, None] * mx.array(config.rope_frequencies())
    cos, sin, (first, second) = mx.cos(angles), mx.sin(angles), mx.split(x, 2, -1)
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.config = config
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_proj = Linear(config.width, queries, dtype, bias=config.qkv_bias)
        self.k_proj = Linear(config.width, keys, dtype, bias=config.qkv_bias)
        self.v_proj = Linear(config.width, keys, dtype, bias=config.qkv_bias)
        self.o_proj = Linear(queries, config.width, dtype, bias=config.attention_bias)
        if config.norms_heads:
            self.q_norm, self.k_norm = (nn.RMSNorm(config.head_size, config.norm_eps) for _ in range(2))

    def __call__(self, x: mx.array, positions: Positions, mask: Mask, cache: LayerCache | None) -> mx.array:
        config = self.config
        q, k, v = (
            split_heads(layer(x), config.head_size) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        if config.norms_heads:
            q, k = self.q_norm(q).astype(v.dtype), self.k_norm(k).astype(v.dtype)
        return self.o_proj(attend(rotate(q, positions, config), rotate(k, positions, config), v, mask, cache))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, config.ffn_width, dtype, bias=config.mlp_bias)
        self.up_proj = Linear(config.width, config.ffn_width, dtype, bias=config.mlp_bias)
        self.down_proj = Linear(config.ffn_width, config.width, dtype, bias=config.mlp_bias)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config, dtype)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config, dtype)
        self.dropout = Dropout(config.dropout)

    def __call__(self, x: mx.array, positions: Positions, mask: Mask, cache: LayerCache | None) -> mx.array:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), positions, mask, cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Body(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.width)
        self.layers = [Block(config, dtype) for _ in range(config.layers)]
        self.norm = nn.RMSNorm(config.width, config.norm_eps)


class Llama(Decoder):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.dtype, self.sliding_window = dtype, config.sliding_window
        self.model = Body(config, dtype)
        self.dropout = Dropout(config.dropout)
        if not config.tie_embeddings:
            self.lm_head = Linear(config.width, config.vocab_size, dtype, bias=False)

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def embed(self, input_ids: mx.array, positions: Positions) -> mx.array:
        return self.dropout(self.model.embed_tokens(input_ids))

    def ends(self) -> tuple[nn.Module, mx.array]:
        return self.model.norm, self.get("lm_head", self.model.embed_tokens).weight
