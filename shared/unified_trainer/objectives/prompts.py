"""Reads the prompts that GRPO samples from, with all columns of their records."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.config.objective import GrpoConfig
from unified_trainer.config.tasks import ANSWER_METRICS, TaskConfig
from unified_trainer.data.cached_records import cached_values
from unified_trainer.data.chats.messages import SYSTEM_ROLES
from unified_trainer.data.checks import MAX_DROPPED
from unified_trainer.data.corpus import train_size
from unified_trainer.data.packing.packed import TOO_LONG
from unified_trainer.data.readers.base import ReadReport, memory_origin
from unified_trainer.data.readers.records import Record
from unified_trainer.data.readers.whole import whole_record, whole_records
from unified_trainer.evaluation.questions import Question, QuestionReader
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.records import PromptReader
from unified_trainer.utils.errors import InputError, prefix_errors

log = logging.getLogger(__name__)

_ROLES = ("train", "validation")
_MANY_PROMPTS = 5000
"""Reading more takes some seconds, so the user is told."""

PromptCache = dict[tuple[str, int], list[Question]]
"""The prompts of one config that have been tokenized, by the role and the index of their source.

Choosing `data.seq_len` reads them all, and opening the data needs them again.
"""


class Prompts(NamedTuple):
    """The prompts of a source, or of what is held out of it."""

    source: SourceConfig
    questions: Sequence[Question]
    dropped: Counter[str]


@dataclass(frozen=True)
class PromptSources:
    """Reads the sources of a config as prompts for one model."""

    data: DataConfig
    settings: GrpoConfig
    prompter: Prompter
    cache: PromptCache = field(default_factory=dict)

    def open(self) -> tuple[list[Prompts], list[Prompts]]:
        """Return the training sources and the validation sources."""
        train, validation = (
            [self._fitting(source, role, questions) for source, questions in self._all_of(role)]
            for role in _ROLES
        )
        if not (fraction := self.data.validation_fraction):
            return train, validation
        for index, whole in enumerate(train):
            if not (end := train_size(len(whole.questions), fraction)):
                fix = "Give more records, or set `data.validation_fraction=null`."
                raise InputError(f"{whole.source.path} has nothing to learn from: all is held out. {fix}")
            train[index] = whole._replace(questions=whole.questions[:end])
            validation.append(Prompts(whole.source, whole.questions[end:], Counter()))
        return train, validation

    def seq_len(self, context: int | None) -> int:
        """Return the length of a row that holds any prompt with its longest completion, up to `context`."""
        sources = (questions for role in _ROLES for _, questions in self._all_of(role))
        longest = max(self._length(question) for questions in sources for question in questions)
        return min(longest + 1, context or longest + 1)

    def _all_of(self, role: str) -> Iterator[tuple[SourceConfig, list[Question]]]:
        """Yield each source of a role with all its prompts, however long they are."""
        for index, source in enumerate(self.data.sources(role)):
            if (role, index) not in self.cache:
                self.cache[role, index] = self._read(source, role)
            yield source, self.cache[role, index]

    def _length(self, question: Question) -> int:
        """Return the tokens that the model reads of a prompt and its longest completion."""
        return len(question.prompt.tokens) + self.settings.max_tokens - 1

    def _fitting(self, source: SourceConfig, role: str, questions: list[Question]) -> Prompts:
        """Return the prompts that leave room for a completion."""
        seq_len = self.data.seq_len
        kept = [question for question in questions if self._length(question) <= seq_len]
        if not (dropped := len(questions) - len(kept)):
            return Prompts(source, kept, Counter())
        allowed = {None: MAX_DROPPED * len(questions), "drop": len(questions) - 1}.get(self.data.overlong, 0)
        if dropped > allowed:
            first = next(question for question in questions if self._length(question) > seq_len)
            drop = ", or set `data.overlong: drop`" if kept else ""
            raise InputError(
                f"`data.{role}`: {dropped:,} of the {len(questions):,} prompts of {source.path} leave no "
                f"room for `objective.max_tokens`, {self.settings.max_tokens:,}, in a row of {seq_len:,} "
                f"tokens. The first, {first.record.location}, has {len(first.prompt.tokens):,}. Lower "
                f"`objective.max_tokens`, or raise `data.seq_len` if the model's context allows it{drop}."
            )
        log.warning("Of %s, dropped: %s %s.", source.path, f"{dropped:,}", TOO_LONG)
        return Prompts(source, kept, Counter({TOO_LONG: dropped}))

    def _read(self, source: SourceConfig, role: str) -> list[Question]:
        fields = self.data.record_fields(source)
        named: Any = fields._asdict() | {"prompt_field": fields.prompt_field or fields.content_field}
        reader = QuestionReader(
            TaskConfig.model_construct(metric="", **named),
            replace(self.prompter, reader=PromptReader(fields), context=None),
            "data.{}".format,
            needs_references=any(reward.function in ANSWER_METRICS for reward in self.settings.rewards),
        )
        with prefix_errors(f"`data.{role}`"):
            records = self._records(source, role, reader.prompt_fields)
            questions: list[Question] = []
            for place, record in enumerate(records):
                if place == _MANY_PROMPTS:
                    log.info("Reading the prompts of %s.", source.path)
                questions.append(question := reader.read(place, record))
                if question.has_lost_reply:
                    fix = "Remove that message: a completion cannot go on from it."
                    raise InputError(f"{record.location}: the prompt ends with the assistant's turn. {fix}")
            if not questions:
                raise InputError(f"{source.path} has no records. Give some.")
        return questions

    def _records(self, source: SourceConfig, role: str, fields: list[str]) -> Iterator[Record]:
        if memory_origin(source.path):
            values = cached_values(source.path, self.data, fields, ReadReport())
            return (whole_record(value, fields, source.path, line) for value, line in values)
        fix = "Name yours in `data.prompt_field`."
        return whole_records(
            source,
            fields,
            self.data.encoding,
            encoding_field="data.encoding",
            missing_field_fix=fix,
            role=role,
        )


def questions_in(sources: Iterable[Prompts]) -> list[Question]:
    return [question for prompts in sources for question in prompts.questions]


def identity_of(questions: Iterable[Question]) -> str:
    """Return a digest of the prompts alone, so that a record on which a reward has failed can be mended."""
    digest = hashlib.sha256()
    for question in questions:
        digest.update(repr(question.prompt.tokens).encode())
    return digest.hexdigest()


def system_messages(questions: Iterable[Question]) -> set[str]:
    """Return the system messages that the prompts start with. An empty text stands for none."""
    firsts = (None if isinstance(question.asked, str) else question.asked[0] for question in questions)
    return {first["content"] if first and first["role"] in SYSTEM_ROLES else "" for first in firsts}
