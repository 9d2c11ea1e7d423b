"""The seam between an engine and a loss that is written once, on the arrays of any framework.

An engine maps `Objective.per_token` over the logits of a batch's targets, a chunk at a time, and hands the
values to `Objective.loss`. It differentiates both, and never holds the logits of a whole batch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from unified_trainer.engine.protocol import Batch, LossOutput

TOKEN_WEIGHTS = "token_weights"
"""The field that a batch for an objective has, as fp32 [rows, tokens]. It is 0 where there is no target."""
OTHER_TOTALS, CHUNK_COUNT = "other_totals", "chunk_count"
"""The fields of a chunk of long rows for a loss that is no sum over targets; see `Objective.totals`."""


def is_for_objective(batch: "Batch") -> bool:
    """Return whether a batch gets the engine's objective. Any other gets the next-token loss."""
    return TOKEN_WEIGHTS in batch


@dataclass(frozen=True)
class Namespace:
    """A framework's array module, with the operations on the last axis in which frameworks differ."""

    module: Any
    stop_gradient: Callable[[Any], Any]
    log_softmax: Callable[[Any], Any]
    take: Callable[[Any, Any], Any]
    """Returns one value of each row of [rows, columns], given a column for each."""
    total: Callable[[Any], Any] = lambda x: x.sum(-1)
    """Returns the sum, without losing the many small terms of a vocabulary."""

    def log_sigmoid(self, x: Any) -> Any:
        return -self.module.logaddexp(self.module.zeros_like(x), -x)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)


class Chunk(NamedTuple):
    """Some of a batch's targets. It may be filled up with other tokens, whose values are dropped."""

    logits: Any
    """fp32 [tokens, ids], which nothing may write to."""
    labels: Any
    teacher_logits: Any = None


class TokenValues(NamedTuple):
    """What an objective keeps of each token's logits. A token's values depend on no other token."""

    value: Any
    metrics: Mapping[str, Any] = {}
    """Further values, which have no gradient."""


class Objective:
    """A loss on a language model's logits. Its methods are pure, so a backend may compile them."""

    is_token_mean = False
    """True if the loss is a mean over whole documents' targets, to which the experts' balance is added."""
    is_sum_over_targets = True
    """True if each target adds its own term to mean x weight, so that the losses of a row's chunks add up."""

    def per_token(self, xp: Namespace, chunk: Chunk) -> TokenValues:
        """Return arrays of [tokens]: here, the log-probability of each target."""
        return TokenValues(xp.take(xp.log_softmax(chunk.logits), chunk.labels))

    def totals(self, xp: Any, values: Any, batch: "Batch") -> Any:
        """Return [rows, ...], the sums over targets from which a loss follows that is no such sum itself.

        A chunk of long rows has those of the other chunks as `OTHER_TOTALS`. Its `loss` is then that of the
        whole rows, and takes the share of one in `CHUNK_COUNT` of their weight.
        """
        raise NotImplementedError

    def loss(self, xp: Namespace, tokens: TokenValues, batch: "Batch") -> "LossOutput":
        """Return the loss, given the values as [rows, tokens], which are 0 where there is no target.

        A batch without any target has a loss, a weight and gradients of 0.
        """
        raise NotImplementedError
