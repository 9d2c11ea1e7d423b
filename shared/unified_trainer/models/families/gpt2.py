"""GPT-2: layer norms, learned positions, biases and a GELU feed-forward layer."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.hf_format import HfFormat
from unified_trainer.models.specs import (
    INIT_STD,
    MLP,
    Architecture,
    Attention,
    Block,
    Embedding,
    Linear,
    Norm,
)
from unified_trainer.schema.types import Count, Positive

_FORMAT = HfFormat(
    "GPT2LMHeadModel",
    keys={
        "vocab_size": "vocab_size",
        "layers": "n_layer",
        "width": "n_embd",
        "ffn_width": "n_inner",
        "heads": "n_head",
        "context_length": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
    },
    defaults={"n_positions": 1024, "vocab_size": 50257, "n_layer": 12, "n_embd": 768, "n_head": 12},
    implemented={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight"),
    published_without_head=True,
)


class GPT2Config(DecoderConfig):
    hf_formats: ClassVar = {"gpt2": _FORMAT}

    type: Literal["gpt2"] = "gpt2"
    """The model family."""
    ffn_width: Count = Field(default_factory=lambda known: 4 * known.get("width", 1))
    """The inner size of the feed-forward layer. By default, 4 x `width`."""
    norm_eps: Positive = 1e-5
    """Added to the variance in each norm."""
    tie_embeddings: bool = True
    """The output head uses the embedding's matrix."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_heads_divide()
        return self

    def architecture(self) -> Architecture:
        norm = partial(Norm, width=self.width, eps=self.norm_eps, kind="layer")
        residual_std = INIT_STD / math.sqrt(2 * self.layers)
        attention = Attention(
            "attn",
            self.width,
            heads=self.heads,
            kv_heads=self.heads,
            head_size=self.width // self.heads,
            qkv_bias=True,
            output_bias=True,
            output_std=residual_std,
            fused_name="c_attn",
            output_name="c_proj",
        )
        mlp = MLP(
            "mlp",
            self.width,
            self.ffn_width,
            gated=False,
            bias=True,
            down_std=residual_std,
            up_name="c_fc",
            down_name="c_proj",
        )
        return Architecture(
            body_name="transformer",
            embedding=Embedding("wte", self.vocab_size, self.width),
            position_embedding=Embedding("wpe", self.context_length, self.width),
            blocks_name="h",
            blocks=(Block(norm("ln_1"), attention, norm("ln_2"), mlp),) * self.layers,
            final_norm=norm("ln_f"),
            head=None if self.tie_embeddings else Linear("lm_head", self.width, self.vocab_size),
            dropout=self.dropout,
        )

    def to_hf(self) -> dict[str, Any]:
        dropouts = {"embd_pdrop": self.dropout, "resid_pdrop": self.dropout, "attn_pdrop": 0.0}
        return super().to_hf() | {"activation_function": "gelu_new", "n_ctx": self.context_length} | dropouts

    def complete_hf(self, settings: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        return settings | {"n_ctx": settings.get("n_ctx", self.context_length)}
