"""The values of a JSON or JSONL file, without holding the whole file."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from unified_trainer.data.readers.base import (
    MAX_RECORD,
    Chunks,
    format_of,
    lines_of,
    matching_names,
    too_large,
)
from unified_trainer.utils.errors import InputError

MAX_DEPTH = 100
"""In levels of lists and objects."""
_SPACE = re.compile(r"[\s\ufeff]*")


def json_values(chunks: Chunks, path: Path, fields: Sequence[str]) -> Iterator[tuple[Any, int]]:
    """Each with its line."""
    if format_of(path) == "jsonl":
        return _json_lines(lines_of(chunks(), path), path)
    return _json_values(chunks(), path, fields)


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
            raise too_large(path, line)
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
    if not isinstance(value, dict) or matching_names(value, fields, str(path)):
        return None
    lists = [one for one in value.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _checked_depth(value: Any, path: Path, line: int) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]
        if not nests:
            return value
        level = list(itertools.chain.from_iterable(nests))
    raise _too_deep(path, line)


def _too_deep(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record is nested more than {MAX_DEPTH} levels deep, the limit. Flatten it."
    )
