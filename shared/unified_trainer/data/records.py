"""The records of a JSON, JSONL, CSV, TSV or Parquet file. Text stays text."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.dataflow.trees import describe
from unified_trainer.decoding import COMPRESSED, DecodedFile
from unified_trainer.errors import InputError, listed
from unified_trainer.parts import load_part

MAX_RECORD, MAX_DEPTH = 1 << 26, 100
"""In characters, and in levels of lists and objects."""
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}

_HEADER_WITHIN = 50
_SPACE = re.compile(r"[\s\ufeff]*")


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


@dataclass
class Reading:
    """What a reader has to tell besides the records."""

    skipped: Counter[str] = field(default_factory=Counter)
    """Lines that hold no record, by kind."""
    advance: Callable[[float], None] = lambda share: None
    """Called with the share of the file that is done."""


def format_of(path: Path) -> str | None:
    return FORMATS.get(bare_suffix(path))


def bare_suffix(path: Path) -> str:
    """Without that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def place_of(file: Path, line: int) -> str:
    if line < 0:
        return f"{file}, item {-line}"
    return f"{file}, {'row' if format_of(file) in (None, 'parquet') else 'line'} {line}"


def encoding_fix(field: str = "data.encoding") -> str:
    return f"Name its encoding, as in `{field}=cp1252` or `{field}=utf-16-le`"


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
    file = DecodedFile(path, encoding=encoding, fix=f"{encoding_fix()}.") if encoding else DecodedFile(path)

    def chunks() -> Iterator[str]:
        size = path.stat().st_size or 1
        for chunk in file:
            reading.advance(file.done / size)
            yield chunk

    if kind in ("csv", "tsv"):
        return _delimited(lambda: _lines(chunks(), path), path, fields, reading)
    values = (
        _json_lines(_lines(chunks(), path), path) if kind == "jsonl" else _json_values(chunks(), path, fields)
    )
    return (_record(value, fields, path, line) for value, line in values)


def table_records(
    rows: Iterable[tuple[dict[str, Any], float]], path: Path, fields: Sequence[str], reading: Reading
) -> Iterator[Record]:
    for number, (row, share) in enumerate(rows, 1):
        if number % 256 == 0:
            reading.advance(share)
        yield _record(row, fields, path, number)


def columns(names: Sequence[str], fields: Sequence[str], path: Path) -> list[str]:
    """Those to read, of a table that says which it has."""
    if not (found := _matches(names, fields, str(path))).keys() - {"tools"}:
        raise InputError(f"{path} has no column {_either(fields)}, only {listed(names)}. {NAME_IT}")
    return list(found.values())


NAME_IT = "Name yours in `data.content_field`, or in `data.prompt_field` and `data.response_field`."


def _either(fields: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in fields[:3] if name != "tools")


def _folded(name: str) -> str:
    return name.strip(" \t\xa0\ufeff").casefold()


def _matches(names: Iterable[str], fields: Sequence[str], place: str) -> dict[str, str]:
    """For each field, the name that is it, exactly or but for letter case and spaces around."""
    names, found = list(names), {}
    for wanted in fields:
        alike = [name for name in names if name == wanted] or [
            name for name in names if _folded(name) == _folded(wanted)
        ]
        if len(alike) > 1:
            raise InputError(f"{place}: {listed(alike)} could each be `{wanted}`. Rename all but one.")
        if alike:
            found[wanted] = alike[0]
    return found


@lru_cache(256)
def _known_matches(names: tuple[str, ...], fields: tuple[str, ...]) -> dict[str, str]:
    return _matches(names, fields, "")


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


def _too_large(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record is longer than {MAX_RECORD >> 20} million characters, the limit. "
        "Check its quotes and line ends, or save it as a text file of its own."
    )


def _lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Only LF ends one: a text may hold Unicode's other separators."""
    started: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        if ended:
            ended[0], started = "".join([*started, ended[0]]), []
            number += len(ended)
            yield from ended
        started.append(rest)
        if sum(map(len, started)) > MAX_RECORD:
            raise _too_large(path, number)
    if last := "".join(started):
        yield last


def _too_deep(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record is nested more than {MAX_DEPTH} levels deep, the limit. Flatten it."
    )


def _checked_depth(value: Any, path: Path, line: int) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]
        if not nests:
            return value
        level = list(itertools.chain.from_iterable(nests))
    raise _too_deep(path, line)


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[Any, int]]:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().lstrip("\ufeff")) or line == "\x1a":
            continue
        try:
            value = decode(line)
        except RecursionError:
            raise _too_deep(path, number) from None
        except ValueError as error:
            where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InputError(
                f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', error)}{where}). Give one "
                "record on each line, or name the file .json if records span lines."
            ) from None
        yield (
            _checked_depth(value, path, number) if line.count("[") + line.count("{") > MAX_DEPTH else value,
            number,
        )


