"""The loss over a data set."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unified_trainer.dataflow.reduce import LossAccumulator, nan_if_none
from unified_trainer.dataflow.split import RawBatches, SplitOptions
from unified_trainer.engine.protocol import Batch, Engine, LossOutput
from unified_trainer.engine.user_loss import Call
from unified_trainer.utils.errors import BatchOrigin, DataflowError, add_context, quoted
from unified_trainer.utils.prefetch import prefetch

CROSS_ENTROPY = "cross_entropy"
"""The metric from which the perplexity follows, if the loss is another."""


@dataclass(frozen=True)
class Score:
    """A language model's loss on a text, with the sizes from which the other metrics follow."""

    loss: float
    """The mean over all targets, in nats."""
    tokens: int
    bytes: int
    """The length of the text that the targets stand for."""
    others: Mapping[str, float] = field(default_factory=dict)
    """The means of the metrics that the loss reports."""

    def metrics(self) -> dict[str, float]:
        nats = self.others.get(CROSS_ENTROPY, self.loss)
        bits_per_byte = nats / math.log(2) * (self.tokens / self.bytes) if self.bytes else math.nan
        row = {"loss": self.loss, "perplexity": perplexity_of(nats), "bits_per_byte": bits_per_byte}
        return merge_metrics(row, self.others)


def perplexity_of(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)  # Beyond that, `exp` would soon raise.


def score(engine: Engine, batches: Iterable[Batch], target_bytes: int) -> Score:
    """Return a language model's loss. Batches count by their targets, so their size changes only rounding."""
    losses = LossAccumulator(map(engine.evaluate, prefetch(batches)))
    return Score(nan_if_none(losses.loss()), round(sum(losses.weights)), target_bytes, losses.metrics())


def accumulate_losses(
    batches: RawBatches,
    split: SplitOptions,
    evaluate: Callable[[Call, BatchOrigin], LossOutput],
    convert: Callable[[Any], Any] | None = None,
    ahead: int = 0,
) -> LossAccumulator:
    """Evaluate a user's loss on each of a source's raw batches."""
    losses = LossAccumulator()
    for call, origin in split.calls(batches, convert, ahead):
        try:
            losses.add(evaluate(call, origin))
        except Exception as error:
            add_context(error, origin)
            raise
    return losses


def with_eval_prefix(metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"eval_{name.removeprefix('eval_')}": value for name, value in metrics.items()}


def merge_metrics(row: Mapping[str, Any], metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return a log row with the metrics of a user's code, which may not replace any of its keys."""
    if taken := [name for name in metrics if name in row]:
        raise DataflowError(f"A metric is named {quoted(taken)}, but the log keeps {quoted(row)}. Rename it.")
    return {**row, **{name: float(value) for name, value in metrics.items()}}
