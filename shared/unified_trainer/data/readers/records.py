"""The records of a JSON, JSONL, CSV, TSV or Parquet file, or of a data set. Text stays text."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.readers.base import (
    NAME_THE_FIELD,
    DataFile,
    ReadReport,
    encoding_fix,
    file_format,
    format_location,
    matching_names,
    no_column_error,
)
from unified_trainer.data.readers.delimited import read_cells
from unified_trainer.data.readers.files import is_hub_name
from unified_trainer.data.readers.json_text import json_values
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe

log = logging.getLogger(__name__)

Row = dict[str, Any]
PickColumns = Callable[[Sequence[str]], list[str]]
"""A function that takes a table's column names and returns those to read."""


_known_matches = lru_cache(256)(matching_names)


class DatasetsPlugin(Protocol):
    """The `hf` extra's readers of Parquet files, `save_to_disk` folders and Hub data sets."""

    def parquet_rows(self, path: Path, wanted: PickColumns) -> Iterator[tuple[Row, float]]:
        """Yield each row with the fraction of the file that is done."""

    def open_dataset(self, source: SourceConfig, role: str) -> Any:
        """Return a `datasets` data set. Without a `split`, it is the one that suits the `role`."""

    def dataset_files(self, data: Any) -> list[Path]:
        """Return the files that hold a data set which is not streamed."""

    def dataset_rows(self, data: Any, path: Path, wanted: PickColumns) -> Iterator[tuple[Row, float]]:
        """Yield each row with the fraction of the data set that is done."""

    def stream_rows(self, data: Any, path: Path, state: Any) -> tuple[Iterator[Row], Callable[[], Any]]:
        """Return the rows from `state` on, and a function that gives the state after the last one read."""


DATASETS = Plugin[DatasetsPlugin]("tables", extra="hf")


def open_dataset(source: SourceConfig, role: str) -> tuple[DatasetsPlugin, Any]:
    """Return the plugin that reads data sets, and the source's data set."""
    if source.path.is_file() or not (source.path.is_dir() or is_hub_name(source.path)):
        raise InputError(
            f"`subset`, `split` and `revision` are for a data set's folder or Hub name, not {source.path}."
        )
    tables = DATASETS.load(f"The data set {source.path}")
    if not source.path.exists():
        log.info("%s is no local path, so it is read from the Hugging Face Hub.", source.path)
    return tables, tables.open_dataset(source, role)


class Record(NamedTuple):
    """One record of a file or a data set, and where it is."""

    values: dict[str, Any]
    """The wanted fields that it has, under the wanted spelling."""
    file: Path
    line: int
    """Its line or row, from 1. The items of a list that an object wraps count from -1 down."""
    keys: Collection[str] = ()
    """The names of all its fields."""

    @property
    def location(self) -> str:
        return format_location(self.file, self.line)


def read_records(
    path: Path,
    fields: Sequence[str],
    encoding: str | None = None,
    report: ReadReport | None = None,
    side_fields: Sequence[str] = (),
    missing_field_fix: str = NAME_THE_FIELD,
) -> Iterator[Record]:
    """Yield records with those of `fields` and `side_fields` that they have. A table needs one of `fields`.

    A bare text or list in a JSON file counts as the first of `fields`.
    """
    report = report or ReadReport()
    wanted = (*fields, *side_fields)
    if file_format(path) == "parquet":
        tables = DATASETS.load(f"Reading {path}")
        read_rows = partial(tables.parquet_rows, path)
        return table_records(read_rows, path, fields, report, side_fields, missing_field_fix)
    fix = f"{encoding_fix()}." if encoding else "Save it as UTF-8."
    file = DataFile(path, encoding or "utf-8", fix, report, missing_field_fix)
    if file.format not in ("csv", "tsv"):
        return (make_record(value, wanted, path, line) for value, line in json_values(file, fields))
    header, _, rows = read_cells(file, fields)
    columns = {field: header.index(name) for field, name in matching_names(header, wanted, str(path)).items()}
    return (
        Record({field: cells[column] for field, column in columns.items()}, path, line, header)
        for line, cells in rows
    )


def table_records(
    read_rows: Callable[[PickColumns], Iterable[tuple[Row, float]]],
    path: Path,
    fields: Sequence[str],
    report: ReadReport,
    side_fields: Sequence[str],
    missing_field_fix: str = NAME_THE_FIELD,
) -> Iterator[Record]:
    """Yield the records of a table. `read_rows` takes a function that picks the columns to read."""
    wanted = (*fields, *side_fields)
    keys: list[str] = []

    def columns(names: Sequence[str]) -> list[str]:
        if not matching_names(names, fields, str(path)).keys() - {"tools"}:
            raise no_column_error(path, fields, names, missing_field_fix)
        keys[:] = names
        return list(dict.fromkeys(matching_names(names, wanted, str(path)).values()))

    for number, (row, fraction) in enumerate(read_rows(columns), 1):
        if number % 256 == 0:
            report.progress(fraction)
        yield Record(make_record(row, wanted, path, number).values, path, number, keys)


def make_record(value: Any, fields: Sequence[str], path: Path, line: int) -> Record:
    """Return the record of a JSON value or a row. A bare text or list counts as the first of `fields`."""
    if isinstance(value, str | list):
        return Record({fields[0]: value}, path, line)
    if not isinstance(value, dict):
        location = format_location(path, line)
        raise InputError(f"{location}: a record is {describe(value)}. Give an object or a text.")
    if len(value) == 1 and fields[0] in value:
        return Record(value, path, line, value)
    try:
        names = _known_matches(tuple(value), tuple(fields), "")
    except InputError as error:
        raise InputError(f"{format_location(path, line)}{error}") from None
    return Record({wanted: value[name] for wanted, name in names.items()}, path, line, value)
