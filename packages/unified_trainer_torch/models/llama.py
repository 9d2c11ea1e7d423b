"""Llama."""

from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models import LlamaConfig
from unified_trainer_torch.device import to_device
from unified_trainer_torch.models.decoder import Decoder, LayerCache, attend
from unified_trainer_torch.models.elementwise import RMSNorm, Rotation, rotate


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.q_proj = nn.Linear(config.width, config.width, bias=False)
        self.k_proj = nn.Linear(config.width, config.kv_heads * config.head_size, bias=False)
        self.v_proj = nn.Linear(config.width, config.kv_heads * config.head_size, bias=False)
        self.o_proj = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_size)) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.o_proj(attend(rotate(q, rotation), rotate(k, rotation), v, mask, cache))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.ffn_width, bias=False)
        self.up_proj = nn.Linear(config.width, config.ffn_width, bias=False)
        self.down_proj = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rotation, mask, cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Body(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)


class Llama(Decoder):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.frequencies = config.rope_frequencies()
        self.model = Body(config)
        self.dropout = nn.Dropout(config.dropout)
        self.lm_head = (
            None if config.tie_embeddings else nn.Linear(config.width, config.vocab_size, bias=False)
        )

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.layers

    def embed(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        angles = positions[..., None, None] * to_device(self.frequencies, positions.device)
        return self.dropout(self.model.embed_tokens(input_ids)), (angles.cos(), angles.sin())

    def head(self, x: Tensor) -> Tensor:
        x = self.model.norm(x)
        return self.lm_head(x) if self.lm_head else F.linear(x, self.model.embed_tokens.weight)
