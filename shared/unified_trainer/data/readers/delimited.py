"""The cells of a CSV or TSV file, whose header, delimiter and quoting have to be found."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unified_trainer.data.readers.base import MAX_RECORD, DataFile, no_column_error, normalize_name
from unified_trainer.utils.errors import InputError

HEADER_WITHIN = 50


class Cells(NamedTuple):
    """A table's header and the rows below it."""

    header: list[str]
    delimiter: str | None
    rows: Iterator[tuple[int, Sequence[Any]]]
    """The line number and the cells of each row."""


class _Candidate(NamedTuple):
    """A row that may be the header."""

    matches: int
    filled: int
    number: int
    delimiter: str
    names: list[str]


def read_cells(file: DataFile, fields: Sequence[str]) -> Cells:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    head = list(itertools.islice(file.lines(), HEADER_WITHIN))
    delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"
    splits = {delimiter: [_split_line(line, delimiter) for line in head] for delimiter in delimiters}
    skipped, delimiter, header = find_header(splits, file, fields)
    if len(header) == 1 and skipped and (declared := re.fullmatch("sep=(.)", head[0])):
        delimiter = declared[1]
    file.report.skipped["lines above a header"] += skipped
    is_padded = any(name.endswith(" ") for name in header)
    is_spaced = f"{delimiter} " in head[skipped] and delimiter != "\t" and not is_padded

    def reader(quoting: Any) -> Any:
        body = (line + "\n" for line in itertools.islice(file.lines(), skipped + 1, None))
        return csv.reader(body, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=is_spaced)

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # Many TSV files know no quoting, so that a quotation mark is only text.
        in_quotes = _row_widths(reader(csv.QUOTE_MINIMAL))
        plain = _row_widths(reader(csv.QUOTE_NONE))
        if in_quotes is None:
            quoting = csv.QUOTE_NONE
        elif plain and len(header) > 1 and set(plain) == {len(header)} and plain.total() > in_quotes.total():
            raise InputError(
                f"{file.path} has {plain.total()} records if its quotes are text, and {in_quotes.total()} if "
                "they join lines. Save it as CSV or JSONL."
            )
    return Cells(header, delimiter, _body_rows(reader(quoting), header, skipped, file))


def _body_rows(rows: Any, header: list[str], skipped: int, file: DataFile) -> Iterator[tuple[int, list[str]]]:
    delimiter = rows.dialect.delimiter
    needed = max(index for index, name in enumerate(header) if name.strip()) + 1
    while True:
        line = skipped + 2 + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise file.too_large_error(line) from None
            fix = "Put the cell in quotes, and double each quote in it."
            raise file.error(line, f"its quotes do not pair up ({error}). {fix}") from None
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if cells == header:
            file.report.skipped["repeated headers"] += 1
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
            problem = f"it has {len(cells)} cells, but the header has {len(header)}"
            fix = f"Put a cell that holds {delimiter!r} or a line end in quotes"
            raise file.error(line, f"{problem}. {fix}, and remove any note below the table.")
        else:
            yield line, cells


def _row_widths(rows: Iterable[list[str]]) -> Counter[int] | None:
    """Count the rows by their number of cells, or return None if they cannot be parsed."""
    try:
        return Counter(len(cells) for cells in rows if cells)
    except csv.Error:
        return None


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])


def find_header(
    rows: Mapping[str, list[list[str]]], file: DataFile, fields: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the index, the delimiter and the names of the first row that names the most fields.

    `rows` has a file's first rows as each possible delimiter splits them, the likeliest delimiter first.
    """
    wanted = set(map(normalize_name, fields)) - (set() if file.is_table else {"tools"})
    candidates = []
    for delimiter, split_rows in rows.items():
        widest = 0
        for index, names in enumerate(split_rows):
            # A row below one that is as full is a record, whatever it says. A title is narrower.
            filled = sum(bool(name.strip()) for name in names)
            matches = 0 if widest >= max(2, filled) else len(wanted & set(map(normalize_name, names)))
            candidates.append(_Candidate(matches, filled if file.is_table else 0, index, delimiter, names))
            widest = max(widest, filled)
    if not candidates:
        raise InputError(f"{file.path} is empty. Name a file that holds a header and records.")
    best = max(candidates, key=lambda row: (row.matches, row.filled, -row.number))
    if not best.matches:
        top_rows = (row for row in candidates if row.number < 4)
        names = max(top_rows, key=lambda row: (row.filled, len(row.names), -row.number)).names
        raise no_column_error(file.path, fields, (name[:40] for name in names), file.missing_field_fix)
    return best.number, best.delimiter, best.names
