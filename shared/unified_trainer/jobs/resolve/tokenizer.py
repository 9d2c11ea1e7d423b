"""Fills in what follows from `data.tokenizer`, before a config is checked."""

import datetime
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.config.schema import TOKENIZER_SIZES
from unified_trainer.data.portable import INHERITED_SETTINGS, RECORD_FIELDS, is_portable, stored_settings
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.models.lora import as_list
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError


def resolve_tokenizer(values: Mapping[str, Any], *, has_vocabulary: bool) -> dict[str, Any]:
    """Return a config's raw values with the vocabulary's size, a store's settings and a template's date."""
    data, model = _store_settings(values["data"]) | dict(values["data"]), dict(values["model"])
    name, folders = data.get("tokenizer", "bytes"), _related_folders(values)
    template = data.get("chat_template")
    added = tokens_to_add(model) if has_vocabulary else []
    if added and name in tuple(TOKENIZER_SIZES):
        problem = f"needs a tokenizer of Transformers, but `data.tokenizer` is {name}."
        raise refuse("model.add_tokens", f"{problem} Name one, or remove this field.")
    if isinstance(name, str) and name and name not in TOKENIZER_SIZES:
        try:
            tokenizer = load_tokenizer(name, folders, added=added)
        except InputError as error:
            raise refuse("data.tokenizer", f"cannot be used. {error}") from None
        template = template or (tokenizer.chat_template or "") + (tokenizer.tool_template or "")
        if has_vocabulary:
            model["vocab_size"] = model.get("vocab_size") or tokenizer.size
            _check_vocabulary(name, tokenizer, model["vocab_size"], model.get("pretrained"))
            last = max((tokenizer.id_of(token) or 0 for token in added), default=-1)
            if isinstance(model["vocab_size"], int) and last >= model["vocab_size"]:
                model["vocab_size"] = tokenizer.size
    if isinstance(template, str) and "strftime_now" in template and data.get("chat_date") is None:
        data["chat_date"] = next(filter(None, map(_stored_date, folders)), datetime.date.today())
    return {**values, "data": data, "model": model}


def tokens_to_add(model: Mapping[str, Any]) -> list[str]:
    """Return the `add_tokens` of a raw `model` section, or none if the schema is going to refuse them."""
    tokens = as_list(model.get("add_tokens"))
    is_valid = isinstance(tokens, list | tuple) and all(isinstance(x, str) and x.strip() for x in tokens)
    return list(tokens) if is_valid else []


def _store_settings(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `data` inherits if it trains on a portable store."""
    train = data.get("train")
    if isinstance(train, str | Path) and is_portable(store := as_user_path(Path(train))):
        # Not the tokenizer, since whoever made the store does not choose what is downloaded.
        inherited = set(INHERITED_SETTINGS) - {"tokenizer"}
        if not data.keys() & RECORD_FIELDS:
            inherited.update(RECORD_FIELDS)
        with suppress(InputError):  # Opening the data reports it.
            return {name: value for name, value in stored_settings(store).items() if name in inherited}
    return {}


def _check_vocabulary(name: str, tokenizer: Tokenizer, size: object, pretrained: object) -> None:
    if not isinstance(size, int):
        return  # The schema refuses it.
    # A pretrained model may lack a few added tokens of its tokenizer, as Gemma 3 1B does.
    if pretrained and size < tokenizer.size_without_added:
        problem = f"does not fit {pretrained}: it has {tokenizer.size:,} ids, and the model {size:,}."
        fix = "Name the tokenizer that the model was made with."
        raise refuse("data.tokenizer", f"is {name}, which {problem} {fix}")
    if not pretrained and size < tokenizer.size:
        problem = f"is {size}, but `{name}` has {tokenizer.size} ids."
        raise refuse("model.vocab_size", f"{problem} Remove it, or raise it.")


def _related_folders(values: Mapping[str, Any]) -> list[Path]:
    """Return the run's folder, what it starts from, and its data. Each may have a copy of the tokenizer."""
    checkpoint = values.get("checkpoint")
    parent = checkpoint.get("branch_from") if isinstance(checkpoint, Mapping) else None
    models = _as_paths([values.get("output_dir"), parent, values["model"].get("pretrained")])
    return models + training_paths(values["data"])


def training_paths(data: Mapping[str, Any]) -> list[Path]:
    """Return the paths in the `train` of a raw `data` section."""
    train = data.get("train")
    sources = train if isinstance(train, list | tuple) else [train]
    return _as_paths([source.get("path") if isinstance(source, Mapping) else source for source in sources])


def _as_paths(values: list[Any]) -> list[Path]:
    return [as_user_path(Path(value)) for value in values if isinstance(value, str | Path)]


def _stored_date(folder: Path) -> Any:
    with suppress(InputError, OSError):
        if is_portable(folder):
            return stored_settings(folder)["chat_date"]
        return open_checkpoint(folder).config.data.chat_date
    return None
