"""Reads a row of a data set as texts or as token ids."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unified_trainer.data.chats.messages import check_is_text
from unified_trainer.data.layouts import CHATS, is_chat
from unified_trainer.data.packing.constant_length import Document
from unified_trainer.data.tokenizing.fim import Tokens
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.conversations import ConversationReader, explain_row_errors, render_documents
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
        options = self._options
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {index} is {describe(row)}. Give a mapping with `{options.content_field}`."
            )
        if options.source_datasets_to_discard:
            if SOURCE not in row:
                self._warn(
                    f"`source_datasets_to_discard` has no effect on rows without the column `{SOURCE}`."
                )
            elif row[SOURCE] in options.source_datasets_to_discard:
                self.counts["discarded"] += 1
                return []
        with explain_row_errors(f"Row {index}"):
            documents = [document for document in self._read_documents(row) if len(document)]
        longest = options.max_sample_length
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
            raise InputError(
                f"It has no column `{field}` or `{tokens_field}`, only {quoted(row)}. Name the column in "
                "`content_field`."
            )
        value = row.get(field)
        if isinstance(value, str) and field in CHATS and is_chat(value):  # As JSON text
            return self._read_conversation(row)
        if value is None or isinstance(value, str):
            return [value or ""]
        if not isinstance(value, list | tuple):
            raise InputError(f"`{field}` is {describe(value)}. Give a text or a list of messages.")
        return self._read_conversation({**row, field: list(value)})

    def _read_conversation(self, row: Mapping[str, Any]) -> list[str]:
        conversation = self._conversations.read(row)
        check_is_text(conversation)
        messages, tools = conversation
        has_more = tools or any(message.keys() & {"tool_calls", "reasoning_content"} for message in messages)
        if not messages or (len(messages) == 1 and not has_more):
            return [message["content"] for message in messages]
        if not getattr(self._tokenizer, "chat_template", None):
            self._warn("The tokenizer has no chat template, so conversations become `role: content` lines.")
        return render_documents(conversation, self._tokenizer)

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
