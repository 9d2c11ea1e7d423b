"""An experiment's folder: its record, its locks, and what is kept of earlier runs."""

import itertools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from unified_trainer.report.reading import NOTES, RESULTS
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import atomic_folder, remove_folder, write_atomically
from unified_trainer_lightning.experiments import log, stored
from unified_trainer_lightning.experiments.plots import PLOTS
from unified_trainer_lightning.experiments.predictions import PREDICTIONS, write_csv
from unified_trainer_lightning.experiments.stored import EXPERIMENT, FOLDS, RESULT

MARKDOWN = "results.md"
_REPORT = (RESULTS, MARKDOWN, NOTES, *PLOTS)
_EARLIER, _DEBUG_STAMP = "earlier", ".debug"


def prepare_folder(root: Path, record: Mapping[str, Any], folds: pd.DataFrame) -> None:
    """Write the experiment's record and its folds. Models that only the earlier record names stay in it."""
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        previous = stored.read_record(root / EXPERIMENT)
        if not previous and any(any(root.glob(name)) for name in (FOLDS, RESULTS, MARKDOWN, NOTES, "*.png")):
            fix = "Choose another folder."
            raise InputError(f"`output_dir` {root} holds results that no experiment wrote. {fix}")
        is_same = all(previous.get(name) == record[name] for name in ("data", "features"))
        models = (previous["models"] if is_same else {}) | record["models"]
        finished = finished_runs(root, previous.get("models", {}))
        replaced = [run for run in finished if finished[run]["key"] not in models.get(run.parent.name, ())]
        if replaced or (finished and previous["format_version"] < stored.FORMAT_VERSION):
            log.warning(
                "The data, the settings, your code or unified-trainer has changed, so what depends on that "
                "is done anew. The earlier results and models are kept in %s.",
                _archive(root, finished),
            )
            for name in _REPORT:
                (root / name).unlink(missing_ok=True)
        stored.write_record(root / EXPERIMENT, {**record, "models": models})
        write_csv(root / FOLDS, folds)


def finished_runs(root: Path, keys: Mapping[str, Sequence[str]], pattern: str = "*/*") -> dict[Path, Any]:
    """Return the result of each fit that is finished under its model's keys. `pattern` is `FOLD/MODEL`."""
    files = sorted(root.glob(f"fold_index={pattern}/seed=*/{RESULT}"))
    results = {file.parent: stored.read_record(file) for file in files}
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


def lock_fold(folder: Path) -> AbstractContextManager[Any]:
    """Take the lock of one fold. The jobs of a multirun each have their own, and so run side by side."""
    folder.mkdir(exist_ok=True)
    try:
        return FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        fix = "Stop it, or choose another `output_dir`."
        raise InputError(f"Another process is working in {folder}. {fix}") from None


@contextmanager
def debug_folder(root: Path) -> Iterator[Path]:
    """Yield `debug` under `root`, or else `debug-2` and so on, and leave a stamp of its content in it.

    A folder is used again only if it is just as an earlier debug run left it.
    """
    names = itertools.chain(["debug"], (f"debug-{number}" for number in itertools.count(2)))
    folder = next(root / name for name in names if _is_free(root / name))
    if folder.name != "debug":
        message = "%s is not as a debug run left it, so it stays, and this one uses %s."
        log.warning(message, root / "debug", folder)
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
    return stored.digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})
