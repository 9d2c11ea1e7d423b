"""Puts the `train_data` and `validation_data` of a call into its config, and refuses a run without data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.cached_records import as_source
from unified_trainer.data.readers.base import memory_origin
from unified_trainer.utils.errors import InputError


def with_data(config: RunConfig, train_data: Any, validation_data: Any) -> RunConfig:
    """Return a config that names this data, and that has yet to be checked again."""
    arguments = {"train": train_data, "validation": validation_data}
    given = {role: data for role, data in arguments.items() if data is not None}
    if not given:
        return config
    for role in given:
        _check_is_free(config, role)
    paths = {role: as_source(data, f"{role}_data", config.data) for role, data in given.items()}
    config = config.model_copy(update={"data": config.data.model_copy(update=paths)})
    _check_encoding_applies(config.data)
    config._provenance = replace(config._provenance, arguments=())  # Its file does not name this data.
    return config


def check_has_data(config: RunConfig) -> None:
    """Refuse a config that names no data. `load_config` lets it pass, since `train` may be given some."""
    if config.data.train is None and not _has_data_function(config):
        source = next(iter(config._provenance.arguments), "The config")
        also = ", or a function in `model.custom.data`" if config.model.type == "custom" else ""
        raise InputError(
            f"{source}: `data.train` is missing. Name a file{also}, as with `data.train=FILE`. In Python, "
            "`train` also takes `train_data`."
        )


def _has_data_function(config: RunConfig) -> bool:
    custom = getattr(config.model, "custom", None)
    return bool(getattr(custom, "brings_data", False))


def _check_is_free(config: RunConfig, role: str) -> None:
    """Refuse data that the config names too. What an earlier call gave is replaced."""
    name, named = f"{role}_data", getattr(config.data, role)
    if _has_data_function(config):
        raise InputError(f"`{name}` is given, but a function in `model.custom` gives the data. Remove one.")
    if named is not None and not (isinstance(named, Path) and memory_origin(named)):
        field, value = role, config.data.paths(role)
    elif role == "validation" and config.data.validation_fraction:
        field, value = "validation_fraction", str(config.data.validation_fraction)
    else:
        return
    raise InputError(
        f"`{name}` is given, but `data.{field}` is set too, to {value}. Leave one of them out, as with "
        f'`load_config(..., "data.{field}=null")`.'
    )


def _check_encoding_applies(data: DataConfig) -> None:
    sources = [*data.sources("train"), *data.sources("validation")]
    if "encoding" in data.non_default_fields() and all(memory_origin(source.path) for source in sources):
        raise InputError("`data.encoding` is for files, but the data is in memory. Remove it.")
