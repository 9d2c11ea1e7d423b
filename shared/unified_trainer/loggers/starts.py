"""The file `starts.jsonl`: where a run began and went on. The metrics show no trace of a resume."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from unified_trainer.utils.files import write_atomically

STARTS = "starts.jsonl"


class StartRecord(BaseModel):
    format_version: Literal[1] = 1
    step: int
    backend: str
    devices: int
    after: str | None
    """The backend that saved the checkpoint from which it went on."""


def read_starts(folder: Path) -> list[StartRecord]:
    starts = []
    with suppress(FileNotFoundError):
        for line in (folder / STARTS).read_bytes().splitlines():
            with suppress(ValidationError):
                starts.append(StartRecord.model_validate_json(line))
    return starts


def record_start(folder: Path, step: int, backend: str, devices: int, *, after: str | None) -> None:
    """Add a start to the file. It replaces those whose steps have been lost."""
    starts = [start for start in read_starts(folder) if start.step < step]
    starts.append(StartRecord(step=step, backend=backend, devices=devices, after=after))
    write_atomically(folder / STARTS, "".join(f"{start.model_dump_json()}\n" for start in starts))
