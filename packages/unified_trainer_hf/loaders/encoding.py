"""Tokenizes documents. A tokenizer needs only to take a list of texts and to have an `eos_token_id`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.data.tokenizing.fim import Draws, Sentinels, Tokens
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import share

Document = tuple[int, str | Tokens]
"""With its place in the pass."""

_AT_A_TIME = 256
_PROBE = "A Probe,  of 1234 naïve\n\twords."


class Run(NamedTuple):
    """Documents in a row."""

    tokens: Tokens
    ends: Tokens
    """The index after each document."""


NOTHING = Run(np.empty(0, np.int64), np.empty(0, np.int64))


class Encoder:
    def __init__(self, tokenizer: Any, seed: int, bos_rate: float, fim_rate: float, spm_rate: float) -> None:
        self.tokenizer, self.eos = tokenizer, getattr(tokenizer, "eos_token_id", None)
        if self.eos is None:
            raise InputError(
                "The tokenizer has no `eos_token_id` to end a document with. Set its `eos_token`."
            )
        fim_rate, spm_rate = share("fim_rate", fim_rate), share("fim_spm_rate", spm_rate)
        sentinels = Sentinels.find(vocabulary(tokenizer).get, spm_rate) if fim_rate else None
        bos = getattr(tokenizer, "bos_token_id", None)
        self.draws = Draws(seed, bos, share("bos_rate", bos_rate), sentinels, fim_rate, spm_rate)

    def __call__(self, documents: Sequence[Document], epoch: int) -> Run:
        parts = [NOTHING.tokens]
        for first in range(0, len(documents), _AT_A_TIME):
            group = documents[first : first + _AT_A_TIME]
            encoded = iter(ids_of(self.tokenizer, [text for _, text in group if isinstance(text, str)]))
            for place, content in group:
                tokens = self._with_one_bos(content, next(encoded)) if isinstance(content, str) else content
                if len(tokens):
                    parts.append(np.concatenate([self.draws(tokens, epoch, place), [self.eos]]))
        return Run(np.concatenate(parts), np.cumsum([len(part) for part in parts[1:]], dtype=np.int64))

    def has_its_own_bos(self, text: str) -> bool:
        """Return whether the text opens with a BOS, as many chat templates do, and the tokenizer adds one."""
        bos = getattr(self.tokenizer, "bos_token", None)
        return bool(bos) and text.lstrip().startswith(str(bos)) and self._adds_bos

    def _with_one_bos(self, text: str, ids: Sequence[int]) -> Tokens:
        # A tokenizer need not show how its BOS is spelt.
        is_doubled = list(ids[:2]) == [self.draws.bos] * 2 and self._adds_bos
        return np.asarray(ids[1:] if is_doubled or self.has_its_own_bos(text) else ids, np.int64)

    @cached_property
    def _adds_bos(self) -> bool:
        return list(ids_of(self.tokenizer, [""])[0][:1]) == [self.draws.bos]


def ids_of(tokenizer: Any, texts: list[str]) -> Sequence[Sequence[int]]:
    # Transformers warns of texts that are longer than the model's context, which are cut later.
    quiet = {"verbose": False} if _is_of_transformers(tokenizer) else {}
    return tokenizer(texts, **quiet)["input_ids"] if texts else []


def vocabulary(tokenizer: Any) -> Mapping[str, int]:
    """Empty if the tokenizer does not show it."""
    return tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "vocab", {})


def sha256_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def meaning_sha256(tokenizer: Any) -> str:
    """Of what its ids mean. This is a stored format."""
    return sha256_of_json([dict(vocabulary(tokenizer)), getattr(tokenizer, "eos_token_id", None)])


def behaviour_sha256(tokenizer: Any) -> str:
    """Also of all that it shows of how it finds a text's ids."""
    rules: Any = None
    if hasattr(tokenizer, "backend_tokenizer"):  # Each call sets padding and truncation anew.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    elif _is_of_transformers(tokenizer):
        rules = [ids_of(tokenizer, [_PROBE]), list(getattr(tokenizer, "bpe_ranks", ()))]
    names = ("bos_token_id", "chat_template", "split_special_tokens", "add_bos_token", "add_eos_token")
    shown = [getattr(tokenizer, name, None) for name in names]
    return sha256_of_json([type(tokenizer).__name__, meaning_sha256(tokenizer), rules, shown])


def _is_of_transformers(tokenizer: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(tokenizer).__mro__)
