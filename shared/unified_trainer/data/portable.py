"""A folder with a config's tokenized data and its tokenizer, which stands in for them. A stored format."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.findings import Findings
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.store import VERSION, TokenStore, read_versioned
from unified_trainer.models.source_files import template_files, write_files
from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer.utils.files import atomic_folder

_INDEX = "store.json"
_FIELDS = {
    "fields": "`content_field`, or another field or template for the prompt or the response",
    "drop": "`drop`",
    "chat": "chat template, `chat_template_kwargs` or `chat_date`",
    "draws": "`fim_rate`, `fim_spm_rate`, `bos_rate` or `seed`",
}

INHERITED_SETTINGS = ("tokenizer", "chat_template", "chat_template_kwargs", "chat_date", "drop")
"""The settings that a config takes from its store, with `RECORD_FIELDS`, so that `eval` knows them."""
RECORD_FIELDS = RecordFields._fields

StoredSource = tuple[SourceConfig, TokenStore]


def is_portable(path: Path) -> bool:
    return (path / _INDEX).is_file() and (path / "train-0").is_dir()


def check_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(
            f"{folder} exists already, and a store never overwrites. Remove it, or give a new name."
        )


def write_portable(folder: Path, reader: SourceReader, roles: Mapping[str, Sequence[StoredSource]]) -> None:
    settings = reader.config.model_dump(mode="json", include={*INHERITED_SETTINGS, *RECORD_FIELDS})
    index = {}
    try:
        with atomic_folder(folder.resolve()) as scratch:
            for role, sources in roles.items():
                index[role] = [source.model_dump(include={"name", "weight"}) for source, _ in sources]
                for number, (_, store) in enumerate(sources):
                    store.copy_to(scratch / f"{role}-{number}")
            templates = ChatFormatter(reader.tokenizer, DataConfig()).templates_as_trained(Findings())
            write_files(scratch, reader.tokenizer.files(None) | template_files(templates))
            description = {
                "format_version": VERSION,
                "config": {"data": settings},
                "vocabulary_sha256": reader.tokenizer.vocabulary_sha256,
                "options": reader.options(roles["train"][0][0]),
                "shared_options": reader.options(SourceConfig(path=folder)),
                **index,
            }
            (scratch / _INDEX).write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise write_failure(folder, error) from error


def stored_settings(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / _INDEX)["config"]["data"]


def open_portable(given: SourceConfig, role: str, reader: SourceReader) -> list[StoredSource]:
    """Return a store's sources for a role. Options that the config sets must be those of the store."""
    folder = given.path
    allowed = {"path", "name", "weight", *RECORD_FIELDS}
    if unused := list(given.model_dump(exclude_defaults=True, exclude=allowed)):
        raise InputError(f"{folder} is a token store, on which `{unused[0]}` has no effect. Remove it.")
    index = read_versioned(folder / _INDEX)
    if index["vocabulary_sha256"] != reader.tokenizer.vocabulary_sha256:
        raise InputError(
            f"{folder} was tokenized with `{index['config']['data']['tokenizer']}`, whose ids are not those "
            f"of `{reader.config.tokenizer}`. Set `data.tokenizer` to that."
        )
    defaults = SourceReader(DataConfig(), reader.tokenizer, reader.seed).options(SourceConfig(path=folder))
    for name, value in json.loads(json.dumps(reader.options(given))).items():
        stored = [index[kind].get(name) for kind in ("options", "shared_options")]
        if name == "fields":  # A store may list further columns after the named ones.
            stored = [fields[: len(value)] for fields in stored]
        if value not in (defaults[name], *stored):
            raise InputError(
                f"{folder} was made with another {_FIELDS[name]}. Give the same, or make it anew."
            )
    if not (sources := index.get(role)):
        raise InputError(
            f"{folder} holds no {role} data. Name other data, or set `data.validation_fraction`."
        )
    if len(sources) > 1 and (given.name or given.weight):
        raise InputError(
            f"{folder} holds several sources, with names and weights of their own. List it alone."
        )
    overrides = given.model_dump(include={"name", "weight"}, exclude_none=True)
    configs = [SourceConfig(path=folder, **(source | overrides)) for source in sources]
    stores = [TokenStore.open(folder / f"{role}-{number}", verify=True) for number in range(len(sources))]
    return list(zip(configs, stores, strict=True))
