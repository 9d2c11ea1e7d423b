"""Turns each pair into two documents in a row: the prompt with the chosen reply, and with the rejected."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unified_trainer.config.data import DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.formatter import render_without_template
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import Conversation, check_is_text, is_trained
from unified_trainer.data.chats.rewrites import drop_parts
from unified_trainer.data.layouts import as_text
from unified_trainer.data.packing.bins import MarkedText, Segment
from unified_trainer.data.pairs.layouts import PairLayoutReader, WholeText
from unified_trainer.data.readers.records import Record
from unified_trainer.data.tokenizing.documents import UNRENDERABLE, DocumentTokenizer, TokenBlock
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.utils.errors import InputError

PAIRS_VERSION = 1
"""Raise it when the same pairs come to give other tokens, so that no cache holds the earlier ones."""
_BLOCK_PAIRS = 256
_IDENTICAL, _EMPTY, _NO_PROMPT = "with identical replies", "with an empty reply", "without a prompt"


class _Rendered(NamedTuple):
    record: Record
    texts: list[MarkedText]
    has_template: bool


class PairTokenizer(DocumentTokenizer):
    """Tokenizes the pairs of one source, and counts those that it drops."""

    layouts: PairLayoutReader

    def __init__(self, config: DataConfig, fields: RecordFields, tokenizer: Tokenizer, seed: int) -> None:
        super().__init__(config, fields, tokenizer, seed)
        self.layouts = PairLayoutReader(fields, config.reply_fields, self.findings)

    def encode_records(self, records: Iterable[Record]) -> Iterator[TokenBlock]:
        rendered = filter(None, map(self._render_record, records))
        while pairs := list(itertools.islice(rendered, _BLOCK_PAIRS)):
            encoded = iter(self._tokenizer.encode_marked([text for pair in pairs for text in pair.texts]))
            segments, origins = [], []
            for pair in pairs:
                sides = [next(encoded), next(encoded)]
                if sides := self._align(sides if pair.has_template else list(map(self._enclose, sides))):
                    segments += sides
                    origins += [(pair.record.file, pair.record.line)] * 2
            if segments:
                tokens, trained = (np.concatenate(parts) for parts in zip(*segments, strict=True))
                yield TokenBlock(tokens, np.cumsum([len(one.tokens) for one in segments]), trained, origins)

    def _render_record(self, record: Record) -> _Rendered | None:
        """Return a pair's two texts, or None if it is dropped."""
        try:
            return self._render(record)
        except InputError as error:
            if not (isinstance(error, Unrenderable) and "records" in self._config.drop):
                raise InputError(f"{record.location}: {error}") from None
        self.dropped[UNRENDERABLE] += 1
        return None

    def _render(self, record: Record) -> _Rendered | None:
        given = self.layouts.read_pair(record)
        for conversation in given:
            check_is_text(conversation)
        sides = [drop_parts(self._config.drop, conversation) for conversation in given]
        if not sides or sides[0] == sides[1] or not all(map(_has_reply, sides)):
            self.dropped[_reason_to_drop(sides)] += 1
            return None
        is_whole = isinstance(given[0], WholeText)
        has_template = not is_whole and any(map(self._needs_template, given))
        render = self.chat.examples if has_template else render_without_template
        examples = [render(sides[0])]
        with self.findings.without_notes():
            examples.append(render(sides[1]))
        if any(len(texts) > 1 for texts in examples):
            raise Unrenderable("A reply has several turns, and the chat template rewrites the earlier ones")
        [chosen], [rejected] = examples
        start = min(chosen.spans[0][0], rejected.spans[0][0])
        if chosen.text[:start] != rejected.text[:start]:
            raise Unrenderable("The chat template shows the prompt differently before the two replies")
        as_text(chosen.text + rejected.text, "content")  # Refuses half of a surrogate pair.
        return _Rendered(record, [chosen, rejected], has_template)

    def _enclose(self, example: Segment) -> Segment:
        """Add the tokenizer's BOS and EOS to a text without a template, unless it spells them out."""
        tokens, trained = example
        assert trained is not None
        bos = self._bos[:0] if np.array_equal(tokens[: len(self._bos)], self._bos) else self._bos
        eos = self._eos[:0] if np.array_equal(tokens[-1:], self._eos) else self._eos
        flags = [np.zeros(len(bos), bool), trained, np.ones(len(eos), bool)]
        return Segment(np.concatenate([bos, tokens, eos]), np.concatenate(flags))

    def _align(self, sides: list[Segment]) -> list[Segment]:
        """Start both replies at the same token, or drop the pair and return nothing.

        One token may hold the end of the prompt and the start of a reply. The other side is then trained
        from there too, so that both follow the same tokens.
        """
        chosen, rejected = (side.tokens for side in sides)
        flags = [side.trained for side in sides if side.trained is not None]
        firsts = [int(trained.argmax()) for trained in flags]
        differing = np.flatnonzero(chosen[: min(firsts)] != rejected[: min(firsts)])
        start = int(differing.min(initial=min(firsts)))
        if not all(trained.any() for trained in flags):
            self.dropped[_EMPTY] += 1
        elif np.array_equal(chosen, rejected):
            self.dropped[_IDENTICAL] += 1
        elif not start:
            self.dropped[_NO_PROMPT] += 1
        else:
            for trained, first in zip(flags, firsts, strict=True):
                trained[start:first] = True
            return sides
        return []


def _has_reply(conversation: Conversation) -> bool:
    stripped = (message | {"content": message["content"].strip()} for message in conversation.messages)
    return any(map(is_trained, stripped))


def _reason_to_drop(sides: list[Conversation]) -> str:
    if not sides:
        return _NO_PROMPT
    return _IDENTICAL if all(map(_has_reply, sides)) else _EMPTY
