"""Reads the values of a JSON or JSONL file, in bounded memory."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from unified_trainer.data.readers.base import MAX_RECORD, DataFile, matching_names
from unified_trainer.utils.errors import InputError

MAX_DEPTH = 100
"""The most levels of lists and objects that a record may have."""
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")


def json_values(file: DataFile, fields: Sequence[str]) -> Iterator[tuple[Any, int]]:
    """Yield each value of a file with its line."""
    return _json_lines(file) if file.format == "jsonl" else _json_file(file, fields)


def _json_lines(file: DataFile) -> Iterator[tuple[Any, int]]:
    for number, line in enumerate(file.lines(), 1):
        line = line.strip().lstrip("\ufeff")  # Joining files leaves their marks at the starts of lines.
        if line in ("", "\x1a"):
            continue
        try:
            value = _DECODER.decode(line)
        except RecursionError:
            raise _too_deep_error(file, number) from None
        except ValueError as error:
            where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            problem = f"not valid JSON ({getattr(error, 'msg', error)}{where})"
            fix = "Give one record on each line, or name the file .json if records span lines."
            raise file.error(number, f"{problem}. {fix}") from None
        if line.count("[") + line.count("{") > MAX_DEPTH:
            _check_depth(value, file, number)
        yield value, number


def _json_file(file: DataFile, fields: Sequence[str]) -> Iterator[tuple[Any, int]]:
    """Yield the items of an array, those of a list that an object wraps, or else the values in a row."""
    cursor = _Cursor(file)
    if cursor.skip("["):
        while (character := cursor.peek()) != "]":
            if not character:
                raise cursor.error("the array has no end, so the file is cut off. Save it again.")
            yield cursor.read_value()
            if not cursor.skip(",") and cursor.peek() not in ("]", ""):
                raise cursor.error("not valid JSON (a comma is missing). Correct it there.")
        cursor.skip("]")
    elif cursor.peek():
        value, line = cursor.read_value()
        if items := _wrapped_list(value, fields, file.path):
            yield from ((item, -number) for number, item in enumerate(items, 1))
        else:
            yield value, line
    while cursor.peek():
        yield cursor.read_value()


class _Cursor:
    """A position in a JSON file. Only the text from there to the end of the next value is held."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._chunks = iter(file)
        self._text = ""
        self._offset = 0
        self._line = 1

    def peek(self) -> str:
        """Move past white space, and return the next character, or an empty text at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._text, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._text) or not self._read_more():
                return self._text[self._offset : self._offset + 1]

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next, and tell whether it did."""
        found = self.peek() == character
        self._offset += found
        return found

    def read_value(self) -> tuple[Any, int]:
        """Return the next value and its line. Text is added until it parses, up to the limit of a record."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._offset)
                break
            except RecursionError:
                raise _too_deep_error(self._file, self._line) from None
            except ValueError as error:
                is_at_limit = len(self._text) - self._offset > MAX_RECORD
                if is_at_limit and self._is_valid_so_far():
                    raise self._file.too_large_error(self._line) from None
                if is_at_limit or not self._read_more():
                    self._move_to(getattr(error, "pos", self._offset))
                    problem = getattr(error, "msg", error)
                    raise self.error(f"not valid JSON ({problem}). Correct it there.") from None
        line = self._line
        _check_depth(value, self._file, line)
        self._move_to(end)
        return value, line

    def error(self, problem: str) -> InputError:
        return self._file.error(self._line, problem)

    def _move_to(self, offset: int) -> None:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        """Double the text at hand, so that a long record is not parsed again for each chunk."""
        parts = [self._text[self._offset :]]
        added = 0
        while added <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        if added:
            self._text = "".join(parts)
            self._offset = 0
        return added > 0

    def _is_valid_so_far(self) -> bool:
        """Tell whether the next value parses up to the end of the text at hand, with any string closed."""
        try:
            _DECODER.raw_decode(self._text + ' "', self._offset)
        except ValueError as error:
            return getattr(error, "pos", 0) > len(self._text) - 16
        return True


def _wrapped_list(value: Any, fields: Sequence[str], path: Path) -> list[Any] | None:
    """Return the only list of objects in an object that is no record itself, as in `{"data": [...]}`."""
    if not isinstance(value, dict) or matching_names(value, fields, str(path)):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _check_depth(value: Any, file: DataFile, line: int) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if type(item) in (dict, list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if type(item) is dict else item)]
    raise _too_deep_error(file, line)


def _too_deep_error(file: DataFile, line: int) -> InputError:
    return file.error(line, f"a record is nested more than {MAX_DEPTH} levels deep, the limit. Flatten it.")
