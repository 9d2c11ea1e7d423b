"""Edits the files of a tokenizer for an export. It needs no Transformers."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from unified_trainer.models.source_files import CHAT_TEMPLATE, MORE_TEMPLATES, template_files
from unified_trainer_hf.json_files import as_json, read_json

TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER = "tokenizer.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"
"""The class that reads `tokenizer.json` as it is, by the name that Transformers 4 and 5 both know."""
_FILES_WITH_A_TEMPLATE = (TOKENIZER_CONFIG, "processor_config.json", "chat_template.json")
_LOAD_TIME_KEYS = ("backend", "is_local", "local_files_only", "name_or_path", "special_tokens_map_file")


def for_transformers_4(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Respell what `save_pretrained` of Transformers 5 wrote, so that version 4 reads it too."""
    saved = read_json(files, TOKENIZER_CONFIG)
    settings = {key: value for key, value in saved.items() if key not in _LOAD_TIME_KEYS}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = GENERIC_CLASS
    return dict(files) if settings == saved else {**files, TOKENIZER_CONFIG: as_json(settings)}


def with_tokenizer_class(files: Mapping[str, bytes], loaded_as: str) -> dict[str, bytes]:
    """Name the tokenizer's class, which Transformers otherwise takes from a `config.json` beside it."""
    settings = read_json(files, TOKENIZER_CONFIG)
    named, wanted = (
        GENERIC_CLASS if name == "TokenizersBackend" else name
        for name in (str(settings.get("tokenizer_class")), loaded_as)
    )
    if named.removesuffix("Fast") == wanted.removesuffix("Fast"):
        return dict(files)
    return {**files, TOKENIZER_CONFIG: as_json(settings | {"tokenizer_class": wanted})}


def with_added_tokens(files: Mapping[str, bytes], in_use: Mapping[str, bytes]) -> dict[str, bytes]:
    """Put the added tokens of the tokenizer `in_use` wherever the files list such."""
    tokens = read_json(in_use, TOKENIZER)["added_tokens"]
    tokenizer = read_json(files if TOKENIZER in files else in_use, TOKENIZER)
    result = {
        **files,
        TOKENIZER: json.dumps(tokenizer | {"added_tokens": tokens}, ensure_ascii=False).encode(),
    }
    if "added_tokens_decoder" in (settings := read_json(files, TOKENIZER_CONFIG)):
        by_id = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in tokens}
        result[TOKENIZER_CONFIG] = as_json(settings | {"added_tokens_decoder": by_id})
    if "added_tokens.json" in files or "tokenizer.model" in files:
        vocabulary = tokenizer["model"]["vocab"]  # A Unigram's is a list of pairs.
        own = {token["content"]: token["id"] for token in tokens if token["id"] >= len(vocabulary)}
        result["added_tokens.json"] = as_json(read_json(files, "added_tokens.json") | own)
    return result


def templates_by_name(given: Any) -> dict[str, Any]:
    """Return a `chat_template` setting by name. It is one template, a mapping or a list of named ones."""
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return given if isinstance(given, dict) else {"default": given}


def read_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the chat templates by name, as Transformers reads them: Jinja files come first."""
    templates = {
        "default" if name == CHAT_TEMPLATE else PurePosixPath(name).stem: content.decode()
        for name, content in files.items()
        if _is_template(name)
    }
    if not templates and (given := read_json(files, TOKENIZER_CONFIG).get("chat_template")):
        templates = templates_by_name(given)
    return {name: text.replace("\r\n", "\n").replace("\r", "\n") for name, text in templates.items()}


def with_templates(files: Mapping[str, bytes], templates: Mapping[str, str]) -> dict[str, bytes]:
    """Put these chat templates wherever the files have one, since tools differ in which they read."""
    result = {name: content for name, content in files.items() if not _is_template(name)}
    result |= {name: text.encode() for name, text in template_files(templates).items()}
    for name in _FILES_WITH_A_TEMPLATE:
        if "chat_template" not in (settings := read_json(files, name)):
            continue
        if templates.keys() == {"default"}:
            settings["chat_template"] = templates["default"]
        elif templates and name == TOKENIZER_CONFIG:
            settings["chat_template"] = [{"name": key, "template": text} for key, text in templates.items()]
        else:
            del settings["chat_template"]
        result[name] = as_json(settings)
        if not settings:
            del result[name]
    return result


def _is_template(name: str) -> bool:
    return name == CHAT_TEMPLATE or name.startswith(f"{MORE_TEMPLATES}/")
