"""Between Transformers' `config.json` and the settings of a built-in model. Each family has the details."""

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


def unsupported_setting(settings: Mapping[str, Any]) -> UnsupportedSetting | None:
    """Return what keeps the built-in models from computing this `config.json`, if anything does."""
    if (family := _FAMILY_OF.get(str(settings.get("model_type")))) is None:
        return UnsupportedSetting("model_type", settings.get("model_type"))
    try:
        family.fields_from_hf(settings)
    except UnsupportedSetting as unsupported:
        return unsupported
    return None


def read_settings(settings: Mapping[str, Any], where: object) -> DecoderConfig:
    if unsupported := unsupported_setting(settings):
        raise InputError(
            f"{where} has {unsupported}, which the built-in models do not implement. Set "
            "`model.type: transformers` to train it with that library's code, on torch or Lightning."
        )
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
    before, after = read_settings(original, "config.json").to_hf(), model.to_hf()
    changed = {key: value for key, value in after.items() if key not in before or before[key] != value}
    return model.complete_hf({**original, **(after if "model_type" in changed else changed)}, changed)
