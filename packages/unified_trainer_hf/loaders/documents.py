"""From a row to its text or its tokens."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jinja2 import TemplateError

from unified_trainer.data.chats.messages import messages_of
from unified_trainer.data.fim import Tokens
from unified_trainer.dataflow.trees import describe
from unified_trainer.errors import InputError, listed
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
        self._warned: set[str] = set()

    def __call__(self, index: int, row: Any) -> str | Tokens | None:
        """None for a row that is skipped."""
        if not isinstance(row, Mapping):
            raise InputError(f"Row {index} is {describe(row)}. Give a mapping with `{self.content_field}`.")
        if self.discard and SOURCE not in row:
            self._warn(f"`source_datasets_to_discard` has no effect on rows without the column `{SOURCE}`.")
        elif self.discard and row[SOURCE] in self.discard:
            self.counts["discarded"] += 1
            return None
        try:
            content = self._content(row)
        except InputError as error:
            raise InputError(f"Row {index}: {error}") from None
        if content is None or not len(content):
            self.counts["empty"] += 1
            return None
        if self.longest is not None and len(content) > self.longest:
            self.counts["cut"] += 1
        return content[: self.longest]

    def _content(self, row: Mapping[str, Any]) -> str | Tokens | None:
        if row.get(self.tokens_field) is not None:
            return self._tokens(row[self.tokens_field])
        if self.content_field not in row and self.tokens_field not in row:
            raise InputError(
                f"It has no column `{self.content_field}` or `{self.tokens_field}`, only {listed(row)}. Name "
                "the column in `content_field`."
            )
        value = row.get(self.content_field)
        if value is None or isinstance(value, str):
            return value
        if not isinstance(value, list | tuple):
            raise InputError(
                f"`{self.content_field}` is {describe(value)}. Give a text or a list of messages."
            )
        return self._conversation(messages_of(value))

    def _tokens(self, value: Any) -> Tokens:
        try:
            tokens = np.asarray(value)
        except ValueError:  # Lists of unequal lengths
            tokens = np.asarray(None)
        if tokens.ndim != 1 or (len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0)):
            raise InputError(f"`{self.tokens_field}` is {describe(value)}. Give whole numbers from 0 up.")
        return tokens.astype(np.int64)

    def _conversation(self, messages: list[dict[str, Any]]) -> str:
        if len(messages) > 1 and getattr(self.tokenizer, "chat_template", None):
            try:
                return self.tokenizer.apply_chat_template(messages, tokenize=False)
            except (TemplateError, TypeError) as error:
                raise InputError(f"The chat template fails: {error}. Correct it or the messages.") from None
        if not all(isinstance(message["content"], str) for message in messages):
            raise InputError("A message's content has no `text`. Give a text, or a mapping with `text`.")
        if len(messages) <= 1:
            return "".join(message["content"] for message in messages)
        self._warn("The tokenizer has no chat template, so conversations become `role: content` lines.")
        return "\n".join(f"{message['role']}: {message['content']}" for message in messages)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
