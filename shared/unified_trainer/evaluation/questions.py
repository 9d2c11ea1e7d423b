"""Reads a task's records as questions: the prompt that the model is shown, and the right answer."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from unified_trainer.config.record_fields import RecordFields, template_columns
from unified_trainer.config.tasks import CHOICE, AnswerFormat, TaskConfig
from unified_trainer.data.chats.messages import Conversation, Message, parse_messages
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import CHATS, OPTIONAL_COLUMNS, LayoutReader, is_chat
from unified_trainer.data.readers.base import matching_names
from unified_trainer.data.readers.records import Record, make_record
from unified_trainer.evaluation.choices import Choices, continuations, read_choices
from unified_trainer.generation.likelihood import Continuation
from unified_trainer.generation.prompts import Prompt, Prompter
from unified_trainer.generation.records import Asked, PromptReader
from unified_trainer.utils.errors import InputError, prefix_errors, quoted

OptionName = Callable[[str], str]
"""Returns what the user calls a field of `TaskConfig`, for messages."""

_RESPONSES = ("completion", "answer", "response", "output", "answerKey", "target", "label")
_ALL_FORMATS = get_args(AnswerFormat)


class Question(NamedTuple):
    place: int
    """The number of the record, from 0."""
    record: Record
    asked: str | list[Message]
    """The prompt without the chat template. It is messages if the record has it so."""
    prompt: Prompt
    reference: Any
    """The right answer, or None. For `choice`, it is the text of the right choice."""
    choices: list[str]
    continuations: list[Continuation]
    has_lost_reply: bool = False
    """True if a column for the prompt alone ended with a reply, which was taken off."""


class QuestionReader:
    """Reads records with the fields of a config. Where it names none, those of the training count."""

    def __init__(
        self, config: TaskConfig, prompter: Prompter, option: OptionName, *, needs_references: bool
    ) -> None:
        self._config, self._trained, self._option = config, prompter.reader.trained, option
        self._needs_references = needs_references
        self._prompter = prompter.with_field(config.prompt_field, option("prompt_field"))
        if template := config.prompt_template:
            own, first = RecordFields(prompt_template=template), template_columns(template)[0]
            self._prompter = replace(prompter, reader=PromptReader(own, first, option("prompt_template")))
        self._formats: Collection[str] = [config.answer_format] if config.answer_format else _ALL_FORMATS

    @property
    def prompt_fields(self) -> list[str]:
        return self._prompter.reader.fields

    def learn_answer_format(self, records: Iterable[Record]) -> None:
        """Keep the formats of the right choice that fit all records, if there are any."""
        fitting = set(self._formats)
        for record in records:
            with prefix_errors(record.location):
                reference = self._reference(record, self._prompter.reader.read(record))
                fitting &= self._choices(record).readings(reference).keys()
        self._formats = fitting or self._formats

    def read(self, place: int, record: Record) -> Question:
        """Return the question of a record. An error names its file and line."""
        prompt, found = self._prompter.of_record(record)
        with prefix_errors(record.location):
            messages = [_without_weight(message) for message in found.conversation.messages]
            asked = messages if found.is_messages else messages[-1]["content"]
            reference = self._reference(record, found)
            if self._config.metric != CHOICE:
                is_lost = found.reply is not None and found.field == "prompt"
                return Question(place, record, asked, prompt, reference, [], [], is_lost)
            choices = self._choices(record)
            right = choices.texts[choices.right_one(reference, self._formats, self._option("answer_format"))]
            return Question(
                place, record, asked, prompt, right, choices.texts, self._continuations(prompt, choices.texts)
            )

    def _reference(self, record: Record, asked: Asked) -> Any:
        config, trained = self._config, self._trained
        if config.response_template:
            return self._fill(config.response_template, record)
        if (reply := asked.reply) and not config.response_field:
            return [_without_weight(reply)] if "tool_calls" in reply else reply["content"]
        template = None if config.response_field or config.metric == CHOICE else trained.response_template
        if template and all(_value_of(record, name) is not None for name in template_columns(template)):
            return self._fill(template, record)
        usual = [name for name in (trained.response_field, *_RESPONSES) if name and name != asked.field]
        wanted = [config.response_field] if config.response_field else usual
        if not (found := matching_names(record.values, wanted, "the record")):
            if config.response_field or self._needs_references:
                names = f"`{wanted[0]}`" if config.response_field else "`completion` or `answer`"
                names += " and no last reply" if asked.field in CHATS and not config.response_field else ""
                raise self._no_field(record, names, "response_field")
            return None
        values = (record.values[name] for name in found.values())
        value = next((value for value in values if value not in (None, "", [])), None)
        is_messages = isinstance(value, list) and is_chat(value) and "content" in value[0]
        return parse_messages(value)[-1]["content"] if is_messages else value

    def _fill(self, template: str, record: Record) -> str:
        reader = LayoutReader(RecordFields(prompt_template="?", response_template=template), 0, Findings())
        for name in reader.fields:
            if name not in OPTIONAL_COLUMNS and not matching_names(record.values, [name], "the record"):
                raise self._no_field(record, f"`{name}`", "response_template")
        read = reader.read(make_record(record.values, reader.fields, record.file, record.line))
        assert isinstance(read, Conversation)
        return read.messages[-1]["content"]

    def _choices(self, record: Record) -> Choices:
        field = self._config.choices_field
        if not matching_names(record.values, [field], "the record"):
            raise self._no_field(record, f"`{field}`", "choices_field")
        return read_choices(_value_of(record, field), field)

    def _continuations(self, prompt: Prompt, choices: list[str]) -> list[Continuation]:
        texts = [self._delimiter(prompt.text, choice) + choice for choice in choices]
        rows, context = continuations(self._prompter.encode, prompt.text, texts), self._prompter.context
        longest = max(len(row.prompt) + len(row.tokens) for row in rows)
        if context and longest - 1 > context:
            raise InputError(
                f"the prompt and a choice have {longest:,} tokens, and the model sees only {context:,}. "
                "Shorten them."
            )
        return rows

    def _delimiter(self, prompt: str, choice: str) -> str:
        if self._config.choice_delimiter is not None:
            return self._config.choice_delimiter
        if prompt[-1:].isspace() or choice[0].isspace():
            return ""
        if self._prompter.turns:
            return self._prompter.turns.lead
        # The prompter takes the space off the end of a template, if it belongs to the next token.
        trained = None if self._config.prompt_template else self._trained.prompt_template
        return "" if trained and not trained.endswith(" ") else " "

    def _no_field(self, record: Record, names: str, field: str) -> InputError:
        return InputError(
            f"the record has no {names}, only {quoted(record.values)}. Name yours in `{self._option(field)}`."
        )


def _value_of(record: Record, field: str) -> Any:
    found = matching_names(record.values, [field], "the record")
    return record.values[found[field]] if found else None


def _without_weight(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "weight"}
