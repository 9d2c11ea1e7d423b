"""GRPO's formulas, as TRL has them: the advantages, what each completion counts, and the loss."""

from dataclasses import dataclass

import numpy as np

from unified_trainer.config.objective import GrpoConfig
from unified_trainer.engine.objective import Chunk, Namespace, Objective, TokenValues
from unified_trainer.engine.protocol import Array, Batch, LossOutput
from unified_trainer.objectives.tokens import token_mean

ADVANTAGES, SAMPLED, REFERENCE = "advantages", "sampled_log_probs", "reference_log_probs"
"""A batch's fields of [rows, tokens]. `SAMPLED` needs several iterations, and `REFERENCE` a `beta`."""
_DEVIATION_EPS = 1e-4
"""Added to the standard deviation that divides the advantages, as in TRL."""


def advantages_of(rewards: Array, settings: GrpoConfig) -> Array:
    """Return the advantages of rewards [prompts, completions]. A group of equal rewards gets exactly 0.

    A completion to which no reward applies has NaN. It gets 0, and has no part in the others' advantages.
    """
    scored = np.ma.masked_invalid(rewards)
    advantages = (scored - scored.mean(1, keepdims=True)) * (scored.ptp(1, keepdims=True) > 0)
    if settings.scale_rewards != "none" and advantages.any():
        deviation = scored.std(1 if settings.scale_rewards == "group" else None, ddof=1, keepdims=True)
        advantages = advantages / (deviation + _DEVIATION_EPS)
    return advantages.filled(0)


def token_shares(lengths: Array, settings: GrpoConfig) -> Array:
    """Return the factor on the loss of each token of each completion, given the lengths of all."""
    divisors = {
        "dapo": lengths.sum(),
        "grpo": lengths.size * lengths,
        "dr_grpo": lengths.size * settings.max_tokens,
    }
    return np.ones(lengths.shape) / divisors[settings.loss]


@dataclass(frozen=True)
class Grpo(Objective):
    """GRPO's clipped policy gradient, with a KL term toward the reference if `beta` is set."""

    settings: GrpoConfig

    def per_token(self, xp: Namespace, chunk: Chunk) -> TokenValues:
        if (temperature := self.settings.temperature) != 1:
            chunk = chunk._replace(logits=chunk.logits / temperature)
        return super().per_token(xp, chunk)

    def loss(self, xp: Namespace, tokens: TokenValues, batch: Batch) -> LossOutput:
        settings, log_probs, advantages = self.settings, tokens.value, batch[ADVANTAGES]
        ratio = xp.exp(log_probs - (batch[SAMPLED] if SAMPLED in batch else xp.stop_gradient(log_probs)))
        low, high = 1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon)
        is_clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
        losses = -advantages * xp.where(is_clipped, xp.stop_gradient(xp.clip(ratio, low, high)), ratio)
        metrics = {"clip_ratio": is_clipped * 1.0} if SAMPLED in batch else {}
        if settings.beta:
            gap = batch[REFERENCE] - log_probs
            metrics["kl"] = (xp.exp(gap) - gap - 1) * ratio
            losses = losses + settings.beta * metrics["kl"]
        return token_mean(TokenValues(losses, metrics), batch)
