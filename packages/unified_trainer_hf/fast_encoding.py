"""Gives a text the ids that one call of its tokenizer would, but faster.

A long text is cut, so that all cores work on it. A word is tokenized only once, where a tokenizer's rules are
known to end a token before each word's space.
"""

import codecs
import itertools
import json
import re
import threading
from array import array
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

_MAX_WORDS = 1 << 18
_LONGEST_WORD = 40
_AFTER_SPACE = re.compile(r"\0(?<=\s\0)")
_SPLITS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("", "{1,3}")
}
"""Widespread pre-tokenizer patterns in which, as in ByteLevel's, no match runs from a word into a space."""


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


def ends_tokens_at_spaces(tokenizer: Any) -> bool:
    """Tell whether a text gets the same ids word by word. A tokenizer that is not recognised does not."""
    spec = json.loads(tokenizer.to_str())
    steps = (spec["pre_tokenizer"] or {}).get("pretokenizers") or [spec["pre_tokenizer"] or {"type": None}]

    def splits(step: dict[str, Any]) -> bool:
        if step["type"] == "Split":
            is_known = step["pattern"].get("Regex") in _SPLITS
            return is_known and step["behavior"] == "Isolated" and not step["invert"]
        return step["type"] == "ByteLevel" and step["use_regex"]

    return (
        any(map(splits, steps))
        and all(splits(step) or step["type"] in ("Digits", "ByteLevel") for step in steps)
        and not any(step.get("add_prefix_space") for step in steps)
        and spec["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and not spec["model"].get("dropout")
        and not any(token["rstrip"] or " " in token["content"] for token in spec["added_tokens"])
    )


def _words_of(text: str) -> tuple[str, ...]:
    """Cut a text before each space that follows a visible character.

    A NUL marks the cuts, so a text that has one stays whole. The garbage collector soon stops tracking a
    tuple of texts, but would walk a list each time.
    """
    if "\0" in text:
        return (text,)
    return tuple(_AFTER_SPACE.sub("", text.replace(" ", "\0 ")).split("\0"))


class WordCache:
    """The ids of the words seen so far. A word ends wherever a space follows a visible character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        split = list(map(_words_of, texts))
        with self._lock:
            known = self._known
            if len(known) > _MAX_WORDS:
                known.clear()
            new = list(set(itertools.filterfalse(known.__contains__, itertools.chain.from_iterable(split))))
            for word, encoding in zip(new, self._tokenizer.encode_batch_fast(new), strict=True):
                known[word] = array("I", encoding.ids).tobytes()
            ids = [np.frombuffer(b"".join(map(known.__getitem__, words)), np.uint32) for words in split]
            for word in new:
                if len(word) > _LONGEST_WORD:
                    del known[word]
        return ids
