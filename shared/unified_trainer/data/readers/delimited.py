"""The cells of a CSV or TSV file, whose header, delimiter and quoting have to be found."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.data.readers.base import (
    MAX_RECORD,
    OpenChunks,
    ReadContext,
    file_format,
    list_alternatives,
    normalize_name,
    record_too_large,
    split_lines,
)
from unified_trainer.utils.errors import InputError, quoted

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


def read_cells(chunks: OpenChunks, path: Path, fields: Sequence[str], context: ReadContext) -> Cells:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    head = list(itertools.islice(split_lines(chunks(), path), HEADER_WITHIN))
    skipped, delimiter, header = _sniff_header(head, path, fields, context)
    context.skipped["lines above a header"] += skipped
    is_spaced = (
        f"{delimiter} " in head[skipped]
        and delimiter != "\t"
        and not any(name.endswith(" ") for name in header)
    )

    def reader(quoting: Any) -> Any:
        body = (line + "\n" for line in itertools.islice(split_lines(chunks(), path), skipped + 1, None))
        return csv.reader(body, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=is_spaced)

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # Many TSV files know no quoting, so that a quotation mark is only text.
        in_quotes = _row_widths(reader(csv.QUOTE_MINIMAL))
        plain = _row_widths(reader(csv.QUOTE_NONE))
        if in_quotes is None:
            quoting = csv.QUOTE_NONE
        elif (
            plain and len(header) > 1 and plain.keys() == {len(header)} and plain.total() > in_quotes.total()
        ):
            raise InputError(
                f"{path} has {plain.total()} records if its quotes are text, and {in_quotes.total()} if they "
                "join lines. Save it as CSV or JSONL."
            )
    return Cells(header, delimiter, _body_rows(reader(quoting), header, skipped, path, context))


def _body_rows(
    rows: Any, header: list[str], skipped: int, path: Path, context: ReadContext
) -> Iterator[tuple[int, list[str]]]:
    delimiter = rows.dialect.delimiter
    needed = max(index for index, name in enumerate(header) if name.strip()) + 1
    while True:
        line = skipped + 2 + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise record_too_large(path, line) from None
            raise InputError(
                f"{path}, line {line}: its quotes do not pair up ({error}). Put the cell in quotes, and "
                "double each quote in it."
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if cells == header:
            context.skipped["repeated headers"] += 1
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} cells, but the header has {len(header)}. Put a "
                f"cell that holds {delimiter!r} or a line end in quotes, and remove any note below the table."
            )
        else:
            yield line, cells


def _row_widths(rows: Iterable[list[str]]) -> Counter[int] | None:
    """Count the rows by their number of cells, or return None if they cannot be parsed."""
    try:
        return Counter(len(cells) for cells in rows if cells)
    except csv.Error:
        return None


def _sniff_header(
    lines: list[str], path: Path, fields: Sequence[str], context: ReadContext
) -> tuple[int, str, list[str]]:
    rows = {
        delimiter: [
            next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), []) for line in lines
        ]
        for delimiter in ("\t,;|" if file_format(path) == "tsv" else ",;\t|")
    }
    number, delimiter, names = find_header(rows, path, fields, context)
    if len(names) == 1 and number and (declared := re.fullmatch("sep=(.)", lines[0])):
        delimiter = declared[1]
    return number, delimiter, names


def find_header(
    rows: Mapping[str, list[list[str]]], path: Path, fields: Sequence[str], context: ReadContext
) -> tuple[int, str, list[str]]:
    """Return the index, the delimiter and the names of the first row that names the most fields.

    `rows` has a file's first rows as each possible delimiter splits them, the likeliest delimiter first.
    """
    wanted = set(map(normalize_name, fields)) - (set() if context.is_table else {"tools"})
    candidates = []
    for delimiter, split_rows in rows.items():
        widest = 0
        for index, names in enumerate(split_rows):
            # A row below one that is as full is a record, whatever it says. A title is narrower.
            filled = sum(bool(name.strip()) for name in names)
            matches = 0 if widest >= max(2, filled) else len(wanted & set(map(normalize_name, names)))
            candidates.append(_Candidate(matches, filled if context.is_table else 0, index, delimiter, names))
            widest = max(widest, filled)
    if not candidates:
        raise InputError(f"{path} is empty. Name a file that holds a header and records.")
    best = max(candidates, key=lambda row: (row.matches, row.filled, -row.number))
    if not best.matches:
        top_rows = (row for row in candidates if row.number < 4)
        names = max(top_rows, key=lambda row: (row.filled, len(row.names), -row.number)).names
        raise InputError(
            f"{path} has no column {list_alternatives(fields)}, only {quoted(name[:40] for name in names)}. "
            + context.missing_field_fix
        )
    return best.number, best.delimiter, best.names
