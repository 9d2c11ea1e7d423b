"""Tokenizes each word once, where a tokenizer's rules are known to end a token before each word's space."""

import itertools
import json
import re
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


class WordCache:
    """The ids of the words seen so far. A word ends wherever a space follows a visible character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        split = [
            [text] if "\0" in text else _AFTER_SPACE.sub("", text.replace(" ", "\0 ")).split("\0")
            for text in texts
        ]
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
