"""An experiment's folder: its files, its locks, and what is kept of earlier runs.

No file is a pickle. docs/experiments.md has the format.
"""

import hashlib
import importlib
import itertools
import json
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import skops.io  # It searches all loaded modules, so it is quicker before torch.
from filelock import FileLock, Timeout

from unified_trainer.report.reading import NOTES, RESULTS
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.files import (
    atomic_file,
    atomic_folder,
    link_or_copy,
    remove_folder,
    write_atomically,
)
from unified_trainer_lightning.experiments import log

FORMAT_VERSION = 2
EXPERIMENT, FOLDS, RESULT, TRIAL = "experiment.json", "folds.csv", "result.json", "trial.json"
FEATURES, ESTIMATOR, RELATIONS = "features.skops", "estimator.skops", "relations.skops"
PREDICTIONS, MARKDOWN = "trial_level_test_results.csv", "results.md"
PLOTS = ("confusion.png", "roc.png", "predicted.png", "learning-curves.png")
_REPORT = (RESULTS, MARKDOWN, NOTES, *PLOTS)
_EARLIER, _DEBUG_STAMP = "earlier", ".debug"

_KNOWN = re.compile(r"(sklearn|xgboost)(\.(?!__|tests?\b|conftest|externals)\w+)+")
_HARMLESS = re.compile(
    r"numpy\.dtype|builtins\.bytearray|sklearn\.feature_selection\.\w+\.\w+_(classif|regression)"
)


def digest(*items: Any) -> str:
    """Return a short hash of arrays of numbers and of JSON values."""
    hasher = hashlib.sha256()
    for item in items:
        is_array = isinstance(item, np.ndarray)
        content = item.tobytes() if is_array else json.dumps(item, sort_keys=True).encode()
        hasher.update(hashlib.sha256(content).digest())
    return hasher.hexdigest()[:16]


def write_record(path: Path, values: Mapping[str, Any]) -> None:
    """Write strict JSON. That has no NaN or infinity, so a setting such as `C: .inf` becomes text."""
    record = json.loads(json.dumps({"format_version": FORMAT_VERSION, **values}), parse_constant=str)
    write_atomically(path, json.dumps(record, indent=1, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """Return the record in a JSON file, or an empty one if there is no file."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or no experiment wrote it. Restore it, or remove it.") from None
    if is_newer:
        raise InputError(f"{path} has format version {record['format_version']}. Upgrade unified-trainer.")
    return record


def save_fitted(path: Path, fitted: Any) -> None:
    with atomic_file(path) as scratch:
        skops.io.dump(fitted, scratch, compression=zipfile.ZIP_DEFLATED, compresslevel=1)


def load_fitted(path: Path, *, trust_code: bool) -> Any:
    """Load a skops file. Without `trust_code`, it may add only scikit-learn's and XGBoost's classes."""
    try:
        named = skops.io.get_untrusted_types(file=path)
        if foreign := [name for name in named if not (trust_code or _is_known(name))]:
            raise InputError(f"{path} names the code {quoted(foreign)}. If you trust it, add `--trust-code`.")
        return skops.io.load(path, trusted=named)
    except ImportError as error:
        raise InputError(f"{path} needs code that cannot be imported: {error}. Install it.") from None
    except (FileNotFoundError, zipfile.BadZipFile, KeyError, EOFError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or train anew.") from None


def _is_known(name: str) -> bool:
    if not _KNOWN.fullmatch(name):
        return bool(_HARMLESS.fullmatch(name))
    module, _, attribute = name.rpartition(".")
    found = getattr(importlib.import_module(module), attribute, None)
    is_class = isinstance(found, type) or _HARMLESS.fullmatch(name)
    return bool(is_class and getattr(found, "__module__", None) == module)


def prepare_folder(root: Path, record: Mapping[str, Any], folds: pd.DataFrame) -> None:
    """Write the experiment's record and its folds. Models that only the earlier record names stay in it."""
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        previous = read_record(root / EXPERIMENT)
        if not previous and any(any(root.glob(name)) for name in (FOLDS, RESULTS, MARKDOWN, NOTES, "*.png")):
            fix = "Choose another folder."
            raise InputError(f"`output_dir` {root} holds results that no experiment wrote. {fix}")
        is_same = all(previous.get(name) == record[name] for name in ("data", "features"))
        models = (previous["models"] if is_same else {}) | record["models"]
        finished = finished_runs(root, previous.get("models", {}))
        replaced = [run for run in finished if finished[run]["key"] not in models.get(run.parent.name, ())]
        if replaced or (finished and previous["format_version"] < FORMAT_VERSION):
            archive = _archive(root, finished)
            cause = "The data, the settings, your code or unified-trainer has changed"
            kept = f"The earlier results and models are kept in {archive}."
            log.warning("%s, so what depends on that is done anew. %s", cause, kept)
            for name in _REPORT:
                (root / name).unlink(missing_ok=True)
        write_record(root / EXPERIMENT, {**record, "models": models})
        with atomic_file(root / FOLDS) as scratch:
            folds.to_csv(scratch, index=False, lineterminator="\n")


def finished_runs(root: Path, keys: Mapping[str, Sequence[str]], pattern: str = "*/*") -> dict[Path, Any]:
    """Return the result of each fit that is finished under its model's keys. `pattern` is `FOLD/MODEL`."""
    files = sorted(root.glob(f"fold_index={pattern}/seed=*/{RESULT}"))
    results = {file.parent: read_record(file) for file in files}
    return {run: result for run, result in results.items() if result["key"] in keys.get(run.parent.name, ())}


def _archive(root: Path, finished: Mapping[Path, Mapping[str, Any]]) -> Path:
    """Copy the experiment as it is to a new folder, which `predict` and `report` can open.

    A finished model's files never change, so they are hard-linked, and take no space.
    """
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
                    shutil.copytree(run / name, copy / name, copy_function=link_or_copy)
        for file in filter(Path.is_file, files):
            shutil.copyfile(file, scratch / file.relative_to(root))
    return path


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
    return digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})
