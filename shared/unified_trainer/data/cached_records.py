"""Turns records in memory into a source: a JSONL file in the cache, named after its content.

A config names it as `<train_data 0123456789abcdef>`. So any process finds the records, and none of them
is in the run's folder.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import LayoutReader
from unified_trainer.data.readers.base import (
    DataFile,
    ReadReport,
    format_location,
    memory_origin,
    memory_path,
    normalize_name,
)
from unified_trainer.data.readers.in_memory import as_plain_value, items_in
from unified_trainer.data.readers.json_text import json_values
from unified_trainer.data.readers.records import Record, make_record
from unified_trainer.data.store import cache_failure
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError, first_line
from unified_trainer.utils.files import sha256_of
from unified_trainer.utils.platform import cache_folder

_DIGITS = 16
"""The length of the hash in a name."""
_to_json = json.JSONEncoder(separators=(",", ":"), default=as_plain_value).encode
_NOT_JSON = (TypeError, ValueError, RecursionError)


def as_source(data: Any, name: str, config: DataConfig) -> Path:
    """Return the path by which a config names the data of the argument `name`.

    Records are first written to the cache of `config`, one at a time. A path stays as it is.
    """
    if isinstance(data, str | os.PathLike):
        path = as_user_path(Path(data))
        if not isinstance(data, str) or (data and os.path.exists(path)):  # noqa: PTH110  It takes any text.
            return path
    lines = _json_lines(_reading(items_in(data, name), name), name, config)
    folder = _folder(config)
    scratch = folder / f".{uuid.uuid4().hex}.partial"
    digest = hashlib.sha256()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            for line in lines:
                digest.update(line)
                file.write(line)
        if not scratch.stat().st_size:
            raise InputError(f"`{name}` is empty. Give at least one record.")
        path = memory_path(name, digest.hexdigest()[:_DIGITS])
        if not _is_intact(cached_file(path, config)):  # Another process may be reading it.
            scratch.replace(cached_file(path, config))
    except OSError as error:
        raise cache_failure(folder, error) from error
    finally:
        if folder.is_dir():
            scratch.unlink(missing_ok=True)
    return path


def cached_records(
    path: Path, config: DataConfig, fields: Sequence[str], report: ReadReport
) -> Iterator[Record]:
    """Yield the records behind a path from `as_source`, with those of `fields` that they have."""
    for value, line in cached_values(path, config, fields, report):
        yield make_record(value, fields, path, line)


def cached_values(
    path: Path, config: DataConfig, fields: Sequence[str], report: ReadReport
) -> Iterator[tuple[Any, int]]:
    """Yield each item behind a path from `as_source`, with its line."""
    origin = memory_origin(path)
    assert origin is not None
    name, file = origin[0], cached_file(path, config)
    if not _is_intact(file):
        raise InputError(
            f"The records came from Python, as `{name}`, and their copy in {file.parent} is gone or damaged. "
            f"Give them again, as in `train(load_config(RUN), {name}=records)`, or name a JSONL file of the "
            f"same records, as in `data.{name.removesuffix('_data')}=FILE`."
        )
    yield from json_values(_NamedFile(file, report=report, shown=path), fields)


def cached_file(path: Path, config: DataConfig) -> Path:
    origin = memory_origin(path)
    assert origin is not None
    return _folder(config) / f"{origin[1]}.jsonl"


@dataclass
class _NamedFile(DataFile):
    """A file whose lines are named as the items that they were."""

    shown: Path = Path()

    def locate(self, line: int) -> str:
        return format_location(self.shown, line)


def _folder(config: DataConfig) -> Path:
    return (config.cache_dir or cache_folder()) / "records"


def _is_intact(file: Path) -> bool:
    return file.is_file() and sha256_of(file)[:_DIGITS] == file.stem


def _reading(items: Iterator[Any], name: str) -> Iterator[Any]:
    """Yield the items. An object may read files of its own, whose errors are not those of the cache."""
    try:
        yield from items
    except OSError as error:
        raise InputError(f"`{name}` cannot be read: {first_line(error)}.") from error


def _is_file_name(item: Any) -> bool:
    return isinstance(item, str) and "." in item and os.path.isfile(item)  # noqa: PTH113  It takes any text.


def _json_lines(items: Iterator[Any], name: str, config: DataConfig) -> Iterator[bytes]:
    layouts = LayoutReader(RecordFields.from_settings(config), 0, Findings())
    read = {normalize_name(field) for field in (*layouts.fields, *layouts.side_fields)}
    for index, item in enumerate(items):
        if not index and _is_file_name(item):
            fix = 'Name files in the config. If these are the texts, give each as `{"text": ...}`.'
            raise InputError(f"`{name}` lists files, such as {item}. {fix}")
        try:
            line = _to_json(item)
        except _NOT_JSON as error:
            if not isinstance(item, Mapping):
                problem = f"this is no record ({first_line(error)}). Give a mapping or a text."
                raise InputError(f"{name}[{index}]: {problem}") from None
            line = _to_json(_plain_fields(item, read, f"{name}[{index}]"))
        yield f"{line}\n".encode()


def _plain_fields(record: Mapping[Any, Any], read: set[str], where: str) -> dict[Any, Any]:
    """Return the fields that JSON can hold. Any other, such as an image, must not be one that is `read`."""
    kept = {}
    for key, value in record.items():
        try:
            _to_json({key: value})
            kept[key] = value
        except _NOT_JSON as error:
            if normalize_name(str(key)) in read:
                fix = "Give texts, numbers, lists and mappings."
                raise InputError(f"{where}: `{key}` cannot be read ({first_line(error)}). {fix}") from None
    return kept
