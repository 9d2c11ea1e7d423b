"""Describes a tokenizer in the keys of a GGUF file, or says why llama.cpp cannot reproduce it."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tokenizers
from gguf import Keys, TokenType

from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.data.tokenizing.tokenizer import BYTE_LEVEL, ByteTokenizer, Tokenizer
from unified_trainer.model_io.saved_model import GENERATION_CONFIG
from unified_trainer.models.source_files import tokenizer_part
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_hf.gguf import tokenizer_kinds as kinds
from unified_trainer_hf.gguf.tokenizer_stops import NOT_IN_UTF8, stop_metadata
from unified_trainer_hf.gguf.tokenizer_templates import as_trained, sample, template_metadata
from unified_trainer_hf.json_files import read_json
from unified_trainer_hf.tokenizer import HfTokenizer, from_files
from unified_trainer_hf.tokenizer_files import read_templates

log = logging.getLogger("unified_trainer.hf")

_KEY = Keys.Tokenizer
_NAMED_IDS = {"bos_token": _KEY.BOS_ID, "unk_token": _KEY.UNK_ID, "pad_token": _KEY.PAD_ID}
_NO_MERGE = "<no> <merges>"
"""A merge that no text can have, since llama.cpp refuses an empty list of merges."""
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": kinds.SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": kinds.SPACE}


def tokenizer_metadata(
    files: Mapping[str, bytes], vocab_size: int, in_use: Tokenizer | None = None
) -> dict[str, Any]:
    """Return the keys for the small files of an export, whose embedding has `vocab_size` rows.

    They describe the tokenizer `in_use`, or else the one that Transformers loads from the files. By the
    model's type in `config.json`, that may overrule parts of `tokenizer.json`.
    """
    tokenizer, prompting = _loaded(files, vocab_size, in_use), read_json(files, "prompting.json")
    special = tokenizer.special_tokens
    templates = {name: as_trained(text, special, prompting) for name, text in read_templates(files).items()}
    chat = sample(templates["default"], special) if "default" in templates else None
    description = json.loads(tokenizer.description())
    _check_model(description["model"])
    tokens, types = _vocabulary(description, vocab_size)
    metadata = {_KEY.LIST: tokens, _KEY.TOKEN_TYPE: types}
    metadata |= _special_ids(tokenizer, files, tokens, chat)
    if any(step["type"] == "ByteLevel" for step in _steps(description["pre_tokenizer"])):
        metadata |= _byte_level(description)
    else:
        metadata |= _sentencepiece(description, metadata)
        metadata[_KEY.ADD_PREFIX] = _adds_space(description, tokenizer, chat)
    return metadata | _white_space(description["added_tokens"]) | template_metadata(templates)


def _loaded(files: Mapping[str, bytes], vocab_size: int, in_use: Tokenizer | None) -> HfTokenizer:
    if isinstance(in_use, HfTokenizer):
        return in_use
    if in_use is None and tokenizer_part(files):
        return from_files(files)
    if isinstance(in_use, ByteTokenizer) or (in_use is None and vocab_size == len(BYTE_LEVEL)):
        return from_files({name: text.encode() for name, text in ByteTokenizer().files(None).items()})
    raise InputError(
        "A GGUF file needs a tokenizer of Transformers or `bytes`, and the model has neither. Export it in "
        "Hugging Face's format."
    )


def _refusal(fault: str) -> InputError:
    return InputError(
        f"llama.cpp cannot reproduce the model's tokenizer, which {fault}. Export the model in Hugging "
        "Face's format."
    )


def _check_model(model: Mapping[str, Any]) -> None:
    if model["type"] != "BPE":
        raise _refusal(f"is a {model['type']} and no BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _refusal(f"has `{option}`")


def _steps(part: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """Yield the steps of a normalizer or a pre-tokenizer, whose sequences may be nested."""
    if part and part["type"] == "Sequence":
        for step in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def _vocabulary(description: Mapping[str, Any], size: int) -> tuple[list[str], list[int]]:
    """Return each row's token and type. Added tokens beyond the last row are left out."""
    model, added = description["model"], {token["id"]: token for token in description["added_tokens"]}
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for token, index in model["vocab"].items():
        if index < size:
            is_byte = model["byte_fallback"] and token in kinds.BYTE_TOKENS
            tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
        elif index not in added:
            raise InputError(f"The tokenizer has more ids than the model's {size:,}. Use the model's own.")
    merged = {left + right for left, right in model["merges"] if kinds.SPACE in left + right}
    for index, token in added.items():
        if index >= size or (token["content"] in merged and not token["special"]):
            continue  # llama.cpp prints an added token as it is, and Gemma's `▁▁` stands for two spaces.
        tokens[index] = token["content"]
        types[index] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if len(set(tokens)) < size:
        raise _refusal("has the same token under two ids")
    return tokens, list(map(int, types))


