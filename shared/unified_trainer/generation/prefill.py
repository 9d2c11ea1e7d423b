"""Brings a decoder's row to the end of a prompt. What prompts have in common is computed once."""

import itertools
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.engine.decoder import Decoder

LOOK_AHEAD = 32
"""The number of later prompts in which a common prefix is looked for."""
_CHUNK = 512
"""The most tokens in one forward pass, which bounds its memory."""
_SHORTEST_PREFIX = 8
"""The fewest shared tokens whose state is kept. Fewer would save less than a further pass costs."""
_MOST_PREFIXES = 4
"""The most states of prefixes that are kept. Each takes up to as much memory as a row."""


class _Prefix(NamedTuple):
    tokens: Sequence[int]
    state: Any


class Prefiller:
    """Keeps the states after a few nested prefixes, such as a system prompt and a question within it."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._prefixes = [_Prefix([], None)]

    def fill(self, row: int, prompt: Sequence[int], later: Iterable[Sequence[int]] = ()) -> None:
        """Give a row all of a prompt but its last token. `later` are the prompts that come next."""
        tokens, prefixes = list(prompt[:-1]), self._prefixes
        while tokens[: len(prefixes[-1].tokens)] != prefixes[-1].tokens:
            prefixes.pop()
        done = len(prefixes[-1].tokens)
        self._decoder.reserve(len(prompt))
        self._decoder.load(row, prefixes[-1].state)
        for length in _shared_lengths(tokens, later, done):
            if length >= done + _SHORTEST_PREFIX and len(prefixes) <= _MOST_PREFIXES:
                self._feed(row, tokens[:length], done)
                prefixes.append(_Prefix(tokens[:length], self._decoder.save(row, length)))
                done = length
        self._feed(row, tokens, done)

    def _feed(self, row: int, tokens: list[int], done: int) -> None:
        for start in range(done, len(tokens), _CHUNK):
            self._decoder.prefill(row, start, np.array(tokens[start : start + _CHUNK], np.int32))


def _shared_lengths(tokens: list[int], later: Iterable[Sequence[int]], done: int) -> list[int]:
    """Return in rising order how many tokens the next prompt shares, the next two, and so on."""
    lengths = []
    for prompt in itertools.islice(later, LOOK_AHEAD):
        tokens = list(commonprefix([tokens, list(prompt[:-1])]))  # noqa: RUF071
        if len(tokens) < done + _SHORTEST_PREFIX:
            break
        lengths.append(len(tokens))
    return lengths[::-1]
