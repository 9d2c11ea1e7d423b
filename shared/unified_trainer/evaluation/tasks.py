"""A task: a model answers records, and a metric scores each answer."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from unified_trainer.config.tasks import CHOICE, TaskConfig
from unified_trainer.data.readers.records import Record
from unified_trainer.data.readers.whole import whole_records
from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.evaluation.metrics import Answer, Metric, MetricFunction
from unified_trainer.evaluation.questions import OptionName, Question, QuestionReader
from unified_trainer.generation.batching import BATCH_SIZE, Request
from unified_trainer.generation.likelihood import likelihoods
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.sampling import Sampler, sample_seed
from unified_trainer.utils.errors import InputError, prefix_errors

log = logging.getLogger(__name__)

_ANSWERS_AT_A_TIME = 16
"""The number of answers in one call of a metric."""


class Prediction(NamedTuple):
    question: Question
    text: str
    """The model's answer, or the choice that it finds likeliest."""
    score: float | None
    """The metric's score, or None if it does not apply to the record."""
    is_cut_off: bool = False
    log_probabilities: list[float] | None = None
    """The log-probability of each choice, if the metric is `choice`."""


class Summary(NamedTuple):
    mean: float
    stderr: float
    """The standard error of the mean. It is NaN for fewer than two scores, as the mean is for none."""
    scored: int


def summarize(scores: Iterable[float | None]) -> Summary:
    """Return the mean of the scores that are not None, with its standard error. No score is kept."""
    count, total, squares = 0, 0.0, 0.0
    for score in scores:
        if score is not None:
            before = total / count if count else score
            count, total = count + 1, total + score
            squares += (score - before) * (score - total / count)
    stderr = math.sqrt(max(squares, 0) / (count - 1) / count) if count > 1 else math.nan
    return Summary(total / count if count else math.nan, stderr, count)


class Task:
    """The questions of a config, all read and checked, which needs no model. It imports a user's metric.

    `option` says what the user calls a field of the config. `function` takes the place of the config's
    metric, and `read`, given the prompt's fields, that of its path. With `keep`, the questions stay in
    memory, so the file may change later. Without it, they are read again, and memory does not grow with their
    number.
    """

    def __init__(
        self,
        config: TaskConfig,
        prompter: Prompter,
        option: OptionName = "evaluation.tasks.{}".format,
        *,
        function: MetricFunction | None = None,
        read: Callable[[list[str]], Iterable[Record]] | None = None,
        keep: bool = True,
    ) -> None:
        self.config = config
        self._prompter, self._option, self._read = prompter, option, read or self._read_path
        self._ending = prompter.ending(config.stop)
        self._metric = (
            None if config.metric == CHOICE else Metric(function or config.metric, option("metric"))
        )
        needs_references = self._metric is None or self._metric.needs_references
        self._reader = QuestionReader(config, prompter, option, needs_references=needs_references)
        if config.metric == CHOICE:
            self._reader.learn_answer_format(self._records())
        elif not any(self._ending):
            log.warning(
                "The model has no token that ends an answer, so each has all of `%s`. End them with `%s`, or "
                "train with `data.chat_template: chatml`.",
                *map(option, ("max_tokens", "stop")),
            )
        self._kept: list[Question] | None = None
        self._kept = list(self._questions()) if keep else None
        self.count = 0
        """The number of records."""
        self.sequences = self.longest = 0
        """The number of sequences that a decoder gets, and the most tokens that one can have."""
        self.identity = self._check()
        """A digest of what is asked and how it is scored. It does not depend on where the records lie."""

    def predict(
        self,
        new_decoder: NewDecoder,
        batch_size: int = BATCH_SIZE,
        *,
        rank: int = 0,
        ranks: int = 1,
        seed: int = 0,
    ) -> Iterator[Prediction]:
        """Yield the prediction for each record in turn, or for every `ranks`-th record from `rank` on."""
        questions, ahead = itertools.tee(itertools.islice(self._questions(), rank, None, ranks))
        if self._metric is None:
            yield from self._choose(questions, ahead, new_decoder, batch_size)
            return
        config = self.config
        requests = (
            Request(one.prompt.tokens, config.max_tokens, self._ending, sample_seed(seed, one.place))
            for one in ahead
        )
        generator = self._prompter.generator(new_decoder, Sampler(config.temperature), batch_size)
        answered = zip(questions, generator.complete(requests), strict=True)
        while batch := list(itertools.islice(answered, _ANSWERS_AT_A_TIME)):
            answers = [
                Answer(one.asked, text, tokens, one.reference, one.record.values, one.record.location)
                for one, (text, tokens, *_) in batch
            ]
            for (question, completion), score in zip(batch, self._metric.scores(answers), strict=True):
                yield Prediction(question, completion.text, score, completion.is_cut_off)

    def _choose(
        self, questions: Iterable[Question], ahead: Iterable[Question], new_decoder: NewDecoder, rows: int
    ) -> Iterator[Prediction]:
        continuations = (row for question in ahead for row in question.continuations)
        results = likelihoods(new_decoder, continuations, self._prompter.context, rows)
        for question in questions:
            scores = [next(results).log_probability for _ in question.choices]
            chosen = question.choices[scores.index(max(scores))]
            yield Prediction(question, chosen, float(chosen == question.reference), log_probabilities=scores)

    def _check(self) -> str:
        """Count and check the questions, and return their digest."""
        config, metric = self.config, self._metric
        settings = [config.metric, config.max_tokens, config.stop, config.temperature]
        digest, columns = hashlib.sha256(json.dumps(settings).encode()), {}
        for question in self._questions():
            self.count += 1
            lengths = [len(one.prompt) + len(one.tokens) for one in question.continuations]
            lengths = lengths or [len(question.prompt.tokens) + config.max_tokens]
            self.sequences, self.longest = self.sequences + len(lengths), max(self.longest, *lengths)
            columns.update(dict.fromkeys(question.record.values))
            if metric:
                with prefix_errors(question.record.location):
                    metric.check_reference(question.reference)
            seen = question.record.values if config.names_code else None
            scored = [question.prompt.tokens, question.reference, question.continuations, seen]
            digest.update(repr(scored).encode())
        if not self.count:
            raise InputError(f"`{self._option('path')}` is {config.path}, which has no records. Give some.")
        if metric:
            metric.bind(columns)
        return digest.hexdigest()

    def _questions(self) -> Iterator[Question]:
        if self._kept is not None:
            return iter(self._kept)
        return itertools.starmap(self._reader.read, enumerate(self._records()))

    def _records(self) -> Iterator[Record]:
        return itertools.islice(self._read(self._reader.prompt_fields), self.config.limit)

    def _read_path(self, fields: list[str]) -> Iterator[Record]:
        return whole_records(
            self.config.path,
            fields,
            self.config.encoding,
            encoding_field=self._option("encoding"),
            missing_field_fix=f"Name yours in `{self._option('prompt_field')}`.",
        )
