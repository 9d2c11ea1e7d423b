"""The kinds of tokenizer that llama.cpp has. It keeps no rules in a file, only the name of a kind.

Byte-level BPE is the model `gpt2`, whose `pre` names how a text is split into words. SentencePiece's BPE is
`llama`, which joins any two pieces that make a token, the best score first. `gemma4` is the same, but with a
list of merges.
"""

import re
from typing import NamedTuple

BYTE_LEVEL, BY_SCORES, BY_MERGES = "gpt2", "llama", "gemma4"
SPACE = "▁"
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
NFC = "tokenizer.ggml.normalizer.nfc"
"""Whether the model was trained on text in Unicode's composed form. llama.cpp does not compose it."""

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(*choices: str) -> tuple[str]:
    return ("|".join([*choices, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]),)


class Splitting(NamedTuple):
    """How a byte-level BPE finds its words."""

    names: tuple[str, ...]
    """The values of `tokenizer.ggml.pre` that mean it. The first is written."""
    patterns: tuple[str, ...]
    """The regular expressions that split a text, one after the other."""
    ignores_merges: bool = False
    """Whether a word that is a token is taken as it is."""
    adds_bos: bool = False
    """Whether BOS is added, if the file does not say."""
    composes: bool = False
    """Whether text is normalized to NFC, if the file does not say."""


_CL100K = _words(_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SIGNS)
SPLITTINGS = (
    Splitting(("gpt-2", "phi-2"), (GPT2_WORDS,)),
    Splitting(("smollm", "refact", "starcoder"), (DIGIT, GPT2_WORDS)),
    Splitting(("dbrx", "smaug-bpe"), _CL100K),
    Splitting(
        ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "pixtral"),
        _CL100K,
        ignores_merges=True,
        adds_bos=True,
    ),
    Splitting(
        ("qwen2", "deepseek-r1-qwen"), _words(_CONTRACTION, _LEAD + r"\p{L}+", DIGIT, _SIGNS), composes=True
    ),
    Splitting(
        ("qwen35",),
        _words(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
        composes=True,
    ),
    Splitting(
        ("gpt-4o",), _words(*(f"{word}{_CONTRACTION}?" for word in _CASED), _THREE_DIGITS, _SIGNS_AND_SLASHES)
    ),
    Splitting(("tekken",), _words(*_CASED, DIGIT, _SIGNS_AND_SLASHES), ignores_merges=True, adds_bos=True),
)


def splits_by_case(splitting: Splitting) -> bool:
    return any(_UPPER in pattern for pattern in splitting.patterns)


STRIPPING_NAME = "phi3"
"""With this in `general.name`, llama.cpp drops the white space after each added token but `NEVER_STRIP`."""
STRIPPING_NAMES = re.compile("(phi)-?3", re.IGNORECASE)
NEVER_STRIP = frozenset(["<unk>", "<s>", "<|endoftext|>"])
