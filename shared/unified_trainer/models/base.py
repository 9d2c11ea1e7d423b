"""The settings that all language models share."""

from unified_trainer.models.parameter import Parameter
from unified_trainer.schema.section import Section
from unified_trainer.schema.types import Count, Probability, UserPath


class LanguageModelConfig(Section):
    type: str
    pretrained: UserPath | None = None
    """Start with a model of the Hub, a folder, a PEFT adapter, a run or an RWKV-7 file. The type, sizes and
    tokenizer follow from it. `optimizer.learning_rate` defaults to 2e-5, or 2e-4 with LoRA."""
    layers: Count
    """The number of blocks."""
    width: Count
    """The size of the residual stream."""
    dropout: Probability = 0.0
    """Dropout on the embeddings, and on each output that a block adds to the residual stream."""

    def parameters(self) -> list[Parameter]:
        """In the order of the forward pass, without adapters. A tied head has no entry of its own."""
        raise NotImplementedError

    def trained(self) -> list[Parameter]:
        return self.parameters()

    def stage_names(self) -> list[str]:
        """The names of `Engine.outputs`, in order."""
        return ["embedding", *(f"block {index}" for index in range(self.layers)), "logits"]
