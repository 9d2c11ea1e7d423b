"""A tokenizer of Transformers, for the core's pipeline."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST
from unified_trainer.data.packing.bins import MarkedText, Segment
from unified_trainer.data.readers.files import is_hub_name
from unified_trainer.data.store import sha256_of_json
from unified_trainer.data.tokenizing.tokenizer import BYTE_LEVEL, Tokenizer
from unified_trainer.model_io.loading import is_gguf_file
from unified_trainer.models.source_files import (
    MORE_TEMPLATES,
    TOKENIZER_FILES,
    read_files,
    tokenizer_part,
    write_files,
)
from unified_trainer.utils.errors import InputError, first_line
from unified_trainer.utils.files import sha256_of
from unified_trainer_hf.fast_encoding import Encode, WordCache, encode_long, ends_tokens_at_spaces
from unified_trainer_hf.hub import fetch_settings
from unified_trainer_hf.tokenizer_files import templates_by_name, with_tokenizer_class

_LONG = 1 << 15
"""The number of characters beyond which a text is cut, so that all cores work on it."""
_VOCABULARY_FILES = ("tokenizer*", "vocab*", "merges*", "*token*.json", "*.model")
_FILES = (*_VOCABULARY_FILES, "chat_template*", f"{MORE_TEMPLATES}/*")


def load(name: str | Path, added: Sequence[str] = ()) -> "HfTokenizer":
    """Open the tokenizer of a folder, a GGUF file, or a Hub name with an optional `@revision`.

    No remote code runs.
    """
    if isinstance(name, str):
        if name.lower().endswith(".gguf"):
            raise InputError(f"The file {name} does not exist. Check the path; it starts at {Path.cwd()}.")
        repository, _, revision = name.partition("@")
        if not is_hub_name(Path(repository), needs_owner=False) or repository.startswith("."):
            raise InputError(
                f"The tokenizer folder {name} does not exist. Check the path; it starts at {Path.cwd()}."
            )
        return _load_cached(str(fetch_settings(repository, revision or None)), (), tuple(added))
    if not name.is_dir():
        if not is_gguf_file(name):
            raise InputError(f"The tokenizer {name} is a file. Name the folder that holds it.")
        status = name.stat()
        return _load_gguf(name.absolute(), (status.st_size, status.st_mtime_ns), tuple(added))
    files = sorted({file for pattern in _FILES for file in name.glob(pattern) if file.is_file()})
    if not files:
        raise InputError(f"{name} holds no tokenizer. Name a folder that `save_pretrained` wrote.")
    return _load_cached(str(name.resolve()), tuple(map(sha256_of, files)), tuple(added))


def from_files(files: Mapping[str, bytes], added: Sequence[str] = (), name: str = "") -> "HfTokenizer":
    """Open the tokenizer among a model's small files. `name` is for messages."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        tokenizer = _load(folder, added, name or "of the model")
    tokenizer.own_files = tokenizer_part(files)
    return tokenizer


@lru_cache(4)
def _load_gguf(file: Path, _stamp: tuple[int, int], added: tuple[str, ...]) -> "HfTokenizer":
    from unified_trainer_hf.gguf.container import GgufFile
    from unified_trainer_hf.gguf.tokenizer_reading import tokenizer_files

    if not (files := tokenizer_files(GgufFile.open(file).metadata)):
        raise InputError(f"{file} holds no tokenizer. Name the model that it was made from.")
    return from_files(files, added, f"in {file}")


@lru_cache(4)
def _load_cached(name: str, _content: tuple[str, ...], added: tuple[str, ...]) -> "HfTokenizer":
    """Load a tokenizer. `_content` has the hashes of its files, so that a changed one is loaded again."""
    return _load(name, added, f"`{name}`")


def _load(folder: str, added: Sequence[str], name: str) -> "HfTokenizer":
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that torch is missing
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        known = tokenizer.get_added_vocab() if added else {}  # Adding one again would change its options.
        new = [text for text in added if text not in known]
        for text in filter((tokenizer.get_vocab() if new else {}).__contains__, new):
            if tokenizer.convert_tokens_to_string([text]) != text:
                raise InputError(
                    f"`model.add_tokens` has {text!r}, which is the tokenizer's name for other bytes, "
                    "and would share their id. Spell it otherwise, such as in angle brackets."
                )
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in new])
        return HfTokenizer(tokenizer)
    except InputError:
        raise
    except Exception as error:  # The libraries below raise many kinds, and `tokenizers` the bare one.
        raise InputError(
            f"The tokenizer {name} cannot be loaded: {first_line(error)}. Give `bytes`, `rwkv_world`, a "
            "folder, or a name on the Hub. One that needs code of its own is not supported."
        ) from None


