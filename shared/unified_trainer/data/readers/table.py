"""Reads all columns of a table, from a workbook or any format of records. Text stays text."""

import itertools
import warnings
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unified_trainer.data.readers.base import DataFile, encoding_fix, file_format, matching_names
from unified_trainer.data.readers.delimited import HEADER_WITHIN, Cells, find_header, read_cells
from unified_trainer.data.readers.json_text import json_values
from unified_trainer.data.readers.records import DATASETS
from unified_trainer.utils.errors import InputError, check_choice, quoted, suggest


@dataclass(frozen=True)
class Table:
    """The columns of a table, with what is known of where they came from."""

    source: str
    """What a message calls the table."""
    columns: dict[str, list[Any]]
    """The cells by column name. A column that was asked for has the spelling that was asked for."""
    count: int
    locate: Callable[[int], str]
    """A function that says where a row is, for a message."""
    format: str
    delimiter: str | None = None
    sheet: str | None = None
    categorical: Collection[str] = ()
    """The columns that the table itself declares to be categories."""


def table_format(path: Path) -> str | None:
    return "xlsx" if path.suffix.lower() in (".xlsx", ".xlsm") else file_format(path)


def read_table(
    path: Path,
    needed: Mapping[str, str],
    *,
    optional: Iterable[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
    usual_sheet: str | None = None,
    option: str = "data.",
) -> Table:
    """Read a table's file. `needed` maps each column that it must have to the setting that names it.

    `usual_sheet` serves as `sheet` if the workbook has it. `option` precedes a setting's name in a message.
    """
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Name a table's file; a relative path starts at {Path.cwd()}.")
    if (kind := table_format(path)) is None:
        raise InputError(
            f"{path} is in a format that is not read. Save it as CSV, TSV, Parquet, JSONL or xlsx."
        )
    if sheet and kind != "xlsx":
        raise InputError(f"`{option}sheet` has no effect on {path}. Remove it.")
    if encoding and kind in ("xlsx", "parquet"):
        raise InputError(f"`{option}encoding` has no effect on {path}. Remove it.")
    fields = list(dict.fromkeys([*needed, *optional]))
    file = DataFile(path, encoding or "utf-8", f"{encoding_fix(f'{option}encoding')}.", is_table=True)
    file.missing_field_fix = f"Check {next(iter(needed.values()), 'the file')}."
    if kind == "xlsx":
        with _open_workbook(path) as book:
            if sheet is None and usual_sheet in book.sheetnames:
                sheet = usual_sheet
            title, cells = _read_sheet(book, file, fields, sheet)
            return replace(_build_table(cells, file, needed, fields), sheet=title)
    if kind == "parquet":
        rows = replace(DATASETS, extra="lightning").load(f"Reading {path}").parquet_rows(path, list)
        cells = _cells_of_objects(((row, number) for number, (row, _) in enumerate(rows, 1)), file)
    elif kind in ("csv", "tsv"):
        cells = read_cells(file, fields)
    else:
        cells = _cells_of_objects(json_values(file, fields), file)
    return _build_table(cells, file, needed, fields)


def _build_table(cells: Cells, file: DataFile, needed: Mapping[str, str], fields: Sequence[str]) -> Table:
    path = file.path
    lines = array("q")
    by_index: list[list[Any]] = []
    while chunk := list(itertools.islice(cells.rows, 4096)):
        by_index += [[None] * len(lines) for _ in cells.header[len(by_index) :]]
        found = itertools.zip_longest(*(row for _, row in chunk))
        for column in by_index:
            column += next(found, [None] * len(chunk))
        lines.extend(line for line, _ in chunk)
    if not lines:
        raise InputError(f"{path} has no rows. Name a table that has a header and rows below it.")
    columns = named_columns(str(path), cells.header, by_index, needed, fields)
    kind = str(table_format(path))
    return Table(str(path), columns, len(lines), lambda row: file.locate(lines[row]), kind, cells.delimiter)


def named_columns(
    source: str,
    header: Sequence[str],
    by_index: Sequence[list[Any]],
    needed: Mapping[str, str],
    fields: Sequence[str],
) -> dict[str, list[Any]]:
    """Return the columns by name. One that is among `fields`, but for spaces or letter case, is spelt so."""
    names = [" ".join(name.strip("\ufeff").split()) for name in header]
    matches = matching_names(names, [" ".join(name.split()) for name in fields], source)
    asked = {match: name for name in fields if (match := matches.get(" ".join(name.split())))}
    columns: dict[str, list[Any]] = {}
    for number, (name, column) in enumerate(zip(names, by_index, strict=True), 1):
        if name in columns:
            raise InputError(f"{source} has two columns `{name}`. Rename one.")
        if name or any(cell is not None and str(cell).strip() for cell in column):
            columns[asked.get(name, name or f"column {number}")] = column
    for name, setting in needed.items():
        if name not in columns:
            raise InputError(
                f"{source} has no column `{name}`, which {setting} names. {suggest(name, columns)}"
            )
    return columns


def _cells_of_objects(objects: Iterable[tuple[Any, int]], file: DataFile) -> Cells:
    """Return objects as the rows of a table, whose header grows as new keys turn up."""
    header: list[str] = []
    known: set[str] = set()

    def rows() -> Iterator[tuple[int, Sequence[Any]]]:
        for values, line in objects:
            if not isinstance(values, dict):
                raise file.error(line, "a row is no object. Give it a key for each column.")
            if not known.issuperset(values):
                header.extend(name for name in values if name not in known)
                known.update(values)
            yield line, [values.get(name) for name in header]

    return Cells(header, None, rows())


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # About styles, say
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many kinds, from zip and XML.
        fix = "Save it again as xlsx, without a password."
        raise InputError(f"{path} cannot be read ({error}). {fix}") from None


def _read_sheet(book: Any, file: DataFile, fields: Sequence[str], name: str | None) -> tuple[str, Cells]:
    """Return the title and the cells of the named sheet, or of the only one with such a header."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    found, errors = {}, []
    if name is not None:
        check_choice("sheet", name, sheets)
    candidates = [name] if name else list(sheets)
    for title in candidates:
        sheets[title].reset_dimensions()  # Some programs state them wrongly.
        head = itertools.islice(sheets[title].iter_rows(values_only=True), HEADER_WITHIN)
        texts = [["" if cell is None else str(cell) for cell in row] for row in head]
        try:
            found[title] = find_header({"": texts}, file, fields)
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    if len(found) > 1:
        raise InputError(f"{file.path} has such a table in the sheets {quoted(found)}. Name one as `sheet`.")
    [(title, (above, _, header))] = found.items()

    def rows() -> Iterator[tuple[int, Sequence[Any]]]:
        for line, row in enumerate(sheets[title].iter_rows(min_row=above + 2, values_only=True), above + 2):
            if any(cell is not None and str(cell).strip() for cell in row):
                header.extend([""] * (len(row) - len(header)))
                yield line, row

    return title, Cells(header, None, rows())
