"""GRPO's feed: each step's batch is sampled from the weights that the step before has left."""

import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from unified_trainer.data.feed import Feed, RowOrder, make_step_batch
from unified_trainer.data.order import Position
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.store import sha256_of_json
from unified_trainer.engine.objective import TOKEN_WEIGHTS
from unified_trainer.engine.protocol import Array, LanguageEngine, StepBatch
from unified_trainer.evaluation.questions import Question
from unified_trainer.evaluation.sharing import SharedFailure
from unified_trainer.objectives.grpo import ADVANTAGES, SAMPLED, advantages_of, token_shares
from unified_trainer.objectives.prompts import identity_of
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.rollouts import Group, Rollouts, lengths_of, mean_of, scores_of
from unified_trainer.utils.errors import RunError
from unified_trainer.utils.seeds import derive_seed

log = logging.getLogger(__name__)

Scorer = Callable[[], AbstractContextManager[tuple[LanguageEngine, ReplyBatcher]]]
"""Lends an engine that gives log-probabilities, with the batcher that suits it."""

_STEPS_WITHOUT_SIGNAL = 5
"""The number of batches in a row with equal rewards in every group, after which the user is warned."""


@dataclass
class _Sampled:
    """A batch of prompts with their groups. It is stored in a checkpoint between two of its iterations."""

    questions: Sequence[Question]
    groups: Sequence[Group]
    log_probs: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The fields `SAMPLED` and `REFERENCE`, for each completion that trains, by `_key`."""

    def encoded(self) -> bytes:
        return json.dumps([self.groups, self.log_probs]).encode()

    @classmethod
    def decoded(cls, questions: Sequence[Question], content: bytes) -> "_Sampled":
        groups, log_probs = json.loads(content)
        return cls(questions, [Group(*fields) for fields in groups], log_probs)

    def reply(self, prompt: int, sample: int) -> Segment:
        start = self.questions[prompt].prompt.tokens
        tokens = np.array(start + self.groups[prompt].tokens[sample], np.int32)
        return Segment(tokens, np.arange(len(tokens)) >= len(start))


def _key(prompt: int, sample: int) -> str:
    return f"{prompt} {sample}"


class GroupFeed(Feed):
    """Samples a group of completions for each of a step's prompts, and turns them into micro-batches.

    A position counts the prompts that are done. Between iterations, its state has the sampled batch.
    If a reward fails, the feed ends and keeps the error in `failure`, so that the run can still be saved.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        rollouts: Rollouts,
        seed: int,
        batch_size: int,
        batcher: ReplyBatcher,
        replies_in_a_row: int,
    ) -> None:
        self.questions, self.rollouts, self.batcher = questions, rollouts, batcher
        self._settings, self._replies_in_a_row = rollouts.settings, replies_in_a_row
        self._order = RowOrder(len(questions), len(questions), seed, batch_size)
        self.scorers: dict[str, Scorer] = {}
        """The engines that compute the fields `SAMPLED` and `REFERENCE`, if the objective needs them."""
        self.failure: Exception | None = None
        self._steps_without_signal = 0

    @cached_property
    def identity(self) -> str:
        return identity_of(self.questions)

    def summary(self) -> str:
        prompts = f"{len(self.questions):,} prompts with {self._settings.num_generations} completions each"
        return f"{prompts}, {self.steps_until(Position(), 1)} steps in an epoch"

    def after(self, position: Position, steps: int) -> Position:
        return self._order.after(position, steps) if steps else position

    def steps_until(self, position: Position, epochs: float) -> int:
        done = position.state["iterations"] if position.state else 0
        return self._order.steps_until(position, epochs) * self._settings.num_iterations - done

    def branch_position(self, positions: Mapping[str, Position]) -> Position | None:
        """Return the parent's position without its samples, which another config may not fit."""
        position = positions.get(self.identity)
        return position and replace(position, state=None)

    def next_batch_sha256(self, position: Position) -> str:
        return sha256_of_json([self.questions[at].prompt.tokens for at in self._order.rows(position)])

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        iterations = self._settings.num_iterations
        for start, end in self._order.walk(position):
            try:
                sampled = self._sample(start)
            except SharedFailure as failure:
                self.failure = failure.error
                return
            batch, stored = self._step_batch(sampled), sampled.encoded() if iterations > 1 else b""
            for done in range(start.state["iterations"] + 1 if start.state else 1, iterations):
                yield replace(batch, position=replace(start, state={"iterations": done, "sampled": stored}))
            yield replace(batch, position=end, ends_epoch=end.epoch > start.epoch)

    def _sample(self, position: Position) -> _Sampled:
        indices = self._order.rows(position).tolist()
        questions = [self.questions[index] for index in indices]
        if position.state:
            return _Sampled.decoded(questions, position.state["sampled"])
        seeds = [derive_seed(self._order.seed, "group", position.epoch, index) for index in indices]
        if (groups := self.rollouts.groups(questions, seeds, self._settings.num_generations)) is None:
            raise RunError(
                "The model's output is no longer finite, so nothing can be sampled. Lower "
                "`optimizer.learning_rate`, and branch from an earlier checkpoint."
            )
        sampled = _Sampled(questions, groups)
        places = self._places(self._advantages(sampled))
        rows = [Row([sampled.reply(*place) for place in row]) for row in places]
        for name, scorer in self.scorers.items():
            with scorer() as (engine, batcher):
                own = [
                    (_key(*place), values.tolist())
                    for at, replies in batcher.token_values(engine, rows)
                    for place, values in zip(places[at], replies, strict=True)
                ]
            assert self.rollouts.decoding is not None
            sampled.log_probs[name] = dict(itertools.chain(*self.rollouts.decoding.world.gather_values(own)))
        return sampled

    def _advantages(self, sampled: _Sampled) -> Array:
        return advantages_of(self.rollouts.rewards.total(scores_of(sampled.groups)), self._settings)

    def _places(self, advantages: Array) -> list[list[tuple[int, int]]]:
        """Return the prompt and the sample of each completion of each row.

        Without the KL term, a completion whose advantage is 0 has no gradient, so it is left out.
        """
        rows, size = [], self._replies_in_a_row
        for prompt, trains in enumerate((advantages != 0) | bool(self._settings.beta)):
            own = [(prompt, sample) for sample in np.flatnonzero(trains).tolist()]
            rows += [own[start : start + size] for start in range(0, len(own), size)]
        return rows

    def _step_batch(self, sampled: _Sampled) -> StepBatch:
        advantages, lengths = self._advantages(sampled), lengths_of(sampled.groups)
        places = self._places(advantages)
        # An engine takes the mean over the tokens that it is given, so their number is multiplied back in.
        weights = token_shares(lengths, self._settings) * sum(lengths[at] for row in places for at in row)

        def row_of(own: list[tuple[int, int]]) -> Row:
            index = tuple(zip(*own, strict=True))
            fields = {TOKEN_WEIGHTS: weights, ADVANTAGES: advantages}
            fields = {name: values[index].repeat(lengths[index]) for name, values in fields.items()}
            for name, values in sampled.log_probs.items():
                fields[name] = np.concatenate([values[_key(*place)] for place in own])
            return Row([sampled.reply(*place) for place in own], fields)

        rows = [row_of(own) for own in places] or [self._row_without_gradient()]
        metrics = self._metrics(sampled, advantages)
        batch = make_step_batch(list(self.batcher.batches(rows)), Position())
        return replace(batch, tokens=int(lengths.sum()), metrics=metrics, samples=self._samples(sampled))

    def _row_without_gradient(self) -> Row:
        """Return one token that counts for nothing. As in TRL, the optimizer then moves by its momentum."""
        fields = dict.fromkeys((TOKEN_WEIGHTS, ADVANTAGES, *self.scorers.keys() & {SAMPLED}), np.zeros(1))
        return Row([Segment(np.zeros(2, np.int32), np.array([False, True]))], fields)

    def _metrics(self, sampled: _Sampled, advantages: Array) -> dict[str, float]:
        totals = np.ma.masked_invalid(self.rollouts.rewards.total(scores_of(sampled.groups)))
        has_signal = advantages.any(1)
        self._steps_without_signal = 0 if has_signal.any() else self._steps_without_signal + 1
        if self._steps_without_signal == _STEPS_WITHOUT_SIGNAL:
            log.warning(
                "In %d batches in a row, all completions of each prompt had the same reward, so nothing was "
                "learned. Read the samples: the prompts may be too hard or too easy, or the answers cut off.",
                _STEPS_WITHOUT_SIGNAL,
            )
        return self.rollouts.metrics(sampled.groups) | {
            "reward_std": mean_of(totals.std(1, ddof=1).filled(np.nan)),
            "no_signal": float(1 - has_signal.mean()),
        }

    def _samples(self, sampled: _Sampled) -> list[dict[str, Any]]:
        """Return the best and the worst completion of the first group in which they differ."""
        totals = self.rollouts.rewards.total(scores_of(sampled.groups))
        advantages = self._advantages(sampled)
        prompt = int(advantages.any(1).argmax())
        group, asked = sampled.groups[prompt], sampled.questions[prompt].asked
        return [
            {
                "prompt": asked if isinstance(asked, str) else asked[-1]["content"],
                "completion": group.texts[at],
                "is_cut_off": group.is_cut_off[at],
                "reward": float(totals[prompt, at]),
                "rewards": {
                    name: scores[at]
                    for name, scores in zip(self.rollouts.rewards.names, group.scores, strict=True)
                },
            }
            for at in dict.fromkeys(int(pick(advantages[prompt])) for pick in (np.argmax, np.argmin))
        ]
