"""From records, texts and token files to documents of tokens."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig
from unified_trainer.data.chat import Marked, Message, from_json, marked_replies, messages_of
from unified_trainer.data.files import TOKEN_FILES
from unified_trainer.data.fim import Draws, Sentinels
from unified_trainer.data.formats.base import NAME_IT
from unified_trainer.data.packing import Piece
from unified_trainer.data.records import Record
from unified_trainer.data.tokenizer import Tokenizer
from unified_trainer.dataflow.trees import describe
from unified_trainer.errors import InputError, listed
from unified_trainer.parts import load_part

_CHATS = ("messages", "conversations")
_AT_A_TIME, _RECORDS_AT_A_TIME = 1 << 19, 4096
"""Characters or tokens, and records."""


class Block(NamedTuple):
    """Tokens, in which documents end at `ends`. What follows the last end goes on in the next block."""

    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    trained: NDArray[Any] | None = None
    origins: Sequence[tuple[Path, int]] = ()
    """With `trained`, the file and the line of each."""


class Documents:
    """Of one source. It counts what it drops, and numbers the rest for the draws."""

    def __init__(
        self, config: DataConfig, content_field: str | None, tokenizer: Tokenizer, seed: int
    ) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.dropped: Counter[str] = Counter()
        self.number = 0
        self._has_replies: bool | None = None
        self._is_pair = config.prompt_field is not None and content_field is None
        content = content_field or config.content_field
        own = [
            content,
            *(_CHATS if content in ("text", *_CHATS) else ()),
            *["token_ids"] * (content == "text"),
        ]
        self._content = [str(config.prompt_field), str(config.response_field)] if self._is_pair else own
        self._is_text = not self._is_pair and content not in (*_CHATS, "token_ids")
        self.fields = list(dict.fromkeys([*self._content, "tools"]))
        sentinels = Sentinels.find(tokenizer.id_of, config.fim_spm_rate) if config.fim_rate else None
        bos = tokenizer.beginning[0] if tokenizer.beginning else None
        self.draws = Draws(seed, bos, config.bos_rate, sentinels, config.fim_rate, config.fim_spm_rate)
        self._start = np.array(tokenizer.beginning, np.uint32)
        self._end = np.array([one for one in [tokenizer.end_of_document] if one is not None], np.uint32)

    def of_text(self, text: NDArray[np.uint8], where: Path) -> Iterator[Block]:
        """One document of any length."""
        self._keep_kind(False, where)
        parts: Iterable[NDArray[Any]] = itertools.chain([self._start], self._tokenizer.encode(text))
        if not self.draws.change_nothing:
            parts = [self.draws(np.concatenate(list(parts)), self.number)]
        self.number += 1
        for part in parts:
            for at in range(0, len(part), _AT_A_TIME):
                yield Block(part[at : at + _AT_A_TIME], np.empty(0, np.int64))
        yield Block(self._end, np.array([len(self._end)]))

    def of_texts(self, texts: Sequence[str], where: Path) -> Block:
        self._keep_kind(False, where)
        return self._plain([(self._start, ids) for ids in self._tokenizer.encode_texts(texts)])

    def of_token_file(self, file: Path, dtype: str | None) -> Iterator[Block]:
        """As they are. The tokenizer's EOS ends a document."""
        self._keep_kind(False, file)
        if not self.draws.change_nothing:
            raise InputError(
                f"{file} is a token file, which `fim_rate` and `bos_rate` leave alone. Remove them."
            )
        dtype = dtype or TOKEN_FILES[file.suffix.lower()] or self._width_of(file)
        if (size := file.stat().st_size) % np.dtype(dtype).itemsize:
            raise InputError(
                f"{file} has {size:,} bytes, which are no whole number of {dtype}. Check `dtype`."
            )
        with file.open("rb") as opened:
            is_open = False
            for at in itertools.count(0, _AT_A_TIME):
                if not len(tokens := np.fromfile(opened, np.dtype(dtype).newbyteorder("<"), _AT_A_TIME)):
                    break
                if tokens.max() >= self._tokenizer.size:
                    place = int(np.argmax(tokens >= self._tokenizer.size))
                    raise InputError(
                        f"{file}, token {at + place + 1}: as {dtype} it is {tokens[place]}, but the "
                        f"tokenizer has {self._tokenizer.size:,} ids. Check `data.tokenizer` and the "
                        "source's `dtype`, or set `data.encoding=raw` to take the file's bytes as they are."
                    )
                ends = np.flatnonzero(np.isin(tokens, self._end)) + 1
                is_open = not len(ends) or ends[-1] < len(tokens)
                yield Block(tokens, ends)
        if is_open:
            yield Block(self._end[:0], np.array([0]))

    def _width_of(self, file: Path) -> str:
        """Two uint16 ids, read as one uint32, are beyond any vocabulary unless the second is 0 to 3."""
        wide = np.fromfile(file, "<u4", _AT_A_TIME)
        return (
            "uint32"
            if file.stat().st_size % 4 == 0 and wide.max(initial=0) < self._tokenizer.size
            else "uint16"
        )

    def of_records(self, records: Iterable[Record]) -> Iterator[Block]:
        """Each block ends with a record."""
        items: list[tuple[Any, Record]] = []
        size = 0
        for record in records:
            try:
                found = self._items(record)
            except InputError as error:
                raise InputError(f"{record.place}: {error}") from None
            for item in found:
                self._keep_kind(isinstance(item, Marked), record)
                items.append((item, record))
                size += len(item.text if isinstance(item, Marked) else item)
            if size >= _AT_A_TIME or len(items) >= _RECORDS_AT_A_TIME:
                yield self._encoded(items)
                items, size = [], 0
        if items:
            yield self._encoded(items)

    def _items(self, record: Record) -> list[Any]:
        """A text, tokens, or texts with replies."""
        values = record.values
        items: list[Any]
        if (
            type(text := values.get(self.fields[0])) is str
            and self._is_text
            and text.isascii()
            and text.strip()
        ):
            return [text]  # The usual case
        present = [name for name in self._content if name in values]
        if len(present) < (2 if self._is_pair else 1):
            lacking = next(name for name in self._content if name not in values)
            raise InputError(f"the record has no `{lacking}`, only {listed(record.keys)}. {NAME_IT}")
        if self._is_pair:
            items = self._of_pair(values[self._content[0]], values[self._content[1]], values.get("tools"))
        else:
            name = next((name for name in present if values[name] is not None), present[0])
            value = from_json(values[name], name) if name in (*_CHATS, "token_ids") else values[name]
            if isinstance(value, list) and value:
                is_chat = not isinstance(value[0], int)
                items = (
                    self._of_chat(messages_of(value), values.get("tools"))
                    if is_chat
                    else [self._ids(value, name)]
                )
            elif text := _text(value or None if isinstance(value, list) else value, name):
                return [text]
            else:
                self.dropped["empty"] += 1
                return []
        self.dropped["without a reply"] += not items
        return items

    def _ids(self, values: list[Any], name: str) -> NDArray[Any]:
        if not all(type(one) is int and 0 <= one < self._tokenizer.size for one in values):
            raise InputError(
                f"`{name}` holds more than ids below {self._tokenizer.size:,}. Check `data.tokenizer`."
            )
        return np.array(values[: len(values) - (values[-1] == self._tokenizer.end_of_document)], np.uint32)

    def _of_pair(self, prompt: Any, response: Any, tools: Any) -> list[Marked]:
        asked, answered = (
            messages_of(value) if isinstance(value, list) else [{"role": role, "content": _text(value, name)}]
            for value, role, name in zip(
                (prompt, response), ("user", "assistant"), self._content, strict=True
            )
        )
        if self._template or isinstance(prompt, list) or isinstance(response, list):
            return self._of_chat([*(message | {"weight": 0} for message in asked), *answered], tools)
        before, text = asked[0]["content"], asked[0]["content"] + answered[0]["content"]
        return [Marked(text, [(len(before), len(text))])] if answered[0]["content"] else []

    @cached_property
    def _template(self) -> str | None:
        return self._config.chat_template or self._tokenizer.chat_template

    @cached_property
    def _renderer(self) -> Any:
        return load_part("template", "hf", "A chat template").renderer

    def _of_chat(self, messages: list[Message], tools: Any) -> list[Marked]:
        if self._template is None:
            raise InputError(
                "a conversation needs a chat template, and the tokenizer has none. Set `data.chat_template`."
            )
        if not all(isinstance(message["content"], str) for message in messages):
            raise InputError(
                "a message holds more than text. Images need `prepare_multimodal_validation_dataloader`."
            )
        if (tools := from_json(tools, "tools")) and "tools" not in self._template:
            raise InputError(
                "it has `tools`, which the chat template leaves out. Give another in `data.chat_template`."
            )
        variables = self._tokenizer.special_tokens | self._config.chat_template_kwargs
        found = marked_replies(
            messages, self._renderer(self._template, variables, self._config.chat_date, tools)
        )
        return [Marked(_text(text[: spans[-1][1]], "content"), spans) for text, spans in found]

    def _keep_kind(self, has_replies: bool, where: Record | Path) -> None:
        if self._has_replies is has_replies:
            return
        place = where.place if isinstance(where, Record) else where
        if self._has_replies is not None:
            raise InputError(
                f"{place}: plain text and examples with replies are mixed. List them as two sources."
            )
        if has_replies and (self._config.fim_rate or self._config.bos_rate != 1):
            raise InputError(
                f"{place} has replies, but `fim_rate` and `bos_rate` are for plain text. Remove them."
            )
        self._has_replies = has_replies

    def _encoded(self, items: list[tuple[Any, Record]]) -> Block:
        if not self._has_replies:
            texts = iter(self._tokenizer.encode_texts([item for item, _ in items if isinstance(item, str)]))
            return self._plain(
                [(self._start, next(texts)) if isinstance(item, str) else (item,) for item, _ in items]
            )
        pieces = self._tokenizer.encode_marked([item for item, _ in items])
        if self._template is None:  # A template brings its own special tokens.
            start, end = np.zeros(len(self._start), bool), np.ones(len(self._end), bool)
            pieces = [
                Piece(np.concatenate([self._start, tokens, self._end]), np.concatenate([start, trained, end]))
                for tokens, trained in pieces
            ]
        tokens, trained = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        ends = np.cumsum([len(piece.tokens) for piece in pieces])
        return Block(tokens, ends, trained, [(record.file, record.line) for _, record in items])

    def _plain(self, documents: Sequence[tuple[NDArray[Any], ...]]) -> Block:
        """Each is given in parts, without its EOS."""
        if not self.draws.change_nothing:
            documents = [
                (self.draws(np.concatenate(parts), at),) for at, parts in enumerate(documents, self.number)
            ]
        self.number += len(documents)
        tokens = np.concatenate([part for parts in documents for part in (*parts, self._end)])
        return Block(tokens, np.cumsum([sum(map(len, parts), len(self._end)) for parts in documents]))


def _text(value: Any, name: str) -> str:
    """Empty for null and for white space alone. A whole number is its digits."""
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if not isinstance(value, str):
        raise InputError(f"`{name}` is {describe(value)}. Give a text, in quotes.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeError:
            raise InputError(
                f"`{name}` holds half of a surrogate pair, which is no character. Remove it."
            ) from None
    return "" if value.isspace() else value
