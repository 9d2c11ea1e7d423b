"""Finds what a record asks, and reads it as training would."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from unified_trainer.config.record_fields import RecordFields, split_template, template_columns
from unified_trainer.data.chats.messages import SYSTEM_ROLES, Conversation, Message
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import CHATS, CONTEXT, OPTIONAL_COLUMNS, LayoutReader, is_chat
from unified_trainer.data.readers.base import matching_names
from unified_trainer.data.readers.records import Record, make_record
from unified_trainer.utils.errors import InputError, quoted

log = logging.getLogger(__name__)

_USUAL = ("prompt", *CHATS, "question", "instruction", "problem", "input")
_IMAGES = ("image", "images")


class Asked(NamedTuple):
    """What a record asks, and the field in which that was found."""

    conversation: Conversation
    reply: Message | None
    """The reply that the record's messages end with. It is no part of the conversation."""
    field: str
    is_messages: bool
    """False if the prompt is a text."""


@dataclass(frozen=True)
class PromptReader:
    """Finds the prompt in a record.

    `trained` has the fields that the model was trained on. `field` is the one that the user has named, if
    any, and `option` is the setting that names it.
    """

    trained: RecordFields = RecordFields()  # noqa: RUF009
    field: str | None = None
    option: str = "--prompt-field"

    @cached_property
    def fields(self) -> list[str]:
        """The columns in which a prompt is looked for, in order."""
        if self.field:
            return [self.field]
        trained, content = self.trained, self.trained.content_field
        names = [trained.prompt_field, *template_columns(trained.prompt_template)[:1]]
        if content in CHATS:
            names.append(content)
        names += _USUAL
        if content != "text":  # That is a whole document, not a prompt.
            names.append(content)
        return list(dict.fromkeys(filter(None, names)))

    def read(self, record: Record) -> Asked:
        values, trained = record.values, self.trained
        if not (found := matching_names(values, self.fields, "the record")):
            names = f"`{self.field}`" if self.field else "`prompt`, `messages` or `question`"
            raise InputError(
                f"the record has no {names}, only {quoted(values)}. Name yours in `{self.option}`."
            )
        field = next((name for name in found if _is_filled(values[found[name]])), next(iter(found)))
        is_messages = is_chat(values[found[field]])
        columns = template_columns(trained.prompt_template)
        if fills_template := field in columns and not is_messages:
            self._check_has(record, [name for name in columns if name not in OPTIONAL_COLUMNS])
            named = RecordFields(prompt_template=trained.prompt_template)
        else:
            named = RecordFields(prompt_field=field if self.field or trained.pair_columns else None)
        reader = LayoutReader(named, 0, findings := Findings())
        wanted = list(dict.fromkeys([field, *named.pair_columns, *CONTEXT, *reader.side_fields]))
        messages, tools = reader.read_prompt(make_record(values, wanted, record.file, record.line), field)
        reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
        if not any(message["content"] for message in messages if message["role"] not in SYSTEM_ROLES):
            raise InputError(f"`{field}` is empty. Give a prompt, or remove the record.")
        self._check_is_text(record, messages)
        if self.field and not trained.pair_columns:
            for name in findings.unused_columns:
                if name in CONTEXT and _is_filled(values[name]):
                    self._warn(
                        f"`{name}` is no part of the prompt, since `{self.option}` names `{field}` alone."
                    )
        if not (fills_template or is_messages):
            messages[-1] = messages[-1] | {"content": self.in_template(messages[-1]["content"])}
        return Asked(Conversation(messages, tools), reply, field, is_messages)

    def in_template(self, text: str) -> str:
        """Put a text into `data.prompt_template`, unless it has that form already."""
        if not (template := self.trained.prompt_template):
            return text
        parts, columns = split_template(template), template_columns(template)
        start, end = parts[0][0], "" if parts[-1][1] else parts[-1][0]
        if (start or end) and text.startswith(start) and text.rstrip().endswith(end.rstrip()):
            return text.rstrip() + end[len(end.rstrip()) :] if end else text
        if set(columns[1:]) - set(OPTIONAL_COLUMNS):
            self._warn(f"The model was trained on prompts of the form {template!r}. Write yours so.")
            return text
        return "".join(literal + (text if name == columns[0] else "") for literal, name in parts)

    @cached_property
    def _warn(self) -> Callable[[str], None]:
        """Gives each warning once."""
        return cache(lambda message: log.warning("%s", message))

    def _check_has(self, record: Record, columns: list[str]) -> None:
        found = matching_names(record.values, columns, "the record")
        if missing := [name for name in columns if name not in found]:
            raise InputError(
                f"the record has no {quoted(missing)}, only {quoted(record.values)}. Add that, since the "
                f"prompt is {self.trained.prompt_template!r}."
            )

    def _check_is_text(self, record: Record, messages: list[Message]) -> None:
        problem = "but only text is shown to a model that answers"
        if not all(isinstance(message["content"], str) for message in messages):
            raise InputError(f"a message holds more than text, {problem}. Remove that part.")
        if not self.field and (images := [name for name in _IMAGES if _is_filled(record.values.get(name))]):
            raise InputError(
                f"the record has `{images[0]}`, {problem}. To ask without it, name the text in "
                f"`{self.option}`."
            )


def _is_filled(value: object) -> bool:
    return value not in (None, "", [])
