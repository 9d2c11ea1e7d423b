"""GPT-2."""

from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models import GPT2Config
from unified_trainer_torch.layers.decoder import Decoder, LayerCache, Mask, attend


class Attention(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.c_attn = nn.Linear(config.width, 3 * config.width)
        self.c_proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, mask: Mask, cache: LayerCache | None) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return self.c_proj(attend(q, k, v, mask, cache))


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.width, config.ffn_width)
        self.c_proj = nn.Linear(config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, config.norm_eps)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, _place: None, mask: Mask, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), mask, cache))
        return x + self.dropout(self.mlp(self.ln_2(x)))


class Body(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.width)
        self.wpe = nn.Embedding(config.context_length, config.width)
        self.h = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, config.norm_eps)


class GPT2(Decoder):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.transformer = Body(config)
        self.dropout = nn.Dropout(config.dropout)
        self.lm_head = (
            None if config.tie_embeddings else nn.Linear(config.width, config.vocab_size, bias=False)
        )

    @property
    def blocks(self) -> nn.ModuleList:
        return self.transformer.h

    def embed(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return self.dropout(self.transformer.wte(input_ids) + self.transformer.wpe(positions)), None

    def ends(self) -> tuple[nn.Module, nn.Module]:
        return self.transformer.ln_f, self.lm_head or self.transformer.wte
