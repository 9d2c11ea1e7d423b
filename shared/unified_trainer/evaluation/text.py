"""Evaluates a language model on the validation sources of a config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unified_trainer.data.corpus import SourceRows, concat_rows
from unified_trainer.data.packing.windows import ConcatRows, TokenRows
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.dataflow.reduce import LossAccumulator, nan_if_none
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import NO_TARGET, Batch, Engine, LossOutput
from unified_trainer.evaluation.losses import Score, score


@dataclass(frozen=True)
class TextValidation:
    """Computes the loss over all sources, and the loss of each named one."""

    sources: Sequence[SourceRows]
    batch_size: int
    tokenizer: Tokenizer
    assignment: DeviceAssignment = SINGLE_DEVICE
    prepare: Callable[[Batch], Batch] = lambda batch: batch
    """Gives a batch the fields of an objective."""

    @cached_property
    def windows(self) -> TokenRows:
        return concat_rows(self.sources)

    @property
    def identity(self) -> str:
        return self.windows.identity

    @cached_property
    def _target_bytes(self) -> int:
        lengths = np.array(list(map(len, self.tokenizer.pieces)))
        batches = ConcatRows([self.windows]).in_order(256)  # Tokens alone, never pixels
        return sum(int(lengths[batch["labels"][batch["labels"] != NO_TARGET]].sum()) for batch in batches)

    def metrics(self, engine: Engine, epoch: int = 0) -> dict[str, float]:
        results, named = [], {}
        for opened in self.sources:
            batches = opened.known_rows.in_order(self.batch_size, self.assignment)
            result = score(engine, map(self.prepare, batches), 0)
            results.append(result)
            if opened.source.name:
                named[f"{opened.source.name}_loss"] = result.loss
        total = LossAccumulator(LossOutput(result.loss, result.tokens, result.others) for result in results)
        loss = results[0].loss if len(results) == 1 else nan_if_none(total.loss())
        return Score(loss, round(sum(total.weights)), self._target_bytes, total.metrics()).metrics() | named
