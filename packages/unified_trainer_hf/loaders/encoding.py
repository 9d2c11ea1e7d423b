"""Tokenizes with a user's tokenizer, which needs only to take a list of texts and have an `eos_token_id`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from unified_trainer.data.packing.constant_length import DocumentBuffer
from unified_trainer.data.tokenizing.documents import TokenBlock, join_documents
from unified_trainer.data.tokenizing.fim import Augmenter, Sentinels, Tokens
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import WindowOptions

_BATCH_SIZE = 256
_PROBE = "A Probe,  of 1234 naïve\n\twords."


class DocumentEncoder:
    """Tokenizes and augments buffers of documents. It can be sent to a worker process."""

    def __init__(self, tokenizer: Any, options: WindowOptions) -> None:
        self.tokenizer = tokenizer
        if getattr(tokenizer, "eos_token_id", None) is None:
            raise InputError(
                "The tokenizer has no `eos_token_id` to end a document with. Set its `eos_token`."
            )
        self._eos = np.array([tokenizer.eos_token_id], np.int64)
        self._bos = getattr(tokenizer, "bos_token_id", None)
        fim_rate, spm_rate = options.fim_rate, options.fim_spm_rate
        sentinels = Sentinels.find(vocabulary(tokenizer).get, spm_rate) if fim_rate else None
        self._augment = Augmenter(options.seed, self._bos, options.bos_rate, sentinels, fim_rate, spm_rate)

    def __call__(self, buffer: DocumentBuffer) -> tuple[DocumentBuffer, TokenBlock]:
        """Return the buffer without its documents, and their tokens."""
        documents = []
        for first in range(0, len(buffer.documents), _BATCH_SIZE):
            batch = buffer.documents[first : first + _BATCH_SIZE]
            encoded = iter(tokenize(self.tokenizer, [text for _, text in batch if isinstance(text, str)]))
            for row, content in batch:
                tokens = self._with_one_bos(content, next(encoded)) if isinstance(content, str) else content
                if len(tokens):
                    documents.append([self._augment(tokens, buffer.epoch, row)])
        return buffer._replace(documents=[]), join_documents(documents, self._eos)

    def would_double_bos(self, text: str) -> bool:
        """Tell whether the text opens with a BOS, as many chat templates do, and the tokenizer adds one."""
        bos = getattr(self.tokenizer, "bos_token", None)
        return bool(bos) and text.lstrip().startswith(str(bos)) and self._adds_bos

    def _with_one_bos(self, text: str, ids: Sequence[int]) -> Tokens:
        # A tokenizer need not show how its BOS is spelt.
        is_doubled = list(ids[:2]) == [self._bos] * 2 and self._adds_bos
        return np.asarray(ids[1:] if is_doubled or self.would_double_bos(text) else ids, np.int64)

    @cached_property
    def _adds_bos(self) -> bool:
        return list(tokenize(self.tokenizer, [""])[0][:1]) == [self._bos]


def tokenize(tokenizer: Any, texts: list[str]) -> Sequence[Sequence[int]]:
    # Transformers warns of texts that are longer than the model's context, which are cut later.
    quiet = {"verbose": False} if _is_of_transformers(tokenizer) else {}
    return tokenizer(texts, **quiet)["input_ids"] if texts else []


def vocabulary(tokenizer: Any) -> Mapping[str, int]:
    """Return a tokenizer's vocabulary, which is empty if the tokenizer does not show it."""
    return tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "vocab", {})


def sha256_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def vocabulary_sha256(tokenizer: Any) -> str:
    """Return a hash of what a tokenizer's ids mean. This is a stored format."""
    return sha256_of_json([dict(vocabulary(tokenizer)), getattr(tokenizer, "eos_token_id", None)])


def tokenizer_sha256(tokenizer: Any) -> str:
    """Return a hash of the vocabulary, and of all that a tokenizer shows of how it finds a text's ids."""
    rules: Any = None
    if hasattr(tokenizer, "backend_tokenizer"):  # Each call sets padding and truncation anew.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    elif _is_of_transformers(tokenizer):
        rules = [tokenize(tokenizer, [_PROBE]), list(getattr(tokenizer, "bpe_ranks", ()))]
    names = ("bos_token_id", "chat_template", "split_special_tokens", "add_bos_token", "add_eos_token")
    shown = [getattr(tokenizer, name, None) for name in names]
    return sha256_of_json([type(tokenizer).__name__, vocabulary_sha256(tokenizer), rules, shown])


def _is_of_transformers(tokenizer: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(tokenizer).__mro__)
