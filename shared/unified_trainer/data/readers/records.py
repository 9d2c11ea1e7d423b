"""The records of a JSON, JSONL, CSV, TSV or Parquet file. Text stays text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.data.readers.base import (
    NAME_IT,
    Reading,
    chunks_of,
    either,
    encoding_fix,
    format_of,
    matching_names,
    place_of,
)
from unified_trainer.data.readers.datasets import DATASETS
from unified_trainer.data.readers.delimited import delimited_cells
from unified_trainer.data.readers.json_text import json_values
from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.trees import describe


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

    def spelling(self, field: str) -> str | None:
        """Return the record's own name for one of the wanted fields."""
        return matching_names(self.keys, [field], "").get(field)


def read_records(
    path: Path,
    fields: Sequence[str],
    encoding: str | None = None,
    reading: Reading | None = None,
    side_fields: Sequence[str] = (),
) -> Iterator[Record]:
    """Yield records with those of `fields` and `side_fields` that they have. A table needs one of `fields`.

    A bare text or list in a JSON file counts as the first of `fields`.
    """
    kind, reading, wanted = format_of(path), reading or Reading(), (*fields, *side_fields)
    if kind == "parquet":
        tables = DATASETS.load(f"Reading {path}")
        return table_records(partial(tables.parquet_rows, path), path, fields, reading, side_fields)
    chunks = chunks_of(path, encoding, reading, f"{encoding_fix()}." if encoding else "Save it as UTF-8.")
    if kind in ("csv", "tsv"):
        header, _, rows = delimited_cells(chunks, path, fields, reading)
        return _delimited(header, rows, path, wanted)
    return (record_of(value, wanted, path, line) for value, line in json_values(chunks, path, fields))


def table_records(
    rows_with: Callable[[Callable[[Sequence[str]], list[str]]], Iterable[tuple[dict[str, Any], float]]],
    path: Path,
    fields: Sequence[str],
    reading: Reading,
    side_fields: Sequence[str] = (),
) -> Iterator[Record]:
    """Yield the records of a table. `rows_with` takes a function that picks the columns to read."""
    wanted, keys = (*fields, *side_fields), list[str]()

    def columns(names: Sequence[str]) -> list[str]:
        if not matching_names(names, fields, str(path)).keys() - {"tools"}:
            raise InputError(f"{path} has no column {either(fields)}, only {listed(names)}. {NAME_IT}")
        keys[:] = names
        return list(dict.fromkeys(matching_names(names, wanted, str(path)).values()))

    for number, (row, share) in enumerate(rows_with(columns), 1):
        if number % 256 == 0:
            reading.advance(share)
        yield Record(record_of(row, wanted, path, number).values, path, number, keys)


@lru_cache(256)
def _known_matches(names: tuple[str, ...], fields: tuple[str, ...]) -> dict[str, str]:
    return matching_names(names, fields, "")


def record_of(value: Any, fields: Sequence[str], path: Path, line: int) -> Record:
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


def _delimited(
    header: list[str], rows: Iterable[tuple[int, Sequence[Any]]], path: Path, fields: Sequence[str]
) -> Iterator[Record]:
    places = {
        wanted: header.index(name) for wanted, name in matching_names(header, fields, str(path)).items()
    }
    for line, cells in rows:
        yield Record({wanted: cells[place] for wanted, place in places.items()}, path, line, header)
