"""An experiment's folder: its record, its locks, and what is kept of earlier runs."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from unified_trainer.report.reading import NOTES, RESULTS
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import atomic_folder, remove_folder, write_atomically
from unified_trainer_lightning.experiments.plots import PLOTS
from unified_trainer_lightning.experiments.predictions import PREDICTIONS, write_csv
from unified_trainer_lightning.experiments.stored import (
    EXPERIMENT,
    FORMAT_VERSION,
    RESULT,
    digest,
    read_record,
    write_record,
)

log = logging.getLogger("unified_trainer.experiments")

FOLDS, MARKDOWN = "folds.csv", "results.md"
_REPORT = (RESULTS, MARKDOWN, NOTES, *PLOTS)
_EARLIER, _DEBUG_STAMP = "earlier", ".debug"


def contains_any(root: Path, patterns: Sequence[str]) -> bool:
    return any(any(root.glob(pattern)) for pattern in patterns)


def prepare_folder(root: Path, record: Mapping[str, Any], folds: pd.DataFrame) -> None:
    """Write the experiment's record and its folds. Models that only the earlier record names stay in it."""
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        previous = read_record(root / EXPERIMENT)
        if not previous and contains_any(root, (FOLDS, RESULTS, MARKDOWN, NOTES, "*.png")):
            raise InputError(
                f"`output_dir` {root} holds results that no experiment wrote. Choose another folder."
            )
        is_same = all(previous.get(name) == record[name] for name in ("data", "features"))
        models = (previous["models"] if is_same else {}) | record["models"]
        finished = _finished_runs(root, previous.get("models", {}))
        replaced = [run for run in finished if finished[run]["key"] not in models.get(run.parent.name, ())]
        if replaced or (finished and previous["format_version"] < FORMAT_VERSION):
            log.warning(
                "The data, the settings, your code or unified-trainer has changed, so what depends on that "
                "is done anew. The earlier results and models are kept in %s.",
                _archive(root, finished),
            )
            for name in _REPORT:
                (root / name).unlink(missing_ok=True)
        write_record(root / EXPERIMENT, {**record, "models": models})
        write_csv(root / FOLDS, folds)


def _finished_runs(root: Path, keys: Mapping[str, Sequence[str]]) -> dict[Path, dict[str, Any]]:
    """Return the result of each fit that is finished under one of these keys, by its folder."""
    results = {file.parent: read_record(file) for file in root.glob(f"fold_index=*/*/seed=*/{RESULT}")}
    return {run: result for run, result in results.items() if result["key"] in keys.get(run.parent.name, ())}


def _archive(root: Path, finished: Mapping[Path, Mapping[str, Any]]) -> Path:
    """Copy the experiment as it is to a new folder, which `predict` and `report` can open."""
    paths = (root / _EARLIER / str(number) for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    files = [root / name for name in (EXPERIMENT, FOLDS, *_REPORT)]
    with atomic_folder(path) as scratch:
        for run, result in finished.items():
            files += [run / RESULT, run / PREDICTIONS]
            copy = scratch / run.relative_to(root)
            copy.mkdir(parents=True)
            for name in {Path(result[role]).name for role in ("chosen", "final")}:
                if (run / name).is_dir():
                    shutil.copytree(run / name, copy / name, copy_function=_link)
        for file in filter(Path.is_file, files):
            shutil.copyfile(file, scratch / file.relative_to(root))
    return path


def _link(source: str, target: str) -> None:
    """Hard-link a finished model's file, which never changes, so that keeping it takes no space."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


@contextmanager
def lock_fold(folder: Path) -> Iterator[Path]:
    """Hold the lock of one fold. The jobs of a multirun each have their own, and so run side by side."""
    folder.mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"Another process is working in {folder}. Stop it, or choose another `output_dir`."
        ) from None
    with lock:
        yield folder


@contextmanager
def debug_folder(root: Path) -> Iterator[Path]:
    """Yield `debug` under `root`, or else `debug-2` and so on, and leave a stamp of its content in it.

    A folder is used again only if it is just as an earlier debug run left it.
    """
    names = itertools.chain(["debug"], (f"debug-{number}" for number in itertools.count(2)))
    folder = next(root / name for name in names if _is_free(root / name))
    if folder.name != "debug":
        log.warning(
            "%s is not as a debug run left it, so it stays, and this one uses %s.", root / "debug", folder
        )
    if folder.exists():
        remove_folder(folder)
    try:
        yield folder
    finally:
        with suppress(OSError):  # The run may have failed before it made the folder.
            write_atomically(folder / _DEBUG_STAMP, _stamp(folder))


def _is_free(folder: Path) -> bool:
    if folder.is_symlink():
        return False
    try:
        return not folder.exists() or (folder / _DEBUG_STAMP).read_bytes() == _stamp(folder).encode()
    except OSError:
        return False


def _stamp(folder: Path) -> str:
    """Return a digest of the name, the size and the time of each file."""
    files = (path for path in folder.rglob("*") if path.name != _DEBUG_STAMP and not path.is_dir())
    stats = {str(path.relative_to(folder)): path.lstat() for path in files}
    return digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})
