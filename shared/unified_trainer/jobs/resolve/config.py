"""Resolves a config: fills in what follows from the files that it names, which the schema never opens."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import PydanticCustomError

from unified_trainer.config.data import is_chat_template
from unified_trainer.config.files import parse_config, read_mapping, read_run_config
from unified_trainer.config.schema import RunConfig, model_type_of, names_pretrained
from unified_trainer.data.portable import is_portable
from unified_trainer.dataflow.profiles import splits_from_config
from unified_trainer.engine.user_loss import Loss
from unified_trainer.jobs.resolve.data import revalidate
from unified_trainer.jobs.resolve.pretrained import resolve_pretrained
from unified_trainer.jobs.resolve.tokenizer import resolve_tokenizer
from unified_trainer.schema.section import Section
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.encoding import read_text
from unified_trainer.utils.errors import DataflowError, InputError
from unified_trainer.utils.trees import describe

_MAX_TEMPLATE_BYTES = 1 << 20


def load_config(path: str | os.PathLike[str] | Mapping[str, Any], *overrides: str) -> RunConfig:
    """Read a YAML, TOML or JSON config or a mapping, apply `key=value` overrides, and check the result.

    A run folder, or the `config.yaml` in it, gives the config that continues that folder where it now lies.
    Raises `InputError` with one message that names each bad field.
    """
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(f"An override is a text such as 'seed=1', not {describe(override)}.")
    if isinstance(path, Mapping):
        return resolve_config(*read_mapping(path, overrides))
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`load_config` takes a path or a mapping, not {describe(path)}.")
    config = resolve_config(*read_run_config(Path(path), overrides))
    config._provenance = replace(config._provenance, arguments=(str(path), *overrides))
    return config


def resolved(config: RunConfig) -> RunConfig:
    """Resolve and check a config that may have been built in Python, or changed with `model_copy`."""
    if config._provenance.is_resolved:
        data = _with_template_text({"data": dict(config.data)})["data"]
        return _check_dataflow(revalidate(config, chat_template=data.get("chat_template")), "The config")
    values = config.model_dump(exclude_unset=True, warnings=False)
    has_sizes = isinstance(config.model, Section)
    if has_sizes:  # The tokenizer and the data may still decide these two.
        undecided = {"vocab_size", "context_length"} - config.model.model_fields_set
        values["model"] = config.model.model_dump(exclude=undecided)
    return resolve_config(values, "The config", has_sizes=has_sizes)


def resolve_config(values: dict[str, Any], source: str, *, has_sizes: bool = False) -> RunConfig:
    """Complete the raw values of a config from its model, tokenizer and chat template, and check them.

    `source` names the values in messages. With `has_sizes`, the pretrained model is not opened.
    """
    try:
        values, model = _with_template_text(values), values.get("model")
        if names_pretrained(model) and not has_sizes:
            values = resolve_pretrained(values, as_user_path(Path(values["model"]["pretrained"])))
        if isinstance(model, Mapping) and isinstance(values.get("data"), Mapping):
            values = resolve_tokenizer(values, has_vocabulary=model_type_of(model) != "custom")
        config = parse_config(values, source)
        if not any(is_portable(source.path) for source in config.data.evaluated_sources()):
            config._check_best_metric()  # A portable store brings the names of its own sources.
    except PydanticCustomError as error:
        raise InputError(f"{source}: {error.message()}") from None
    return _check_dataflow(config, source)


def _with_template_text(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the path in `data.chat_template` with the file's text. The schema refuses a path that stays."""
    data = values.get("data")
    name = data.get("chat_template") if isinstance(data, Mapping) else None
    if isinstance(name, str) and not is_chat_template(name):
        with suppress(OSError, InputError):
            file = as_user_path(Path(name))
            if file.is_file() and file.stat().st_size <= _MAX_TEMPLATE_BYTES:
                text = read_text(file)
                if is_chat_template(text):
                    return values | {"data": {**values["data"], "chat_template": text}}
    return values


def _check_dataflow(config: RunConfig, source: str) -> RunConfig:
    """Check `data.dataflow` with stand-ins for the functions that it names, so that no code is imported."""
    try:
        splits_from_config(config.data.dataflow, Loss(lambda *parts: None), lambda name: lambda batch: None)
    except DataflowError as error:
        raise InputError(f"{source}: `data.dataflow` is wrong: {error}") from None
    return config
