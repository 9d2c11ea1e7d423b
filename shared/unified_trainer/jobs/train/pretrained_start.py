"""Compares a new run's adapter, quantization and tokens with those of the model that it starts from."""

import logging
from pathlib import Path

from unified_trainer.config.schema import RunConfig
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.jobs.data.opening import tokenizer_for
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.rwkv_state import RWKVState
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.model_io.tensor_file import TensorFile
from unified_trainer.models import AnyModelConfig, RWKV7Config, TextModelConfig
from unified_trainer.models.family import FamilyConfig
from unified_trainer.models.token_rows import NewTokens
from unified_trainer.utils.errors import InputError, prefix_errors, quoted

log = logging.getLogger(__name__)

_SCALE = {"variant", "alpha", "alpha_pattern"}


def check_same_adapter(pretrained: SavedModel, model: TextModelConfig) -> None:
    """Refuse settings that give a pretrained adapter another meaning. Its tensors show the others."""
    if pretrained.is_adapter and model.has_adapter and _kind(model) != _kind(pretrained.config):
        raise InputError(
            f"{pretrained.path} is an adapter of {_kind(pretrained.config)}, but this run has "
            f"{_kind(model)}. Merge it with `unified-trainer export --format rwkv`, and name that file in "
            "`model.pretrained`."
        )
    if not (model.lora and (saved := pretrained.config.lora)):
        return
    new = [text for text in model.add_tokens if text not in pretrained.config.add_tokens]
    if any(tokenizer_of(pretrained).id_of(text) is None for text in new):  # PEFT's has them only there.
        raise InputError(
            f"`model.add_tokens` has new tokens, for which the adapter {pretrained.path} has no rows. Merge "
            "it with `unified-trainer export --format hf`, and name that."
        )
    given, stored = model.lora.model_dump(), saved.model_dump()
    fields = [] if given["train_tokens"] is None else ["train_tokens"]
    if model.lora.in_plain_terms().model_dump(include=_SCALE) != saved.in_plain_terms().model_dump(
        include=_SCALE
    ):
        fields += sorted(_SCALE)
    for name in fields:
        if (given[name] or None) != (stored[name] or None):
            raise InputError(
                f"`model.lora.{name}` is {given[name]}, but {pretrained.path} has {stored[name]}. Remove it "
                "and `rank`: they follow from the adapter."
            )


def _kind(model: TextModelConfig) -> str:
    return " and ".join(f"`model.{name}`" for name in ("lora", "state_tuning") if getattr(model, name, None))


def with_first_states(pretrained: SavedModel, model: AnyModelConfig) -> SavedModel:
    """Return the pretrained model under the states of the file that `model.state_tuning` may name."""
    if not (isinstance(model, RWKV7Config) and isinstance(model.state_tuning, Path)):
        return pretrained
    if not model.state_tuning.is_file():
        raise InputError(
            f"`model.state_tuning` is {model.state_tuning}, which is no file. Give true, false or a file of "
            "states. To go on from a run's states, name the run in `model.pretrained`."
        )
    with prefix_errors("`model.state_tuning`"):
        states = RWKVState(TensorFile.open(model.state_tuning), pretrained)
    check_same_adapter(states, model)
    return states


def report_quantization(pretrained: SavedModel, model: TextModelConfig) -> None:
    """Say what stays dense although a user may expect it to be packed, and refuse to quantize twice."""
    base = pretrained.base or pretrained
    if not model.has_adapter and base.packed_formats():
        log.warning("%s is quantized, but without `model.lora` all its weights train, in fp32.", base.path)
    if isinstance(model, FamilyConfig) and model.quantization:
        FrozenBase(base, model).check_is_dense()
        if left := model.matrices_to_quantize()[1]:
            reason = "`model.quantization.group_size` does not divide their width"
            log.warning("These matrices stay dense, since %s: %s.", reason, quoted(left))


def find_new_tokens(config: RunConfig, tokenizer: Tokenizer, pretrained: SavedModel) -> NewTokens:
    """Return the tokens that `model.add_tokens` gives the base, and any others that get a row with them."""
    base = pretrained.config
    ids = {
        text: tokenizer.id_of(text) or 0 for text in config.model.add_tokens if text not in base.add_tokens
    }
    if not ids:
        return {}
    original = tokenizer_of(pretrained) if pretrained.tokenizer else tokenizer_for(config, base.add_tokens)
    known = min(original.size, base.vocab_size)
    if old := [text for text, token in ids.items() if token < known]:
        log.info("The base has %s already, so its rows are kept.", quoted(old))
    new = {token for token in ids.values() if token >= known}
    if max(new, default=0) >= base.vocab_size:
        new.update(range(base.vocab_size, tokenizer.size))
    pieces = {token: original.encode_texts([tokenizer.spelling(token)])[0] for token in sorted(new)}
    return {token: spelled[spelled < known].tolist() for token, spelled in pieces.items()}
