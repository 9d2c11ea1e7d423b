"""Samples a group of completions for each prompt from the model in training, and scores them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.config.evaluation import STDERR
from unified_trainer.config.objective import GrpoConfig
from unified_trainer.data.store import sha256_of_json
from unified_trainer.dataflow import global_rng
from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.engine.protocol import Array, Engine
from unified_trainer.evaluation.questions import Question
from unified_trainer.evaluation.sharing import SharedDecoding
from unified_trainer.evaluation.tasks import summarize
from unified_trainer.generation.batching import Completion, Request
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.sampling import Sampler
from unified_trainer.objectives.prompts import Prompts, identity_of, questions_in
from unified_trainer.objectives.rewards import Rewards
from unified_trainer.utils.seeds import derive_seed


class Group(NamedTuple):
    """The completions of one prompt, as JSON. Each field has a value for each completion."""

    texts: list[str]
    tokens: list[list[int]]
    is_cut_off: list[bool]
    entropies: list[float]
    """The summed entropy of each completion's tokens."""
    scores: list[list[float | None]]
    """For each reward, a list with its score of each completion."""


def scores_of(groups: Sequence[Group]) -> Array:
    """Return the scores as [prompts, rewards, completions], with NaN for None."""
    return np.array([group.scores for group in groups], np.float64)


def lengths_of(groups: Sequence[Group]) -> Array:
    return np.array([list(map(len, group.tokens)) for group in groups])


def mean_of(values: Array) -> float:
    """Return the mean of the values that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


@dataclass
class Rollouts:
    """Makes groups, once it is connected to a model. Every process makes each call, and gets all groups."""

    settings: GrpoConfig
    rewards: Rewards
    prompter: Prompter
    decoding: SharedDecoding | None = None

    def groups(self, questions: Sequence[Question], seeds: Sequence[int], size: int) -> list[Group] | None:
        """Return a group for each question and its seed, or None if the model's output is not finite."""
        settings, ending = self.settings, self.prompter.ending(self.settings.stop)

        def work(new_decoder: NewDecoder, rank: int, ranks: int) -> Iterator[Group]:
            own = list(zip(questions, seeds, strict=True))[rank::ranks]
            sampler = Sampler(settings.temperature)
            generator = self.prompter.generator(new_decoder, sampler, settings.decode_batch_size)
            completions = replace(generator, draw=replace(generator.draw, with_entropy=True)).complete(
                Request(question.prompt.tokens, settings.max_tokens, ending, derive_seed(seed, sample))
                for question, seed in own
                for sample in range(size)
            )
            for question, seed in own:
                sampled = list(itertools.islice(completions, size))
                texts = [self._text_with_stop(completion) for completion in sampled]
                with global_rng.seeded(seed):  # A user's reward may draw from them, and again after a resume.
                    scores = self.rewards.scores(question, sampled, texts)
                _, tokens, is_cut_off, entropies = map(list[Any], zip(*sampled, strict=True))
                yield Group(texts, tokens, is_cut_off, entropies, scores)

        assert self.decoding is not None
        results = self.decoding.results(work)
        return results and [Group(*fields) for fields in results]

    def _text_with_stop(self, completion: Completion) -> str:
        """Return a completion with the one of `objective.stop` that ended it, as TRL's rewards get it."""
        whole = self.prompter.tokenizer.decode(completion.tokens) if self.settings.stop else ""
        whole = whole.removeprefix(self.prompter.turns.lead if self.prompter.turns else "")
        found = (stop for stop in self.settings.stop if whole.startswith(completion.text + stop))
        return completion.text + next(found, "")

    def metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return the means for the log. A reward's is over the completions that it applies to."""
        scores, lengths = scores_of(groups), lengths_of(groups)
        return {
            "reward": mean_of(self.rewards.total(scores)),
            **{f"reward_{name}": mean_of(scores[:, at]) for at, name in enumerate(self.rewards.names)},
            "completion_length": float(lengths.mean()),
            "cut_off": float(np.mean([group.is_cut_off for group in groups])),
            "entropy": float(np.sum([group.entropies for group in groups]) / lengths.sum()),
        }


@dataclass(frozen=True)
class RewardValidation:
    """The rewards of one completion for each held-out prompt. It has the same seed at every evaluation."""

    sources: Sequence[Prompts]
    rollouts: Rollouts
    seed: int

    @property
    def identity(self) -> str:
        questions = questions_in(self.sources)
        return sha256_of_json([identity_of(questions), [question.reference for question in questions]])

    def metrics(self, engine: Engine, epoch: int = 0) -> dict[str, float]:
        questions, rewards = questions_in(self.sources), self.rollouts.rewards
        seeds = [derive_seed(self.seed, "held out", place) for place in range(len(questions))]
        named = {
            f"{one.source.name}_reward": index for index, one in enumerate(self.sources) if one.source.name
        }
        if (groups := self.rollouts.groups(questions, seeds, 1)) is None:
            return dict.fromkeys(["reward", *(f"reward_{name}" for name in rewards.names), *named], math.nan)
        totals = rewards.total(scores_of(groups))[:, 0]
        by_source = np.split(totals, np.cumsum([len(one.questions) for one in self.sources]))
        stderr = summarize(totals[~np.isnan(totals)].tolist()).stderr
        error = {} if math.isnan(stderr) else {"reward" + STDERR: stderr}
        own = {name: mean_of(by_source[index]) for name, index in named.items()}
        return self.rollouts.metrics(groups) | error | own