def _special_ids(
    tokenizer: HfTokenizer, files: Mapping[str, bytes], tokens: list[str], chat: str | None
) -> dict[str, Any]:
    named = {key: tokenizer.special_tokens.get(name) for name, key in _NAMED_IDS.items()}
    ids = {key: tokenizer.id_of(text) for key, text in named.items() if text}
    if len(tokenizer.beginning) > 1:
        raise _refusal("puts several tokens before a text")
    if adds_bos := bool(tokenizer.beginning):
        ids[_KEY.BOS_ID] = tokenizer.beginning[0]
    if adds_bos and chat is not None and tokenizer.encode_chat(chat)[:1] != [*tokenizer.beginning]:
        adds_bos = False
        log.warning(
            "The tokenizer puts BOS before plain text, and the chat template has none. llama.cpp treats both "
            "alike, so the file follows the template: start a plain prompt with BOS yourself."
        )
    settings = read_json(files, GENERATION_CONFIG if GENERATION_CONFIG in files else "config.json")
    stops = [*stop_ids(None, tokenizer.end_of_document), *stop_ids(json.dumps(settings))]
    stops = [stop for stop in dict.fromkeys(stops) if 0 <= stop < len(tokens)]
    if not stops and NOT_IN_UTF8 not in tokens:
        raise _refusal("has no EOS token")
    metadata = {key: index for key, index in ids.items() if index is not None and index < len(tokens)}
    metadata |= stop_metadata(stops or [tokens.index(NOT_IN_UTF8)], tokens)
    return metadata | {_KEY.ADD_BOS: adds_bos, _KEY.ADD_EOS: False}


def _byte_level(description: Mapping[str, Any]) -> dict[str, Any]:
    model, normalizers = description["model"], [step["type"] for step in _steps(description["normalizer"])]
    if set(normalizers) - {"NFC"}:
        raise _refusal(f"normalizes text with {quoted(normalizers)}")
    if normalizers:
        log.info("llama.cpp does not compose accents (NFC) as this tokenizer does. Give it composed text.")
    splitting = _splitting(description)
    return {
        _KEY.MODEL: kinds.BYTE_LEVEL,
        _KEY.PRE: splitting.names[0],
        _KEY.MERGES: [" ".join(pair) for pair in model["merges"]] or [_NO_MERGE],
        kinds.NFC: bool(normalizers),
    }


def _splitting(description: Mapping[str, Any]) -> kinds.Splitting:
    model, patterns = description["model"], tuple(_patterns(description["pre_tokenizer"]))
    if not model["merges"] and not model["ignore_merges"]:
        return kinds.SPLITTINGS[0]  # Each byte is a token, wherever the words end.
    matches = [splitting for splitting in kinds.SPLITTINGS if splitting.patterns == patterns]
    if not matches:
        raise _refusal(f"splits text by {quoted(patterns)}" if patterns else "does not split text into words")
    splitting = min(matches, key=lambda match: match.ignores_merges != model["ignore_merges"])
    added = {token["content"] for token in description["added_tokens"]}
    plain = (token for token in model["vocab"] if token not in added)
    if splitting.ignores_merges != model["ignore_merges"] and (words := _not_reached(model, plain)):
        log.warning(
            "llama.cpp's `%s` has another `ignore_merges`, so %d words may get other ids there: %s.",
            *(splitting.names[0], len(words), quoted(words, 5)),
        )
    if kinds.splits_by_case(splitting):
        log.warning(
            "llama.cpp's `%s` knows the case of ASCII letters only, and parts a combining mark from its "
            "letter. Text such as Hindi gets other ids there than in training.",
            splitting.names[0],
        )
    return splitting


def _patterns(pre_tokenizer: Mapping[str, Any]) -> Iterator[str]:
    for step in _steps(pre_tokenizer):
        kind, behavior = step["type"], (step.get("behavior"), step.get("invert"))
        if kind == "ByteLevel" and not step["add_prefix_space"]:
            yield from [kinds.GPT2_WORDS] if step["use_regex"] else []
        elif kind == "Digits" and step["individual_digits"]:
            yield kinds.DIGIT
        elif kind == "Split" and (pattern := step["pattern"].get("Regex")) and behavior[0] == "Isolated":
            yield pattern
        elif kind == "Split" and pattern and behavior == ("Removed", True) and pattern != kinds.DIGIT:
            yield pattern  # It keeps the matches alone, and each pattern for words matches all of a text.
        else:
            raise _refusal(f"has the pre-tokenizer {json.dumps(step, ensure_ascii=False)}")


def _not_reached(model: Mapping[str, Any], tokens: Iterable[str]) -> dict[str, list[str]]:
    """Return those of the tokens whose own text the merges leave in several pieces, with the pieces."""
    merging = tokenizers.models.BPE(model["vocab"], list(map(tuple, model["merges"])))
    pieces = ((token, [piece.value for piece in merging.tokenize(token)]) for token in tokens)
    return {token: parts for token, parts in pieces if len(parts) > 1}


