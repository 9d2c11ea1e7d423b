"""Hands the loaders' rows to the core's chat code, and words its refusals for their arguments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats import jinja
from unified_trainer.data.chats.messages import Conversation, Message, Render
from unified_trainer.data.chats.turns import Unrenderable
from unified_trainer.data.chats.whole import whole_texts
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import Layouts
from unified_trainer.data.readers.records import record_of
from unified_trainer.utils.errors import InputError


class ConversationReader:
    """Reads the column `field`, or else any layout, together with a row's system prompt and tools."""

    def __init__(self, field: str | None = None, findings: Findings | None = None) -> None:
        self._layouts = Layouts(RecordFields(field), 2**32, findings or Findings())
        self.fields, self.side_fields = self._layouts.fields, self._layouts.side_fields

    def read(self, row: Any) -> Conversation:
        values = dict(row) if isinstance(row, Mapping) else row
        record = record_of(values, (*self.fields, *self.side_fields), Path("the data"), 0)
        content = self._layouts.read(record) if record.values.keys() & set(self.fields) else None
        if isinstance(content, str) and not content:
            return Conversation([])
        if not isinstance(content, Conversation):
            raise InputError("It has no `messages` or `conversations`, and no prompt with its response.")
        return content


def check_is_text(conversation: Conversation) -> None:
    if not all(isinstance(message["content"], str) for message in conversation.messages):
        raise InputError(
            "A part of a message has no `text`. Images need `prepare_multimodal_validation_dataloader`."
        )


@contextmanager
def naming_the_row(where: str, owner: str = "tokenizer") -> Iterator[None]:
    """Say where an error arose. The core's advice on a template names config fields, so it is replaced."""
    try:
        yield
    except Unrenderable as error:
        raise InputError(
            f"{where}: {error.problem}. Give the {owner} another `chat_template`, or change the data."
        ) from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def documents_of(conversation: Conversation, tokenizer: Any) -> list[str]:
    """Return the texts of a conversation under the tokenizer's own `apply_chat_template`, if it has one."""
    messages, tools = conversation
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant" and message.get("weight") == 0:
            raise InputError(
                f"Reply {number} is marked as not trained, but in joined documents every token is a target. "
                "Remove the mark or the reply, or train with a config's `data.train`."
            )
    if not (own := getattr(tokenizer, "chat_template", None)):
        return whole_texts(conversation, "", lambda tools: _as_lines)
    own = tokenizer.get_chat_template(tools=tools) if isinstance(own, dict) else str(own)
    uses_tools = tools or any("tool_calls" in message for message in messages)
    template = jinja.with_tools(own) if uses_tools else own

    def renderer(tools: Any) -> Render:
        options = {"tools": tools} if tools else {}
        if template != own:
            options["chat_template"] = template

        def render(messages: Sequence[Message], _prompt: bool) -> str:
            try:
                return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
            except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
                raise InputError(f"The chat template fails: {str(error).rstrip('.!')}") from None

        return render

    return whole_texts(conversation, template, renderer)


def _as_lines(messages: Sequence[Message], _prompt: bool) -> str:
    return "\n".join(f"{message['role']}: {message['content'] or ''}" for message in messages)
