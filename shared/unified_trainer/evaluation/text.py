"""Evaluates a language model on the validation sources of a config."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unified_trainer.data.corpus import Part, joined
from unified_trainer.data.packing.windows import Joined, TokenRows
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.dataflow.reduce import or_nan, reduce_values
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import NO_TARGET, Engine
from unified_trainer.evaluation.losses import Score, score


@dataclass(frozen=True)
class TextValidation:
    """The loss over all sources, and that of each named one."""

    parts: Sequence[Part]
    batch_size: int
    tokenizer: Tokenizer
    assignment: DeviceAssignment = SINGLE_DEVICE

    @cached_property
    def windows(self) -> TokenRows:
        return joined(self.parts)

    @property
    def identity(self) -> str:
        return self.windows.identity

    @cached_property
    def _bytes(self) -> int:
        lengths = np.array(list(map(len, self.tokenizer.pieces)))
        labels = (one["labels"] for one in Joined([self.windows]).in_order(256))  # Tokens alone, never pixels
        return sum(int(lengths[batch[batch != NO_TARGET]].sum()) for batch in labels)

    def metrics(self, engine: Engine, epoch: int = 0) -> dict[str, float]:
        scores = [
            score(engine, joined([part]).in_order(self.batch_size, self.assignment), 0) for part in self.parts
        ]
        counts = [one.tokens for one in scores]
        loss = (
            scores[0].loss
            if len(scores) == 1
            else or_nan(reduce_values([one.loss for one in scores], counts))
        )
        named = {
            f"{part.source.name}_loss": one.loss
            for part, one in zip(self.parts, scores, strict=True)
            if part.source.name
        }
        return Score(loss, sum(counts), self._bytes).metrics() | named
