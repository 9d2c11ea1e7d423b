"""Llama."""

from torch import Tensor, nn

from unified_trainer.models import LlamaConfig
from unified_trainer_torch.device import to_device
from unified_trainer_torch.layers.decoder import Decoder, LayerCache, Mask, attend
from unified_trainer_torch.layers.elementwise import RMSNorm, Rotation, gated


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size, self.norms_heads = config.head_size, config.norms_heads
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_proj = nn.Linear(config.width, queries, config.qkv_bias)
        self.k_proj = nn.Linear(config.width, keys, config.qkv_bias)
        self.v_proj = nn.Linear(config.width, keys, config.qkv_bias)
        self.o_proj = nn.Linear(queries, config.width, config.attention_bias)
        if config.norms_heads:
            self.q_norm, self.k_norm = (RMSNorm(config.head_size, config.norm_eps) for _ in range(2))

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: LayerCache | None) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_size)) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.norms_heads:
            q, k = self.q_norm(q.float()).to(v.dtype), self.k_norm(k.float()).to(v.dtype)
        return self.o_proj(attend(q, k, v, mask, cache, rotation))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.ffn_width, config.mlp_bias)
        self.up_proj = nn.Linear(config.width, config.ffn_width, config.mlp_bias)
        self.down_proj = nn.Linear(config.ffn_width, config.width, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: LayerCache | None) -> Tensor:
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
        self.frequencies, self.sliding_window = config.rope_frequencies(), config.sliding_window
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

    def ends(self) -> tuple[nn.Module, nn.Module]:
        return self.model.norm, self.lm_head or self.model.embed_tokens
