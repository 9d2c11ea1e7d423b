"""What the pipeline needs of a tokenizer, and the byte tokenizer."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.packing.bins import MarkedText, Segment

_HIDDEN = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
BYTE_LEVEL = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}
"""Byte-level tokenizers spell a visible Latin-1 byte as itself, and the others as U+0100 and on."""


class Tokenizer:
    """The base of all tokenizers. A subclass gives `pieces`, `encode` and `files`.

    No method adds special tokens.
    """

    pieces: Sequence[bytes]
    """The bytes that each id stands for."""
    end_of_document: int | None = None
    beginning: tuple[int, ...] = ()
    """The ids that go before a plain text, such as BOS."""
    chat_template: str | None = None
    chat_format: str | None = None
    """The built-in `data.chat_template` that its models know, though they go on from plain text too."""
    tool_template: str | None = None
    """The template named `tool_use`, which Transformers prefers for a conversation with tools."""
    other_templates: dict[str, str] = {}  # noqa: RUF012
    """All its chat templates but the default one, by name."""
    special_tokens: dict[str, str] = {}  # noqa: RUF012
    """The special tokens, by the names under which a chat template asks for them."""
    special_ids: frozenset[int] = frozenset()
    """The ids that stand for no text."""
    added_ids: frozenset[int] = frozenset()
    """The ids that are matched whole before a text is split. The special ones are among them."""

    @property
    def size(self) -> int:
        return len(self.pieces)

    @property
    def size_without_added(self) -> int:
        """The number of ids up to the last that ordinary text can get."""
        return self.size

    @cached_property
    def vocabulary_sha256(self) -> str:
        """The hash of what the ids mean."""
        return hashlib.sha256(repr(list(self.pieces)).encode()).hexdigest()

    @property
    def sha256(self) -> str:
        """The hash of all that decides which ids a text gets."""
        return self.vocabulary_sha256

    def encode(self, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        """Yield the ids of one text of any length, in parts."""
        raise NotImplementedError

    def files(self, context_length: int | None) -> dict[str, str]:
        """Return the files that a checkpoint keeps of the tokenizer. Each name starts with `tokenizer`."""
        raise NotImplementedError

    def source_files(self) -> dict[str, bytes]:
        """Return the files that it was loaded from, for the export of a model that did not bring it."""
        return {}

    def encode_texts(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        parts = (self.encode(np.frombuffer(text.encode(), np.uint8)) for text in texts)
        return [np.concatenate([np.empty(0, np.uint8), *ids]) for ids in parts]

    def encode_chat(self, text: str) -> list[int]:
        """Return the ids of a template's text, which spells its special tokens out."""
        return self.encode_marked([MarkedText(text, [])])[0].tokens.tolist()

    def encode_marked(self, examples: Sequence[MarkedText]) -> list[Segment]:
        """Return the ids of examples. A token is a target if it has a character of a reply."""
        segments = []
        for text, spans in examples:
            cuts = itertools.pairwise([0, *itertools.chain.from_iterable(spans), len(text)])
            parts = [self._encode_with_eos(text[start:end]) for start, end in cuts]
            trained = np.repeat(np.arange(len(parts)) % 2 == 1, [len(part) for part in parts])
            segments.append(Segment(np.concatenate(parts), trained))
        return segments

    def _encode_with_eos(self, text: str) -> NDArray[Any]:
        """Return the ids of a text in which EOS may be spelled out."""
        eos = self.special_tokens.get("eos_token")
        first, *others = self.encode_texts(text.split(eos) if eos else [text])
        return np.concatenate([first, *(part for ids in others for part in ([self.end_of_document], ids))])

    def id_of(self, token: str) -> int | None:
        return None

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of ids, with the special tokens."""
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    def spelling(self, token: int) -> str:
        """Return the text of one id. A byte-level `decode` garbles an added token such as `Müller`."""
        return self.pieces[token].decode(errors="replace") or self.decode([token])


class ByteTokenizer(Tokenizer):
    """The tokenizer whose ids are the 256 bytes."""

    pieces = tuple(bytes([byte]) for byte in range(256))

    def encode(self, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        yield text

    def files(self, context_length: int | None) -> dict[str, str]:
        """Return a byte-level BPE with no merges for Transformers, in which an id is its byte."""
        step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        tokenizer = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": step,
            "decoder": step,
            "model": {"type": "BPE", "vocab": BYTE_LEVEL, "merges": []},
        }
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        config = json.dumps(settings, indent=2)
        return {"tokenizer.json": json.dumps(tokenizer), "tokenizer_config.json": config}
