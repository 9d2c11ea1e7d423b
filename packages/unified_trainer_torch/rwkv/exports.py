"""The record, in a run folder, of the files that `train` exported from it. This is a stored format."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError

from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.rwkv_file import write_rwkv_file
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer.utils.files import atomic_file, sha256_of, write_atomically

_RECORD, _VERSION = "exports.json", 1


def run_beside(export: Path) -> Path:
    return export.with_suffix(".run")


def exported_step(export: Path) -> int | None:
    """Return the step of the run beside an export at which this very file was written."""
    return exported_steps(export).get(sha256_of(export))


def exported_steps(export: Path) -> dict[str, int]:
    """Return the step of each export of that run, by the file's SHA-256."""
    path = run_beside(export) / _RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        version, steps = record["version"], dict(record["steps"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or remove it.") from None
    if version != _VERSION:
        raise InputError(
            f"{path} has version {version}, but this release reads {_VERSION}. Upgrade unified-trainer."
        )
    return steps


def write_export(export: Path, step: int, model: RWKV7Config, weights: Mapping[str, Array]) -> None:
    """Write an export. Its record is written first, so that it knows whichever file a kill leaves."""
    try:
        run_beside(export).mkdir(parents=True, exist_ok=True)
        with atomic_file(export) as scratch:
            write_rwkv_file(scratch, export.suffix, model, weights)
            record = {"version": _VERSION, "steps": exported_steps(export) | {sha256_of(scratch): step}}
            write_atomically(run_beside(export) / _RECORD, json.dumps(record, indent=1) + "\n")
    except (OSError, SafetensorError) as error:
        raise write_failure(export, error) from error
