"""Rebuilds the files of a tokenizer from the keys of a GGUF file, so that it gives llama.cpp's ids."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType

from unified_trainer.data.tokenizing.tokenizer import BYTE_LEVEL
from unified_trainer.model_io.saved_model import GENERATION_CONFIG
from unified_trainer.models.source_files import template_files
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_hf.gguf import tokenizer_kinds as kinds
from unified_trainer_hf.gguf.tokenizer_stops import stop_ids_of
from unified_trainer_hf.gguf.tokenizer_templates import templates_in
from unified_trainer_hf.json_files import as_json
from unified_trainer_hf.tokenizer_files import GENERIC_CLASS, TOKENIZER, TOKENIZER_CONFIG

_KEY = Keys.Tokenizer
_NAMED_IDS = {
    "bos_token": _KEY.BOS_ID,
    "eos_token": _KEY.EOS_ID,
    "unk_token": _KEY.UNK_ID,
    "pad_token": _KEY.PAD_ID,
}
_SENTENCEPIECE_IDS = {_KEY.UNK_ID: 0, _KEY.BOS_ID: 1, _KEY.EOS_ID: 2}
"""The ids that llama.cpp assumes for a SentencePiece tokenizer whose file does not give them."""
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_LONGEST_TOKEN = 1024
"""Finding the merges of a token takes time with the square of its length."""
_PADDING = re.compile(r"\[PAD\d+\]")
_OTHER_TOKENIZER = "Name the model that it was made from, in Transformers' format."


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the tokenizer, its chat templates and its stop tokens, or no files if the file has none."""
    if (kind := metadata.get(_KEY.MODEL, "none")) in ("none", "no_vocab"):
        return {}
    if kind not in (kinds.BYTE_LEVEL, kinds.BY_SCORES, kinds.BY_MERGES):
        raise InputError(f"The GGUF file's tokenizer is a `{kind}`, which is not read. {_OTHER_TOKENIZER}")
    if kind == kinds.BY_SCORES:
        metadata = {**_SENTENCEPIECE_IDS, **metadata}
    tokens, types = _vocabulary(metadata)
    named = _named_ids(metadata, tokens, types)
    ids = {token: index for index, token in enumerate(tokens)}
    if kind == kinds.BYTE_LEVEL:
        parts, adds_bos = _byte_level(metadata, ids)
    else:
        parts, adds_bos = _sentencepiece(metadata, ids), True
    adds_bos = kind == kinds.BY_MERGES or metadata.get(_KEY.ADD_BOS, adds_bos)
    bos = named.get("bos_token") if adds_bos else None
    stops = [
        stop for stop in stop_ids_of(metadata) if stop < len(tokens) and not _is_byte(tokens, types, stop)
    ]
    templates = templates_in(metadata)
    # Older files give some ends of turns the type of plain text, which llama.cpp overrules.
    plain_stops = (stop for stop in stops if types[stop] == TokenType.NORMAL)
    in_templates = [stop for stop in plain_stops if any(tokens[stop] in text for text in templates.values())]
    tokenizer = {
        "version": "1.0",
        "added_tokens": _added_tokens(metadata, tokens, types, {*named.values(), *in_templates}),
        "post_processor": None if bos is None else _beginning_with(tokens[bos], bos),
        **parts,
    }
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{name: tokens[index] for name, index in named.items()},
    }
    generation = {f"{name}_id": named[name] for name in ("bos_token", "pad_token") if name in named}
    return {
        TOKENIZER: json.dumps(tokenizer, ensure_ascii=False).encode(),
        TOKENIZER_CONFIG: as_json(settings),
        GENERATION_CONFIG: as_json(generation | ({"eos_token_id": stops} if stops else {})),
        **{name: text.encode() for name, text in template_files(templates).items()},
    }


def _damaged(fault: str) -> InputError:
    return InputError(f"The GGUF file's tokenizer is damaged: {fault}. Fetch the file again.")


def _list(metadata: Mapping[str, Any], key: str, of: Any, default: list[Any] | None = None) -> list[Any]:
    """Return a list, whose items are all of one type. It is as long as any default."""
    values = metadata.get(key, default)
    if not isinstance(values, list) or (values and not isinstance(values[0], of)):
        raise _damaged(f"`{key}` is missing, or has the wrong type")
    if default and len(values) < len(default):
        raise _damaged(f"`{key}` has {len(values):,} items for {len(default):,} tokens")
    return values[: len(default)] if default else list(values)


