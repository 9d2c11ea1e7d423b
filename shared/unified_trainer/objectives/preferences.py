"""Objectives on pairs of a chosen and a rejected reply, such as DPO."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from unified_trainer.config.objective import DpoConfig
from unified_trainer.engine.objective import (
    CHUNK_COUNT,
    OTHER_TOTALS,
    TOKEN_WEIGHTS,
    Namespace,
    Objective,
    TokenValues,
)
from unified_trainer.engine.protocol import Batch, LossOutput

REFERENCE = "reference_scores"
"""The field with the reference's log-probability of each reply, as [rows, 2]."""
_TIE = 1e-6
"""A lead below this share of the scores is rounding, as at step 0, and does not count as right."""


class Replies(NamedTuple):
    """The chosen or the rejected reply of each pair. Each field is an array of [pairs]."""

    log_prob: Any
    """The sum over the reply's tokens."""
    length: Any
    reference: Any = None
    """The reference's `log_prob`."""


class PairObjective(Objective):
    """An objective on rows of one pair each, in which the chosen reply is the first document."""

    has_reference = False
    is_sum_over_targets = False

    def per_pair(self, xp: Namespace, chosen: Replies, rejected: Replies) -> TokenValues:
        """Return each pair's loss and metrics."""
        raise NotImplementedError

    def totals(self, xp: Any, values: Any, batch: Batch) -> Any:
        """Return the log-probability and the length of each side, as [rows, sides, 2]."""
        sides = [batch[TOKEN_WEIGHTS] * (batch["segment_ids"] == side) for side in (1, 2)]
        return xp.stack([xp.stack([(values * own).sum(-1), own.sum(-1)], 1) for own in sides], 1)

    def loss(self, xp: Namespace, tokens: TokenValues, batch: Batch) -> LossOutput:
        totals = self.totals(xp, tokens.value, batch) + batch.get(OTHER_TOTALS, 0)
        log_probs, lengths = totals[..., 0], xp.stop_gradient(totals[..., 1])
        is_pair = lengths.sum(-1) > 0

        def replies(side: int) -> Replies:
            """Return one side. An empty row gets a made-up reply, on which no formula divides by zero."""
            log_prob = xp.where(is_pair, log_probs[:, side], -1.0 - side)
            reference = xp.where(is_pair, batch[REFERENCE][:, side], -3.0) if self.has_reference else None
            return Replies(log_prob, xp.where(is_pair, lengths[:, side], 1.0), reference)

        losses, metrics = self.per_pair(xp, replies(0), replies(1))
        count = is_pair.sum()

        def mean(values: Any) -> Any:
            return xp.where(is_pair, values * 1.0, 0.0).sum() / (count + (count == 0))

        loss = LossOutput(mean(losses), count, {name: mean(values) for name, values in metrics.items()})
        if CHUNK_COUNT not in batch:
            return loss
        # The pairs count once over all chunks, but each chunk's part of the gradient counts in full.
        chunks, value = batch[CHUNK_COUNT][0], xp.stop_gradient(loss.mean)
        return LossOutput(value + chunks * (loss.mean - value), count / chunks, loss.metrics)


@dataclass(frozen=True)
class Dpo(PairObjective):
    settings: DpoConfig
    has_reference = True

    def per_pair(self, xp: Namespace, chosen: Replies, rejected: Replies) -> TokenValues:
        beta, loss = self.settings.beta, self.settings.loss
        won, lost = chosen.log_prob - chosen.reference, rejected.log_prob - rejected.reference
        gap = won - lost if loss == "sigmoid" else won / chosen.length - lost / rejected.length
        losses = (gap - 1 / (2 * beta)) ** 2 if loss == "ipo" else -xp.log_sigmoid(beta * gap)
        rewards = {"reward_chosen": beta * won, "reward_rejected": beta * lost}
        is_right = won - lost > -_TIE * (chosen.reference + rejected.reference)
        return TokenValues(losses, {"accuracy": is_right, "margin": beta * (won - lost), **rewards})
