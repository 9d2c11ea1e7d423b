"""Tokenizes one long text on all cores, with the ids that it would get in one call."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 14
_CONTEXT = 48
"""The number of characters on each side of a cut that are taken to affect its tokens."""
_CHUNKS_AT_A_TIME = 32
_BLOCK = 1 << 19
_LONGEST_CHUNK = 1 << 22
"""The length at which a chunk ends although no cut in it was safe, as in a run of one letter."""
_WORD_ENDS = (
    re.compile(r"(?<=\S)\s(?=\S)"),
    re.compile(r"(?<=\w)[^\w\s]"),
    re.compile(r"(?<=\S)\s"),
    re.compile(r"(?<=[^\w\s])\w"),
)
"""The patterns of where words usually end, the safest first."""

Encode = Callable[[Sequence[str]], list[NDArray[Any]]]


def encode_long(tokenizer: Any, encode: Encode, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
    chunks = _split_text(tokenizer, text)
    while group := list(itertools.islice(chunks, _CHUNKS_AT_A_TIME)):
        encoded = encode([chunk for chunk, _ in group])
        yield np.concatenate([ids[skipped:] for ids, (_, skipped) in zip(encoded, group, strict=True)])


def _split_text(tokenizer: Any, text: NDArray[np.uint8]) -> Iterator[tuple[str, int]]:
    """Yield chunks, each with the number of its first ids to skip.

    A chunk starts with the end of the last, since a tokenizer may treat the start of a text differently.
    """
    blocks = (text[start : start + _BLOCK].tobytes() for start in range(0, len(text), _BLOCK))
    rest, skipped = "", 0
    searched = _CHUNK
    for block in codecs.iterdecode(blocks, "utf-8", "replace"):
        rest += block
        start = 0
        while searched + _CHUNK <= len(rest):
            found = _find_safe_cut(tokenizer, rest, searched)
            if found is None and searched - start >= _LONGEST_CHUNK:
                found = searched, len(tokenizer.encode(rest[searched - _CONTEXT : searched]))
            if found:
                yield rest[start : found[0]], skipped
                searched, skipped = found
                start = searched - _CONTEXT
            searched += _CHUNK
        rest, searched = rest[start:], searched - start
    yield rest, skipped


def _find_safe_cut(tokenizer: Any, text: str, start: int) -> tuple[int, int] | None:
    """Return a cut soon after `start` that changes no id before it, and the number of ids in its context."""
    for pattern in _WORD_ENDS:
        for match in itertools.islice(pattern.finditer(text, start, start + _CHUNK // 2), 3):
            cut = match.start()
            before = tokenizer.encode(text[cut - _CONTEXT : cut]).ids
            if tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT]).ids[: len(before)] == before:
                return cut, len(before)
    return None
