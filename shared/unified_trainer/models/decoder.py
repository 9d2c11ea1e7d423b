"""The settings that all decoder-only transformers share."""

import re
from typing import ClassVar, Self

from pydantic import Field, model_validator

from unified_trainer.models.base import LanguageModelConfig
from unified_trainer.models.lora import Adaptable, Layers
from unified_trainer.models.parameter import Parameter
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count
from unified_trainer.utils.errors import InputError

INIT_STD = 0.02


class DecoderConfig(Adaptable, LanguageModelConfig):
    extrapolates: ClassVar[bool]
    """Whether the model can compute positions beyond `context_length` at all."""

    heads: Count
    """Attention heads."""
    vocab_size: Count = 256
    """The number of token ids. By default, the tokenizer's."""
    context_length: Count = Field(default_factory=lambda: 128)
    """The most tokens that the model sees at once. By default, `data.seq_len`."""

    def linear_layers(self) -> Layers:
        """Those of the blocks."""
        matrices = (one for one in self.parameters() if len(one.shape) == 2 and re.search(r"\.\d", one.name))
        return {one.name.removesuffix(".weight"): one.shape for one in matrices}

    def trained(self) -> list[Parameter]:
        return self.lora.parameters(self.linear_layers()) if self.lora else self.parameters()

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        try:
            if self.lora:
                self.trained()
        except InputError as error:
            field, _, problem = str(error).removeprefix("`model.").partition("` ")
            raise refuse(field, problem) from None
        return self

    def _check_heads_divide(self) -> None:
        if self.width % self.heads:
            problem = f"is {self.heads}, which does not divide `model.width`, {self.width}."
            wider = self.width + -self.width % self.heads
            raise refuse("heads", f"{problem} Change it, or set the width to {wider}.")
