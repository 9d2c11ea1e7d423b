"""The settings of a model that the Transformers library builds."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from unified_trainer.models.adapter_choice import lies_in
from unified_trainer.models.family import TextModel
from unified_trainer.models.lora import Adaptable
from unified_trainer.models.outline import block_of
from unified_trainer.models.packed import PackedFormat
from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import Count, UserPath
from unified_trainer.utils.dtypes import PRECISIONS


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

    def likely_packed(self, shapes: Mapping[str, tuple[int, ...]], stored_in: str) -> dict[str, PackedFormat]:
        """Guess which tensors of the base's files `quantization` packs. Only the loaded model can tell."""
        if not (self.quantization and self.lora):
            return {}
        format, dense = (
            self.quantization.format_for(PRECISIONS[stored_in]),
            ("experts", *self.lora.also_train),
        )
        return {
            name: format
            for name, shape in shapes.items()
            if len(shape) == 2 and block_of(name) and format.fits(shape[1])
            if not any(lies_in(name, module) for module in dense)
        }
