"""Hands the loaders' rows to the core's chat code, and words its refusals for their arguments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats import jinja
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import Conversation, Message, Render
from unified_trainer.data.chats.plain_text import render_as_texts
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import LayoutReader
from unified_trainer.data.readers.records import make_record
from unified_trainer.utils.errors import InputError


class ConversationReader:
    """Reads the column `field`, or else any layout, together with a row's system prompt and tools."""

    def __init__(self, field: str | None = None, findings: Findings | None = None) -> None:
        self._layouts = LayoutReader(RecordFields(field), 2**32, findings or Findings())
        self.fields = self._layouts.fields
        self.side_fields = self._layouts.side_fields

    def read(self, row: Any) -> Conversation:
        values = dict(row) if isinstance(row, Mapping) else row
        record = make_record(values, (*self.fields, *self.side_fields), Path("the data"), 0)
        content = self._layouts.read(record) if record.values.keys() & set(self.fields) else None
        if isinstance(content, str) and not content:
            return Conversation([])
        if not isinstance(content, Conversation):
            raise InputError("It has no `messages` or `conversations`, and no prompt with its response.")
        return content


@contextmanager
def explain_row_errors(where: str, owner: str = "tokenizer") -> Iterator[None]:
    """Say where an error arose. The core's advice on a template names config fields, so it is replaced."""
    try:
        yield
    except Unrenderable as error:
        raise InputError(
            f"{where}: {error.problem}. Give the {owner} another `chat_template`, or change the data."
        ) from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def render_documents(conversation: Conversation, tokenizer: Any) -> list[str]:
    """Return the texts of a conversation under the tokenizer's `apply_chat_template`, or as plain lines."""
    messages, tools = conversation
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant" and message.get("weight") == 0:
            raise InputError(
                f"Reply {number} is marked as not trained, but in joined documents every token is a target. "
                "Remove the mark or the reply, or train with a config's `data.train`."
            )
    if not (original := getattr(tokenizer, "chat_template", None)):
        return render_as_texts(conversation, "", lambda tools: _as_lines)
    original = tokenizer.get_chat_template(tools=tools) if isinstance(original, dict) else str(original)
    uses_tools = tools or any("tool_calls" in message for message in messages)
    template = jinja.with_tools(original) if uses_tools else original

    def renderer(tools: Any) -> Render:
        options = {"tools": tools} if tools else {}
        if template != original:
            options["chat_template"] = template

        def render(messages: Sequence[Message], _prompt: bool) -> str:
            try:
                return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
            except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
                raise InputError(f"The chat template fails: {str(error).rstrip('.!')}") from None

        return render

    return render_as_texts(conversation, template, renderer)


def _as_lines(messages: Sequence[Message], _prompt: bool) -> str:
    return "\n".join(f"{message['role']}: {message['content'] or ''}" for message in messages)