def _json_values(chunks: Iterator[str], path: Path, fields: Sequence[str]) -> Iterator[tuple[Any, int]]:
    """The items of an array, or values in a row, or the one list of objects that an object wraps."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, at, line, in_array, is_first, expects = "", 0, 1, False, True, "value"

    def more() -> bool:
        """Doubles what is at hand, so that a long record is not parsed again for each chunk."""
        nonlocal text, at
        parts, size = [text[at:]], 0
        if len(parts[0]) > MAX_RECORD:
            raise _too_large(path, line)
        while size <= len(parts[0]) and (chunk := next(chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        text, at = "".join(parts), 0
        return size > 0

    while True:
        start, at = at, _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", start, at)
        if at == len(text):
            if more():
                continue
            if in_array:
                raise InputError(
                    f"{path}, line {line}: the array has no end, so the file is cut off. Save it again."
                )
            return
        if (is_first and text[at] == "[") or (in_array and text[at] == "]"):
            in_array, is_first, expects, at = is_first, False, "value", at + 1
        elif expects == "comma":
            if text[at] != ",":
                raise InputError(
                    f"{path}, line {line}: not valid JSON (a comma is missing). Correct it there."
                )
            expects, at = "value", at + 1
        else:
            try:
                value, end = decode(text, at)
            except RecursionError:
                raise _too_deep(path, line) from None
            except ValueError as error:
                position, problem = getattr(error, "pos", at), getattr(error, "msg", str(error))
                bad_line = line + text.count("\n", at, position)
                if (len(text) - position < 16 or problem.startswith("Unterminated")) and more():
                    continue
                raise InputError(
                    f"{path}, line {bad_line}: not valid JSON ({problem}). Correct it there."
                ) from None
            _checked_depth(value, path, line)
            inner = _unwrapped(value, fields, path) if is_first else None
            yield from (
                [(value, line)] if inner is None else ((one, -number) for number, one in enumerate(inner, 1))
            )
            line, at, is_first = line + text.count("\n", at, end), end, False
            expects = "comma" if in_array else "value"


def _unwrapped(value: Any, fields: Sequence[str], path: Path) -> list[Any] | None:
    if not isinstance(value, dict) or _matches(value, fields, str(path)):
        return None
    lists = [one for one in value.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _delimited(
    lines: Callable[[], Iterator[str]], path: Path, fields: Sequence[str], reading: Reading
) -> Iterator[Record]:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    skipped, delimiter, header = _header(
        head := list(itertools.islice(lines(), _HEADER_WITHIN)), path, fields
    )
    reading.skipped["lines above a header"] += skipped
    places = {wanted: header.index(name) for wanted, name in _matches(header, fields, str(path)).items()}

    is_spaced = (
        f"{delimiter} " in head[skipped]
        and delimiter != "\t"
        and not any(name.endswith(" ") for name in header)
    )

    def reader(quoting: Any) -> Any:
        body = (line + "\n" for line in itertools.islice(lines(), skipped + 1, None))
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
    rows = reader(quoting)
    needed = max(index for index, name in enumerate(header) if name.strip()) + 1
    while True:
        line = skipped + 2 + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_large(path, line) from None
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
            yield Record({wanted: cells[place] for wanted, place in places.items()}, path, line, header)


def _shape(rows: Iterable[list[str]]) -> Counter[int] | None:
    """How many rows have each number of cells, if they can be read."""
    try:
        return Counter(len(cells) for cells in rows if cells)
    except csv.Error:
        return None


def _header(lines: list[str], path: Path, fields: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the most fields: how many lie above it, its delimiter, and its names."""
    delimiters = "\t,;|" if format_of(path) == "tsv" else ",;\t|"
    wanted = set(map(_folded, fields)) - {"tools"}
    candidates = []
    for rank, delimiter in enumerate(delimiters):
        widest = 0
        for number, line in enumerate(lines):
            names = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            # Below a line that is as full, it is a record, whatever it says. A title is narrower.
            filled = sum(bool(name.strip()) for name in names)
            is_record = widest >= max(2, filled)
            candidates.append(
                (0 if is_record else len(wanted & set(map(_folded, names))), -number, -rank, delimiter, names)
            )
            widest = max(widest, filled)
    if not candidates:
        raise InputError(f"{path} is empty. Name a file that holds a header and records.")
    if not (count := max(one[0] for one in candidates)):
        names = max(candidates, key=lambda one: (len(one[-1]), one[1]) if one[1] > -4 else (0, 0))[-1]
        raise InputError(
            f"{path} has no column {_either(fields)}, only {listed(name[:40] for name in names)}. {NAME_IT}"
        )
    _, number, _, delimiter, names = max(
        (one for one in candidates if one[0] == count), key=lambda one: one[1:3]
    )
    if len(names) == 1 and number and (declared := re.fullmatch("sep=(.)", lines[0])):
        delimiter = declared[1]
    return -number, delimiter, names
