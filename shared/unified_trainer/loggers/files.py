"""Writes and reads `metrics.jsonl` and `eval_samples.jsonl`, and writes `metrics.csv` on request."""

import codecs
import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from pydantic_core import from_json

from unified_trainer.loggers.base import Logger, Row, finite_or_null
from unified_trainer.utils.errors import InputError

METRICS = "metrics.jsonl"
METRICS_CSV = "metrics.csv"
SAMPLES = "eval_samples.jsonl"
CSV_COLUMNS = (
    *("step", "loss", "learning_rate", "grad_norm", "tokens_per_second", "backend"),
    *("loss_scale", "skipped_steps", "eval_loss", "eval_perplexity", "eval_bits_per_byte"),
)


def escape_formula(cell: str) -> str:
    """Return a cell that no spreadsheet runs as a formula. A number stays as it is."""
    is_formula = cell.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def parse_row(line: bytes) -> Row | None:
    try:
        row = from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_rows(folder: Path, name: str = METRICS) -> Iterator[Row]:
    with (folder / name).open("rb") as file:
        yield from filter(None, map(parse_row, file))


def has_rows(folder: Path, name: str) -> bool:
    return (folder / name).is_file() and next(read_rows(folder, name), None) is not None


def _refuse_if_foreign(path: Path) -> None:
    """Refuse a file with complete lines but no row. No kill leaves that, and going on would empty it."""
    if not path.is_file() or has_rows(path.parent, path.name):
        return
    if path.read_bytes().rpartition(b"\n")[0].strip(b"\0 \r\n"):
        raise InputError(
            f"No line of {path} is a JSON object with an integer `step`. Save it as UTF-8, or move it away."
        )


class JsonLinesLogger(Logger):
    """Appends rows after `step`. Later ones move to `*.superseded.jsonl`, and a half-written line goes."""

    def __init__(
        self, folder: Path, step: int, constants: Mapping[str, str] = {}, name: str = METRICS
    ) -> None:
        _refuse_if_foreign(path := folder / name)
        self._constants = constants
        self._file = path.open("a+b")
        self._file.seek(0)
        end = offset = 0
        ends_line = True
        for line in self._file:
            offset += len(line)
            if row := parse_row(line):
                if row["step"] > step:
                    break
                end, ends_line = offset, line.endswith(b"\n")
        self._file.seek(end)
        if later := [line.rstrip() + b"\n" for line in self._file if parse_row(line)]:
            with path.with_suffix(".superseded.jsonl").open("ab") as superseded:
                superseded.writelines(later)
        self._file.seek(end)
        self._file.truncate()
        if not ends_line:
            self._file.write(b"\n")
        self._file.flush()

    def log(self, row: Row) -> None:
        line = json.dumps(finite_or_null({**row, **self._constants}), allow_nan=False)
        self._file.write(line.encode() + b"\n")
        self._file.flush()

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class SamplesLogger(Logger):
    """Appends samples after `step`, to a file that is cut back as the metrics are."""

    def __init__(self, folder: Path, step: int) -> None:
        self._lines = JsonLinesLogger(folder, step, name=SAMPLES)

    def log_samples(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._lines.log(row)

    def flush(self) -> None:
        self._lines.flush()

    def close(self) -> None:
        self._lines.close()


class CsvLogger(Logger):
    """A copy of `metrics.jsonl`, so it is complete also after a resume that first asks for it."""

    def __init__(self, folder: Path, first: Sequence[str] = CSV_COLUMNS) -> None:
        self._folder, self._first = folder, first
        self._file = (folder / METRICS_CSV).open("w", newline="", encoding="utf-8")
        self._copy()

    def _copy(self) -> None:
        columns = dict.fromkeys(chain(self._first, chain.from_iterable(read_rows(self._folder))))
        self._file.seek(0)
        self._file.truncate()
        self._writer = csv.DictWriter(self._file, list(columns))
        self._writer.writerow({name: escape_formula(name) for name in columns})
        self._writer.writerows(read_rows(self._folder))

    def log(self, row: Row) -> None:
        if row.keys() <= set(self._writer.fieldnames):
            self._writer.writerow(finite_or_null(row))
        else:  # A user's metric needs a new column. `metrics.jsonl` has this row already.
            self._copy()
        self._file.flush()

    def close(self) -> None:
        self._file.close()
