"""Random changes to a document: dropping its BOS, and fill-in-the-middle (FIM)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.seeds import derive_seed

Tokens = NDArray[Any]

_SPELLINGS = (
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>"),
    ("<fim-prefix>", "<fim-middle>", "<fim-suffix>"),
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
)
_CODEGEN = ("<mask_1>", "<|endoftext|>", "<sep>")


class Sentinels(NamedTuple):
    """The tokens that go before each of the three parts of a FIM document."""

    prefix: tuple[int, ...]
    middle: tuple[int, ...]
    suffix: tuple[int, ...]

    @classmethod
    def find(cls, id_of: Callable[[str], int | None], spm_rate: float) -> "Sentinels":
        for spelling in (*_SPELLINGS, _CODEGEN):
            ids = [found for token in spelling if (found := id_of(token)) is not None]
            if len(ids) < len(spelling):
                continue
            if spelling is not _CODEGEN:
                return cls(*((token,) for token in ids))
            if spm_rate:
                raise InputError(
                    f"`fim_spm_rate` is {spm_rate}, but CodeGen's form has no SPM order. Set it to 0."
                )
            return cls((), (ids[1], ids[2], ids[0]), (ids[0],))
        raise InputError(
            f"`fim_rate` needs a tokenizer with {quoted(_SPELLINGS[0])}, or with their hyphen spellings. Add "
            "these tokens, or set `fim_rate` to 0."
        )

    def arrange(self, tokens: Tokens, first: int, second: int, *, spm: bool) -> Tokens:
        """Return a document in FIM order. Its middle lies between the cuts `first` and `second`."""
        before, middle, after = tokens[:first], tokens[first:second], tokens[second:]
        if spm:
            parts = [self.suffix, after, self.middle, before]
        else:
            parts = [before, self.suffix, after, self.middle]
        return np.concatenate([np.asarray(part, np.int64) for part in (self.prefix, *parts, middle)])


@dataclass(frozen=True)
class Augmenter:
    """Drops a document's BOS and applies FIM, each at its rate.

    The choices follow from the seed and a document's keys, such as its number. They are a stored format.
    """

    seed: int
    bos: int | None = None
    bos_rate: float = 1.0
    sentinels: Sentinels | None = None
    fim_rate: float = 0.0
    fim_spm_rate: float = 0.0

    @property
    def is_identity(self) -> bool:
        return not self.fim_rate and (self.bos_rate == 1 or self.bos is None)

    def __call__(self, tokens: Tokens, *keys: int) -> Tokens:
        """Return the augmented tokens of a document that has no EOS yet."""

        def uniform(purpose: str) -> float:
            return (derive_seed(self.seed, purpose, *keys) >> 11) / 2**53

        if self.bos_rate < 1 and len(tokens) and tokens[0] == self.bos and uniform("bos") >= self.bos_rate:
            tokens = tokens[1:]
        if self.sentinels and self.fim_rate and uniform("fim") < self.fim_rate:
            cuts = sorted(int(uniform(cut) * (len(tokens) + 1)) for cut in ("first cut", "second cut"))
            return self.sentinels.arrange(tokens, *cuts, spm=uniform("spm") < self.fim_spm_rate)
        return tokens
