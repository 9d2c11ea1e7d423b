"""Tokenizes one long text on all cores, with the ids that it would get whole."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PART, _CONTEXT, _PARTS_AT_A_TIME, _BLOCK = 1 << 14, 48, 32, 1 << 19
_LONGEST_PART = 1 << 22
"""Characters after which a part ends although no place in it was clean, as in a run of one letter."""
_LIKELY = (
    re.compile(r"(?<=\S)\s(?=\S)"),
    re.compile(r"(?<=\w)[^\w\s]"),
    re.compile(r"(?<=\S)\s"),
    re.compile(r"(?<=[^\w\s])\w"),
)
"""Where words usually end, the safest first."""


Encode = Callable[[Sequence[str]], list[NDArray[Any]]]


def encode_long(tokenizer: Any, encode: Encode, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
    parts = _parts(tokenizer, text)
    while group := list(itertools.islice(parts, _PARTS_AT_A_TIME)):
        encoded = encode([part for part, _ in group])
        yield np.concatenate([ids[skipped:] for ids, (_, skipped) in zip(encoded, group, strict=True)])


def _parts(tokenizer: Any, text: NDArray[np.uint8]) -> Iterator[tuple[str, int]]:
    """Each starts with the end of the last, since a tokenizer may treat a text's start apart. The number says
    how many ids that has."""
    blocks = codecs.iterdecode(
        (text[at : at + _BLOCK].tobytes() for at in range(0, len(text), _BLOCK)), "utf-8", "replace"
    )
    rest, skipped, searched = "", 0, _PART
    for block in blocks:
        rest, start = rest + block, 0
        while searched + _PART <= len(rest):
            found = _clean_cut(tokenizer, rest, searched)
            if found is None and searched - start >= _LONGEST_PART:
                found = searched, len(tokenizer.encode(rest[searched - _CONTEXT : searched]))
            if found:
                yield rest[start : found[0]], skipped
                start, (searched, skipped) = found[0] - _CONTEXT, found
            searched += _PART
        rest, searched = rest[start:], searched - start
    yield rest, skipped


def _clean_cut(tokenizer: Any, text: str, start: int) -> tuple[int, int] | None:
    """A place soon after `start` where what follows does not change the ids before it, and their number."""
    for pattern in _LIKELY:
        for match in itertools.islice(pattern.finditer(text, start, start + _PART // 2), 3):
            at = match.start()
            before = tokenizer.encode(text[at - _CONTEXT : at]).ids
            if tokenizer.encode(text[at - _CONTEXT : at + _CONTEXT]).ids[: len(before)] == before:
                return at, len(before)
    return None
