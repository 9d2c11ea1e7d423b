"""The records of a JSON, JSONL, CSV, TSV or Parquet file. Text stays text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.data.formats.base import (
    NAME_IT,
    Chunks,
    Reading,
    chunks_of,
    either,
    encoding_fix,
    format_of,
    matching_names,
    place_of,
)
from unified_trainer.data.formats.delimited import delimited_cells
from unified_trainer.data.formats.json_text import json_values
from unified_trainer.dataflow.trees import describe
from unified_trainer.errors import InputError, listed
from unified_trainer.parts import load_part


class Record(NamedTuple):
    values: dict[str, Any]
    """Those of the wanted fields that it has, under the wanted spelling."""
    file: Path
    line: int
    """In a table without lines, the row, from 1; in a list that an object wraps, the item, from -1 down."""
    keys: Iterable[str] = ()
    """All that it has, for a message."""

    @property
    def place(self) -> str:
        return place_of(self.file, self.line)


def read_records(
    path: Path, fields: Sequence[str], encoding: str | None = None, reading: Reading | None = None
) -> Iterator[Record]:
    """A bare text or list in a JSON file counts as the first of `fields`."""
    kind, reading = format_of(path), reading or Reading()
    if kind == "parquet":
        tables = load_part("tables", "hf", f"Reading {path}")
        return table_records(
            tables.parquet_rows(path, lambda names: columns(names, fields, path)), path, fields, reading
        )
    chunks = chunks_of(path, encoding, reading, f"{encoding_fix()}." if encoding else "Save it as UTF-8.")
    if kind in ("csv", "tsv"):
        return _delimited(chunks, path, fields, reading)
    return (_record(value, fields, path, line) for value, line in json_values(chunks, path, fields))


def table_records(
    rows: Iterable[tuple[dict[str, Any], float]], path: Path, fields: Sequence[str], reading: Reading
) -> Iterator[Record]:
    for number, (row, share) in enumerate(rows, 1):
        if number % 256 == 0:
            reading.advance(share)
        yield _record(row, fields, path, number)


def columns(names: Sequence[str], fields: Sequence[str], path: Path) -> list[str]:
    """Those to read, of a table that says which it has."""
    if not (found := matching_names(names, fields, str(path))).keys() - {"tools"}:
        raise InputError(f"{path} has no column {either(fields)}, only {listed(names)}. {NAME_IT}")
    return list(found.values())


@lru_cache(256)
def _known_matches(names: tuple[str, ...], fields: tuple[str, ...]) -> dict[str, str]:
    return matching_names(names, fields, "")


def _record(value: Any, fields: Sequence[str], path: Path, line: int) -> Record:
    if isinstance(value, str | list):
        return Record({fields[0]: value}, path, line)
    if not isinstance(value, dict):
        raise InputError(f"{place_of(path, line)}: a record is {describe(value)}. Give an object or a text.")
    if len(value) == 1 and fields[0] in value:
        return Record(value, path, line, value)
    try:
        names = _known_matches(tuple(value), tuple(fields))
    except InputError as error:
        raise InputError(f"{place_of(path, line)}{error}") from None
    return Record({wanted: value[name] for wanted, name in names.items()}, path, line, value)


def _delimited(chunks: Chunks, path: Path, fields: Sequence[str], reading: Reading) -> Iterator[Record]:
    header, _, rows = delimited_cells(chunks, path, fields, reading)
    places = {
        wanted: header.index(name) for wanted, name in matching_names(header, fields, str(path)).items()
    }
    for line, cells in rows:
        yield Record({wanted: cells[place] for wanted, place in places.items()}, path, line, header)
