"""Turns records, texts and token ids into documents of tokens."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.formatter import ChatFormatter, render_without_template
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import Conversation, check_is_text
from unified_trainer.data.chats.rewrites import drop_parts
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import LayoutReader, Pair, as_text
from unified_trainer.data.packing.bins import MarkedText, Segment
from unified_trainer.data.readers.records import Record
from unified_trainer.data.readers.token_ids import read_token_file
from unified_trainer.data.tokenizing.fim import Augmenter, Sentinels
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.utils.errors import InputError

Item = str | Segment | MarkedText
"""A plain text, token ids, or a text with replies."""

UNRENDERABLE = "that the template cannot show"
_BLOCK_SIZE = 1 << 19
"""The number of characters or tokens that are worked on at a time."""
_BLOCK_RECORDS = 4096


class TokenBlock(NamedTuple):
    """Tokens, in which documents end at `ends`. What follows the last end goes on in the next block."""

    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    trained: NDArray[Any] | None = None
    origins: Sequence[tuple[Path, int]] = ()
    """The file and the line of each document, if `trained` is given."""


def join_documents(documents: Sequence[Sequence[NDArray[Any]]], eos: NDArray[Any]) -> TokenBlock:
    """Return plain documents as one block, each followed by `eos`. A document is given in parts."""
    tokens = np.concatenate([eos[:0], *(part for parts in documents for part in (*parts, eos))])
    lengths = [sum(map(len, parts), len(eos)) for parts in documents]
    return TokenBlock(tokens, np.cumsum(lengths, dtype=np.int64))


class DocumentTokenizer:
    """Tokenizes the documents of one source. It counts those that it drops, and numbers the rest."""

    def __init__(self, config: DataConfig, fields: RecordFields, tokenizer: Tokenizer, seed: int) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self.dropped: Counter[str] = Counter()
        self.findings = Findings()
        self.next_number = 0
        self._has_replies: bool | None = None
        self.layouts = LayoutReader(fields, tokenizer.size, self.findings)
        self.chat = ChatFormatter(tokenizer, config, self.findings)
        sentinels = Sentinels.find(tokenizer.id_of, config.fim_spm_rate) if config.fim_rate else None
        bos = tokenizer.beginning[0] if tokenizer.beginning else None
        self.augment = Augmenter(seed, bos, config.bos_rate, sentinels, config.fim_rate, config.fim_spm_rate)
        self._bos = np.array(tokenizer.beginning, np.uint32)
        eos = tokenizer.end_of_document
        self._eos = np.array([] if eos is None else [eos], np.uint32)

    def encode_long_text(self, text: NDArray[np.uint8], file: Path) -> Iterator[TokenBlock]:
        """Yield the blocks of one document of any length."""
        self._check_kind(False, file)
        parts: Iterable[NDArray[Any]] = itertools.chain([self._bos], self._tokenizer.encode(text))
        if not self.augment.is_identity:
            parts = [self.augment(np.concatenate(list(parts)), self.next_number)]
        self.next_number += 1
        for part in parts:
            for start in range(0, len(part), _BLOCK_SIZE):
                yield TokenBlock(part[start : start + _BLOCK_SIZE], np.empty(0, np.int64))
        yield TokenBlock(self._eos, np.array([len(self._eos)]))

    def encode_texts(self, texts: Sequence[str], file: Path) -> Iterator[TokenBlock]:
        """Yield one block of short documents, unless all of them are empty."""
        kept = [text for text in texts if text.strip()]
        self.dropped["empty"] += len(texts) - len(kept)
        if kept:
            self._check_kind(False, file)
            yield self._join_plain([(self._bos, ids) for ids in self._tokenizer.encode_texts(kept)])

    def encode_token_file(self, file: Path, dtype: str | None) -> Iterator[TokenBlock]:
        """Yield a file's ids as they are. The tokenizer's EOS ends a document, and so does the file's end."""
        self._check_kind(False, file)
        if not self.augment.is_identity:
            raise InputError(
                f"{file} is a token file, which `fim_rate` and `bos_rate` leave alone. Remove them."
            )
        is_open = False
        for tokens in read_token_file(file, dtype, self._tokenizer.size):
            ends = np.flatnonzero(np.isin(tokens, self._eos)) + 1
            is_open = not len(ends) or ends[-1] < len(tokens)
            yield TokenBlock(tokens, ends)
        if is_open:
            yield TokenBlock(self._eos[:0], np.array([0]))

    def encode_records(self, records: Iterable[Record]) -> Iterator[TokenBlock]:
        """Yield blocks that each end with a record."""
        items: list[Item] = []
        origins: list[tuple[Path, int]] = []  # Records that were kept would keep the garbage collector busy.
        size = 0
        for record in records:
            try:
                found = self._read_items(record)
            except InputError as error:
                raise InputError(f"{record.location}: {error}") from None
            for item in found:
                if isinstance(item, str):
                    self._check_kind(False, record)
                    size += len(item)
                elif isinstance(item, MarkedText):
                    self._check_kind(True, record)
                    size += len(item.text)
                else:
                    if item.trained is None or not item.trained.all():  # Fully trained ids fit either kind.
                        self._check_kind(item.trained is not None, record)
                    size += len(item.tokens)
                items.append(item)
                if not isinstance(item, str):
                    origins.append((record.file, record.line))
            if size >= _BLOCK_SIZE or len(items) >= _BLOCK_RECORDS:
                yield self._encode_items(items, origins)
                items, origins, size = [], [], 0
        if items:
            yield self._encode_items(items, origins)

    def _read_items(self, record: Record) -> Sequence[Item]:
        content = self.layouts.read(record)
        if not isinstance(content, Conversation):
            if len(content if isinstance(content, str) else content.tokens):
                return [content]
            self.dropped["empty"] += 1
            return []
        check_is_text(content)
        conversation = drop_parts(self._config.drop, content) if self._config.drop else content
        render = self.chat.examples if self._needs_template(content) else render_without_template
        try:
            examples = render(conversation)
        except Unrenderable:
            if "records" not in self._config.drop:
                raise
            self.dropped[UNRENDERABLE] += 1
            return []
        self.dropped["without a reply"] += not examples
        for example in examples:
            as_text(example.text, "content")  # Refuses half of a surrogate pair.
        return examples

    def _needs_template(self, conversation: Conversation) -> bool:
        return bool(self.chat.template) or not (isinstance(conversation, Pair) or self._config.chat_template)

    def _check_kind(self, has_replies: bool, where: Record | Path) -> None:
        """Refuse a source that has both plain text and examples with replies."""
        if self._has_replies is has_replies:
            return
        location = where.location if isinstance(where, Record) else where
        if self._has_replies is not None:
            raise InputError(
                f"{location}: plain text and examples with replies are mixed. List them as two sources."
            )
        if has_replies and (self._config.fim_rate or self._config.bos_rate != 1):
            raise InputError(
                f"{location} has replies, but `fim_rate` and `bos_rate` are for plain text. Remove them."
            )
        self._has_replies = has_replies

    def _encode_items(self, items: list[Any], origins: list[tuple[Path, int]]) -> TokenBlock:
        if not self._has_replies:
            self._has_replies = False  # A source that starts with ids that are all trained is plain text.
            texts = self._tokenizer.encode_texts([item for item in items if isinstance(item, str)])
            opened = ((self._bos, ids) for ids in texts)
            plain = [next(opened) if isinstance(item, str) else [self._strip_eos(item)] for item in items]
            return self._join_plain(plain)
        marked = self._tokenizer.encode_marked([item for item in items if isinstance(item, MarkedText)])
        encoded = map(self._add_bos_and_eos, marked)
        segments = [next(encoded) if isinstance(item, MarkedText) else item for item in items]
        tokens, trained = (np.concatenate(parts) for parts in zip(*segments, strict=True))
        ends = np.cumsum([len(segment.tokens) for segment in segments])
        return TokenBlock(tokens, ends, trained, origins)

    def _strip_eos(self, ids: Segment) -> NDArray[Any]:
        return ids.tokens[:-1] if ids.tokens[-1] == self._tokenizer.end_of_document else ids.tokens

    def _add_bos_and_eos(self, example: Segment) -> Segment:
        if self.chat.template:  # A template brings its own special tokens.
            return example
        assert example.trained is not None
        trained = [np.zeros(len(self._bos), bool), example.trained, np.ones(len(self._eos), bool)]
        return Segment(np.concatenate([self._bos, example.tokens, self._eos]), np.concatenate(trained))

    def _join_plain(self, documents: Sequence[Sequence[NDArray[Any]]]) -> TokenBlock:
        if not self.augment.is_identity:
            numbered = enumerate(documents, self.next_number)
            documents = [[self.augment(np.concatenate(parts), number)] for number, parts in numbered]
        self.next_number += len(documents)
        return join_documents(documents, self._eos)
