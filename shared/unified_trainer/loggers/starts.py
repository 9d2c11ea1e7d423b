"""`starts.jsonl`: where a run began and went on. The metrics themselves show no trace of a resume."""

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


def record_start(folder: Path, start: StartRecord) -> None:
    """It replaces those whose steps have been lost."""
    starts = [*(one for one in read_starts(folder) if one.step < start.step), start]
    write_atomically(folder / STARTS, "".join(f"{one.model_dump_json()}\n" for one in starts))
