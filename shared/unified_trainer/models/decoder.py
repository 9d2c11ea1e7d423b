"""The settings that all decoder-only transformers share."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from unified_trainer.config.section import Count, refuse
from unified_trainer.models.base import LanguageModelConfig

INIT_STD = 0.02


class DecoderConfig(LanguageModelConfig):
    extrapolates: ClassVar[bool]
    """Whether the model can compute positions beyond `context_length` at all."""

    heads: Count
    """Attention heads. They divide `width`."""
    vocab_size: Count = 256
    """The number of token ids. By default, the tokenizer's."""
    context_length: Count = Field(default_factory=lambda: 128)
    """The most tokens that the model sees at once. By default, `data.seq_len`."""

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            problem = f"is {self.heads}, which does not divide `model.width`, {self.width}."
            wider = self.width + -self.width % self.heads
            raise refuse("heads", f"{problem} Change it, or set the width to {wider}.")
        return self
