"""A tokenizer of Transformers, for the core's pipeline."""

import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST
from unified_trainer.data.packing.bins import Marked, Segment
from unified_trainer.data.readers.files import is_hub_name
from unified_trainer.data.tokenizing.tokenizer import BYTE_LEVEL, Tokenizer
from unified_trainer.models.source_files import (
    MORE_TEMPLATES,
    TOKENIZER_FILES,
    read_files,
    tokenizer_part,
)
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import sha256_of
from unified_trainer_hf.cutting import Encode, encode_long
from unified_trainer_hf.hub import fetch_settings
from unified_trainer_hf.tokenizer_files import naming_class
from unified_trainer_hf.words import Words, ends_tokens_at_spaces

_LONG = 1 << 15
"""Characters beyond which a text is cut, so that all cores work on it."""
_FILES = (
    "tokenizer*",
    "vocab*",
    "merges*",
    "*token*.json",
    "chat_template*",
    f"{MORE_TEMPLATES}/*",
    "*.model",
)


def load(name: str | Path) -> "HfTokenizer":
    """From a folder, or a Hub name with an optional `@revision`. No remote code is run."""
    if isinstance(name, str):
        repository, _, revision = name.partition("@")
        if not is_hub_name(Path(repository), needs_owner=False) or repository.startswith("."):
            raise InputError(
                f"The tokenizer folder {name} does not exist. Check the path; it starts at {Path.cwd()}."
            )
        return _loaded(str(fetch_settings(repository, revision or None)), ())
    if not name.is_dir():
        raise InputError(f"The tokenizer {name} is a file. Name the folder that holds it.")
    files = sorted({file for pattern in _FILES for file in name.glob(pattern) if file.is_file()})
    if not files:
        raise InputError(f"{name} holds no tokenizer. Name a folder that `save_pretrained` wrote.")
    return _loaded(str(name.resolve()), tuple(map(sha256_of, files)))


@lru_cache(4)
def _loaded(name: str, _content: tuple[str, ...]) -> "HfTokenizer":
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that torch is missing
    from transformers import AutoTokenizer

    try:
        return HfTokenizer(AutoTokenizer.from_pretrained(name, trust_remote_code=False))
    except InputError:
        raise
    except Exception as error:  # The libraries below raise many kinds, and `tokenizers` the bare one.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"The tokenizer `{name}` cannot be loaded: {reason}. Give `bytes`, `rwkv_world`, a folder, or a "
            "name on the Hub. One that needs code of its own is not supported."
        ) from None


class HfTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"A {type(tokenizer).__name__} has no `tokenizer.json` form. Name a fast tokenizer."
            )
        self._original = tokenizer
        # A copy that never pads or cuts, and whose offsets are not trimmed of white space.
        self._plain = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        # Through JSON, a Unigram's scores can lose the last bit, which decides ties.
        self._plain.model = tokenizer.backend_tokenizer.model
        self._plain.no_padding()
        self._plain.no_truncation()
        added = self._plain.encode("a")
        leading = itertools.takewhile(
            lambda pair: pair[1], zip(added.ids, added.special_tokens_mask, strict=True)
        )
        self.beginning = tuple(one for one, _ in leading)
        self._plain.post_processor = None
        self.end_of_document = tokenizer.eos_token_id
        self.special_tokens = dict(tokenizer.special_tokens_map)
        self._added = self._plain.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in self._added.items() if token.special)
        given = tokenizer.chat_template
        templates = given if isinstance(given, dict) else {"default": given}
        self.chat_template, self.tool_template = templates.get("default"), templates.get("tool_use")
        self.other_templates = {name: text for name, text in templates.items() if name != "default"}

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._plain.get_vocab()

    @cached_property
    def size(self) -> int:
        return max(self._vocabulary.values()) + 1

    @property
    def size_without_added(self) -> int:
        return next(index for index in reversed(range(self.size)) if index not in self._added) + 1

    @cached_property
    def vocabulary_sha256(self) -> str:
        return hashlib.sha256(json.dumps(self._vocabulary, sort_keys=True).encode()).hexdigest()

    @cached_property
    def sha256(self) -> str:
        parts = self._plain.to_str(), self.beginning, self.end_of_document, self.special_tokens
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def pieces(self) -> Sequence[bytes]:  # type: ignore[override]
        """A special token stands for no text."""
        plain, added = self._plain, self._added
        pieces = [b""] * self.size
        if isinstance(plain.decoder, tokenizers.decoders.ByteLevel):
            for token, index in self._vocabulary.items():
                pieces[index] = bytes(BYTE_LEVEL.get(character, 0) for character in token)
        else:  # After another token, since a decoder drops the first one's space.
            first = plain.encode("a").ids
            skipped = len(plain.decode(first, False))
            texts = plain.decode_batch([[*first, index] for index in range(self.size)], False)
            for token, index in self._vocabulary.items():
                is_byte = re.fullmatch("<0x[0-9A-F]{2}>", token)
                pieces[index] = bytes.fromhex(token[3:5]) if is_byte else texts[index][skipped:].encode()
        for index, own in added.items():
            pieces[index] = b"" if own.special else own.content.encode()
        return pieces

    @cached_property
    def _encode_short(self) -> Encode:
        if ends_tokens_at_spaces(self._plain):
            return Words(self._plain).encode
        return lambda texts: [np.array(one.ids, np.uint32) for one in self._plain.encode_batch_fast(texts)]

    def encode(self, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        return encode_long(self._plain, self._encode_short, text)

    def encode_texts(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        short = self._encode_short([text if len(text) <= _LONG else "" for text in texts])
        return [
            ids
            if len(text) <= _LONG
            else np.concatenate(list(self.encode(np.frombuffer(text.encode(), np.uint8))))
            for text, ids in zip(texts, short, strict=True)
        ]

    def encode_marked(self, examples: Sequence[Marked]) -> list[Segment]:
        pieces = []
        for (_, spans), encoding in zip(
            examples, self._plain.encode_batch([text for text, _ in examples]), strict=True
        ):
            offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)
            starts, ends = offsets.reshape(-1, 2).T.copy()
            trained = np.zeros(len(starts), bool)
            for start, end in spans:
                trained[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
            pieces.append(Segment(np.array(encoding.ids, np.uint32), trained))
        return pieces

    def id_of(self, token: str) -> int | None:
        return self._plain.token_to_id(token)

    def decode(self, ids: Iterable[int]) -> str:
        return self._plain.decode(list(ids), False)

    def files(self, context_length: int | None) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            self._original.save_pretrained(folder)
            return {
                file.name: file.read_text(encoding="utf-8") for file in Path(folder).glob("tokenizer*.json")
            }

    def source_files(self) -> dict[str, bytes]:
        """Return the files that it was loaded from. A run's or a store's copy is no source."""
        folder = Path(self._original.name_or_path)
        if (folder / MANIFEST).exists():
            return tokenizer_part(Checkpoint(folder).source_files())
        files = {} if (folder / "store.json").exists() else read_files(folder, TOKENIZER_FILES)
        return files and naming_class(files, type(self._original).__name__)