class HfTokenizer(Tokenizer):
    """A fast tokenizer of Transformers, used through a copy of its `tokenizers` backend."""

    own_files: dict[str, bytes] | None = None
    """The files that it was loaded from, if they are in no folder."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"A {type(tokenizer).__name__} has no `tokenizer.json` form. Name a fast tokenizer."
            )
        self._original = tokenizer
        # A copy that never pads or cuts, and whose offsets are not trimmed of white space.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        # Through JSON, a Unigram's scores can lose the last bit, which decides ties.
        self._backend.model = tokenizer.backend_tokenizer.model
        self._backend.no_padding()
        self._backend.no_truncation()
        probe = self._backend.encode("a")
        self.beginning = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])
        self._backend.post_processor = None
        self.end_of_document = tokenizer.eos_token_id
        self.special_tokens = dict(tokenizer.special_tokens_map)
        self._added = self._backend.get_added_tokens_decoder()
        self.added_ids = frozenset(self._added)
        self.special_ids = frozenset(index for index, token in self._added.items() if token.special)
        templates = templates_by_name(tokenizer.chat_template)
        self.chat_template, self.tool_template = templates.get("default"), templates.get("tool_use")
        self.other_templates = {name: text for name, text in templates.items() if name != "default"}

    def description(self) -> str:
        """Return the `tokenizer.json` of what is in use, without the step that adds special tokens."""
        return self._backend.to_str()

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @cached_property
    def size(self) -> int:
        return max(self._vocabulary.values()) + 1

    @property
    def size_without_added(self) -> int:
        return next(index for index in reversed(range(self.size)) if index not in self._added) + 1

    @cached_property
    def vocabulary_sha256(self) -> str:
        return sha256_of_json(self._vocabulary)

    @cached_property
    def sha256(self) -> str:
        parts = self.description(), self.beginning, self.end_of_document, self.special_tokens
        return sha256_of_json(parts)

    @cached_property
    def pieces(self) -> Sequence[bytes]:  # type: ignore[override]
        """The bytes that each id stands for. A special token stands for none."""
        backend = self._backend
        pieces = [b""] * self.size
        if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            for token, index in self._vocabulary.items():
                pieces[index] = bytes(BYTE_LEVEL.get(character, 0) for character in token)
        else:  # After another token, since a decoder drops the first one's space.
            first = backend.encode("a").ids
            skipped = len(backend.decode(first, False))
            texts = backend.decode_batch([[*first, index] for index in range(self.size)], False)
            for token, index in self._vocabulary.items():
                is_byte = re.fullmatch("<0x[0-9A-F]{2}>", token)
                pieces[index] = bytes.fromhex(token[3:5]) if is_byte else texts[index][skipped:].encode()
        for index, added in self._added.items():
            pieces[index] = b"" if added.special else added.content.encode()
        return pieces

    @cached_property
    def _encode_short(self) -> Encode:
        if ends_tokens_at_spaces(self._backend):
            return WordCache(self._backend).encode
        return lambda texts: [np.array(row.ids, np.uint32) for row in self._backend.encode_batch_fast(texts)]

    def encode(self, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        return encode_long(self._backend, self._encode_short, text)

    def encode_texts(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        encoded = self._encode_short([text if len(text) <= _LONG else "" for text in texts])
        for index, text in enumerate(texts):
            if len(text) > _LONG:
                encoded[index] = np.concatenate(list(self.encode(np.frombuffer(text.encode(), np.uint8))))
        return encoded

    def encode_marked(self, examples: Sequence[MarkedText]) -> list[Segment]:
        segments = []
        encodings = self._backend.encode_batch([text for text, _ in examples])
        for (_, spans), encoding in zip(examples, encodings, strict=True):
            offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)
            starts, ends = offsets.reshape(-1, 2).T.copy()
            trained = np.zeros(len(starts), bool)
            for start, end in spans:
                trained[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
            segments.append(Segment(np.array(encoding.ids, np.uint32), trained))
        return segments

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(list(ids), False)

    def files(self, context_length: int | None) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            self._original.save_pretrained(folder)
            files = Path(folder).glob("tokenizer*.json")
            return {file.name: file.read_text(encoding="utf-8") for file in files}

    def source_files(self) -> dict[str, bytes]:
        """Return the files that it was loaded from. A run's or a store's copy is no source."""
        if self.own_files is not None:
            return dict(self.own_files)
        folder = Path(self._original.name_or_path)
        if (folder / MANIFEST).exists():
            return tokenizer_part(Checkpoint(folder).source_files())
        files = {} if (folder / "store.json").exists() else read_files(folder, TOKENIZER_FILES)
        return files and with_tokenizer_class(files, type(self._original).__name__)
