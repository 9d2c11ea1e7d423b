"""Llama."""

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import LlamaConfig
from unified_trainer_mlx.models.base import Linear, project
from unified_trainer_mlx.models.decoder import Decoder, LayerCache, Mask, Positions, attend, split_heads


def rotate(x: mx.array, positions: Positions, config: LlamaConfig) -> mx.array:
    if isinstance(positions, int):
        return mx.fast.rope(
            x, config.head_size, traditional=False, base=config.rope_theta, scale=1.0, offset=positions
        )
    angles = positions[:, None, :, None] * mx.array(config.rope_frequencies())
    cos, sin, (first, second) = mx.cos(angles), mx.sin(angles), mx.split(x, 2, -1)
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.config = config
        self.q_proj = Linear(config.width, config.width, dtype, bias=False)
        self.k_proj = Linear(config.width, config.kv_heads * config.head_size, dtype, bias=False)
        self.v_proj = Linear(config.width, config.kv_heads * config.head_size, dtype, bias=False)
        self.o_proj = Linear(config.width, config.width, dtype, bias=False)

    def __call__(self, x: mx.array, positions: Positions, mask: Mask, cache: LayerCache | None) -> mx.array:
        config = self.config
        q, k, v = (
            split_heads(layer(x), config.head_size) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.o_proj(attend(rotate(q, positions, config), rotate(k, positions, config), v, mask, cache))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, config.ffn_width, dtype, bias=False)
        self.up_proj = Linear(config.width, config.ffn_width, dtype, bias=False)
        self.down_proj = Linear(config.ffn_width, config.width, dtype, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config, dtype)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config, dtype)
        self.dropout = nn.Dropout(config.dropout)

    def __call__(self, x: mx.array, positions: Positions, mask: Mask, cache: LayerCache | None) -> mx.array:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), positions, mask, cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Body(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = [Block(config, dtype) for _ in range(config.layers)]
        self.norm = nn.RMSNorm(config.width, config.norm_eps)


class Llama(Decoder):
    def __init__(self, config: LlamaConfig, dtype: mx.Dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.model = Body(config, dtype)
        self.dropout = nn.Dropout(config.dropout)
        if not config.tie_embeddings:
            self.lm_head = Linear(config.width, config.vocab_size, dtype, bias=False)

    @property
    def blocks(self) -> list[Block]:
        return self.model.layers

    def embed(self, input_ids: mx.array, positions: Positions) -> mx.array:
        return self.dropout(self.model.embed_tokens(input_ids))

    def head(self, x: mx.array) -> mx.array:
        x = self.model.norm(x)
        return (
            self.lm_head(x) if "lm_head" in self else project(x, self.model.embed_tokens.weight, self.dtype)
        )
