"""Llama: RMS norms, rotary positions, grouped-query attention and a gated feed-forward layer."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from unified_trainer.config.section import Count, Positive, refuse
from unified_trainer.models.decoder import INIT_STD, DecoderConfig
from unified_trainer.models.parameter import Parameter


class LlamaConfig(DecoderConfig):
    extrapolates: ClassVar = True

    type: Literal["llama"] = "llama"
    """The model family."""
    kv_heads: Count = Field(default_factory=lambda known: known.get("heads", 1))
    """Key and value heads, each shared by a group of query heads. By default, `heads`."""
    ffn_width: Count = Field(default_factory=lambda known: 64 * math.ceil(known.get("width", 1) / 24))
    """The inner size of the feed-forward layer. By default 8/3 of `width`, rounded up to 64s."""
    rope_theta: Positive = 10000.0
    """The base of the rotary position embedding."""
    norm_eps: Positive = 1e-6
    """Added to the mean square in each norm."""
    tie_embeddings: bool = False
    """The output head uses the embedding's matrix."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            problem = f"is {self.kv_heads}, which does not divide `model.heads`, {self.heads}."
            raise refuse("kv_heads", f"{problem} Set it to a number that does, such as {self.heads} or 1.")
        if self.head_size % 2:
            problem = f"gives heads of size {self.head_size}, but rotary positions need an even size."
            raise refuse("width", f"{problem} Set it to {self.width + self.heads}.")
        return self

    def rope_frequencies(self) -> NDArray[np.float32]:
        """The angle by which each pair of channels turns from one position to the next."""
        return (self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)).astype(np.float32)

    def parameters(self) -> list[Parameter]:
        """In the order of the forward pass. A tied head has no entry of its own."""
        width, ffn, kv = self.width, self.ffn_width, self.kv_heads * self.head_size

        def matrix(name: str, rows: int, columns: int) -> Parameter:
            return Parameter(f"{name}.weight", (rows, columns), std=INIT_STD)

        def norm(name: str) -> Parameter:
            return Parameter(f"{name}.weight", (width,), mean=1.0)

        parameters = [matrix("model.embed_tokens", self.vocab_size, width)]
        for block in (f"model.layers.{index}" for index in range(self.layers)):
            parameters += [
                norm(f"{block}.input_layernorm"),
                matrix(f"{block}.self_attn.q_proj", width, width),
                matrix(f"{block}.self_attn.k_proj", kv, width),
                matrix(f"{block}.self_attn.v_proj", kv, width),
                matrix(f"{block}.self_attn.o_proj", width, width),
                norm(f"{block}.post_attention_layernorm"),
                matrix(f"{block}.mlp.gate_proj", ffn, width),
                matrix(f"{block}.mlp.up_proj", ffn, width),
                matrix(f"{block}.mlp.down_proj", width, ffn),
            ]
        parameters.append(norm("model.norm"))
        return parameters if self.tie_embeddings else [*parameters, matrix("lm_head", self.vocab_size, width)]
