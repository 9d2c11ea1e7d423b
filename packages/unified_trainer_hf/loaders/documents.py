"""Reads a row of a data set as texts, as token ids or as a conversation, through the core's chat code."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats import jinja
from unified_trainer.data.chats.guard import Unrenderable, render_as_texts
from unified_trainer.data.chats.messages import Conversation, Message, Render, check_is_text
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import CHATS, LayoutReader, is_chat
from unified_trainer.data.packing.constant_length import Document
from unified_trainer.data.readers.records import make_record
from unified_trainer.data.tokenizing.fim import Tokens
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.sources import SOURCE


class RowReader:
    """Reads rows, and counts those that are discarded, empty or cut."""

    def __init__(self, tokenizer: Any, options: WindowOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self.counts: Counter[str] = Counter()
        self._conversations = ConversationReader(options.content_field)
        self._warned: set[str] = set()

    def read(self, index: int, row: Any) -> list[Document]:
        """Return a row's documents: none if it is skipped, and several only for some conversations."""
        field = self._options.content_field
        discarded = self._options.source_datasets_to_discard
        if not isinstance(row, Mapping):
            raise InputError(f"Row {index} is {describe(row)}. Give a mapping with `{field}`.")
        if discarded and SOURCE not in row:
            self._warn(f"`source_datasets_to_discard` has no effect on rows without the column `{SOURCE}`.")
        elif discarded and row[SOURCE] in discarded:
            self.counts["discarded"] += 1
            return []
        with explain_row_errors(f"Row {index}"):
            documents = [document for document in self._read_documents(row) if len(document)]
        longest = self._options.max_sample_length
        if not documents:
            self.counts["empty"] += 1
        elif longest is not None and max(map(len, documents)) > longest:
            self.counts["cut"] += 1
        return [document[:longest] for document in documents]

    def _read_documents(self, row: Mapping[str, Any]) -> Sequence[Document]:
        field, tokens_field = self._options.content_field, self._options.tokens_field
        if row.get(tokens_field) is not None:
            return [_read_tokens(row, tokens_field)]
        if field not in row and tokens_field not in row:
            fix = "Name the column in `content_field`."
            raise InputError(f"It has no column `{field}` or `{tokens_field}`, only {quoted(row)}. {fix}")
        value = row.get(field)
        if isinstance(value, str) and field in CHATS and is_chat(value):  # As JSON text
            return self._read_conversation(row)
        if value is None or isinstance(value, str):
            return [value or ""]
        if not isinstance(value, list | tuple):
            raise InputError(f"`{field}` is {describe(value)}. Give a text or a list of messages.")
        return self._read_conversation({**row, field: list(value)})

    def _read_conversation(self, row: Mapping[str, Any]) -> list[str]:
        conversation = self._conversations.read_row(row)
        check_is_text(conversation)
        messages, tools = conversation
        has_more = tools or any(message.keys() & {"tool_calls", "reasoning_content"} for message in messages)
        if not messages or (len(messages) == 1 and not has_more):
            return [message["content"] for message in messages]
        if not getattr(self._tokenizer, "chat_template", None):
            self._warn("The tokenizer has no chat template, so conversations become `role: content` lines.")
        return _render_documents(conversation, self._tokenizer)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


def _read_tokens(row: Mapping[str, Any], field: str) -> Tokens:
    try:
        tokens = np.asarray(row[field])
    except ValueError:  # Lists of unequal lengths
        tokens = np.asarray(None)
    if tokens.ndim != 1 or (len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0)):
        raise InputError(f"`{field}` is {describe(row[field])}. Give whole numbers from 0 up.")
    labels = np.asarray(row.get("labels"))
    if labels.shape == tokens.shape and np.any(labels[1:] == NO_TARGET):
        raise InputError(
            "Its `labels` leave tokens out, but in joined documents every token is a target. Remove that "
            "column, or train with a config's `data.train`."
        )
    return tokens.astype(np.int64)


class ConversationReader(LayoutReader):
    """Reads the column `field`, or else any layout, together with a row's system prompt and tools."""

    def __init__(self, field: str | None = None, findings: Findings | None = None) -> None:
        super().__init__(RecordFields(field), 2**32, findings or Findings())

    def read_row(self, row: Any) -> Conversation:
        values = dict(row) if isinstance(row, Mapping) else row
        record = make_record(values, (*self.fields, *self.side_fields), Path("the data"), 0)
        content = self.read(record) if record.values.keys() & set(self.fields) else None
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
        fix = f"Give the {owner} another `chat_template`, or change the data."
        raise InputError(f"{where}: {error.problem}. {fix}") from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _render_documents(conversation: Conversation, tokenizer: Any) -> list[str]:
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
