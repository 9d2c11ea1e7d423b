"""Objectives that are a mean over the targets of ordinary rows."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from unified_trainer.data.feed import Feed
from unified_trainer.data.order import Position
from unified_trainer.engine.objective import TOKEN_WEIGHTS, Namespace, Objective, TokenValues
from unified_trainer.engine.protocol import NO_TARGET, Batch, LossOutput, StepBatch


def with_token_weights(batch: Batch) -> Batch:
    """Return ordinary rows as a batch for an objective, in which every target counts the same."""
    return {**batch, TOKEN_WEIGHTS: (batch["labels"] != NO_TARGET).astype(np.float32)}


@dataclass(frozen=True)
class TokenFeed:
    """Any feed of ordinary rows, with its batches made ready for an objective."""

    feed: Feed

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        with closing(cast(Generator[StepBatch, None, None], self.feed.step_batches(position))) as steps:
            for step in steps:
                yield replace(step, micro_batches=list(map(with_token_weights, step.micro_batches)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.feed, name)


def token_mean(tokens: TokenValues, batch: Batch) -> LossOutput:
    """Return the means over a batch's targets. Only the loss is multiplied by `TOKEN_WEIGHTS`."""
    has_target = batch["labels"] != NO_TARGET
    count = has_target.sum()
    divisor = count + (count == 0)
    metrics = {name: (values * has_target).sum() / divisor for name, values in tokens.metrics.items()}
    return LossOutput((tokens.value * batch[TOKEN_WEIGHTS]).sum() / divisor, count, metrics)


class TokenObjective(Objective):
    """An objective whose `per_token` gives each target's loss."""

    is_token_mean = True

    def loss(self, xp: Namespace, tokens: TokenValues, batch: Batch) -> LossOutput:
        return token_mean(tokens, batch)
