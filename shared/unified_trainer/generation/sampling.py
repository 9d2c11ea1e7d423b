"""Picks the next token from logits."""

import math
from dataclasses import dataclass

import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.utils.errors import InputError


@dataclass(frozen=True)
class Sampler:
    """A sampling rule. The temperature applies first, then `top_k`, then `top_p`, as in Transformers."""

    temperature: float
    rng: np.random.Generator
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise InputError(
                f"`--temperature` is {self.temperature}. Give 0 for the likeliest text, or more."
            )
        if (self.top_k or 0) < 0:
            raise InputError(f"`--top-k` is {self.top_k}. Give a number of tokens, or 0 for all.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"`--top-p` is {self.top_p}. Give a share above 0, and up to 1.")

    def pick(self, logits: Array) -> int:
        if not np.isfinite(logits).all():
            raise InputError(
                "The model's output is not finite: its training diverged. Name an earlier checkpoint."
            )
        # The largest of logit / T + Gumbel noise is a sample of the softmax. T = 0 needs no special case.
        noisy = logits + self.temperature * self.rng.gumbel(size=logits.shape)
        if not self.temperature or not (self.top_k or self.top_p < 1):
            return int(np.argmax(noisy))
        best = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[best].astype(np.float64) - logits[best[0]]) / self.temperature).cumsum()
        kept = best[: np.searchsorted(weights, self.top_p * weights[-1]) + 1]
        return int(kept[np.argmax(noisy[kept])])
