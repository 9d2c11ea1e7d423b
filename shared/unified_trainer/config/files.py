"""Reads a config from YAML, TOML, JSON or a mapping, and writes it as YAML."""

import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError

from unified_trainer.config.data import SourceConfig
from unified_trainer.config.explain import explain
from unified_trainer.config.overrides import apply_overrides, parse_yaml
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG, is_stored_config, relocate, upgrade
from unified_trainer.schema.section import RESOLVED
from unified_trainer.utils.encoding import read_text
from unified_trainer.utils.errors import InputError

MAX_CONFIG_BYTES = 1 << 20
_MAX_VALUES = 1 << 20
_MAX_DEPTH = 100


def read_run_config(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Return the raw values of a config file or a run folder, with overrides, and their name for messages."""
    is_folder = path.is_dir()
    file = _config_in(path) if is_folder else path
    source = f"{file} with its overrides" if overrides else str(file)
    values = read_config(file)
    if file.name == CONFIG and is_stored_config(file.read_bytes()):
        values = relocate(upgrade(values), file, always=is_folder)
    return _within_limits(apply_overrides(values, overrides), source), source


def read_mapping(mapping: Mapping[str, Any], overrides: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Return a copy of a mapping as a file would give it, with overrides, and its name for messages."""
    source = "The config with its overrides" if overrides else "The config"
    count = 0

    def plain(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise _beyond_limits_error(source)
        if isinstance(value, Mapping):
            return {key: plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    values = plain(mapping, 0)
    _refuse_records(values.get("data"), source)
    return _within_limits(apply_overrides(values, overrides), source), source


def _refuse_records(data: Any, source: str) -> None:
    """Refuse the data itself in the place of its path."""
    for role in ("train", "validation") if isinstance(data, dict) else ():
        given = data.get(role)
        first = given[0] if isinstance(given, list) and given else None
        has_records = isinstance(first, dict) and first and first.keys().isdisjoint(SourceConfig.model_fields)
        is_table = isinstance(given, Sized) and not isinstance(given, str | bytes | list | dict)
        if has_records or is_table:
            raise InputError(
                f"{source}: `data.{role}` holds the data itself, but it is for paths. Leave it out, and call "
                f"`train(config, {role}_data=...)`."
            )


def command_arguments(config: RunConfig) -> list[str]:
    """Return what names a config on the command line. One that was built in Python has its run's folder."""
    arguments = [argument for argument in config._provenance.arguments if not argument.startswith("backend=")]
    return arguments or [str(config.output_dir)]


def _config_in(folder: Path) -> Path:
    if (file := folder / CONFIG).is_file() and is_stored_config(file.read_bytes()):
        return file
    if (folder / "manifest.json").exists():
        raise InputError(
            f"{folder} is a checkpoint. Name its run's folder, or name it in `checkpoint.branch_from`."
        )
    raise InputError(f"{folder} is a folder, but has no run's {CONFIG}. Name a config file or a run folder.")


def parse_config(values: dict[str, Any], source: str) -> RunConfig:
    """Check the values of a resolved config, such as a stored one. This opens nothing."""
    try:
        return RunConfig.model_validate(values, context=RESOLVED)
    except ValidationError as error:
        raise InputError(explain(error, source)) from None


def config_as_yaml(config: RunConfig) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.representer.add_representer(_Escaped, _Escaped.represent)
    yaml.width = MAX_CONFIG_BYTES  # Where ruamel folds a line at several spaces, it loses some.
    yaml.dump(_with_escapes(config.model_dump(mode="json")), text)
    return text.getvalue()


class _Escaped(str):
    """A text with a line break of Unicode, which survives only in double quotes."""

    @staticmethod
    def represent(representer: Any, text: str) -> Any:
        return representer.represent_scalar("tag:yaml.org,2002:str", str(text), style='"')


def _with_escapes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_escapes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_escapes, value))
    return _Escaped(value) if isinstance(value, str) and re.search("[\x85\u2028\u2029]", value) else value


def _within_limits(values: dict[str, Any], source: str) -> dict[str, Any]:
    """Return the values, unless there are too many. YAML's aliases can make a short file endless."""
    level: list[Any] = [values]
    total = 0
    for _ in range(_MAX_DEPTH):
        containers: list[Any] = [value.values() for value in level if isinstance(value, dict)]
        containers += [value for value in level if isinstance(value, list)]
        if not containers:
            return values
        total += sum(map(len, containers))
        if total > _MAX_VALUES:
            break
        level = [value for container in containers for value in container]
    raise _beyond_limits_error(source)


def _beyond_limits_error(source: str) -> InputError:
    return InputError(
        f"{source} has over a million values or {_MAX_DEPTH} levels, the limits for a config. Check it."
    )


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key `{key}` appears twice")
        values[key] = value
    return values


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_without_duplicates),
}


def read_config(path: Path) -> dict[str, Any]:
    """Return the raw values in the config file of any command."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a config file.")
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Check the path; it starts at {Path.cwd()}.")
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"{path} is no config. Name a file that ends in {', '.join(_PARSERS)}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a config. Check that it is one.")
    try:
        text = read_text(path)
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}.") from None
    try:
        values = parse(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Correct the YAML there."
        raise InputError(f"{path}{line}: {error.problem}. {fix}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}. Correct the file there.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a config. Check that it is one.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. It should have keys such as `model` and `data`.")
    return _within_limits(values, str(path))
