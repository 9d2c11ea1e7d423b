"""GPT-2: layer norms, learned positions, biases and a GELU feed-forward layer."""

import math
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.decoder import INIT_STD, DecoderConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.schema.types import Count, Positive


class GPT2Config(DecoderConfig):
    extrapolates: ClassVar = False
    sliding_window: ClassVar[None] = None

    type: Literal["gpt2"] = "gpt2"
    """The model family."""
    ffn_width: Count = Field(default_factory=lambda known: 4 * known.get("width", 1))
    """The inner size of the feed-forward layer. By default, 4 x `width`."""
    norm_eps: Positive = 1e-5
    """Added to the variance in each norm."""
    tie_embeddings: bool = True
    """The output head uses the embedding's matrix."""

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_heads_divide()
        return self

    def parameters(self) -> list[Parameter]:
        width, ffn = self.width, self.ffn_width
        residual_std = INIT_STD / math.sqrt(2 * self.layers)

        def linear(name: str, rows: int, columns: int, std: float = INIT_STD) -> list[Parameter]:
            return [Parameter(f"{name}.weight", (rows, columns), std=std), Parameter(f"{name}.bias", (rows,))]

        def norm(name: str) -> list[Parameter]:
            return [Parameter(f"{name}.weight", (width,), mean=1.0), Parameter(f"{name}.bias", (width,))]

        parameters = [
            Parameter("transformer.wte.weight", (self.vocab_size, width), std=INIT_STD),
            Parameter("transformer.wpe.weight", (self.context_length, width), std=INIT_STD),
        ]
        for block in (f"transformer.h.{index}" for index in range(self.layers)):
            parameters += [
                *norm(f"{block}.ln_1"),
                *linear(f"{block}.attn.c_attn", 3 * width, width),
                *linear(f"{block}.attn.c_proj", width, width, residual_std),
                *norm(f"{block}.ln_2"),
                *linear(f"{block}.mlp.c_fc", ffn, width),
                *linear(f"{block}.mlp.c_proj", width, ffn, residual_std),
            ]
        parameters += norm("transformer.ln_f")
        if not self.tie_embeddings:
            parameters.append(Parameter("lm_head.weight", (self.vocab_size, width), std=INIT_STD))
        return parameters
