"""Evaluates a user's model on the validation data of a config."""

import numpy as np

from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.reduce import nan_if_none
from unified_trainer.dataflow.rows import Rows
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import RawBatches, SplitOptions
from unified_trainer.engine.protocol import Engine
from unified_trainer.evaluation.losses import accumulate_losses, merge_metrics
from unified_trainer.utils.errors import BatchOrigin, DataflowError, InputError


class CustomValidation:
    """Computes a user's loss and its metrics over held-out rows or batches."""

    def __init__(self, data: Rows | BatchSource, split: SplitOptions, batch_size: int) -> None:
        self._data, self._split, self._batch_size = data, split, batch_size
        self.identity = "batches"
        if isinstance(data, Rows):
            if not data.count:
                raise InputError("There is no row to evaluate on. Give some, or no validation data.")
            first_rows = np.arange(min(data.count, 16))
            self.identity = data.identity or f"{data.count} rows {data.sha256(first_rows)}"

    def metrics(self, engine: Engine, epoch: int) -> dict[str, float]:
        with global_rng.preserved():
            batches = self._batches(epoch)
            losses = accumulate_losses(batches, self._split, lambda call, _: engine.evaluate(call))
        if not losses.losses:
            raise DataflowError("The validation data has no batch. Check the data function, and `limit`.")
        return merge_metrics({"loss": nan_if_none(losses.loss(self._split.reduce))}, losses.metrics())

    def _batches(self, epoch: int) -> RawBatches:
        if isinstance(self._data, BatchSource):
            yield from self._data.open(epoch)
            return
        count, size = self._data.count, self._batch_size
        for index, start in enumerate(range(0, count, size)[: self._split.fixed_limit]):
            batch = self._data.take(np.arange(start, min(start + size, count)))
            yield batch, BatchOrigin("validation", epoch, index)
