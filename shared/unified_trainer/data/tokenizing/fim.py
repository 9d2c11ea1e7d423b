"""What is drawn once for each document: whether it keeps its BOS, and fill-in-the-middle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.seeds import derive_seed

Tokens = NDArray[Any]

_SPELLINGS = (
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>"),
    ("<fim-prefix>", "<fim-middle>", "<fim-suffix>"),
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
)
_CODEGEN = ("<mask_1>", "<|endoftext|>", "<sep>")


class Sentinels(NamedTuple):
    """What goes before each of the three parts."""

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
                return cls(*((one,) for one in ids))
            if spm_rate:
                raise InputError(
                    f"`fim_spm_rate` is {spm_rate}, but CodeGen's form has no SPM order. Set it to 0."
                )
            return cls((), (ids[1], ids[2], ids[0]), (ids[0],))
        raise InputError(
            f"`fim_rate` needs a tokenizer with {listed(_SPELLINGS[0])}, or with their hyphen spellings. Add "
            "these tokens, or set `fim_rate` to 0."
        )

    def arrange(self, tokens: Tokens, first: int, second: int, *, spm: bool) -> Tokens:
        """With the middle between the two cuts."""
        before, middle, after = tokens[:first], tokens[first:second], tokens[second:]
        parts = (
            [self.suffix, after, self.middle, before] if spm else [before, self.suffix, after, self.middle]
        )
        return np.concatenate([np.asarray(part, np.int64) for part in (self.prefix, *parts, middle)])


@dataclass(frozen=True)
class Draws:
    """They follow from the seed and a document's labels, such as its number. This is a stored format."""

    seed: int
    bos: int | None = None
    bos_rate: float = 1.0
    sentinels: Sentinels | None = None
    fim_rate: float = 0.0
    fim_spm_rate: float = 0.0

    @property
    def change_nothing(self) -> bool:
        return not self.fim_rate and (self.bos_rate == 1 or self.bos is None)

    def __call__(self, tokens: Tokens, *labels: int) -> Tokens:
        """Of a document that has no EOS yet."""

        def uniform(purpose: str) -> float:
            return (derive_seed(self.seed, purpose, *labels) >> 11) / 2**53

        if self.bos_rate < 1 and len(tokens) and tokens[0] == self.bos and uniform("bos") >= self.bos_rate:
            tokens = tokens[1:]
        if self.sentinels and self.fim_rate and uniform("fim") < self.fim_rate:
            cuts = sorted(int(uniform(cut) * (len(tokens) + 1)) for cut in ("first cut", "second cut"))
            return self.sentinels.arrange(tokens, *cuts, spm=uniform("spm") < self.fim_spm_rate)
        return tokens
