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
    Chunks,
    Reading,
    either,
    folded,
    format_of,
    lines_of,
    too_large,
)
from unified_trainer.utils.errors import InputError, listed

HEADER_WITHIN = 50


class Cells(NamedTuple):
    header: list[str]
    delimiter: str | None
    rows: Iterator[tuple[int, Sequence[Any]]]
    """Each with its line."""


def delimited_cells(chunks: Chunks, path: Path, fields: Sequence[str], reading: Reading) -> Cells:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    head = list(itertools.islice(lines_of(chunks(), path), HEADER_WITHIN))
    skipped, delimiter, header = _header(head, path, fields, reading)
    reading.skipped["lines above a header"] += skipped
    is_spaced = (
        f"{delimiter} " in head[skipped]
        and delimiter != "\t"
        and not any(name.endswith(" ") for name in header)
    )

    def reader(quoting: Any) -> Any:
        body = (line + "\n" for line in itertools.islice(lines_of(chunks(), path), skipped + 1, None))
        return csv.reader(body, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=is_spaced)

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # Many TSV files know no quoting, so that a quotation mark is only text.
        quoted, plain = (_shape(reader(way)) for way in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE))
        if quoted is None:
            quoting = csv.QUOTE_NONE
        elif plain and len(header) > 1 and plain.keys() == {len(header)} and plain.total() > quoted.total():
            raise InputError(
                f"{path} has {plain.total()} records if its quotes are text, and {quoted.total()} if they "
                "join lines. Save it as CSV or JSONL."
            )
    return Cells(header, delimiter, _checked_rows(reader(quoting), header, skipped, path, reading))


def _checked_rows(
    rows: Any, header: list[str], skipped: int, path: Path, reading: Reading
) -> Iterator[tuple[int, list[str]]]:
    delimiter = rows.dialect.delimiter
    needed = max(index for index, name in enumerate(header) if name.strip()) + 1
    while True:
        line = skipped + 2 + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(path, line) from None
            raise InputError(
                f"{path}, line {line}: its quotes do not pair up ({error}). Put the cell in quotes, and "
                "double each quote in it."
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if cells == header:
            reading.skipped["repeated headers"] += 1
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} cells, but the header has {len(header)}. Put a "
                f"cell that holds {delimiter!r} or a line end in quotes, and remove any note below the table."
            )
        else:
            yield line, cells


def _shape(rows: Iterable[list[str]]) -> Counter[int] | None:
    """How many rows have each number of cells, if they can be read."""
    try:
        return Counter(len(cells) for cells in rows if cells)
    except csv.Error:
        return None


def _header(
    lines: list[str], path: Path, fields: Sequence[str], reading: Reading
) -> tuple[int, str, list[str]]:
    rows = {
        delimiter: [
            next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), []) for line in lines
        ]
        for delimiter in ("\t,;|" if format_of(path) == "tsv" else ",;\t|")
    }
    number, delimiter, names = header_among(rows, path, fields, reading)
    if len(names) == 1 and number and (declared := re.fullmatch("sep=(.)", lines[0])):
        delimiter = declared[1]
    return number, delimiter, names


def header_among(
    rows: Mapping[str, list[list[str]]], path: Path, fields: Sequence[str], reading: Reading
) -> tuple[int, str, list[str]]:
    """Of the first rows under each delimiter, the first that names the most fields.

    Returns how many lie above it, its delimiter, and its names.
    """
    wanted = set(map(folded, fields)) - (set() if reading.is_table else {"tools"})
    candidates = []
    for rank, (delimiter, own) in enumerate(rows.items()):
        widest = 0
        for number, names in enumerate(own):
            # Below a line that is as full, it is a record, whatever it says. A title is narrower.
            filled = sum(bool(name.strip()) for name in names)
            count = 0 if widest >= max(2, filled) else len(wanted & set(map(folded, names)))
            candidates.append((count, filled * reading.is_table, -number, -rank, delimiter, names))
            widest = max(widest, filled)
    if not candidates:
        raise InputError(f"{path} is empty. Name a file that holds a header and records.")
    count, _, number, _, delimiter, names = max(candidates, key=lambda one: one[:4])
    if not count:
        names = max(candidates, key=lambda one: (one[1], len(one[-1]), one[2]) if one[2] > -4 else (0, 0, 0))[
            -1
        ]
        raise InputError(
            f"{path} has no column {either(fields)}, only {listed(name[:40] for name in names)}. "
            + reading.name_it
        )
    return -number, delimiter, names
