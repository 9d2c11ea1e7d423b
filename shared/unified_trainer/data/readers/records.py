"""The records of a JSON, JSONL, CSV, TSV or Parquet file. Text stays text."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.data.readers.base import (
    NAME_THE_FIELD,
    ReadContext,
    encoding_fix,
    file_format,
    format_location,
    list_alternatives,
    matching_names,
    read_chunks,
)
from unified_trainer.data.readers.datasets import DATASETS, PickColumns, Row
from unified_trainer.data.readers.delimited import read_cells
from unified_trainer.data.readers.json_text import json_values
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe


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

    def spelling(self, field: str) -> str | None:
        """Return the record's name for one of the wanted fields."""
        return matching_names(self.keys, [field], "").get(field)


def read_records(
    path: Path,
    fields: Sequence[str],
    encoding: str | None = None,
    context: ReadContext | None = None,
    side_fields: Sequence[str] = (),
) -> Iterator[Record]:
    """Yield records with those of `fields` and `side_fields` that they have. A table needs one of `fields`.

    A bare text or list in a JSON file counts as the first of `fields`.
    """
    context = context or ReadContext()
    wanted = (*fields, *side_fields)
    if file_format(path) == "parquet":
        tables = DATASETS.load(f"Reading {path}")
        return table_records(partial(tables.parquet_rows, path), path, fields, context, side_fields)
    fix = f"{encoding_fix()}." if encoding else "Save it as UTF-8."
    chunks = partial(read_chunks, path, encoding, fix, context)
    if file_format(path) not in ("csv", "tsv"):
        return (make_record(value, wanted, path, line) for value, line in json_values(chunks, path, fields))
    header, _, rows = read_cells(chunks, path, fields, context)
    columns = {field: header.index(name) for field, name in matching_names(header, wanted, str(path)).items()}
    return (
        Record({field: cells[column] for field, column in columns.items()}, path, line, header)
        for line, cells in rows
    )


def table_records(
    read_rows: Callable[[PickColumns], Iterable[tuple[Row, float]]],
    path: Path,
    fields: Sequence[str],
    context: ReadContext,
    side_fields: Sequence[str] = (),
) -> Iterator[Record]:
    """Yield the records of a table. `read_rows` takes a function that picks the columns to read."""
    wanted = (*fields, *side_fields)
    keys: list[str] = []

    def columns(names: Sequence[str]) -> list[str]:
        if not matching_names(names, fields, str(path)).keys() - {"tools"}:
            raise InputError(
                f"{path} has no column {list_alternatives(fields)}, only {quoted(names)}. {NAME_THE_FIELD}"
            )
        keys[:] = names
        return list(dict.fromkeys(matching_names(names, wanted, str(path)).values()))

    for number, (row, fraction) in enumerate(read_rows(columns), 1):
        if number % 256 == 0:
            context.report_progress(fraction)
        yield Record(make_record(row, wanted, path, number).values, path, number, keys)


@lru_cache(256)
def _known_matches(names: tuple[str, ...], fields: tuple[str, ...]) -> dict[str, str]:
    return matching_names(names, fields, "")


def make_record(value: Any, fields: Sequence[str], path: Path, line: int) -> Record:
    """Return the record of a JSON value or a row. A bare text or list counts as the first of `fields`."""
    if isinstance(value, str | list):
        return Record({fields[0]: value}, path, line)
    if not isinstance(value, dict):
        raise InputError(
            f"{format_location(path, line)}: a record is {describe(value)}. Give an object or a text."
        )
    if len(value) == 1 and fields[0] in value:
        return Record(value, path, line, value)
    try:
        names = _known_matches(tuple(value), tuple(fields))
    except InputError as error:
        raise InputError(f"{format_location(path, line)}{error}") from None
    return Record({wanted: value[name] for wanted, name in names.items()}, path, line, value)
