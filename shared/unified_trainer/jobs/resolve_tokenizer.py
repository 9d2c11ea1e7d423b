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
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError


def resolve_tokenizer(values: Mapping[str, Any], *, has_vocabulary: bool) -> dict[str, Any]:
    """Return a config's raw values with the vocabulary's size, a store's settings and a template's date."""
    data, model = _store_settings(values["data"]) | dict(values["data"]), dict(values["model"])
    name, folders = data.get("tokenizer", "bytes"), _related_folders(values)
    template = data.get("chat_template")
    if isinstance(name, str) and name and name not in TOKENIZER_SIZES:
        try:
            tokenizer = load_tokenizer(name, folders)
        except InputError as error:
            raise refuse("data.tokenizer", f"cannot be used. {error}") from None
        template = template or (tokenizer.chat_template or "") + (tokenizer.tool_template or "")
        if has_vocabulary:
            model["vocab_size"] = model.get("vocab_size") or tokenizer.size
            _check_vocabulary(name, tokenizer, model["vocab_size"], model.get("pretrained"))
    if isinstance(template, str) and "strftime_now" in template and data.get("chat_date") is None:
        data["chat_date"] = next(filter(None, map(_stored_date, folders)), datetime.date.today())
    return {**values, "data": data, "model": model}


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
    sources, checkpoint = values["data"].get("train"), values.get("checkpoint")
    parent = checkpoint.get("branch_from") if isinstance(checkpoint, Mapping) else None
    paths = [values.get("output_dir"), parent, values["model"].get("pretrained")]
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        paths.append(source.get("path") if isinstance(source, Mapping) else source)
    return [as_user_path(Path(path)) for path in paths if isinstance(path, str | Path)]


def _stored_date(folder: Path) -> Any:
    with suppress(InputError, OSError):
        if is_portable(folder):
            return stored_settings(folder)["chat_date"]
        return open_checkpoint(folder).config.data.chat_date
    return None