def _sentencepiece(description: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    model, tokens = description["model"], metadata[_KEY.LIST]
    _check_sentencepiece(description)
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        ranks.setdefault(left + right, rank)
    scores = [-float(ranks.get(token, 0)) for token in tokens]
    pairs = zip(tokens, metadata[_KEY.TOKEN_TYPE], strict=True)
    unreached = _not_reached(model, (token for token, kind in pairs if kind == TokenType.NORMAL))
    # Scores join any two pieces that make a token. Where a merge does not, that token's own text shows it.
    fits_scores = not any(len(parts) == 2 and "".join(parts) == token for token, parts in unreached.items())
    spans_lines = any("\n" in token and token.strip("\n") for token in ranks)
    # llama.cpp's other kind always adds BOS, never a space, and merges within a line.
    fits_merges = _KEY.BOS_ID in metadata and not _prefixes(description) and not spans_lines
    if fits_merges and ("<turn|>" in tokens or (metadata[_KEY.ADD_BOS] and not fits_scores)):
        merges = [" ".join(pair) for pair in model["merges"]] or [_NO_MERGE]
        return {_KEY.MODEL: kinds.BY_MERGES, _KEY.SCORES: scores, _KEY.MERGES: merges}
    if not fits_scores:
        raise _refusal("marks spaces as SentencePiece does, but has other merges than that would")
    return {_KEY.MODEL: kinds.BY_SCORES, _KEY.PRE: "default", _KEY.SCORES: scores}


def _check_sentencepiece(description: Mapping[str, Any]) -> None:
    model, has_escaped = description["model"], False
    for step in [*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])]:
        is_metaspace = step["type"] == "Metaspace" and step["replacement"] == kinds.SPACE
        finds_nothing = has_escaped and step["type"] == "Split" and step["pattern"] == {"String": " "}
        if step == _ESCAPE_SPACES or (is_metaspace and not step["split"]):
            has_escaped = True
        elif step != _PREPEND_SPACE and not (finds_nothing and not step["invert"]):
            raise _refusal(f"has the step {json.dumps(step, ensure_ascii=False)[:200]}")
    if not has_escaped:
        raise _refusal("is neither byte-level nor marks spaces as SentencePiece does")
    missing = (token for token in kinds.BYTE_TOKENS if token not in model["vocab"])
    if not model["byte_fallback"] or any(chr(int(token[3:5], 16)) not in model["vocab"] for token in missing):
        raise _refusal("does not fall back to bytes")
    if model["ignore_merges"]:
        raise _refusal("has `ignore_merges`")


def _prefixes(description: Mapping[str, Any]) -> bool:
    steps = [*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])]
    return any(step == _PREPEND_SPACE or step.get("prepend_scheme", "never") != "never" for step in steps)


def _adds_space(description: Mapping[str, Any], tokenizer: HfTokenizer, chat: str | None) -> bool:
    """Return whether llama.cpp should put a space before a text, as it then does after each added token."""
    if not _prefixes(description) or chat is None:
        return _prefixes(description)

    def reproduces_the_chat(*steps: Any) -> bool:
        changes = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        like_llama_cpp = tokenizers.Tokenizer.from_str(json.dumps({**description, **changes}))
        return like_llama_cpp.encode(chat).ids == tokenizer.encode_chat(chat)

    if reproduces_the_chat(_PREPEND_SPACE, _ESCAPE_SPACES):
        return True
    if reproduces_the_chat(_ESCAPE_SPACES):
        log.warning(
            "The tokenizer puts a space before plain text, but none into a chat. llama.cpp treats both "
            "alike, so the file follows the chat: start a plain prompt with a space yourself."
        )
        return False
    log.warning("llama.cpp puts a space after each special token of a chat, where this tokenizer puts none.")
    return True


def _white_space(added: list[dict[str, Any]]) -> dict[str, str]:
    """Return the name with which llama.cpp drops white space after added tokens, if the tokenizer does."""
    texts = {token["content"] for token in added}
    stripping = {token["content"] for token in added if token["rstrip"]}
    is_like_phi3 = texts >= {"</s>", *kinds.NEVER_STRIP} and bool(stripping - {"</s>"})
    differing = stripping ^ (texts - kinds.NEVER_STRIP) if is_like_phi3 else stripping
    differing |= {token["content"] for token in added if token["lstrip"] or token["single_word"]}
    if differing:
        log.warning(
            "llama.cpp treats the white space around %s otherwise than the tokenizer. Text with a space or a "
            "line end beside them gets other ids there.",
            quoted(sorted(differing), 5),
        )
    return {Keys.General.NAME: kinds.STRIPPING_NAME} if is_like_phi3 else {}
