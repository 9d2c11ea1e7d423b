"""How a saved model was prompted in training. An export keeps that in a file of its own."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from unified_trainer.config.data import DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.source_files import CHAT_TEMPLATE
from unified_trainer.schema.section import RESOLVED
from unified_trainer.utils.errors import InputError

_FILE = "prompting.json"
_VERSION = 1
_OF_THE_TEMPLATE = {"chat_template_kwargs", "chat_date"}


def chat_settings_of(saved: SavedModel) -> DataConfig:
    """Return a `data` section with the chat template as trained, and with that template's variables."""
    if isinstance(saved, CheckpointModel) and saved.run:
        return chat_settings_of_run(saved.run.data, saved.checkpoint.tokenizer_files())
    settings = {name: value for name, value in _prompting(saved).items() if name in _OF_THE_TEMPLATE}
    try:
        return DataConfig.model_validate(settings, context=RESOLVED)
    except ValidationError:
        raise _damaged(saved) from None


def chat_settings_of_run(data: DataConfig, texts: Mapping[str, str]) -> DataConfig:
    """Return the same for a run whose checkpoints hold these text files."""
    settings = data.model_dump(mode="json", include=_OF_THE_TEMPLATE, exclude_defaults=True)
    settings["chat_template"] = texts.get(CHAT_TEMPLATE) or data.chat_template
    return DataConfig.model_validate(settings, context=RESOLVED)


def fields_of_run(data: DataConfig) -> RecordFields:
    """Return those of the fields and templates that all training sources have in common."""
    sources = (data.record_fields(source) for source in data.sources("train"))
    return RecordFields(
        *(values[0] if len(set(values)) == 1 else None for values in zip(*sources, strict=True))
    )


def fields_of(saved: SavedModel) -> RecordFields:
    settings = _prompting(saved)
    return RecordFields(*(str(settings.get(name) or "") or None for name in RecordFields._fields))


def system_prompt_of(saved: SavedModel) -> str | None:
    return str(_prompting(saved).get("system_prompt") or "") or None


def prompting_files(saved: SavedModel) -> dict[str, bytes]:
    """Return the file for an export. A model that was prompted in the default way needs none."""
    if not (settings := _prompting(saved)):
        return {}
    return {_FILE: json.dumps({"format_version": _VERSION, **settings}, indent=2).encode()}


def _prompting(saved: SavedModel) -> dict[str, Any]:
    if saved.run:
        data = saved.run.data
        settings = data.model_dump(mode="json", include=_OF_THE_TEMPLATE, exclude_defaults=True)
        fields = fields_of_run(data)._replace(content_field=None)
        settings |= {name: value for name, value in fields._asdict().items() if value}
        if isinstance(saved, CheckpointModel) and (system := saved.checkpoint.manifest.system_prompt):
            settings["system_prompt"] = system
        return settings
    if not (file := saved.own_folder / _FILE).is_file():
        return {}
    try:
        settings = json.loads(file.read_bytes())
        if settings.pop("format_version") == _VERSION:
            return settings
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise _damaged(saved)


def _damaged(saved: SavedModel) -> InputError:
    return InputError(f"{saved.path / _FILE} is damaged, or from a later release. Export the model again.")
