"""Picks each next token from its logits, and streams the text that the tokens make."""

import codecs
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import Array, LanguageEngine
from unified_trainer.utils.errors import InputError

_PREFILL_CHUNK = 256
"""The number of prompt tokens in one forward pass, which bounds the logits' memory."""


@dataclass(frozen=True)
class Sampler:
    """A sampling rule. The temperature applies first, then `top_k`, then `top_p`, as in Transformers."""

    temperature: float
    rng: np.random.Generator
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise InputError(
                f"`--temperature` is {self.temperature}. Give 0 for the likeliest text, or more."
            )
        if (self.top_k or 0) < 0:
            raise InputError(f"`--top-k` is {self.top_k}. Give a number of tokens, or 0 for all.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"`--top-p` is {self.top_p}. Give a fraction above 0, and up to 1.")

    def pick(self, logits: Array) -> int:
        if not np.isfinite(logits).all():
            raise InputError(
                "The model's output is not finite: its training diverged. Name an earlier checkpoint."
            )
        # The largest of logit / T + Gumbel noise is a sample of the softmax. T = 0 needs no special case.
        noisy = logits + self.temperature * self.rng.gumbel(size=logits.shape)
        if not self.temperature or not (self.top_k or self.top_p < 1):
            return int(np.argmax(noisy))
        best = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[best].astype(np.float64) - logits[best[0]]) / self.temperature).cumsum()
        kept = best[: np.searchsorted(weights, self.top_p * weights[-1]) + 1]
        return int(kept[np.argmax(noisy[kept])])


def generate_tokens(
    engine: LanguageEngine,
    prompt: list[int],
    context: int | None,
    count: int,
    sampler: Sampler,
    vocab_size: int | None = None,
) -> Iterator[int]:
    """Yield `count` tokens after a prompt. When the context is full, only its later half is kept."""
    unseen = prompt[-context:] if context else prompt
    window, cache = list(unseen), None
    for _ in range(count):
        for start in range(0, len(unseen), _PREFILL_CHUNK):
            logits, cache = engine.logits(np.array([unseen[start : start + _PREFILL_CHUNK]], np.int32), cache)
        token = sampler.pick(logits[0, -1, :vocab_size])
        yield token
        window.append(token)
        unseen = [token]
        if context and len(window) > context:
            window = window[-max(1, context // 2) :]
            unseen, cache = list(window), None


def stream_text(tokens: Iterable[int], tokenizer: Tokenizer, stop_ids: Collection[int]) -> Iterator[str]:
    """Decode tokens as they come, up to a stop token. A character may span several."""
    before_stop = itertools.takewhile(lambda token: token not in stop_ids, tokens)
    return codecs.iterdecode((tokenizer.pieces[token] for token in before_stop), "utf-8", errors="replace")


def until_stop_string(stop: str, chunks: Iterable[str]) -> Iterator[str]:
    """Yield the text before a stop string and its leading white space. What may start one is held back."""
    held = ""
    for chunk in chunks:
        held, found, _ = (held + chunk).partition(stop)
        if found:
            held = held.rstrip()
            break
        safe = next(at for at in range(len(held) + 1) if stop.startswith(held[at:].lstrip()))
        yield held[:safe]
        held = held[safe:]
    yield held
