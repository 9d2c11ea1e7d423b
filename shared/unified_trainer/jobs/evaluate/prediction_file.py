"""The file of `eval --output`: a row for each prediction, as JSONL or CSV."""

import csv
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from unified_trainer.generation.output import json_line
from unified_trainer.loggers.files import escape_formula
from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer.utils.files import atomic_file
from unified_trainer.utils.terminal import escaped

WriteRow = Callable[[Mapping[str, Any]], None]


@contextmanager
def prediction_file(path: Path | None) -> Iterator[WriteRow]:
    """Yield the function that adds a row. A bad path is refused at once, and the file appears when whole."""
    if path is None:
        yield lambda row: None
        return
    if (suffix := path.suffix.lower()) not in (".jsonl", ".csv"):
        raise InputError(f"`--output` is {path}. Give a name that ends in .jsonl or .csv.")
    _refuse_existing(path)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(atomic_file(path))
        except OSError as error:
            raise write_failure(path, error) from None
        file = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
        yield _csv_writer(file) if suffix == ".csv" else _jsonl_writer(file)
        _refuse_existing(path)


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists already, and `eval` never overwrites. Remove it, or name a new file."
        )


def _jsonl_writer(file: TextIO) -> WriteRow:
    def write(row: Mapping[str, Any]) -> None:
        file.write(json_line(row).decode())

    return write


def _csv_writer(file: TextIO) -> WriteRow:
    """Return a writer for rows with the same keys. No cell is a formula, or has a control character."""
    writer, has_header = csv.writer(file, lineterminator="\n"), False

    def write(row: Mapping[str, Any]) -> None:
        nonlocal has_header
        if not has_header:
            writer.writerow(map(_cell, row))
            has_header = True
        writer.writerow(map(_cell, row.values()))

    return write


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return escape_formula(escaped(text))
