"""The learning rate of each step."""

import math
from dataclasses import dataclass

from unified_trainer.config.schema import OptimizerConfig


@dataclass(frozen=True)
class Schedule:
    optimizer: OptimizerConfig
    length: int
    """The resolved `schedule_steps`."""

    def __call__(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1. A decay has the peak at its first step."""
        settings = self.optimizer
        peak, floor, warmup = settings.learning_rate, settings.min_learning_rate, settings.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        if settings.schedule == "constant":
            return peak
        if step > self.length:
            return floor
        start = warmup
        if settings.schedule == "wsd":
            start = max(warmup, self.length - (settings.decay_steps or math.ceil(self.length / 5)))
        progress = max(0, step - start - 1) / (self.length - start)
        left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
        return floor + (peak - floor) * left
