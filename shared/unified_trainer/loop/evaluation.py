"""The loss over a whole data set."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from unified_trainer.data.prefetch import prefetch
from unified_trainer.engine.protocol import Batch, Engine


@dataclass(frozen=True)
class Score:
    loss: float
    """The mean over all targets, in nats."""
    tokens: int
    bytes: int
    """Of the text that the targets stand for."""

    def metrics(self) -> dict[str, float]:
        perplexity = math.inf if self.loss > 700 else math.exp(self.loss)
        bits_per_byte = self.loss / math.log(2) * (self.tokens / self.bytes) if self.bytes else math.nan
        return {"loss": self.loss, "perplexity": perplexity, "bits_per_byte": bits_per_byte}


def score(engine: Engine, batches: Iterable[Batch], target_bytes: int) -> Score:
    """Weigh each batch by its targets, so that the batch size changes only rounding."""
    total = weight = 0.0
    for batch in prefetch(batches):
        mean, targets = map(float, engine.evaluate(batch))
        total, weight = total + mean * targets, weight + targets
    return Score(total / weight, round(weight), target_bytes)
