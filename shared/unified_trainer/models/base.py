"""The settings that all language models share."""

from typing import ClassVar

from unified_trainer.config.section import Count, Probability, Section, UserPath


class LanguageModelConfig(Section):
    reserved: ClassVar = {"lora": None, "frozen_dtype": "auto"}

    type: str
    pretrained: UserPath | None = None
    """Start with the weights of a run, a checkpoint or an RWKV-7 file. The type and sizes follow from it, and
    `data.seq_len` and `optimizer.learning_rate` default to 1024 (or its context, if shorter) and 2e-5."""
    layers: Count
    """The number of blocks."""
    width: Count
    """The size of the residual stream."""
    dropout: Probability = 0.0
    """Dropout on the embeddings, and on each output that a block adds to the residual stream."""

    def stage_names(self) -> list[str]:
        """The names of `Engine.outputs`, in order."""
        return ["embedding", *(f"block {index}" for index in range(self.layers)), "logits"]
