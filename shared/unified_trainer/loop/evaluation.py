"""The loss over a whole data set."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from unified_trainer.data.prefetch import prefetch
from unified_trainer.dataflow.loss import Call
from unified_trainer.dataflow.passes import ahead_of
from unified_trainer.dataflow.reduce import Tally, or_nan
from unified_trainer.dataflow.split import Split
from unified_trainer.engine.protocol import Batch, Engine, Outcome
from unified_trainer.errors import Origin, locate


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
    tally = Tally(map(engine.evaluate, prefetch(batches)))
    return Score(or_nan(tally.loss()), round(sum(tally.weights)), target_bytes)


def tally_of(
    batches: Iterable[tuple[Any, Origin]],
    split: Split,
    evaluate: Callable[[Call, Origin], Outcome],
    convert: Callable[[Any], Any] | None = None,
    ahead: int = 0,
) -> Tally:
    """Of a user's loss over raw batches."""
    tally = Tally()
    calls = ((split.call(batch, origin, convert), origin) for batch, origin in batches)
    for call, origin in ahead_of(calls, ahead):
        try:
            tally.add(evaluate(call, origin))
        except Exception as error:
            locate(error, origin)
            raise
    return tally


def named_for_rows(metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"eval_{name.removeprefix('eval_')}": value for name, value in metrics.items()}
