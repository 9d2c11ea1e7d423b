"""Decides `model.lora.train_tokens`: the rows of the embeddings and the head that a LoRA run trains."""

import logging
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.schema import RunConfig
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.jobs.train.start import Start
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.outline import block_of
from unified_trainer.models.token_rows import untrained_rows
from unified_trainer.utils.errors import InputError, quoted

log = logging.getLogger(__name__)

_EMBEDDING_OR_HEAD = re.compile(r"(emb|embed(?!_tokens_per_layer)\w*|wte|head|output)\.weight$")
_CHUNK_TOKENS = 1 << 24


def resolve_train_tokens(config: RunConfig, data: RunData, start: Start) -> RunConfig:
    """Return the config with the ids that train. An adapter that exists keeps those that it has.

    For a new one this reads the base's weights, so a dry run leaves the choice open.
    """
    model, saved, tokenizer = config.model, start.saved, data.tokenizer
    if not model.lora:
        return config
    assert saved is not None and tokenizer is not None
    ids = model.lora.train_tokens
    if saved.config.lora:
        ids = saved.config.lora.train_tokens or ()
    elif ids is None:
        named = (tokenizer.id_of(text) for text in model.add_tokens if text not in saved.config.add_tokens)
        added = {*start.new_tokens, *(token for token in named if token is not None)}
        untrained = _untrained(saved, _used_ids(data), tokenizer) - added
        if added:
            log.info("The rows of the added tokens train too: %s.", _spelled(added, tokenizer))
        if untrained:
            log.info(
                "The data has tokens that the base never trained, so their rows train too: %s. "
                "`model.lora.train_tokens: []` keeps them frozen.",
                _spelled(untrained, tokenizer),
            )
        ids = tuple(sorted(added | untrained))
    elif missing := set(start.new_tokens).difference(() if isinstance(ids, dict) else ids):
        raise InputError(
            f"`model.lora.train_tokens` must list the ids of the new tokens, {_spelled(missing, tokenizer)}: "
            f"{sorted(missing)}. Add them, or remove that field."
        )
    lora = model.lora.model_copy(update={"train_tokens": ids})
    return config.model_copy(update={"model": model.model_copy(update={"lora": lora})})


def _used_ids(data: RunData) -> NDArray[np.int64]:
    used = set(data.findings.stop_ids)
    for tokens in data.known_tokens:
        for start in range(0, len(tokens), _CHUNK_TOKENS):
            used.update(np.flatnonzero(np.bincount(tokens[start : start + _CHUNK_TOKENS])).tolist())
    return np.array(sorted(used), np.int64)


def _untrained(base: SavedModel, used: NDArray[np.int64], tokenizer: Tokenizer) -> set[int]:
    """Look into the matrices of the embedding and the head, by the names and shapes that the files have."""
    count, added = base.config.vocab_size, np.array(sorted(tokenizer.added_ids), np.int64)
    found = set()
    for name, spec in base.stored_specs().items():
        if spec.shape[:-1] == (count,) and _EMBEDDING_OR_HEAD.search(name) and not block_of(name):
            found |= untrained_rows(base.stored_tensor(name), used[used < count], added)
    return found


def _spelled(ids: Iterable[int], tokenizer: Tokenizer) -> str:
    return quoted(repr(tokenizer.spelling(token))[1:-1] for token in sorted(ids))
