"""Reads and writes an experiment's files, none of which is a pickle. docs/experiments.md has the format."""

import hashlib
import importlib
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import skops.io  # It searches all loaded modules, so it is quicker before torch.

from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.files import atomic_file, write_atomically

FORMAT_VERSION = 2
RESULTS_VERSION = 1
"""The format version of the rows of `results.json`."""
EXPERIMENT, FOLDS, RESULT, TRIAL = "experiment.json", "folds.csv", "result.json", "trial.json"
FEATURES, ESTIMATOR, RELATIONS = "features.skops", "estimator.skops", "relations.skops"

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
