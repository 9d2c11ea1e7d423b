"""Converts between Transformers' `config.json` and a built-in model's settings, as its family says."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from unified_trainer.models import FAMILIES
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.hf_format import UnsupportedSetting
from unified_trainer.utils.errors import InputError

_FAMILY_OF: dict[str, type[DecoderConfig]] = {
    model_type: family
    for family in FAMILIES.values()
    if issubclass(family, DecoderConfig)
    for model_type in family.hf_formats
}
_TEXT_TYPE_OF = {
    hf_format.wrapper.model_type: model_type
    for model_type, family in _FAMILY_OF.items()
    if (hf_format := family.hf_formats[model_type]).wrapper
}
TIED = "tie_word_embeddings"
_OUTER = (TIED, "architectures", "dtype", "torch_dtype", "transformers_version")


def is_wrapped(settings: Mapping[str, Any]) -> bool:
    """Return whether a `config.json` is that of a model of images and text, whose text model is built in."""
    return str(settings.get("model_type")) in _TEXT_TYPE_OF and isinstance(settings.get("text_config"), dict)


def _text_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    if not is_wrapped(settings):
        return settings
    tied = {TIED: settings[TIED]} if TIED in settings else {}  # The head belongs to the whole model.
    return {**settings["text_config"], **tied, "model_type": _TEXT_TYPE_OF[settings["model_type"]]}


def unsupported_setting(settings: Mapping[str, Any]) -> UnsupportedSetting | None:
    """Return what keeps the built-in models from computing this `config.json`, if anything does."""
    has_wrapper, settings = is_wrapped(settings), _text_settings(settings)
    if (family := _FAMILY_OF.get(str(settings.get("model_type")))) is None:
        return UnsupportedSetting("model_type", settings.get("model_type"))
    wrapper = family.hf_formats[settings["model_type"]].wrapper
    if has_wrapper and wrapper and (key := next(filter(settings.get, wrapper.ignored), None)):
        return UnsupportedSetting(f"text_config.{key}", settings[key])
    try:
        family.fields_from_hf(settings)
    except UnsupportedSetting as unsupported:
        return unsupported
    return None


def decoder_config_of(settings: Mapping[str, Any], where: object) -> DecoderConfig:
    if unsupported := unsupported_setting(settings):
        raise InputError(
            f"{where} has {unsupported}, which the built-in models do not implement. With "
            "`model.type: transformers`, or no type, that library's code trains it on torch or Lightning."
        )
    settings = _text_settings(settings)
    family = _FAMILY_OF[settings["model_type"]]
    try:
        return family.model_validate(family.fields_from_hf(settings))
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0] if first["loc"] else first["ctx"]["field"])
        key = family.hf_formats[settings["model_type"]].keys.get(field, field)
        raise InputError(f"{where} has no usable `{key}`: {first['msg'].rstrip('.')}. Correct it.") from None


def update_settings(original: Mapping[str, Any], model: DecoderConfig) -> dict[str, Any]:
    """Return a base's `config.json` with the settings in which `model` differs from it."""
    before, after = decoder_config_of(original, "config.json").to_hf(), model.to_hf()
    changed = {key: value for key, value in after.items() if key not in before or before[key] != value}
    if is_wrapped(original):
        # mlx-lm takes Gemma's vocabulary from the outer settings, or else Transformers' default.
        usual = original.get("vocab_size", model.hf_format.defaults.get("vocab_size", model.vocab_size))
        outer = {} if usual == model.vocab_size else {"vocab_size": model.vocab_size}
        outer |= {TIED: changed[TIED]} if TIED in changed else {}
        text = model.complete_hf(original["text_config"] | changed, changed)
        if ignored := unsupported_setting(whole := {**original, **outer, "text_config": text}):
            raise InputError(
                f"The run has {ignored}, which Transformers ignores in a model with images. Train without it."
            )
        return whole
    return model.complete_hf({**original, **(after if "model_type" in changed else changed)}, changed)


def text_model_alone(settings: Mapping[str, Any], model: DecoderConfig) -> dict[str, Any]:
    """Return the `config.json` of a wrapped model's text model, with the defaults spelt out."""
    both = {**settings["text_config"], **{key: x for key, x in settings.items() if x is not None}}
    kept = (*_OUTER[2:], "base_model", "bos_token_id", "eos_token_id", "pad_token_id")
    return {key: both[key] for key in kept if key in both} | model.to_hf()


def wrapped_if_needed(settings: dict[str, Any], model: DecoderConfig) -> dict[str, Any]:
    """Return a text model's `config.json` under the only type by which mlx-lm knows its family."""
    wrapper = model.hf_format.wrapper
    if is_wrapped(settings) or not (wrapper and wrapper.is_needed):
        return settings
    outer = {key: value for key, value in settings.items() if key in _OUTER or key.endswith("_token_id")}
    return outer | {"model_type": wrapper.model_type, "text_config": settings}
