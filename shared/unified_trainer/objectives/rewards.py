"""Scores GRPO's completions with each of its rewards."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from unified_trainer.config.objective import RewardConfig
from unified_trainer.engine.protocol import Array
from unified_trainer.evaluation.metrics import Answer, Metric, whole_text_of
from unified_trainer.evaluation.questions import Question
from unified_trainer.generation.batching import Completion
from unified_trainer.utils.errors import InputError, prefix_errors


class Rewards:
    """The rewards of a config, imported and checked against the records that they will score."""

    def __init__(self, settings: Sequence[RewardConfig], questions: Sequence[Question]) -> None:
        self.names = [reward.title for reward in settings]
        self._weights = np.array([reward.weight for reward in settings])
        self._metrics = [_metric_of(reward, index) for index, reward in enumerate(settings)]
        columns = dict.fromkeys(name for question in questions for name in question.record.values)
        for name, metric in zip(self.names, self._metrics, strict=True):
            metric.bind(columns)
            for question in questions if metric.needs_references else ():
                with prefix_errors(question.record.location):
                    metric.check_reference(question.reference)
            if metric.needs_references and all(question.reference is None for question in questions):
                fix = "Name their column in `data.response_field`."
                raise InputError(f"The reward `{name}` takes `references`, but no record has one. {fix}")

    def scores(
        self, question: Question, completions: Sequence[Completion], texts: Sequence[str]
    ) -> list[list[float | None]]:
        """Return each reward's score of each completion of one prompt, or None where it does not apply.

        `texts` have their stop texts, which the built-in rewards would take for a part of the answer.
        """
        record = question.record
        bare = [
            Answer(question.asked, one.text, one.tokens, question.reference, record.values, record.location)
            for one in completions
        ]
        whole = [answer._replace(completion=text) for answer, text in zip(bare, texts, strict=True)]
        return [metric.scores(bare if metric.is_built_in else whole) for metric in self._metrics]

    def total(self, scores: Array) -> Array:
        """Return the weighted sums of [prompts, rewards, completions]. NaN stands for None in both."""
        sums = np.nansum(scores * self._weights[:, None], 1)
        return np.where(np.isnan(scores).all(1), np.nan, sums)


def _metric_of(reward: RewardConfig, index: int) -> Metric:
    """Return the reward's function, or else one that gives 1 where its pattern is found."""

    def pattern(completions: Sequence[Any]) -> list[float]:
        return [float(bool(re.search(reward.pattern or "", whole_text_of(one)))) for one in completions]

    return Metric(reward.function or pattern, f"objective.rewards.{index}", kind="reward")