def _vocabulary(metadata: Mapping[str, Any]) -> tuple[list[str], list[int]]:
    """Return the tokens and their types, without those that only fill the embedding's last rows."""
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(_list(metadata, _KEY.LIST, str))]
    types = _list(metadata, _KEY.TOKEN_TYPE, int, [TokenType.NORMAL] * len(tokens))
    while tokens and _PADDING.fullmatch(tokens[-1]):
        del tokens[-1], types[-1]
    if not tokens or len(set(tokens)) < len(tokens):
        raise _damaged("it has no tokens, or one of them twice")
    return tokens, types


def _is_byte(tokens: list[str], types: list[int], index: int) -> bool:
    """Tell whether a token is a plain byte. As BOS or EOS, it only stands in for one that is missing."""
    return types[index] == TokenType.NORMAL and tokens[index] in BYTE_LEVEL


def _named_ids(metadata: Mapping[str, Any], tokens: list[str], types: list[int]) -> dict[str, int]:
    named = {name: metadata[key] for name, key in _NAMED_IDS.items() if key in metadata}
    if wrong := [_NAMED_IDS[name] for name, index in named.items() if type(index) is not int]:
        raise _damaged(f"{quoted(wrong)} must be a number")
    within = {name: index for name, index in named.items() if 0 <= index < len(tokens)}
    return {name: index for name, index in within.items() if not _is_byte(tokens, types, index)}


def _added_tokens(
    metadata: Mapping[str, Any], tokens: list[str], types: list[int], also_special: set[int]
) -> list[dict[str, Any]]:
    strips = bool(kinds.STRIPPING_NAMES.search(str(metadata.get(Keys.General.NAME))))
    special = also_special | {index for index, kind in enumerate(types) if kind in _SPECIAL}
    return [
        {
            "id": index,
            "content": token,
            "single_word": False,
            "lstrip": False,
            "rstrip": strips and token not in kinds.NEVER_STRIP,
            "normalized": False,
            "special": index in special,
        }
        for index, token in enumerate(tokens)
        if index in special or types[index] == TokenType.USER_DEFINED
    ]


def _beginning_with(token: str, index: int) -> dict[str, Any]:
    def text(name: str, type_id: int) -> list[Any]:
        return [
            {"SpecialToken": {"id": token, "type_id": type_id}},
            {"Sequence": {"id": name, "type_id": type_id}},
        ]

    return {
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": text("A", 0) + text("B", 1),
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


def _merges(metadata: Mapping[str, Any], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return the listed merges, but for those whose pieces no text can have."""
    merges = []
    for merge in _list(metadata, _KEY.MERGES, str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids:
            if left + right not in ids:
                raise _damaged(f"the merge {merge!r} makes no token")
            merges.append((left, right))
    return merges


def _merges_by_scores(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Return each way to join two of these tokens into a third, those of the best score first."""
    merges = [
        (-scores[index], -cut, -len(token), token[:cut], token[cut:])
        for token, index in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return [(left, right) for *_, left, right in sorted(merges)]


def _byte_level(metadata: Mapping[str, Any], ids: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """Return the parts of `tokenizer.json`, and whether BOS is added if the file does not say."""
    name = metadata.get(_KEY.PRE, "default")
    if not (splitting := next((known for known in kinds.SPLITTINGS if name in known.names), None)):
        raise InputError(f"The GGUF file splits text as `{name}`, which is not read. {_OTHER_TOKENIZER}")
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps: list[dict[str, Any]] = []
    for pattern in splitting.patterns:
        if pattern == kinds.DIGIT:
            steps.append({"type": "Digits", "individual_digits": True})
        elif pattern != kinds.GPT2_WORDS:
            steps.append(
                {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            )
    steps.append(to_bytes | {"use_regex": kinds.GPT2_WORDS in splitting.patterns})
    model = {"vocab": ids, "merges": _merges(metadata, ids), "ignore_merges": splitting.ignores_merges}
    parts = {
        "normalizer": {"type": "NFC"} if metadata.get(kinds.NFC, splitting.composes) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else steps[0],
        "decoder": to_bytes,
        "model": {"type": "BPE", **model},
    }
    return parts, splitting.adds_bos


def _sentencepiece(metadata: Mapping[str, Any], ids: dict[str, int]) -> dict[str, Any]:
    if by_scores := metadata[_KEY.MODEL] == kinds.BY_SCORES:
        if max(map(len, ids)) > _LONGEST_TOKEN:
            raise _damaged(f"a token has more than {_LONGEST_TOKEN:,} characters")
        scores = _list(metadata, _KEY.SCORES, int | float, [0] * len(ids))
        merges = _merges_by_scores(ids, scores)
    else:
        merges = _merges(metadata, ids)
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": kinds.SPACE}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": kinds.SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if by_scores and metadata.get(_KEY.ADD_PREFIX, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": kinds.SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
    }
