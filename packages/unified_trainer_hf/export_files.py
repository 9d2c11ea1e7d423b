"""The small files of an export: those of the base, with only what training changed."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from unified_trainer.data.chats.replies import stop_ids, with_stop_ids
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.loading import CheckpointModel, open_model
from unified_trainer.model_io.prompting import prompting_files
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.source_files import tokenizer_part
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.hub import cached_settings
from unified_trainer_hf.json_files import as_json, read_json
from unified_trainer_hf.models.settings import (
    TIED,
    decoder_config_of,
    is_wrapped,
    update_settings,
    wrapped_if_needed,
)
from unified_trainer_hf.tokenizer_files import (
    TOKENIZER_CONFIG,
    for_transformers_4,
    read_templates,
    with_added_tokens,
    with_templates,
    with_tokenizer_class,
)

_CONFIG = "config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def model_files(saved: SavedModel, dtype: str) -> dict[str, bytes]:
    """Return the small files of a whole model whose tensors are in `dtype`."""
    files, model = _trained_files(saved), saved.config
    original = read_json(files, _CONFIG)
    if not isinstance(model, DecoderConfig):
        settings = _reshaped(original, saved)
    elif original:
        settings = update_settings(original, model)
        was_tied = is_wrapped(settings) and decoder_config_of(original, _CONFIG).outline().is_tied
        if was_tied and not model.outline().is_tied:
            settings[TIED] = False  # The head belongs to the whole model.
    else:
        settings = model.to_hf() | _special_ids(files | _tokenizer_in_use(saved))
    settings = _in_dtype(settings if settings.keys() & _DTYPE_KEYS else settings | {"dtype": dtype}, dtype)
    if isinstance(model, DecoderConfig):
        settings = wrapped_if_needed(settings, model)
    if saved.hub_name:
        settings |= {"_name_or_path": settings.get("_name_or_path", saved.hub_name)}
        settings |= {"base_model": saved.hub_name}
    return files if settings == original else files | {_CONFIG: as_json(settings)}


def _reshaped(original: dict[str, Any], saved: SavedModel) -> dict[str, Any]:
    """Return the `config.json` of a model that Transformers builds, with the run's vocabulary and head."""
    model = saved.config
    assert model.type == "transformers"
    changes: dict[str, Any] = {TIED: False} if model.untie_head else {}
    before = transformers_plugin().read_config(saved.base or saved, model.trust_code).get_text_config()
    if model.vocab_size > before.vocab_size:
        keys = (key for key in ("vocab_size", "vocab_size_per_layer_input") if hasattr(before, key))
        changes |= dict.fromkeys(keys, model.vocab_size)
    if not isinstance(text := original.get("text_config"), dict):
        return original | changes
    outer = {key: value for key, value in changes.items() if key in original or key == TIED}
    return original | outer | {"text_config": text | changes}


def adapter_files(saved: SavedModel) -> dict[str, bytes]:
    """Return the small files of an adapter. With a `config.json`, tools would take it for a whole model."""
    files = _trained_files(saved)
    files.pop(_CONFIG, None)
    if loaded_as := read_json(_tokenizer_in_use(saved), TOKENIZER_CONFIG).get("tokenizer_class"):
        return with_tokenizer_class(files, loaded_as)
    return files


def _trained_files(saved: SavedModel) -> dict[str, bytes]:
    """Return the source files with the model's own chat templates and stop tokens."""
    files = saved.source_files()
    if isinstance(saved, CheckpointModel):
        in_use = _tokenizer_in_use(saved)
        if not tokenizer_part(files):
            files = (_files_of_base(saved) or for_transformers_4(in_use)) | files
        if saved.config.add_tokens:
            files = with_added_tokens(files, in_use)
        original, templates = read_templates(files), read_templates(in_use)
        if saved.run and saved.run.data.chat_template is not None:
            files = with_templates(files, templates)
        elif original | templates != original:
            files = with_templates(files, original | templates)
    generation_config = saved.texts().get(GENERATION_CONFIG)
    if saved.tokenizer and not isinstance(saved, CheckpointModel):
        generation_config = with_stop_ids(generation_config, tokenizer_of(saved).end_of_document)
    original_stops = stop_ids(json.dumps(read_json(files, GENERATION_CONFIG)))
    if generation_config and (
        GENERATION_CONFIG not in files or original_stops != stop_ids(generation_config)
    ):
        files[GENERATION_CONFIG] = generation_config.encode()
    return files | prompting_files(saved)


def _tokenizer_in_use(saved: SavedModel) -> dict[str, bytes]:
    """Return the tokenizer as Transformers saves it again, which for a checkpoint is its own copy."""
    if isinstance(saved, CheckpointModel):
        texts = saved.checkpoint.tokenizer_files()
    else:
        texts = tokenizer_of(saved).files(None) if saved.tokenizer else {}
    return tokenizer_part({name: text.encode() for name, text in texts.items()})


def _files_of_base(saved: CheckpointModel) -> dict[str, bytes]:
    """Return the base's files for a checkpoint that keeps none, if they are at hand and have its tokenizer.

    A whole model's export does not depend on its base, so the Hub is not asked.
    """
    base, model = saved.base, saved.config
    with suppress(InputError):
        if base is None and (path := model.pretrained):
            folder = path if path.exists() else cached_settings(path.as_posix(), model.revision)
            base = open_model(folder, hub=False) if folder else None
        if base and not base.is_adapter and tokenizer_part(files := base.source_files()):
            return files if tokenizer_of(base).sha256 == tokenizer_of(saved).sha256 else {}
    return {}


def _in_dtype(settings: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Set the keys that give the tensors' type, also in parts such as `text_config`."""
    result = dict(settings)
    for key, value in settings.items():
        if key in _DTYPE_KEYS and (value is None or re.fullmatch(r"b?float\d+", str(value))):
            result[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = _in_dtype(value, dtype)
    return result


def _special_ids(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the ids of BOS, EOS and pad. Left out, they would default to ids that mean other things here."""
    names, tokenizer, generation = (
        read_json(files, name) for name in (TOKENIZER_CONFIG, "tokenizer.json", GENERATION_CONFIG)
    )
    ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    return {
        f"{name}_id": generation.get(f"{name}_id", ids.get(str(names.get(name))))
        for name in ("bos_token", "eos_token", "pad_token")
    }
