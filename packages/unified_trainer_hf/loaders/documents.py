"""From a row to its text or its tokens."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unified_trainer.data.layouts import CHATS, is_chat
from unified_trainer.data.tokenizing.fim import Tokens
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.trees import describe
from unified_trainer_hf.loaders.conversations import (
    ConversationReader,
    check_is_text,
    documents_of,
    naming_the_row,
)
from unified_trainer_hf.loaders.sources import SOURCE


class Reader:
    def __init__(
        self,
        tokenizer: Any,
        content_field: str,
        tokens_field: str,
        discard: Iterable[str] | None,
        longest: int | None,
    ) -> None:
        self.tokenizer, self.content_field, self.tokens_field = tokenizer, content_field, tokens_field
        self.discard = sorted([discard] if isinstance(discard, str) else discard or ())
        self.longest = longest
        self.counts: Counter[str] = Counter()
        self._conversations = ConversationReader(content_field)
        self._warned: set[str] = set()

    def __call__(self, index: int, row: Any) -> list[str | Tokens]:
        """Return a row's documents: none if it is skipped, and several only for some conversations."""
        if not isinstance(row, Mapping):
            raise InputError(f"Row {index} is {describe(row)}. Give a mapping with `{self.content_field}`.")
        if self.discard and SOURCE not in row:
            self._warn(f"`source_datasets_to_discard` has no effect on rows without the column `{SOURCE}`.")
        elif self.discard and row[SOURCE] in self.discard:
            self.counts["discarded"] += 1
            return []
        with naming_the_row(f"Row {index}"):
            documents = [content for content in self._contents(row) if len(content)]
        if not documents:
            self.counts["empty"] += 1
        if self.longest is not None and any(len(content) > self.longest for content in documents):
            self.counts["cut"] += 1
        return [content[: self.longest] for content in documents]

    def _contents(self, row: Mapping[str, Any]) -> Sequence[str | Tokens]:
        if row.get(self.tokens_field) is not None:
            tokens, labels = self._tokens(row[self.tokens_field]), np.asarray(row.get("labels"))
            if labels.shape == tokens.shape and np.any(labels[1:] == NO_TARGET):
                raise InputError(
                    "Its `labels` leave tokens out, but in joined documents every token is a target. Remove "
                    "that column, or train with a config's `data.train`."
                )
            return [tokens]
        if self.content_field not in row and self.tokens_field not in row:
            raise InputError(
                f"It has no column `{self.content_field}` or `{self.tokens_field}`, only {listed(row)}. Name "
                "the column in `content_field`."
            )
        value = row.get(self.content_field)
        if isinstance(value, str) and self.content_field in CHATS and is_chat(value):  # As JSON text
            return self._conversation(row)
        if value is None or isinstance(value, str):
            return [value or ""]
        if not isinstance(value, list | tuple):
            raise InputError(
                f"`{self.content_field}` is {describe(value)}. Give a text or a list of messages."
            )
        return self._conversation({**row, self.content_field: list(value)})

    def _tokens(self, value: Any) -> Tokens:
        try:
            tokens = np.asarray(value)
        except ValueError:  # Lists of unequal lengths
            tokens = np.asarray(None)
        if tokens.ndim != 1 or (len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0)):
            raise InputError(f"`{self.tokens_field}` is {describe(value)}. Give whole numbers from 0 up.")
        return tokens.astype(np.int64)

    def _conversation(self, row: Mapping[str, Any]) -> list[str]:
        check_is_text(conversation := self._conversations.read(row))
        messages, tools = conversation
        is_only_text = not tools and not any(
            one.keys() & {"tool_calls", "reasoning_content"} for one in messages
        )
        if not messages or (len(messages) == 1 and is_only_text):
            return [message["content"] for message in messages]
        if not getattr(self.tokenizer, "chat_template", None):
            self._warn("The tokenizer has no chat template, so conversations become `role: content` lines.")
        return documents_of(conversation, self.tokenizer)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
