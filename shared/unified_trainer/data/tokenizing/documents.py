"""From records, texts and token files to documents of tokens."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.messages import Conversation
from unified_trainer.data.chats.rewrites import without
from unified_trainer.data.chats.turns import Turns, Unrenderable, joined_as_they_are
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import Layouts, Pair, text_of
from unified_trainer.data.packing.bins import Marked, Segment
from unified_trainer.data.readers.files import TOKEN_FILES
from unified_trainer.data.readers.records import Record
from unified_trainer.data.tokenizing.fim import Draws, Sentinels
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.utils.errors import InputError, listed

Item = str | Segment | Marked
"""A plain text, token ids, or a text with replies."""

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

    def __init__(self, config: DataConfig, fields: RecordFields, tokenizer: Tokenizer, seed: int) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.dropped: Counter[str] = Counter()
        self.findings = Findings()
        self.number = 0
        self._has_replies: bool | None = None
        self.layouts = Layouts(fields, tokenizer.size, self.findings)
        self.turns = Turns(tokenizer, config, self.findings)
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
        """Yield blocks that each end with a record."""
        items: list[tuple[Item, Record]] = []
        size = 0
        for record in records:
            try:
                found = self._items(record)
            except InputError as error:
                raise InputError(f"{record.place}: {error}") from None
            for item in found:
                if isinstance(item, str):
                    self._keep_kind(False, record)
                    size += len(item)
                else:
                    if isinstance(item, Marked) or item.trained is None or not item.trained.all():
                        self._keep_kind(isinstance(item, Marked) or item.trained is not None, record)
                    size += len(item[0])
                items.append((item, record))
            if size >= _AT_A_TIME or len(items) >= _RECORDS_AT_A_TIME:
                yield self._encoded(items)
                items, size = [], 0
        if items:
            yield self._encoded(items)

    def _items(self, record: Record) -> Sequence[Item]:
        content = self.layouts.read(record)
        if not isinstance(content, Conversation):
            if len(content if isinstance(content, str) else content.tokens):
                return [content]
            self.dropped["empty"] += 1
            return []
        try:
            examples = self._examples(content)
        except Unrenderable:
            if "records" not in self._config.drop:
                raise
            self.dropped["that the template cannot show"] += 1
            return []
        self.dropped["without a reply"] += not examples
        for example in examples:
            text_of(example.text, "content")  # For its check
        return examples

    def _examples(self, given: Conversation) -> list[Marked]:
        for content in (one["content"] for one in given.messages if not isinstance(one["content"], str)):
            kinds = listed(dict.fromkeys(str(part.get("type")) for part in content))
            raise InputError(
                f"a message holds more than text, in parts of the type {kinds}. Give calls in `tool_calls`. "
                "Images need `prepare_multimodal_validation_dataloader`."
            )
        conversation = without(self._config.drop, given) if self._config.drop else given
        if self.turns.template or not (isinstance(given, Pair) or self._config.chat_template):
            return self.turns.examples(conversation)
        return joined_as_they_are(conversation)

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
        if not self._has_replies:  # So ids whose labels train on all of them are plain text.
            self._has_replies = False
            texts = iter(self._tokenizer.encode_texts([item for item, _ in items if isinstance(item, str)]))
            return self._plain(
                [
                    (self._start, next(texts)) if isinstance(item, str) else (self._without_eos(item.tokens),)
                    for item, _ in items
                ]
            )
        encoded = iter(self._tokenizer.encode_marked([item for item, _ in items if isinstance(item, Marked)]))
        pieces = [self._framed(next(encoded)) if isinstance(item, Marked) else item for item, _ in items]
        tokens, trained = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        ends = np.cumsum([len(piece.tokens) for piece in pieces])
        return Block(tokens, ends, trained, [(record.file, record.line) for _, record in items])

    def _without_eos(self, tokens: NDArray[Any]) -> NDArray[Any]:
        return tokens[: len(tokens) - int(tokens[-1] == self._tokenizer.end_of_document)]

    def _framed(self, piece: Segment) -> Segment:
        """Add BOS and EOS to an example, unless a template has brought its own special tokens."""
        if self.turns.template:
            return piece
        start, end = np.zeros(len(self._start), bool), np.ones(len(self._end), bool)
        assert piece.trained is not None
        return Segment(
            np.concatenate([self._start, piece.tokens, self._end]),
            np.concatenate([start, piece.trained, end]),
        )

    def _plain(self, documents: Sequence[tuple[NDArray[Any], ...]]) -> Block:
        """Each is given in parts, without its EOS."""
        if not self.draws.change_nothing:
            documents = [
                (self.draws(np.concatenate(parts), at),) for at, parts in enumerate(documents, self.number)
            ]
        self.number += len(documents)
        tokens = np.concatenate([part for parts in documents for part in (*parts, self._end)])
        return Block(tokens, np.cumsum([sum(map(len, parts), len(self._end)) for parts in documents]))
