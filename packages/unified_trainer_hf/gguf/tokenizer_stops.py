"""The tokens at which llama.cpp stops: those under six keys, and those that it knows by their text."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys

from unified_trainer.utils.errors import InputError, quoted

_KEY = Keys.Tokenizer
_ALL = "tokenizer.ggml.eos_token_ids"
"""The key that lists all stop tokens, which Ollama's own engine reads."""
_FALLBACKS = {
    _KEY.EOS_ID: (),
    _KEY.EOT_ID: (),
    _KEY.EOM_ID: (),
    _KEY.FIM_PAD_ID: ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    _KEY.FIM_REP_ID: ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    _KEY.FIM_SEP_ID: ("<|file_sep|>",),
}
"""The keys whose tokens stop it, and the texts that it looks for if a key is missing."""
STOP_KEYS = tuple(_FALLBACKS)
NOT_IN_UTF8 = "ÿ"
"""The byte 255, which is EOS if there is no other. Without one, llama.cpp would stop at id 11."""
_BY_TEXT = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)


def stop_metadata(stops: Sequence[int], tokens: Sequence[str]) -> dict[str, Any]:
    """Return the keys that make llama.cpp stop at these ids, of which the first is EOS."""
    known = _known_texts(tokens)
    unknown = [stop for stop in stops[1:] if tokens[stop] not in known]
    if 1 + len(unknown) > len(_FALLBACKS):
        raise InputError(
            f"llama.cpp stops at EOS and at most {len(_FALLBACKS) - 1} tokens that it does not know, but the "
            f"model has {quoted(tokens[stop] for stop in unknown)}. Shorten `eos_token_id` in its "
            "generation_config.json."
        )
    # Other readers know fewer texts, so the first three keys are used even if llama.cpp needs none.
    placed = list(dict.fromkeys([stops[0], *unknown, *stops]))[: max(3, 1 + len(unknown))]
    return dict(zip(_FALLBACKS, placed, strict=False)) | {_ALL: list(stops)}


def stop_ids_of(metadata: Mapping[str, Any]) -> list[int]:
    """Return the ids at which llama.cpp stops, EOS first."""
    tokens = metadata.get(_KEY.LIST, [])
    ids = {token: index for index, token in enumerate(tokens)}
    stops = [
        metadata.get(key, next((ids[text] for text in texts if text in ids), None))
        for key, texts in _FALLBACKS.items()
    ]
    stops += sorted(ids[text] for text in _known_texts(tokens))
    kept = (stop for stop in stops if type(stop) is int and 0 <= stop < len(tokens))
    return [stop for stop in dict.fromkeys(kept) if tokens[stop] not in _exempt_texts(ids.keys())]


def _known_texts(tokens: Sequence[str]) -> set[str]:
    known = set(_BY_TEXT).intersection(tokens)
    return known - _exempt_texts(known)


def _exempt_texts(tokens: Any) -> set[str]:
    """Return the texts that end no reply in gpt-oss's format, or in Gemma 4's."""
    exempt = {"<|end|>"} if "<|return|>" in tokens and "<|call|>" in tokens else set()
    return exempt | {"</s>"} if "<|tool_response>" in tokens else exempt
