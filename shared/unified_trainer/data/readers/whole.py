"""Reads records with all their fields, for commands that write them again or hand them to a user's code."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.readers.base import DataFile, encoding_fix, file_format
from unified_trainer.data.readers.delimited import read_cells
from unified_trainer.data.readers.files import data_files, files_of_split, is_dataset
from unified_trainer.data.readers.json_text import json_values
from unified_trainer.data.readers.records import DATASETS, PickColumns, Record, Row, make_record, open_dataset
from unified_trainer.utils.errors import InputError, quoted


def whole_records(
    where: Path | SourceConfig,
    fields: Sequence[str],
    encoding: str = "utf-8",
    *,
    encoding_field: str = "--encoding",
    missing_field_fix: str = "Name yours in `--prompt-field`.",
    role: str = "validation",
) -> Iterator[Record]:
    """Yield the records of a file, a folder, a glob or a data set, with each field under its own name.

    A table's header is the row that names one of `fields`, and a bare text counts as the first of them. Of
    several splits, it reads the one for the `role`.
    """
    source = where if isinstance(where, SourceConfig) else SourceConfig(path=where)
    path = source.path
    if is_dataset(source):
        tables, data = open_dataset(source, role)
        yield from _table_records(partial(tables.dataset_rows, data, path), path)
        return
    files, _ = data_files(path, encoding)
    for file in files_of_split(path, files, encoding, role) if path.is_dir() else files:
        kind = file_format(file)
        text = DataFile(
            file, encoding, f"{encoding_fix(encoding_field)}.", missing_field_fix=missing_field_fix
        )
        if kind == "parquet":
            yield from _table_records(partial(DATASETS.load(f"Reading {file}").parquet_rows, file), file)
        elif kind in ("csv", "tsv"):
            yield from _delimited_records(text, fields)
        elif kind:
            yield from (whole_record(value, fields, file, line) for value, line in json_values(text, fields))
        else:
            raise InputError(f"{file} is no file of records. Give JSONL, JSON, CSV, TSV or Parquet.")


def whole_record(value: Any, fields: Sequence[str], path: Path, line: int) -> Record:
    """Return the record of a JSON value or of an item in memory."""
    if isinstance(value, Mapping):
        return Record(dict(value), path, line, list(value))
    return make_record(value, fields, path, line)._replace(keys=fields[:1])


def _table_records(
    read_rows: Callable[[PickColumns], Iterable[tuple[Row, float]]], path: Path
) -> Iterator[Record]:
    names: list[str] = []

    def all_columns(columns: Iterable[str]) -> list[str]:
        names[:] = columns
        return names

    for number, (row, _) in enumerate(read_rows(all_columns), 1):
        yield Record({name: row.get(name) for name in names}, path, number, names)


def _delimited_records(file: DataFile, fields: Sequence[str]) -> Iterator[Record]:
    header, _, rows = read_cells(file, fields)
    if repeated := [name for name, count in Counter(header).items() if count > 1 and name.strip()]:
        raise InputError(f"{file.path} has several columns named {quoted(repeated)}. Rename all but one.")
    for line, cells in rows:
        pairs = enumerate(zip(header, cells, strict=False))
        values = {
            name if name.strip() else f"column {index + 1}": cell
            for index, (name, cell) in pairs
            if name.strip() or cell.strip()
        }
        yield Record(values, file.path, line, list(values))
