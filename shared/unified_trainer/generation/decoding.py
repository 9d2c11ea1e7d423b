"""The decoding loop, and the text that streams out of it."""

import codecs
import itertools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.generation.sampling import Sampler

_PREFILL_CHUNK = 256
"""The tokens of a prompt that go through the model at a time, since each has logits."""


def generate_tokens(
    engine: LanguageEngine,
    prompt: list[int],
    context: int | None,
    count: int,
    sampler: Sampler,
    vocab_size: int | None = None,
) -> Iterator[int]:
    """Yield `count` tokens after a prompt. A full context starts again from its later half."""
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
