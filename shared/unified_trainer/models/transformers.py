"""The settings of a model that the Transformers library builds."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.family import TextModel
from unified_trainer.models.lora import Adaptable
from unified_trainer.schema.section import FREE, refuse
from unified_trainer.schema.types import Count, UserPath


class TransformersConfig(Adaptable, TextModel):
    extrapolates: ClassVar = False

    type: Literal["transformers"] = "transformers"
    """Any causal language model of [that library](other-models.md), on torch and Lightning."""
    pretrained: UserPath
    """A Hub name, a folder, a run or a PEFT adapter."""
    trust_code: Annotated[bool, FREE] = False
    """Run the Python files that come with the model. It is never taken over from a saved run."""
    untie_head: bool = False
    """Give a tied head a matrix of its own. It follows from an adapter that trained the two apart."""
    vocab_size: Count = Field(default_factory=lambda: 256)
    """The number of token ids. It follows from the model."""
    context_length: Count | None = None
    """The most tokens that the model sees at once. It follows from the model."""

    @model_validator(mode="after")
    def _check_dense(self) -> Self:
        if self.quantization:
            problem = "works only with the built-in families, and Transformers builds this model."
            raise refuse("quantization", f"{problem} Remove it, and set `model.frozen_dtype: bf16`.")
        return self
