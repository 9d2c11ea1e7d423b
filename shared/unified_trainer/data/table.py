"""All columns of a table, through the parsers in `formats`. Text stays text."""

import itertools
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unified_trainer.data.formats.base import (
    Reading,
    chunks_of,
    encoding_fix,
    format_of,
    matching_names,
    place_of,
)
from unified_trainer.data.formats.delimited import HEADER_WITHIN, Cells, delimited_cells, header_among
from unified_trainer.data.formats.json_text import json_values
from unified_trainer.errors import InputError, check_choice, listed, suggest
from unified_trainer.parts import load_part

_WORKBOOKS = (".xlsx", ".xlsm")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[Any]]
    """A column that was asked for has the spelling that was asked for."""
    lines: Sequence[int]
    delimiter: str | None

    def place(self, row: int) -> str:
        return place_of(self.path, self.lines[row])


def read_table(
    path: Path,
    needed: Mapping[str, str],
    *,
    optional: Iterable[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
    option: str = "data.",
) -> Table:
    """`needed` has columns, each with what names it. `option` precedes `encoding` and `sheet` for a user."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Name a table's file; a relative path starts at {Path.cwd()}.")
    kind = "xlsx" if path.suffix.lower() in _WORKBOOKS else format_of(path)
    if kind is None:
        raise InputError(
            f"{path} is in a format that is not read. Save it as CSV, TSV, Parquet, JSONL or xlsx."
        )
    for name, value, applies in (
        ("sheet", sheet, kind == "xlsx"),
        ("encoding", encoding, kind not in ("xlsx", "parquet")),
    ):
        if value and not applies:
            raise InputError(f"`{option}{name}` has no effect on {path}. Remove it.")
    fields = list(dict.fromkeys([*needed, *optional]))
    reading = Reading(name_it=f"Check {next(iter(needed.values()), 'the file')}.", is_table=True)
    if kind == "xlsx":
        with _workbook(path) as book:
            return _table(_sheet(book, path, fields, sheet, reading), path, needed, fields)
    if kind == "parquet":
        rows = load_part("tables", "lightning", f"Reading {path}").parquet_rows(path, list)
        return _table(
            _of_objects((row, number) for number, (row, _) in enumerate(rows, 1)), path, needed, fields
        )
    chunks = chunks_of(path, encoding, reading, f"{encoding_fix(f'{option}encoding')}.")
    if kind in ("csv", "tsv"):
        return _table(delimited_cells(chunks, path, fields, reading), path, needed, fields)
    return _table(_of_objects(json_values(chunks, path, fields), path), path, needed, fields)


def _table(cells: Cells, path: Path, needed: Mapping[str, str], fields: Sequence[str]) -> Table:
    lines, by_place = array("q"), list[list[Any]]()
    while some := list(itertools.islice(cells.rows, 4096)):
        by_place += [[None] * len(lines) for _ in cells.header[len(by_place) :]]
        found = itertools.zip_longest(*(row for _, row in some))
        for column in by_place:
            column += next(found, [None] * len(some))
        lines.extend(line for line, _ in some)
    if not lines:
        raise InputError(f"{path} has no rows. Name a table that has a header and rows below it.")
    names = [" ".join(name.strip("\ufeff").split()) for name in cells.header]
    matches = matching_names(names, [" ".join(name.split()) for name in fields], str(path))
    asked = {own: name for name in fields if (own := matches.get(" ".join(name.split())))}
    columns: dict[str, list[Any]] = {}
    for number, (name, column) in enumerate(zip(names, by_place, strict=True), 1):
        if name in columns:
            raise InputError(f"{path} has two columns `{name}`. Rename one.")
        if name or any(cell is not None and str(cell).strip() for cell in column):
            columns[asked.get(name, name or f"column {number}")] = column
    for name in needed.keys() - columns.keys():
        raise InputError(
            f"{path} has no column `{name}`, which {needed[name]} names. {suggest(name, columns)}"
        )
    return Table(path, columns, lines, cells.delimiter)


def _of_objects(objects: Iterable[tuple[Any, int]], path: Path = Path()) -> Cells:
    """The header grows as keys turn up."""
    header: list[str] = []
    known: set[str] = set()

    def rows() -> Iterator[tuple[int, Sequence[Any]]]:
        for values, line in objects:
            if not isinstance(values, dict):
                raise InputError(
                    f"{place_of(path, line)}: a row is no object. Give it a key for each column."
                )
            if not known.issuperset(values):
                header.extend(name for name in values if name not in known)
                known.update(values)
            yield line, [values.get(name) for name in header]

    return Cells(header, None, rows())


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Of styles and the like
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # It has many kinds, from zip and XML.
        raise InputError(
            f"{path} cannot be read ({error}). Save it again as xlsx, without a password."
        ) from None


def _sheet(book: Any, path: Path, fields: Sequence[str], name: str | None, reading: Reading) -> Cells:
    """The named one, or the only one with such a header."""
    sheets, found, errors = {sheet.title: sheet for sheet in book.worksheets}, {}, []
    if name is not None:
        check_choice("sheet", name, sheets)
    for title in [name] if name else sheets:
        sheets[title].reset_dimensions()  # Some programs state them wrongly.
        head = itertools.islice(sheets[title].iter_rows(values_only=True), HEADER_WITHIN)
        texts = [["" if cell is None else str(cell) for cell in row] for row in head]
        try:
            found[title] = header_among({"": texts}, path, fields, reading)
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    if len(found) > 1:
        raise InputError(f"{path} has such a table in the sheets {listed(found)}. Name one as `sheet`.")
    [(title, (above, _, header))] = found.items()

    def rows() -> Iterator[tuple[int, Sequence[Any]]]:
        for line, row in enumerate(sheets[title].iter_rows(min_row=above + 2, values_only=True), above + 2):
            if any(cell is not None and str(cell).strip() for cell in row):
                header.extend([""] * (len(row) - len(header)))
                yield line, row

    return Cells(header, None, rows())
