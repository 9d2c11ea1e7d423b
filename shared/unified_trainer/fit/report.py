"""The report of `fit`, and run bundles: a stored format for a config, a report and a checkpoint's path."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.checkpoint.run_folder import first_free
from unified_trainer.loggers.tables import Record, html_table
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer.utils.files import write_atomically
from unified_trainer.utils.trees import describe, is_array
from unified_trainer.utils.user_code import name_of

FORMAT, VERSION = "unified-trainer run bundle", 1


class Report(Record):
    """A report in strict JSON. A notebook displays its summary and its epochs as tables."""

    def _repr_html_(self) -> str:
        keys = ("monitor_name", "best_metric", "epochs_completed", "stopped_early")
        summary = {key: self[key] for key in keys}
        return html_table([summary]) + html_table([_table_row(row) for row in self["epochs"]])


def _table_row(row: dict[str, Any]) -> dict[str, Any]:
    losses = {key: row[key] for key in ("epoch", "epoch_loss", "val_loss")}
    validation = {f"val_{name}": value for name, value in row.get("val_metrics", {}).items()}
    monitor = {key: row[key] for key in ("monitor_value", "improved")}
    return losses | row.get("metrics", {}) | validation | monitor


def json_safe(value: Any) -> Any:
    """Return a value as strict JSON: None for what is not finite, and a description for what JSON lacks."""
    if isinstance(value, np.generic) or (is_array(value) and not len(value.shape)):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return name_of(value)
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    return [json_safe(item) for item in value] if isinstance(value, list | tuple) else describe(value)


def make_bundle(config: Any, report: Report, checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
    sections = {"config": config or {}, "report": report, "checkpoint": checkpoint}
    return {"format": FORMAT, "format_version": VERSION, **json_safe(sections)}


def check_bundle_path(path: str | os.PathLike[str]) -> Path:
    """Return the path, or refuse it if anything but an earlier bundle would be replaced."""
    file = as_user_path(Path(path))
    if file.exists() and not (file.is_file() and (not file.stat().st_size or _read_bundle(file))):
        raise InputError(f"{file} is there already, and it is no run bundle. Name another file.")
    return file


def write_bundle(path: str | os.PathLike[str], bundle: Mapping[str, Any]) -> str:
    """Write a bundle, with its checkpoint's relative path too, so that the two can move together."""
    file = check_bundle_path(path)
    if checkpoint := bundle["checkpoint"]:
        relative = Path(os.path.relpath(checkpoint["path"], file.resolve().parent)).as_posix()
        bundle = {**bundle, "checkpoint": {**checkpoint, "relative_path": relative}}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(bundle, indent=1, allow_nan=False) + "\n")
    except OSError as error:
        raise write_failure(file, error) from error
    return str(file)


def keep_bundle_aside(path: str | os.PathLike[str], moved: Mapping[Path, Path]) -> None:
    """Give an earlier run's bundle another name. `moved` says where that run's checkpoints went."""
    file = as_user_path(Path(path))
    bundle = _read_bundle(file) if file.is_file() else None
    if bundle is None:
        return
    if checkpoint := bundle.get("checkpoint"):
        was = (file.resolve().parent / checkpoint["relative_path"]).resolve()
        checkpoint["path"] = str(moved.get(was, was).resolve())
    write_bundle(first_free(lambda number: file.with_stem(f"{file.stem}.earlier{number}")), bundle)
    file.unlink()


def checkpoint_of(source: Path | Mapping[str, Any]) -> tuple[Path, Any]:
    """Return the path of the checkpoint that a bundle names, and its epoch."""
    bundle = _read_bundle(source)
    name = source if isinstance(source, Path) else "The mapping"
    if bundle is None:
        raise InputError(
            f"{name} in `resume_from` is no run bundle. Give one that `save_run_bundle` wrote, or the folder "
            "of a checkpoint."
        )
    if (version := bundle.get("format_version")) != VERSION:
        raise InputError(
            f"{name} has format version {version!r}, but this release reads {VERSION}. Upgrade "
            "unified-trainer."
        )
    checkpoint = bundle.get("checkpoint")
    if not (isinstance(checkpoint, Mapping) and isinstance(checkpoint.get("path"), str)):
        raise InputError(f"{name} names no checkpoint to resume. Its run needed a `checkpoint_path`.")
    if isinstance(source, Path):
        beside = source.resolve().parent / str(checkpoint.get("relative_path"))
        if beside.is_dir():
            return beside.resolve(), checkpoint.get("epoch")
    return Path(checkpoint["path"]), checkpoint.get("epoch")


def _read_bundle(source: Path | Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the bundle in a file or a mapping, or None if that holds anything else."""
    try:
        value = json.loads(source.read_bytes()) if isinstance(source, Path) else source
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, Mapping) and value.get("format") == FORMAT else None
