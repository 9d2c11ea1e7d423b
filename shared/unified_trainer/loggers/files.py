"""`metrics.jsonl`, and `metrics.csv` on request."""

import csv
import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from unified_trainer.loggers.base import Logger, Row, finite_or_null

METRICS = "metrics.jsonl"


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_rows(folder: Path) -> Iterator[Row]:
    with (folder / METRICS).open("rb") as file:
        yield from filter(None, map(_parse, file))


class JsonLinesLogger(Logger):
    """Goes on after `step`. Later rows, and a line that a kill left half-written, are removed."""

    def __init__(self, folder: Path, step: int) -> None:
        self._file = (folder / METRICS).open("a+b")
        self._file.seek(0)
        end = offset = 0
        ends_line = True
        for line in self._file:
            offset += len(line)
            if row := _parse(line):
                if row["step"] > step:
                    break
                end, ends_line = offset, line.endswith(b"\n")
        self._file.seek(end)
        self._file.truncate()
        if not ends_line:
            self._file.write(b"\n")
        self._file.flush()

    def log(self, row: Row) -> None:
        self._file.write(json.dumps(finite_or_null(row), allow_nan=False).encode() + b"\n")
        self._file.flush()

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class CsvLogger(Logger):
    """A copy of `metrics.jsonl`, so it is whole also after a resume that first asks for it."""

    _COLUMNS = (
        *("step", "loss", "learning_rate", "grad_norm", "tokens_per_second", "backend"),
        *("loss_scale", "skipped_steps", "eval_loss", "eval_perplexity", "eval_bits_per_byte"),
    )

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = (folder / "metrics.csv").open("w", newline="", encoding="utf-8")
        self._copy()

    def _copy(self) -> None:
        columns = dict.fromkeys(chain(self._COLUMNS, chain.from_iterable(read_rows(self._folder))))
        self._file.seek(0)
        self._file.truncate()
        self._writer = csv.DictWriter(self._file, list(columns))
        # A spreadsheet would run a metric's name that starts like a formula.
        self._writer.writerow({name: "'" * name.startswith(tuple("=+-@\t\r")) + name for name in columns})
        self._writer.writerows(read_rows(self._folder))

    def log(self, row: Row) -> None:
        if row.keys() <= set(self._writer.fieldnames):
            self._writer.writerow(finite_or_null(row))
        else:  # A user's metric needs a new column. `metrics.jsonl` has this row already.
            self._copy()
        self._file.flush()

    def close(self) -> None:
        self._file.close()
