"""The output of `generate --input`, which appears whole or not at all, and survives an interruption.

Until it is whole it lies in the folder `NAME.partial`, as `records.jsonl` beside `job.json`. That file has
`format_version`, the `seed` in use, and under `job` whatever else decides the samples.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from unified_trainer.data.readers.base import file_format
from unified_trainer.utils.encoding import COMPRESSED
from unified_trainer.utils.errors import InputError, quoted, write_failure
from unified_trainer.utils.files import sync, write_atomically

log = logging.getLogger(__name__)

_VERSION = 1
_FIELD = "completion"
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What JSON leaves as it is, although a terminal obeys it or a reader of lines splits at it."""


def json_line(values: Mapping[str, Any]) -> bytes:
    """Return a record as a line of strict JSON. A date becomes its ISO text, bytes base64, and NaN null."""
    try:
        plain = to_jsonable_python(values, bytes_mode="base64", inf_nan_mode="null")
    except ValueError as error:
        raise InputError(f"the record cannot be written as JSON ({error}). Remove that field.") from None
    text = json.dumps(plain, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


class CompletionsFile:
    """A JSONL file that does not exist yet. Within `writing`, it has `count` records, of one `seed`."""

    count: int
    seed: int
    _file: BinaryIO

    def __init__(self, path: Path) -> None:
        self._path = path
        self._check_is_new()
        if file_format(path) not in (None, "jsonl") or path.suffix.lower() in COMPRESSED:
            raise InputError(f"`--output` is {path}, but it is written as plain JSONL. Name it .jsonl.")
        self._folder = path.with_name(f"{path.name}.partial")
        self._records, self._job, self._lock = (
            self._folder / x for x in ("records.jsonl", "job.json", ".lock")
        )
        self._has_renamed = False

    @contextmanager
    def writing(self, job: Mapping[str, Any], seed: int) -> Iterator[None]:
        """Open the partial output, and put it in its place if the block ends well.

        One that has records is continued with its own seed, and only for the same `job`.
        """
        with self._locked():
            self._check_is_new()
            with self._reporting_failure():
                self.count = self._keep_whole_lines()
                self.seed = self._seed_to_continue(job) if self.count else seed
                write_atomically(
                    self._job, json.dumps({"format_version": _VERSION, "seed": self.seed, "job": job})
                )
                self._file = self._records.open("ab")
            try:
                yield
            except BaseException:
                if self.count:
                    log.info("%s keeps %s records. Run it again to go on.", self._folder, f"{self.count:,}")
                raise
            finally:
                with suppress(OSError):  # Each record was flushed, or has been reported.
                    self._file.close()
            self._check_is_new()
            with self._reporting_failure():
                sync(self._records)
                self._records.rename(self._path)
                sync(self._path.parent)

    def add(self, values: Mapping[str, Any], completion: str) -> None:
        """Write a record with its completion. One that it had before stays, under another name."""
        if (free := _FIELD) in values:
            while free in values:
                free = f"original_{free}"
            values = {free if name == _FIELD else name: value for name, value in values.items()}
            if not self._has_renamed:
                log.info("A record's own `%s` is kept as `%s`.", _FIELD, free)
                self._has_renamed = True
        with self._reporting_failure():
            self._file.write(json_line({**values, _FIELD: completion}))
            self._file.flush()
        self.count += 1

    def _check_is_new(self) -> None:
        if os.path.lexists(self._path):
            raise InputError(f"{self._path} exists, and is never overwritten. Name another `--output`.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Make and lock the folder. Afterwards it is removed, unless it holds records."""
        lock = FileLock(self._lock, blocking=False)
        with self._reporting_failure():
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(
                    f"Another process is writing {self._path}. Name another `--output`."
                ) from None
        try:
            yield
        finally:
            is_spent = not (self._records.exists() and self._records.stat().st_size)
            for file in (self._records, self._job) if is_spent else ():
                file.unlink(missing_ok=True)
            lock.release()
            if is_spent:
                with suppress(OSError):
                    self._lock.unlink(missing_ok=True)
                    self._folder.rmdir()

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_failure(self._path, error) from error

    def _keep_whole_lines(self) -> int:
        """Count the records so far, and cut off what a kill or a power cut left of the next."""
        count = size = 0
        with self._records.open("a+b") as file:
            file.seek(0)
            for line in file:
                if not line.endswith(b"}\n") or b"\0" in line:
                    break
                count, size = count + 1, size + len(line)
            file.truncate(size)
        return count

    def _seed_to_continue(self, job: Mapping[str, Any]) -> int:
        fix = "Remove that folder to start again, or name another `--output`."
        try:
            stored = json.loads(self._job.read_bytes())
            version, seed, earlier = stored["format_version"], int(stored["seed"]), dict(stored["job"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            version = None
        if version != _VERSION:
            raise InputError(f"{self._folder} is damaged, or from a later release. {fix}")
        if changed := [
            name for name, value in json.loads(json.dumps(job)).items() if earlier.get(name) != value
        ]:
            raise InputError(f"{self._folder} was begun with another {quoted(changed)}. {fix}")
        return seed
