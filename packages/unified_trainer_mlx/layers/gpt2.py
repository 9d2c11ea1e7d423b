"""GPT-2."""

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import GPT2Config
from unified_trainer_mlx.layers.base import Dropout, Embedding, Linear
from unified_trainer_mlx.layers.decoder import Decoder, LayerCache, Mask, Positions, attend, split_heads


class Attention(nn.Module):
    def __init__(self, config: GPT2Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.c_attn = Linear(config.width, 3 * config.width, dtype, bias=True)
        self.c_proj = Linear(config.width, config.width, dtype, bias=True)

    def __call__(self, x: mx.array, mask: Mask, cache: LayerCache | None) -> mx.array:
        q, k, v = (split_heads(part, self.head_size) for part in mx.split(self.c_attn(x), 3, -1))
        return self.c_proj(attend(q, k, v, mask, cache))


class MLP(nn.Module):
    def __init__(self, config: GPT2Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.c_fc = Linear(config.width, config.ffn_width, dtype, bias=True)
        self.c_proj = Linear(config.ffn_width, config.width, dtype, bias=True)

    def __call__(self, x: mx.array) -> mx.array:
        return self.c_proj(nn.gelu_approx(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPT2Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, config.norm_eps)
        self.attn = Attention(config, dtype)
        self.ln_2 = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp = MLP(config, dtype)
        self.dropout = Dropout(config.dropout)

    def __call__(self, x: mx.array, _positions: Positions, mask: Mask, cache: LayerCache | None) -> mx.array:
        x = x + self.dropout(self.attn(self.ln_1(x), mask, cache))
        return x + self.dropout(self.mlp(self.ln_2(x)))


class Body(nn.Module):
    def __init__(self, config: GPT2Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.width)
        self.wpe = Embedding(config.context_length, config.width)
        self.h = [Block(config, dtype) for _ in range(config.layers)]
        self.ln_f = nn.LayerNorm(config.width, config.norm_eps)


class GPT2(Decoder):
    def __init__(self, config: GPT2Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.transformer = Body(config, dtype)
        self.dropout = Dropout(config.dropout)
        if not config.tie_embeddings:
            self.lm_head = Linear(config.width, config.vocab_size, dtype, bias=False)

    @property
    def blocks(self) -> list[Block]:
        return self.transformer.h

    def embed(self, input_ids: mx.array, positions: Positions) -> mx.array:
        if isinstance(positions, int):
            positions = mx.arange(positions, positions + input_ids.shape[1])
        return self.dropout(self.transformer.wte(input_ids) + self.transformer.wpe(positions))

    def ends(self) -> tuple[nn.Module, mx.array]:
        return self.transformer.ln_f, self.get("lm_head", self.transformer.wte).weight
